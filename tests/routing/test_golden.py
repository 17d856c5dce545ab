"""One training step against stored results: our own, and those of the method's original TensorFlow layer."""

import gzip
import json

import pytest
import torch

from somcaps import CapsuleLayer, PerSampleSOMRouting, ReducedVotes, SharedVotes, SOMRouting
from somcaps.ops import dispatch, library
from somcaps.ops.dispatch import record
from tests.conftest import needs_cpp, shared_path
from tests.contract.support import EXHAUSTIVE
from tests.routing import golden

OURS = [json.loads(line) for line in golden.FILE.read_text(encoding="utf-8").splitlines()]


def assert_matches(found, case, tolerance):
    """Compare each result to within a share of its largest entry."""
    for name, value in found.items():
        wanted = torch.tensor(case[name], dtype=torch.float64)
        assert value.shape == wanted.shape, name
        assert (value - wanted).abs().max() <= tolerance * wanted.abs().max(), (name, case["options"])


def layer_of(case, router=SOMRouting.thesis, dtype=torch.float32, **how):
    weight, parents = (torch.tensor(case[name], dtype=dtype) for name in ("weight", "parents"))
    columns, dim, children, child_dim = weight.shape
    votes = (SharedVotes if case["shared"] else ReducedVotes)(children, child_dim, columns, dim)
    layer = CapsuleLayer(votes, router(*parents.shape, **case["options"]), dtype=dtype, **how)
    layer.load_state_dict({"votes.weight": weight, "routing.parents": parents})
    children = torch.tensor(case["children"], dtype=dtype, requires_grad=True)
    return layer, children, case["mask"] and torch.tensor(case["mask"])


def by_layer(case, **how):
    layer, children, mask = layer_of(case, **how)
    scores = layer(children, mask).scores
    scores.backward(torch.tensor(case["grad_scores"], dtype=scores.dtype))
    return {
        "scores": scores,
        "new_parents": layer.routing.parents,
        "grad_children": children.grad,
        "grad_weight": layer.votes.weight.grad,
    }


def test_the_reference_still_gives_the_stored_steps():
    assert len(OURS) == 2 * len(golden.SETTINGS)
    for case in OURS:
        assert_matches(golden.by_reference(case), case, 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-6)], ids=str)
@pytest.mark.parametrize(
    ("how", "block"),
    [({"fused": False}, 2**20), ({"backend": "torch"}, 2**20), ({"backend": "torch"}, 20)],
    ids=["formed", "vote-free", "blocked"],
)
def test_each_path_in_pytorch_gives_the_stored_steps(how, block, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", block)
    for case in OURS:
        assert_matches(by_layer(case, dtype=dtype, **how), case, tolerance)


@needs_cpp
@pytest.mark.parametrize("instruction_set", library.instruction_sets())
def test_the_kernels_give_the_stored_steps(instruction_set, monkeypatch):
    monkeypatch.setattr(library, "current", library.Library(instruction_set))
    for case in OURS:
        with record() as choices:
            assert_matches(by_layer(case, backend="cpp"), case, 2e-5)
        competitions = [choice.backend for choice in choices if choice.operation == "compete"]
        assert competitions == ["cpp"] * (case["options"].get("iterations", 1) > 0)


@pytest.mark.parametrize("fused", [True, False])
def test_the_literal_per_sample_rule_gives_the_stored_steps_of_one_sample(fused):
    def router(*sizes, **options):
        return PerSampleSOMRouting(*sizes, rule="literal", **options)

    alone = [case for case in OURS if len(case["children"]) == 1]
    assert len(alone) == 12
    for case in alone:
        layer, children, mask = layer_of(case, router, fused=fused)
        scores, capsules = layer(children, mask)
        assert_matches({"scores": scores, "new_parents": capsules[0]}, case, 2e-5)


@pytest.fixture(scope="module")
def originals():
    """The original layer's cases, in the form of ours."""
    with gzip.open(shared_path("golden/som_routing.jsonl.gz"), "rt", encoding="utf-8") as lines:
        cases = [json.loads(line) for line in lines]
    assert len(cases) == 548
    for case in cases:
        case.update(shared=case["options"].pop("votes") == "shared", mask=None)
        for name in ("weight", "grad_weight"):
            case[name] = torch.tensor(case[name], dtype=torch.float64).permute(2, 3, 0, 1).tolist()
    return cases


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Without a parent_norm")
@pytest.mark.parametrize("fused", [True, False])
def test_the_layer_equals_the_original(originals, fused):
    for case in originals:
        assert_matches(by_layer(case, fused=fused), case, 5e-4)


@pytest.mark.slow
def test_the_reference_equals_the_original(originals):
    for case in originals[:: 1 if EXHAUSTIVE else 23]:
        assert_matches(golden.by_reference(case), case, 5e-4)
