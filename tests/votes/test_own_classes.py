"""What users write: a `Votes` for the released interface, and a router that iterates or takes distances."""

from functools import partial

import pytest
import torch
from torch import nn

import somcaps as sc
from somcaps.functional import length, normalize
from somcaps.votes import SoftRule, StoredVotes
from tests.contract.support import assert_near, ragged_mask, step


class ReleasedVotes(sc.Votes):
    """The abstract methods of 0.1 and 0.2 with their arguments, and one that was optional."""

    def __init__(self, votes, mask):
        super().__init__(votes.shape, mask, votes)
        self.votes = votes

    def similarity(self, parents):
        return (self.votes * parents.unsqueeze(-3)).sum(-1)

    def _weighted_sum(self, weights):
        return (weights.unsqueeze(-1) * self.votes).sum(1)

    def sum(self):
        return self.votes.sum(1)

    def total_similarity(self, parents):
        return self.similarity(parents).sum(1)

    def normalized(self, norm):
        return ReleasedVotes(normalize(self.votes, norm), self.mask)

    def detach(self):
        return ReleasedVotes(self.votes.detach(), self.mask)

    def tensor(self):
        return self.votes


class ReleasedStoredVotes(StoredVotes):
    def similarity(self, parents):
        return super().similarity(parents)


class OwnVotes(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.inner = kind, sc.ReducedVotes(6, 3, 4, 5)

    def forward(self, children):
        return self.inner(children)

    def lazy_votes(self, children, mask=None):
        return self.kind(self.inner(children), mask)


ROUTERS = [
    sc.SOMRouting,
    partial(sc.SOMRouting, metric="euclidean", vote_norm="tanh", lattice=(2, 2)),
    sc.PerSampleSOMRouting,
    partial(sc.PerSampleSOMRouting, metric="euclidean"),
    partial(sc.PerSampleSOMRouting, rule="literal"),
    partial(sc.DynamicRouting, detach=True),
    *(sc.KMeansRouting, sc.VMFRouting, sc.EMRouting, sc.SumRouting, sc.SelfAttentionRouting),
]


@pytest.mark.parametrize("kind", [ReleasedVotes, ReleasedStoredVotes])
@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_votes_class_for_the_released_interface_serves_every_router(kind, router, weighted):
    layer, x = sc.CapsuleLayer(OwnVotes(kind), router(4, 5)).double(), torch.randn(3, 6, 3).double()
    keywords = {"mask": ragged_mask(x)}
    keywords |= {"weights": torch.rand(3, 6), "parent_mask": torch.rand(3, 4) < 0.7} if weighted else {}
    start = {name: value.clone() for name, value in layer.state_dict().items()}
    found, layer.fused = step(layer, (x,), **keywords), False
    layer.load_state_dict(start)
    assert_near(found, step(layer, (x,), **keywords))


class Iterating(sc.Router):
    takes_weights = True

    def __init__(self, rule):
        super().__init__(4, 5)
        self.rule, self.start = rule, nn.Parameter(torch.randn(4, 5))

    def route(self, votes):
        return votes.iterate(self.rule, self.start)


class Damped(SoftRule):
    def move(self, start, parents, won, mass):
        return (parents + won) / 2


def by_hand(votes, start, rule):
    parents = start
    for _ in range(rule.steps):
        apart = (votes - parents.unsqueeze(-3)).square().sum(-1) / -2
        couplings = (
            rule.sharpness * (apart if rule.metric != "dot" else (votes * parents.unsqueeze(-3)).sum(-1))
        ).softmax(2)
        won = (couplings.unsqueeze(-1) * votes).sum(1)
        if rule.metric != "dot":
            parents = (start + rule.rate * won) / (1 + rule.rate * couplings.sum(1).unsqueeze(-1))
        else:
            parents = (parents + won) / 2 if isinstance(rule, Damped) else start + rule.rate * won
    return sc.Routed(length(won), won)


@pytest.mark.parametrize("backend", ["auto", "torch", "reference"])
@pytest.mark.parametrize(
    "rule", [SoftRule(3, rate=0.5), SoftRule(3, rate=2, sharpness=3, metric="euclidean"), Damped(3)]
)
def test_a_router_of_ones_own_runs_a_whole_rule(rule, backend):
    layer, x = (
        sc.CapsuleLayer(sc.ReducedVotes(6, 3, 4, 5), Iterating(rule), backend=backend),
        torch.randn(3, 6, 3),
    )
    expected = step(layer, (x,), lambda x: by_hand(layer.votes(x), layer.routing.start, rule))
    assert_near(step(layer, (x,)), expected, 1e-4)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda votes: votes.iterate(SoftRule(0)), "steps must be at least 1, got 0"),
        (lambda votes: votes.iterate(SoftRule(2, "l2")), "norm must be one of .* got 'l2'"),
        (lambda votes: votes.iterate(3), "rule must be a SoftRule, got int"),
        (
            lambda votes: votes.iterate(SoftRule(2), torch.ones(4, 6)),
            r"parents must have shape \(4, 5\), got \(4, 6\)",
        ),
        (lambda votes: votes.similarity(torch.ones(4, 5), "cosine"), "metric must be one of .* got 'cosine'"),
        (lambda votes: votes.similarity(torch.ones(1, 5), "euclidean"), r"parents must have shape \(4, 5\)"),
        (lambda votes: votes.total_similarity(torch.ones(4, 5), "cosine"), "metric must be one of"),
        (
            lambda votes: votes.compete(torch.ones(4, 5), (1,), "hard", False, "cosine"),
            "metric must be one of",
        ),
    ],
)
@pytest.mark.parametrize("kind", ["reduced", "tied", "stored"])
def test_a_bad_rule_or_metric_is_named(ask, message, kind):
    layer, x = sc.TiedVotes(3, 4, 5) if kind == "tied" else sc.ReducedVotes(6, 3, 4, 5), torch.randn(2, 6, 3)
    with pytest.raises((TypeError, ValueError), match=message):
        ask(StoredVotes(layer(x)) if kind == "stored" else layer.lazy_votes(x))
