"""Child weights, absent parents and a fixed total weight, for every router."""

import copy

import pytest
import torch

import somcaps
from somcaps import CapsuleLayer, TiedVotes
from somcaps.ops import library
from tests.contract.cases import BATCH, CHILD_DIM, CHILDREN, DIM, PARENTS, router
from tests.contract.registry import CASES
from tests.contract.support import (
    assert_near,
    assert_same,
    freeze,
    loss_of,
    outputs,
    ragged_mask,
    shortened,
    step,
)
from tests.contract.test_devices import StayOnDevice

F64 = torch.float64
SOM, PER_SAMPLE = "somcaps.SOMRouting", "somcaps.PerSampleSOMRouting"
ROUTED = [
    *[case for case in CASES if case.votes],
    *router(SOM, label="soft", winners="tanh", parent_norm="unit", use_similarity=True, iterations=2),
    *router(SOM, label="radical", radical=True, use_win_ratio=True, thetas=(1.0, 0.5), reduction="sum"),
    *router(PER_SAMPLE, label="tanh", winners="tanh", reduction="mean", vote_norm="squash"),
    *router(PER_SAMPLE, label="hard", winners="hard", thetas=(1.0, 0.5)),
    *router(PER_SAMPLE, label="ratio", rule="literal", use_win_ratio=True, iterations=2, winners="softmax"),
    *router("somcaps.DynamicRouting", label="once", iterations=1),
    *router("somcaps.VMFRouting", label="once", iterations=1),
    *router("somcaps.EMRouting", label="untempered", tempered=False),
]


def each(wanted=lambda case: True):
    return pytest.mark.parametrize("case", [case for case in ROUTED if wanted(case)], ids=lambda c: c.name)


def ragged_parents():
    """Sample 2 has no parent, and sample 3 has all."""
    present = torch.rand(BATCH, PARENTS) < 0.6
    present[2], present[3] = False, True
    return present


def weighted_step(layer, x, weights, **keywords):
    return step(layer, (x, weights), lambda x, weights: layer(x, weights=weights, **keywords))


@each()
def test_a_weight_counts_the_child_so_many_times(case, device):
    layer, (x,) = case.build(device, F64), case.inputs(device, F64)
    times = torch.tensor([2, 0, 1, 3, 1], device=device)
    repeated = case.build(device, F64, children=int(times.sum()))
    repeated.routing = copy.deepcopy(layer.routing)
    repeated.votes.weight.data = layer.votes.weight.data.repeat_interleave(times, 2)
    expected = repeated(x.repeat_interleave(times, 1))
    x[:, 1] = torch.nan
    found = step(layer, (x,), weights=times.expand(BATCH, -1))
    assert_near(found["outputs"], list(expected))
    assert_near(dict(layer.named_buffers()), dict(repeated.named_buffers()))
    assert all(gradient.isfinite().all() for gradient in found["gradients"])


@each(lambda case: case.first or not case.fused)
def test_the_weight_of_a_masked_child_does_not_matter(case, device):
    layer, (x,) = case.build(device, F64), case.inputs(device, F64)
    weights, mask = torch.rand_like(x[:, :, 0]), ragged_mask(x)
    layer.routing.total_weight = 3.0
    expected = weighted_step(copy.deepcopy(layer), x, weights, mask=mask)
    weights[~mask], weights[0, 0] = torch.nan, -1
    assert_same(weighted_step(layer, x, weights, mask=mask), expected)


@each()
def test_an_absent_parent_equals_a_removed_one(case, device):
    layer, (x,) = case.build(device, F64), case.inputs(device, F64)
    keep, smaller = (
        torch.tensor([False, True, False, True], device=device),
        case.build(device, F64, parents=2),
    )
    before = copy.deepcopy(layer.routing.state_dict())
    smaller.routing.load_state_dict(
        {
            name: x if name in ("settings", "version", "weight", "bias") else x[keep]
            for name, x in before.items()
        }
    )
    smaller.votes.weight.data = layer.votes.weight.data[keep if case.votes == "reduced" else slice(None)]
    present = keep.expand(BATCH, -1)
    assert_near(layer.assignments(x, parent_mask=present)[:, :, keep], smaller.assignments(x))
    found = layer(x, parent_mask=present)
    assert_near([out[:, keep] for out in found], list(smaller(x)))
    assert not any(out[:, ~keep].any() for out in found)
    if "parents" in before:
        assert_near(layer.routing.parents[keep], smaller.routing.parents)
        assert_same(layer.routing.parents[~keep], before["parents"][~keep])


@each(lambda case: case.fused)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_the_fast_paths_equal_routing_the_votes(case, device, tied, dtype):
    layer, (x,) = case.build(device, dtype), case.inputs(device, dtype)
    if tied:
        votes = TiedVotes(CHILD_DIM, PARENTS, DIM, num_types=2, shared=case.votes == "shared")
        layer = CapsuleLayer(votes, layer.routing, backend=case.backend, device=device, dtype=dtype)
        x = torch.cat([x, x.cos()], 1)
    weights, mask = 2 * torch.rand_like(x[:, :, 0]), ragged_mask(x)
    weights[:, 0] = 0
    for keywords in ({"mask": mask, "parent_mask": ragged_parents().to(device)}, {}):
        literal = copy.deepcopy(layer)
        literal.fused = False
        found, expected = (weighted_step(each, x, weights, **keywords) for each in (layer, literal))
        assert_near(found, expected, 1e-8 if dtype == F64 else 1e-3)
        assert not keywords or not any(out[2].any() for out in found["outputs"])


