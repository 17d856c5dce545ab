"""Starting a model's maps from a batch, and reviving idle nodes. test_sync.py has them in two processes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from benchmarks._measure import peak_mb
from somcaps import CapsuleLayer, PerSampleSOMRouting, ReducedVotes, SharedVotes, SOMRouting, TiedVotes, maps
from somcaps.maps import revive_maps, start_maps
from tests.contract.support import assert_near, assert_same, state

EUCLIDEAN = {"metric": "euclidean"}
VOTES = {
    "reduced": lambda: ReducedVotes(4, 3, 6, 5),
    "shared": lambda: SharedVotes(4, 3, 2, 5),
    "tied": lambda: TiedVotes(3, 6, 5, num_types=2),
    "tied, shared": lambda: TiedVotes(3, 6, 5, num_types=2, shared=True),
}


def used(som, votes):
    return som.assignments(votes).argmax(-1).unique().numel()


def gaps(nodes, votes):
    """Return each node's distance from the nearest of its votes ``(B, N, J or 1, D)``."""
    return (votes - nodes).norm(dim=-1).flatten(0, 1).amin(0)


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
@pytest.mark.parametrize("lattice", [None, (3, 3)])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_started_map_of_raw_iris_keeps_using_its_nodes(metric, lattice, seed):
    x = torch.tensor(pytest.importorskip("sklearn.datasets").load_iris().data).float()[:, None, None]
    torch.manual_seed(seed)
    options = {"parent_norm": "unit"} if metric == "dot" else {}
    options |= {} if lattice is None else {"lattice": lattice, "radius": 0.4}
    som = SOMRouting(9, 4, metric=metric, **options)
    assert used(som, x) <= 2
    start_maps(som, x, seed=seed)
    for _ in range(200):
        som(x[torch.randint(150, (30,))])
    assert used(som, x) >= 7


@pytest.mark.parametrize("kind", VOTES)
@pytest.mark.parametrize("router", [SOMRouting, PerSampleSOMRouting])
@pytest.mark.parametrize("norm", [None, "tanh"])
def test_each_node_is_one_of_its_present_votes_on_every_path(kind, router, norm):
    layer = CapsuleLayer(VOTES[kind](), router(6, 5, vote_norm=norm, **EUCLIDEAN), dtype=torch.float64)
    formed, x = copy.deepcopy(layer), torch.randn(9, 4, 3, dtype=torch.float64)
    formed.backend = "reference"
    mask, weights = torch.ones(9, 4, dtype=torch.bool), torch.ones(9, 4, dtype=torch.float64)
    mask[:3], x[:3], weights[3:6] = False, torch.nan, 0
    for each in (layer, formed):
        assert start_maps(each, x, mask, weights=weights) == ["routing"]
    votes = layer.votes(x[6:]).detach()
    votes = votes if norm is None else normalize(votes, dim=-1) * votes.norm(dim=-1, keepdim=True).tanh()
    assert gaps(layer.routing.parents, votes).max() < 1e-9
    assert len(layer.routing.parents.unique(dim=0)) == 6
    assert_near(layer.routing.parents, formed.routing.parents)


def test_each_cluster_gets_a_node_however_small_it_is():
    centres = 100 * torch.randn(5, 3)
    votes = (centres[[0] * 996 + [1, 2, 3, 4]] + 0.01 * torch.randn(1000, 3))[:, None, None]
    som = SOMRouting(5, 3, **EUCLIDEAN)
    start_maps(som, votes)
    assert torch.cdist(centres, som.parents).amin(1).max() < 0.1


def test_a_lattice_starts_in_order():
    points = 50 + torch.rand(2000, 3) * torch.tensor([1, 3, 0.01])
    som = SOMRouting(24, 3, lattice=(4, 6), **EUCLIDEAN)
    start_maps(som, points[:, None, None])
    assert maps.topographic_error(som, points) == 0
    assert maps.hit_map(som, points).min() > 0


def test_a_node_that_is_absent_everywhere_stays():
    som, votes = SOMRouting(3, 2, **EUCLIDEAN), 9 + torch.rand(20, 4, 1, 2)
    before = som.parents.clone()
    start_maps(som, votes, parent_mask=torch.tensor([True, False, True]).expand(20, 3))
    assert (som.parents == before).all(1).tolist() == [False, True, False]


def stack():
    return nn.Sequential(
        nn.BatchNorm1d(4),
        nn.Dropout(0.1),
        CapsuleLayer(ReducedVotes(4, 3, 6, 5), PerSampleSOMRouting(6, 5, **EUCLIDEAN)),
        CapsuleLayer(SharedVotes(6, 5, 1, 2), SOMRouting(3, 2, **EUCLIDEAN)),
    )


def test_only_the_maps_change_and_a_layer_sees_the_started_ones_before_it():
    model, x = stack(), torch.randn(30, 4, 3)
    before, random = state(model), torch.get_rng_state()
    assert start_maps(model, x) == ["2.routing", "3.routing"]
    assert_same(torch.get_rng_state(), random)
    changed = [name for name, value in state(model).items() if not torch.equal(value, before[name])]
    assert changed == ["2.routing.parents", "3.routing.parents"]
    assert not model[3].routing.frozen
    assert "route" not in vars(model[3].routing)
    assert gaps(model[3].routing.parents, model[3].votes(model[:3](x).capsules)).max() < 1e-5


