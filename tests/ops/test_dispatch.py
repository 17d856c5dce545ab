"""Choosing a back end, forcing one, and asking why."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import somcaps as sc
from somcaps.ops import dispatch, library
from somcaps.votes import FactoredVotes
from tests.conftest import needs_cpp
from tests.contract.support import assert_near, assert_same, step


def layer(router=sc.PerSampleSOMRouting, child_dim=4, **options):
    return sc.CapsuleLayer(sc.ReducedVotes(9, child_dim, 3, 6), router(3, 6), **options)


def why_not(backend, model, *inputs):
    (choices,) = sc.explain(model, *inputs).layers.values()
    return choices[-1].passed_over[backend]


X = torch.linspace(-2, 2, 72).cos().view(2, 9, 4)


@needs_cpp
def test_the_report_names_each_layer_its_back_end_and_the_reasons():
    net = nn.Sequential(
        layer(), sc.CapsuleLayer(sc.ReducedVotes(3, 6, 2, 5), sc.DynamicRouting(2, 5), fused=False)
    )
    lines = str(sc.explain(net, X)).splitlines()
    assert lines[:2] == ["0", f"  iterate: cpp ({library.current.instruction_set})"]
    assert lines[2] == "    not triton: the tensors are on cpu, not on a CUDA device"
    assert lines[3:5] == ["1", "  routing: reference"]
    assert lines[5:] == ["    not triton or cpp or torch: fused=False materialises the votes"]


def test_asking_changes_nothing():
    net = nn.Sequential(nn.Dropout(), layer(sc.SOMRouting))
    before = copy.deepcopy(dict(net.named_buffers())), torch.get_rng_state()
    assert sc.explain(net, X).layers.keys() == {"1"}
    assert_same((dict(net.named_buffers()), torch.get_rng_state()), before)
    assert not net[1]._forward_hooks


def test_without_the_kernels_pytorch_runs_and_says_why(monkeypatch):
    model = layer()
    expected = step(model, (X,))
    monkeypatch.setattr(library, "current", None)
    monkeypatch.setattr(library, "missing", "they were not built")
    assert sc.explain(model, X).backends == {"torch"}
    assert why_not("cpp", model, X) == "they were not built"
    assert_near(step(model, (X,)), expected, 1e-5)
    with pytest.raises(RuntimeError, match=r"'cpp' was asked for.*they were not built"):
        layer(backend="cpp")(X)


def test_the_environment_decides_where_the_layer_does_not(monkeypatch):
    monkeypatch.setenv("SOMCAPS_BACKEND", "reference")
    assert sc.explain(layer(), X).backends == {"reference"}
    assert sc.explain(layer(backend="torch"), X).backends == {"torch"}
    monkeypatch.setenv("SOMCAPS_BACKEND", "c++")
    with pytest.raises(ValueError, match=r"SOMCAPS_BACKEND must be.*'cpp'.*got 'c\+\+'"):
        layer()(X)


def test_an_unknown_back_end_is_refused_whenever_it_is_set():
    with pytest.raises(ValueError, match=r"backend must be.*got 'cuda'"):
        layer(backend="cuda")
    model = layer()
    with pytest.raises(ValueError, match="backend must be"):
        model.backend = None
    assert model.backend == "auto"


def hooked(model):
    model.votes.register_forward_hook(lambda *_: None)
    return model(X)


def unfused(model):
    model.fused = False
    return model(X)


def dual(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(X, X)).scores)


@needs_cpp
@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda model: model.double()(X.double()), "float64"),
        (lambda model: model.to("meta")(X.to("meta")).scores.shape, "on meta"),
        (lambda model: torch.vmap(lambda x: model(x).scores)(X[None]), "torch.func"),
        (dual, "forward-mode"),
        (hooked, "hook"),
        (unfused, "fused=False"),
    ],
)
def test_what_the_kernels_cannot_serve_goes_to_pytorch_unless_they_are_forced(run, reason):
    model = layer()
    assert_near(run(copy.deepcopy(model)), run(forced(model, "reference")), 1e-5)
    with pytest.raises(RuntimeError, match=f"'cpp' was asked for.*{reason}"):
        run(forced(model, "cpp"))


def forced(model, backend):
    twin = copy.deepcopy(model)
    twin.backend = backend
    return twin


def test_a_refusal_leaves_the_map_alone():
    model = layer(sc.SOMRouting, backend="cpp").double()
    before = copy.deepcopy(dict(model.named_buffers()))
    with pytest.raises(RuntimeError, match="'cpp' was asked for"):
        model(X.double())
    assert_same(dict(model.named_buffers()), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "router", [sc.KMeansRouting, sc.PerSampleSOMRouting, sc.DynamicRouting, sc.VMFRouting]
)
def test_wide_children_are_multiplied_once(router, dtype):
    model, x = layer(router, 128, dtype=dtype), torch.randn(2, 9, 128, dtype=dtype)
    assert "size 128" in why_not("torch", model, x)
    assert sc.explain(model, x).backends == {"reference"}
    assert "reference" not in sc.explain(layer(sc.SumRouting, 128, dtype=dtype), x).backends


def test_pytorch_forms_the_votes_of_a_small_batch(monkeypatch):
    monkeypatch.undo()
    model = layer(dtype=torch.float64)
    assert "so small" in why_not("torch", model, X.double())
    assert sc.explain(model, X.double().repeat(8, 1, 1)).backends == {"torch"}


def test_a_gpu_takes_the_usual_layer_in_one_block():
    blocks = {kind: len(dispatch.cut(1152, 128 * 10 * 8, torch.device(kind))) for kind in ("cuda", "cpu")}
    assert blocks["cuda"] == 1 < blocks["cpu"]


class LowRankVotes(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.randn(3, 6, 2)), nn.Parameter(torch.randn(2, 9, 4) / 4)

    def lazy_votes(self, children, mask=None):
        return FactoredVotes(children, torch.einsum("jdr,rie->jdie", self.left, self.right), False, mask)

    def forward(self, children):
        return torch.einsum("jdr,rie,bie->bijd", self.left, self.right, children)


class Doubled(LowRankVotes):
    def forward(self, children):
        return 2 * super().forward(children)


@needs_cpp
@pytest.mark.parametrize(("kind", "backend"), [(LowRankVotes, "cpp"), (Doubled, "reference")])
def test_a_users_vote_layer_gets_the_kernels_if_its_lazy_votes_match_its_forward(kind, backend):
    model, mask = sc.CapsuleLayer(kind(), sc.DynamicRouting(3, 6)), torch.rand(2, 9) < 0.7
    assert sc.explain(model, X, mask).backends == {backend}
    found = step(model, (X,), mask=mask)
    model.fused = False
    assert_near(found, step(model, (X,), mask=mask), 1e-4)
