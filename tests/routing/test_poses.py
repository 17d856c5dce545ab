"""`SOMRouting`'s capsules, and the options that it chooses for itself."""

import copy

import pytest
import torch
from torch import nn

import somcaps as sc
from somcaps.functional import normalize
from tests.contract.support import assert_near, assert_same, gradients, loss_of, ragged_mask, step
from tests.ops.draws import wide
from tests.references.som import poses

VOTES = {
    "reduced": lambda: sc.ReducedVotes(6, 3, 4, 5),
    "shared": lambda: sc.SharedVotes(6, 3, 2, 5),
    "tied": lambda: sc.TiedVotes(3, 4, 5, num_types=2),
    "tied and shared": lambda: sc.TiedVotes(3, 4, 5, shared=True),
}


@pytest.mark.parametrize("kind", VOTES)
@pytest.mark.parametrize(
    "options", [{}, {"parent_norm": None, "reduction": "mean", "vote_norm": "tanh"}], ids=str
)
@pytest.mark.parametrize("weighted", [False, True])
def test_every_path_gives_the_thesis_scores_and_the_poses_of_the_loops(kind, options, weighted):
    layer = sc.CapsuleLayer(VOTES[kind](), sc.SOMRouting(4, 5, **options), dtype=torch.float64)
    x, weights = (torch.randn(3, 6, 3).double().requires_grad_(), torch.rand(3, 6).double().requires_grad_())
    mask = ragged_mask(x)

    def call(layer):
        return lambda x, weights: layer(x, mask, weights=weights) if weighted else layer(x)

    plain = copy.deepcopy(layer)
    plain.routing.capsules = "map"
    scores, votes = call(plain)(x, weights).scores, plain.votes(x)
    votes = normalize(votes, "tanh") if options else votes
    counts = (weights * mask if weighted else torch.ones_like(weights)).repeat_interleave(
        votes.shape[1] // 6, 1
    )
    expected = [scores, poses(votes, plain.routing.parents, counts)]
    expected = [out.detach() for out in expected], gradients(loss_of(expected), plain, (x, weights))

    for backend, dtype in [("reference", torch.float64), ("torch", torch.float64), ("auto", torch.float32)]:
        twin = copy.deepcopy(layer).to(dtype)
        twin.backend = backend
        found = step(twin, (x.to(dtype), weights.to(dtype)), call(twin))
        tolerance = 1e-9 if dtype == torch.float64 else 3e-4
        assert_near((wide(found["outputs"]), wide(found["gradients"])), expected, tolerance)
        assert_near(twin.routing.parents.double(), plain.routing.parents, tolerance)


def test_the_longest_capsule_has_the_best_score_and_a_score_of_zero_rests_at_a_tenth():
    router = sc.SOMRouting(7, 5)
    scores, capsules = router(0.3 * torch.randn(20, 9, 7, 5))
    assert torch.equal(capsules.norm(dim=-1).argmax(1), scores.argmax(1))
    found = step(router.eval(), (torch.zeros(2, 9, 7, 5),))
    assert_near(found["outputs"][1], 0.1 * router.parents.expand(2, -1, -1), 1e-6)
    assert found["gradients"][0].isfinite().all()


@pytest.mark.parametrize("size", [1e-30, 1e20])
def test_tiny_and_huge_votes_give_finite_poses_and_gradients(size):
    found = step(sc.SOMRouting(3, 4).eval(), (size * torch.randn(2, 9, 3, 4),))
    assert all(x.isfinite().all() for x in (*found["outputs"], *found["gradients"]))
    assert found["outputs"][1].norm(dim=-1).max() < 1.001


def chosen(router):
    return router.parent_norm, router.reduction, router.capsules


def test_options_that_are_left_out_follow_the_metric():
    assert chosen(sc.SOMRouting(4, 5)) == ("unit", "sum", "pose")
    assert chosen(sc.SOMRouting.thesis(4, 5)) == (None, "mean", "map")
    router = sc.SOMRouting(4, 5, metric="euclidean", reduction="sum")
    assert chosen(router) == (None, "sum", "map")
    router.metric = "dot"
    assert chosen(router) == ("unit", "sum", "pose")
    assert router.sync


def test_poses_by_distance_are_refused():
    with pytest.raises(ValueError, match="capsules='pose' needs metric='dot'"):
        sc.SOMRouting(4, 5, metric="euclidean", capsules="pose")
    router = sc.SOMRouting(4, 5, capsules="pose")
    with pytest.raises(ValueError, match="capsules='pose' needs metric='dot'"):
        router.metric = "euclidean"
    assert (router.metric, chosen(router)) == ("dot", ("unit", "sum", "pose"))


def test_options_that_are_left_out_follow_a_state_dict_and_the_others_stay():
    thesis, votes = sc.SOMRouting.thesis(4, 5), torch.randn(2, 6, 4, 5)
    router, own = sc.SOMRouting(4, 5), sc.SOMRouting(4, 5, reduction="sum")
    fresh = router.state_dict()
    router.load_state_dict(thesis.state_dict()), own.load_state_dict(thesis.state_dict())
    assert_same(router(votes), thesis(votes))
    assert chosen(own) == (None, "sum", "map")
    router.load_state_dict(fresh)
    assert chosen(router) == ("unit", "sum", "pose")


@pytest.mark.parametrize("votes", ["reduced", "shared", "own", "stacked"])
def test_with_no_options_it_learns_classes_by_length_under_the_margin_loss(votes):
    labels = torch.arange(256) % 4
    x = sc.squash(torch.randn(4, 6, 3)[labels] + 0.5 * torch.randn(256, 6, 3))
    first = (
        sc.CapsuleLayer(sc.ReducedVotes(6, 3, 6, 3), sc.SOMRouting(6, 3))
        if votes == "stacked"
        else nn.Identity()
    )
    last = VOTES["shared" if votes == "shared" else "reduced"](), sc.SOMRouting(4, 5)
    net = nn.Sequential(first, *last) if votes == "own" else nn.Sequential(first, sc.CapsuleLayer(*last))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        sc.MarginLoss()(net(x[:192]).capsules.norm(dim=-1), labels[:192]).backward()
        optimizer.step()
    assert (net.eval()(x[192:]).capsules.norm(dim=-1).argmax(1) == labels[192:]).float().mean() > 0.85
