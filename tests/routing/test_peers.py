"""Sum, k-means, EM, self-attention and inverted dot-product routing against their literal references."""

import pytest
import torch
from torch.testing import assert_close

from somcaps import (
    CapsuleLayer,
    EMRouting,
    InvertedDotRouting,
    KMeansRouting,
    ReducedVotes,
    SelfAttentionRouting,
    SharedVotes,
    SumRouting,
    VMFRouting,
)
from somcaps.functional import margin_loss, squash
from tests.references import attention, em, inverted_dot, kmeans
from tests.references import sum as plain_sum

F64 = torch.float64
PEERS = [SumRouting, KMeansRouting, EMRouting, SelfAttentionRouting]


def literal(router, options, votes, present):
    if isinstance(router, SelfAttentionRouting):
        return attention.route(votes, None if router.prior is None else router.prior[present])
    if isinstance(router, InvertedDotRouting):
        return inverted_dot.route(votes, router.weight, router.bias, **options)
    if isinstance(router, EMRouting):
        return em.route(votes, router.beta_a, router.beta_u, **options)
    return (kmeans if isinstance(router, KMeansRouting) else plain_sum).route(votes, **options)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("child_dim", "dim", "masked"), [(2, 4, False), (2, 4, True), (4, 2, True)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in PEERS],
        (KMeansRouting, {"iterations": 1}),
        (KMeansRouting, {"iterations": 2, "similarity": "dot"}),
        *[(InvertedDotRouting, {"iterations": count}) for count in (1, 3)],
        (EMRouting, {"iterations": 1}),
        (EMRouting, {"iterations": 2, "inverse_temperature": 0.4, "min_variance": 0.05}),
        (EMRouting, {"tempered": False}),
        (SelfAttentionRouting, {"num_votes": 5}),
    ],
)
def test_values_gradients_and_assignments_equal_the_reference(kind, options, child_dim, dim, masked, fused):
    router = kind(3, dim, **options)
    layer = CapsuleLayer(ReducedVotes(5, child_dim, 3, dim), router, fused=fused, dtype=F64)
    for parameter in router.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x = (3 * torch.randn(2, 5, child_dim, dtype=F64)).requires_grad_()
    mask = torch.tensor([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]]).bool() if masked else None

    samples, assignments = [], layer.assignments(x, mask)
    for b, children in enumerate(x):
        present = [i for i in range(5) if mask is None or mask[b, i]]
        votes = torch.stack([layer.votes.weight[:, :, i] @ children[i] for i in present])
        *routed, couplings = literal(router, options, votes, present)
        samples.append(routed)
        assert_close(assignments[b, present], couplings)
    expected, found = [torch.stack(part) for part in zip(*samples, strict=True)], list(layer(x, mask))
    assert_close(found, expected)
    inputs, seeds = [x, *layer.parameters()], [torch.randn_like(out) for out in found]
    assert_close(torch.autograd.grad(found, inputs, seeds), torch.autograd.grad(expected, inputs, seeds))


@pytest.mark.parametrize("backend", ["auto", "torch", "reference"])
@pytest.mark.parametrize("router", [KMeansRouting(3, 2, similarity="dot"), VMFRouting(3, 2, iterations=4)])
def test_a_parent_whose_couplings_all_underflow_keeps_its_direction(router, backend):
    # At first the last parent loses both votes by hundreds. The direction of its likelier vote then wins it.
    votes = torch.tensor([[[500.0, 0], [0, 100], [600, 0]], [[100, 0], [0, 900], [-600, 300]]])
    layer = CapsuleLayer(ReducedVotes(2, 1, 3, 2), router, backend=backend)
    layer.votes.weight.data = votes.permute(1, 2, 0).unsqueeze(-1)
    x = torch.ones(1, 2, 1)
    assert_close(layer.assignments(x)[0], torch.tensor([[0.0, 0, 1], [0, 1, 0]]))
    assert layer(x).scores[0, 2] > 0.99


@pytest.mark.parametrize("kind", PEERS)
def test_defaults_learn(kind):
    prototypes, labels = torch.randn(4, 12, 4), torch.arange(128) % 4
    x = squash(prototypes[labels] + 0.7 * torch.randn(128, 12, 4))
    layer = CapsuleLayer(ReducedVotes(12, 4, 4, 8), kind(4, 8))
    optimiser = torch.optim.Adam(layer.parameters(), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        margin_loss(layer(x[:64]), labels[:64]).backward()
        optimiser.step()
    assert (layer(x[64:]).scores.argmax(1) == labels[64:]).float().mean() > 0.95


@pytest.mark.parametrize("kind", PEERS)
def test_shared_votes_are_refused_when_the_layer_is_built(kind):
    with pytest.raises(ValueError, match="shared votes"):
        CapsuleLayer(SharedVotes(5, 3, 2, 4), kind(3, 4))


@pytest.mark.parametrize("kind", PEERS)
def test_the_parent_whose_votes_agree_scores_highest(kind):
    votes = torch.nn.functional.normalize(torch.randn(1, 20, 3, 8), dim=-1) / 4
    votes[:, :, 1] = votes[0, 0, 1].clone()
    assert kind(3, 8)(votes).scores.argmax() == 1


@pytest.mark.parametrize("kind", PEERS)
def test_a_nan_shows_in_its_own_sample_only(kind):
    votes = torch.randn(2, 5, 3, 4)
    votes[0, 1, 2, 3] = torch.nan
    assert kind(3, 4)(votes).scores.isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize("scale", [1e-20, 1e-3, 1e20])
def test_em_ignores_the_scale_and_the_number_of_votes(scale):
    router, votes = EMRouting(3, 4), torch.randn(2, 5, 3, 4)
    scaled = (scale * votes).requires_grad_()
    routed = router(torch.cat([scaled, scaled, 0 * votes], 1))
    assert_close(routed, router(votes))
    assert torch.autograd.grad(routed.scores.sum(), scaled)[0].isfinite().all()


def test_em_survives_identical_votes_and_a_parent_that_wins_nothing():
    router, votes = EMRouting(3, 4, min_variance=1e-9), torch.ones(1, 5, 3, 4, requires_grad=True)
    router.beta_a.data[0] = -1e4
    assert not router.assignments(votes)[:, :, 0].any()
    scores, capsules = router(votes)
    gradients = torch.autograd.grad(scores.sum() + capsules.sum(), [votes, *router.parameters()])
    assert all(x.isfinite().all() for x in (scores, capsules, *gradients))


def test_the_attention_prior_is_reset_and_fixes_the_number_of_votes():
    router = SelfAttentionRouting(3, 4, num_votes=5, device="meta", dtype=F64).to_empty(device="cpu")
    router.prior.data.fill_(torch.nan)
    router.reset_parameters()
    assert_close(router.prior.data, torch.zeros(5, 3, dtype=F64))
    with pytest.raises(ValueError, match=r"num_votes=5.*got 1"):
        router(torch.randn(2, 1, 3, 4))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (KMeansRouting, "iterations", 0),
        (KMeansRouting, "similarity", None),
        (EMRouting, "iterations", 0),
        (EMRouting, "inverse_temperature", 0),
        (EMRouting, "min_variance", 0),
        (SelfAttentionRouting, "num_votes", 0),
    ],
)
def test_bad_options_are_named(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* got {value}"):
        kind(3, 4, **{name: value})