@each(lambda case: case.first)
def test_weights_have_their_true_gradient_at_zero_too(case, device):
    layer, (x,) = freeze(case.build(device, F64)), case.inputs(device, F64)
    weights, nudge = torch.rand(2, BATCH, CHILDREN, dtype=F64, device=device)
    weights[:, 0] = 0
    # Where that child alone votes for a parent, the score is a length at its kink.
    idle = [layer(x, weights=each).scores == 0 for each in (weights, nudge)]
    nudge[(idle[0] != idle[1]).any(1), 0] = 0
    gradient = weighted_step(layer, x, weights)["gradients"][1]
    change = loss_of(layer(x, weights=weights + 1e-8 * nudge)) - loss_of(layer(x, weights=weights))
    assert_near(change.detach() / 1e-8, (gradient * nudge).sum(), 1e-4)


@each(lambda case: case.fused)
def test_with_a_total_weight_a_set_scores_as_many_copies_of_it_do(case, device):
    routing, (x,) = case.build(device, F64).routing.eval(), case.inputs(device, F64)
    votes = TiedVotes(CHILD_DIM, PARENTS, DIM, shared=case.votes == "shared")
    layer, mask = CapsuleLayer(votes, routing, device=device, dtype=F64), ragged_mask(x)
    routing.total_weight = None
    usual = layer(x)
    routing.total_weight = CHILDREN
    assert_near(layer(x.repeat(1, 40, 1)), usual)
    assert_near(layer(x.repeat(1, 40, 1), mask.repeat(1, 40)), layer(x, mask))
    assert_near(layer(x, weights=mask / 1000), layer(x, mask))


@each(lambda case: case.first)
def test_nothing_waits_for_the_device(case):
    layer, (x,) = case.build("meta"), case.inputs("meta")
    weights, present = torch.rand(BATCH, CHILDREN, device="meta"), ragged_parents().to("meta")
    with StayOnDevice("meta"):
        assert all(out.is_meta for out in outputs(weighted_step(layer, x, weights, parent_mask=present)))


@pytest.mark.slow
@each(lambda case: case.first and case.name.count("-") == 2 and case.cls is not somcaps.VMFRouting)
def test_compiles_whole_and_shows_a_negative_weight_as_nan(case, device):
    layer, (x,) = shortened(case.build(device)), case.inputs(device)
    eager, compiled = copy.deepcopy(layer), torch.compile(layer, backend="eager", fullgraph=True)
    keywords = {"weights": torch.rand_like(x[:, :, 0]), "parent_mask": ragged_parents().to(device)}
    try:
        assert_near(step(layer, (x,), compiled, **keywords), step(eager, (x,), **keywords), 1e-4)
        keywords["weights"][3, 0] = -1
        assert step(layer, (x,), compiled, **keywords)["outputs"][0].isnan().any(1).nonzero().tolist() == [
            [3]
        ]
    finally:
        torch.compiler.reset()


@each(lambda case: case.name.startswith("SOMRouting-reduced"))
def test_bad_arguments_are_named_and_change_nothing(case):
    layer, (x,) = case.build("cpu"), case.inputs("cpu")
    before, ones = copy.deepcopy(dict(layer.named_buffers())), torch.ones(BATCH, CHILDREN)
    for error, message, keywords in [
        (ValueError, "weights must be at least 0, got -1", {"weights": -ones}),
        (ValueError, r"weights must have shape \(7, 5\), got \(5,\)", {"weights": ones[0]}),
        (TypeError, "weights must be a tensor, got list", {"weights": ones.tolist()}),
        (ValueError, r"parent_mask must have shape \(7, 4\), got \(7, 5\)", {"parent_mask": ones.bool()}),
        (TypeError, "parent_mask must be a bool tensor", {"parent_mask": ones[:, :PARENTS]}),
    ]:
        with pytest.raises(error, match=message):
            layer(x, **keywords)
    with pytest.raises(ValueError, match="total_weight must be above 0, got 0"):
        layer.routing.total_weight = 0
    assert_same(dict(layer.named_buffers()), before)


@pytest.mark.skipif(library.current is None, reason="the C++ kernels are not built")
@each(lambda case: case.first and case.name.count("-") == 2 and case.cls is not somcaps.EMRouting)
def test_weights_keep_the_compiled_kernels(case):
    layer, (x,) = case.build("cpu"), case.inputs("cpu")
    present = {} if case.cls is somcaps.SOMRouting else {"parent_mask": ragged_parents()}
    found = somcaps.explain(layer, x, weights=torch.rand(BATCH, CHILDREN), **present)
    assert found.backends <= somcaps.explain(layer, x).backends | {"cpp"}
