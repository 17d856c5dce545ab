"""What users write: a router that iterates or takes distances."""

import pytest
import torch
from torch import nn

import somcaps as sc
from somcaps.functional import length
from somcaps.votes import SoftRule, StoredVotes
from tests.contract.support import assert_near, step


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