def test_the_seed_decides_and_only_and_frozen_keep_maps_out():
    first, x = stack().eval(), torch.randn(30, 4, 3)
    same, other, part, frozen = (copy.deepcopy(first) for _ in range(4))
    frozen[3].routing.frozen = True
    assert start_maps(part, x, only=part[3]) == ["3.routing"]
    assert_same(state(part[2]), state(first[2]))
    assert start_maps(frozen, x) == ["2.routing"]
    assert_same(state(frozen[3]), state(first[3]))
    start_maps(first, x), start_maps(same, x), start_maps(other, x, seed=1)
    assert_same(state(first), state(same))
    assert not torch.equal(first[2].routing.parents, other[2].routing.parents)


def test_an_error_later_in_the_model_changes_nothing():
    model = nn.Sequential(*stack(), nn.Linear(1, 1))
    before = state(model)
    with pytest.raises(TypeError, match="linear"):
        start_maps(model, torch.randn(30, 4, 3))
    assert_same(state(model), before)


@pytest.mark.slow
def test_a_compiled_model_uses_its_new_map():
    layer, x = stack()[3].eval(), 5 + torch.randn(30, 6, 5)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    before = compiled(x).scores
    start_maps(compiled, x)
    assert_near(compiled(x).scores, layer(x).scores, 1e-5)
    assert not torch.allclose(compiled(x).scores, before)


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_idle_nodes_win_votes_once_revived_and_the_others_stay(metric):
    som, votes = SOMRouting(8, 3, metric=metric), 5 + torch.randn(400, 1, 1, 3)
    som(votes)
    idle, before = som.idle_parents(), som.parents.clone()
    assert len(idle) >= 4
    assert_same(revive_maps(som, votes), {"": idle})
    assert_same((som.parents != before).any(1).nonzero()[:, 0], idle)
    assert som.assignments(votes).sum((0, 1))[idle].min() > 0
    assert not som.win_counts.any()
    assert revive_maps(som, votes)[""].tolist() == []


def test_share_revives_nodes_that_win_little():
    som, votes = SOMRouting(4, 2, **EUCLIDEAN), torch.randn(50, 1, 1, 2)
    for share, expected in [(0, [3]), (0.09, [3]), (0.1, [1, 3])]:
        som.win_counts += torch.tensor([20, 1, 19, 0])
        assert revive_maps(som, votes, share=share)[""].tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_on_a_lattice_a_node_is_revived_near_its_neighbours(seed):
    som, votes = SOMRouting(12, 1, lattice=(1, 12), **EUCLIDEAN), 12 * torch.rand(600, 1, 1, 1)
    som.parents.copy_(torch.arange(12.0)[:, None] + 0.5)
    som.parents[3], som.lr = 1000, 0
    som(votes)
    assert revive_maps(som, votes, seed=seed)[""].tolist() == [3]
    assert 2 <= som.parents[3] <= 5


def test_with_too_few_distinct_votes_some_nodes_stay_idle():
    som, votes = SOMRouting(5, 2, **EUCLIDEAN), torch.tensor([[7.0, 7], [8, 9]]).repeat(9, 1)[:, None, None]
    som.win_counts[0] = 1
    assert revive_maps(som, votes)[""].tolist() == [1, 2]


@pytest.mark.parametrize("call", [start_maps, revive_maps])
@pytest.mark.parametrize(
    ("votes", "options", "error", "message"),
    [
        (torch.tensor([1, torch.nan]).expand(3, 1, 1, 2), {}, ValueError, "must be finite"),
        (torch.ones(0, 1, 1, 2), {}, ValueError, "some votes, got none"),
        (torch.ones(3, 1, 1, 2), {"mask": torch.zeros(3, 1).bool()}, ValueError, "some votes, got none"),
        (torch.ones(3, 2), {}, ValueError, "votes must have shape"),
        (torch.ones(3, 1, 1, 2), {"seed": -1}, ValueError, "seed must be at least 0"),
        (torch.ones(3, 1, 1, 2), {"only": nn.ReLU()}, ValueError, "only must be a module of the model"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, votes, options, error, message):
    som = SOMRouting(4, 2)
    som.win_counts[0] = 5
    before = state(som)
    with pytest.raises(error, match=message):
        call(som, votes, **options)
    assert_same(state(som), before)


def test_a_model_without_a_suitable_router_is_refused():
    votes = torch.ones(3, 1, 1, 2)
    with pytest.raises(ValueError, match="model must hold a SOMRouting or PerSampleSOMRouting"):
        start_maps(nn.ReLU(), votes)
    with pytest.raises(ValueError, match="which counts its wins"):
        revive_maps(PerSampleSOMRouting(4, 2), votes)
    with pytest.raises(ValueError, match="only frozen ones"):
        start_maps(SOMRouting(4, 2, frozen=True), votes)
    with pytest.raises(ValueError, match="share must be below 1"):
        revive_maps(SOMRouting(4, 2), votes, share=1)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_memory_does_not_grow_with_the_square_of_the_nodes(masked):
    som, votes = SOMRouting(3600, 2, metric="euclidean", lattice=(60, 60)), torch.randn(4, 25, 1, 2)
    options = {"parent_mask": torch.rand(4, 3600) < 0.9} if masked else {}
    # A flag for each node and each of 28,800 drawn votes would take 104 MB.
    assert peak_mb(lambda: start_maps(som, votes, **options), votes.device) < 30
