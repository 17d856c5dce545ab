"""Vote layers for any number of children, and grids of children."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import somcaps
from somcaps import CapsuleLayer, DynamicRouting, MatrixVotes, ReducedVotes, Routed, TiedVotes
from somcaps.ops import dispatch
from somcaps.votes.moments import TiedMoments, moments_of
from tests.contract.support import assert_near, assert_same, outputs, ragged_mask, step
from tests.references.voting import cast_matrix_votes, cast_tied_votes

F64 = torch.float64
ROUTERS = {
    "som": somcaps.SOMRouting,
    "som-norm": partial(somcaps.SOMRouting, vote_norm="squash", thetas=(1.0, 0.3)),
    "per-sample": somcaps.PerSampleSOMRouting,
    "per-sample-norm": partial(somcaps.PerSampleSOMRouting, vote_norm="tanh"),
    "literal": partial(somcaps.PerSampleSOMRouting, rule="literal", iterations=2),
    "dynamic": DynamicRouting,
    "detached": partial(DynamicRouting, detach=True),
    "sum": somcaps.SumRouting,
    "kmeans": somcaps.KMeansRouting,
    "vmf": somcaps.VMFRouting,
    "attention": somcaps.SelfAttentionRouting,
    "em": somcaps.EMRouting,
}
SHARING = [name for name, router in ROUTERS.items() if router(4, 6).takes_shared_votes]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("types", [1, 3])
def test_tied_votes_equal_the_reference(shared, types):
    layer, x = TiedVotes(5, 4, 7, num_types=types, shared=shared, dtype=F64), torch.randn(2, 6, 5, dtype=F64)
    assert layer(x).shape == (2, 6, 1 if shared else 4, 7)
    assert_near(step(layer, (x,)), step(layer, (x,), lambda x: cast_tied_votes(x, layer.weight)))


@pytest.mark.parametrize("coordinates", [False, True])
def test_matrix_votes_equal_the_reference(coordinates):
    layer, x = MatrixVotes(3, 5, coordinates=coordinates, dtype=F64), torch.randn(2, 2, 6, 3, 16, dtype=F64)
    assert layer.weight.numel() == 3 * 5 * 16
    expected = step(layer, (x,), lambda x: cast_matrix_votes(x, layer.weight, coordinates))
    assert_near(step(layer, (x,)), expected)


@pytest.mark.parametrize("router", [name for name in ROUTERS if name not in SHARING])
def test_shared_tied_votes_are_refused_by_a_rule_that_cannot_tell_the_parents_apart(router):
    with pytest.raises(ValueError, match="cannot tell"):
        CapsuleLayer(TiedVotes(5, 4, 6, shared=True), ROUTERS[router](4, 6))


@pytest.mark.parametrize(
    ("router", "shared"), [(name, False) for name in ROUTERS] + [(name, True) for name in SHARING]
)
@pytest.mark.parametrize(("types", "positions"), [(1, 40), (3, 40), (3, 2), (2, 0)])
def test_routing_tied_factors_equals_routing_the_votes(router, types, positions, shared, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 2000)
    routing = ROUTERS[router](4, 6)
    layer = CapsuleLayer(TiedVotes(5, 4, 6, num_types=types, shared=shared), routing, dtype=F64)
    literal, x = copy.deepcopy(layer), torch.randn(3, types * positions, 5, dtype=F64)
    literal.fused, mask = False, ragged_mask(x)
    assert_near(step(layer, (x,), mask=mask), step(literal, (x,), mask=mask), 1e-8)
    assert_near(layer.assignments(x, mask), literal.assignments(x, mask), 1e-8)


@pytest.mark.parametrize("backend", ["auto", "cpp", "torch", "reference"])
@pytest.mark.parametrize("rows", [1, 20])
def test_every_back_end_routes_matrix_votes_alike(backend, rows):
    if backend == "cpp" and somcaps.ops.library.current is None:
        pytest.skip("the C++ kernels are not built")
    layer = CapsuleLayer(MatrixVotes(3, 5, coordinates=True), DynamicRouting(5, 16), backend=backend)
    x = torch.randn(3, rows, 2, 3, 16) / 4
    literal, mask = CapsuleLayer(layer.votes, layer.routing, fused=False), ragged_mask(x.flatten(1, 3))
    assert_near(step(layer, (x,), mask=mask), step(literal, (x,), mask=mask), 2e-4)
    assert backend == "auto" or backend in somcaps.explain(layer, x).backends


@pytest.mark.parametrize("poses", [False, True])
@pytest.mark.parametrize("child_dim", [1, 3, 4])
@pytest.mark.parametrize(("dtype", "scale"), [(F64, 1), (torch.float32, 1e20), (torch.float32, 1e-20)])
def test_em_on_products_of_the_children_equals_em_on_the_votes(poses, child_dim, dtype, scale):
    votes = TiedVotes(child_dim, 5, 6, num_types=2)
    layer = CapsuleLayer(votes, somcaps.EMRouting(5, 6, poses=poses), dtype=dtype)
    x, weights = torch.randn(3, 200, child_dim, dtype=dtype), torch.rand(3, 200, dtype=dtype)
    assert isinstance(moments_of(votes.lazy_votes(x)), TiedMoments)
    keywords = {"mask": ragged_mask(x), "parent_mask": torch.rand(3, 5) < 0.7}

    def call(x, weights):
        scores, capsules = layer(scale * x, weights=weights, **keywords)
        return scores, capsules / scale if poses else capsules

    found, layer.fused = step(layer, (x, weights), call), False
    assert_near(found, step(layer, (x, weights), call), 1e-8 if dtype == F64 else 1e-3)


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.entries = max([self.entries, *[x.numel() for x in outputs(result)]])
        return result


@pytest.mark.parametrize("name", ROUTERS)
def test_tied_votes_are_never_held(name, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 2**14)
    layer, x = CapsuleLayer(TiedVotes(8, 20, 16), ROUTERS[name](20, 16)), torch.randn(16, 300, 8)
    with Largest() as largest:
        step(layer, (x,))
    assert largest.entries <= 16 * 300 * (48 if name == "em" else 20)  # EM holds 48 products of each child


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "votes", [partial(ReducedVotes, 30, 4, 3, 6), partial(TiedVotes, 4, 3, 6, num_types=2)]
)
def test_a_grid_is_flattened_by_position_then_type(votes, fused):
    layer, grid = CapsuleLayer(votes(), DynamicRouting(3, 6), fused=fused), torch.randn(7, 3, 5, 2, 4)
    assert_same(layer(Routed(grid.sum(-1), grid)), layer(grid.flatten(1, 3)))
    places = torch.rand(7, 3, 5) < 0.5
    whole = places.unsqueeze(-1).expand(-1, -1, -1, 2)
    grid[~places] = torch.nan
    for mask in (places, whole, whole.flatten(1)):
        assert_same(layer(grid, mask), layer(grid.flatten(1, 3), whole.flatten(1)))
    with pytest.raises(ValueError, match=r"mask must have shape \(7, 3, 5, 2\), got \(7, 5, 3\)"):
        layer(grid, places.mT)


def test_a_vote_module_of_your_own_gets_its_input_as_it_came():
    votes, routing = torch.randn(2, 5, 3, 6), DynamicRouting(3, 6)
    assert_same(CapsuleLayer(torch.nn.Identity(), routing)(votes), routing(votes))


def test_children_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="multiple of num_types=3, got 7"):
        TiedVotes(5, 4, 6, num_types=3)(torch.randn(2, 7, 5))
    with pytest.raises(ValueError, match=r"\(batch, size, 3, 5\), got \(2, 3, 4, 5\)"):
        CapsuleLayer(TiedVotes(5, 4, 6, num_types=3), DynamicRouting(4, 6))(torch.randn(2, 3, 4, 5))
    with pytest.raises(ValueError, match=r"\*grid.*coordinates=True, got \(2, 6, 16\)"):
        MatrixVotes(3, 4, coordinates=True)(torch.randn(2, 6, 16))
    with pytest.raises(ValueError, match="same num_parents and dim"):
        CapsuleLayer(MatrixVotes(3, 4), DynamicRouting(4, 8))
