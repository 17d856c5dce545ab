"""The shared map loses nothing silently."""

import copy

import pytest
import torch
from torch.nn.utils.parametrize import register_parametrization

from somcaps import (
    CapsuleLayer,
    PerSampleSOMRouting,
    ReducedVotes,
    SharedVotes,
    SOMRouting,
    TiedVotes,
    squash,
)
from tests.contract.support import assert_near, assert_same, outputs

VOTES = {
    "reduced": lambda: ReducedVotes(40, 8, 5, 16),
    "shared": lambda: SharedVotes(40, 8, 2, 16),
    "tied": lambda: TiedVotes(8, 5, 16),
}
each_kind = pytest.mark.parametrize("votes", VOTES.values(), ids=VOTES)


def points():
    return (torch.rand(128, 2) * 2 - 1)[:, None, None]


def test_a_diverging_map_warns_is_counted_and_recovers():
    routing = SOMRouting.thesis(64, 2, lr=100.0)
    with pytest.warns(RuntimeWarning, match=r"diverges at lr=100.*parent_norm"):
        [routing(points()) for _ in range(300)]
    skipped = int(routing.skipped_updates)
    assert skipped > 0
    assert routing.parents.abs().max() <= 1000
    routing.lr = 2.0
    for _ in range(100):
        routing(points())
    assert routing.skipped_updates == skipped
    assert routing.parents.abs().max() < 2


@pytest.mark.filterwarnings("error")
@each_kind
@pytest.mark.parametrize("options", [{}, {"parent_norm": "unit"}, {"radical": True}, {"sync": True}], ids=str)
@pytest.mark.parametrize(("batch", "huge"), [(8, 1e10), (8, 1e30), (1, 1e15)])
def test_one_huge_value_leaves_the_map_alone(votes, options, batch, huge):
    layer, x = CapsuleLayer(votes(), SOMRouting.thesis(5, 16, **options)), squash(torch.randn(batch, 40, 8))
    before, x[0, 5, 2] = layer.routing.parents.clone(), huge
    assert layer(x).scores.isfinite().all()
    assert_same(layer.routing.parents, before)
    assert (layer.routing.skipped_updates, layer.routing.win_counts.sum()) == (1, 0)


@each_kind
@pytest.mark.parametrize(
    "options",
    [{}, {"parent_norm": "unit", "lr": 1e4}, {"parent_norm": "unit", "use_similarity": True}],
    ids=str,
)
def test_data_that_is_large_throughout_moves_the_map(votes, options):
    layer, x = CapsuleLayer(votes(), SOMRouting.thesis(5, 16, **options)), 1e7 * torch.randn(8, 40, 8)
    mask = torch.rand(8, 40) < 0.1
    for _ in range(10):
        layer(x, mask)
    assert layer.routing.skipped_updates == 0
    assert layer.routing.win_counts.sum() == 10 * mask.sum() * layer.votes(x).shape[1] / 40


def test_a_huge_value_that_only_an_early_iteration_meets_is_noticed():
    # The first step turns parent 0 away from the huge vote, so that the second looks ordinary.
    routing, votes = (
        SOMRouting.thesis(2, 2, iterations=2, thetas=(-1.0,), parent_norm="unit"),
        torch.rand(1, 50, 2, 2),
    )
    routing.parents.copy_(torch.eye(2))
    votes[0, 0, 0, 0] = 1e12
    routing(votes)
    assert_same(routing.parents, torch.eye(2))
    assert routing.skipped_updates == 1


def test_a_map_that_starts_far_beyond_its_votes_comes_back():
    routing = SOMRouting.thesis(1, 2, lr=0.5)
    routing.parents.fill_(1e6)
    for _ in range(30):
        routing(points())
    assert routing.skipped_updates == 0
    assert routing.parents.abs().max() < 1


def test_votes_whose_scores_would_overflow_are_skipped_even_if_all_are_huge():
    routing = SOMRouting.thesis(3, 4)
    assert routing(1e30 * torch.rand(2, 5, 3, 4)).scores.isfinite().all()
    assert routing.skipped_updates == 1


def test_a_compiled_router_skips_the_same_updates():
    eager = SOMRouting.thesis(3, 4)
    routing, votes = copy.deepcopy(eager), torch.randn(3, 2, 5, 3, 4)
    compiled, votes[1, 0, 0, :, 0] = torch.compile(routing, backend="eager", fullgraph=True), 1e12
    for each in votes:
        assert_near(outputs(compiled(each)), outputs(eager(each)), 1e-5)
    torch.compiler.reset()
    assert routing.skipped_updates == eager.skipped_updates == 1


class Halve(torch.nn.Module):
    def forward(self, parents):
        return parents / 2


def test_a_parametrized_map_refuses_to_move_and_serves_when_still():
    routing, votes = SOMRouting.thesis(3, 4), torch.randn(2, 5, 3, 4)
    whole = routing.eval()(votes).scores
    register_parametrization(routing.train(), "parents", Halve())
    with pytest.raises(RuntimeError, match=r"parametrized.*parent_norm"):
        routing(votes)
    assert not routing.win_counts.any()
    routing.frozen = True
    assert_near(routing(votes).scores, whole / 2, 1e-6)


@pytest.mark.parametrize("kind", [SOMRouting, PerSampleSOMRouting])
def test_a_parametrized_map_loads_as_it_was_saved(kind):
    saved, fresh = (register_parametrization(kind(3, 4), "parents", Halve()) for _ in range(2))
    fresh.load_state_dict(saved.state_dict())
    assert_same(fresh.parents, saved.parents)
