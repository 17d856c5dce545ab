import pytest
import torch

import somcaps
from somcaps import CapsuleLayer, ReducedVotes, Routed, Router


@pytest.mark.parametrize("kind", [somcaps.SOMRouting, somcaps.PerSampleSOMRouting])
def test_one_column_of_reduced_votes_is_shared_on_both_paths(kind):
    votes, router, children = ReducedVotes(5, 3, 1, 4), kind(3, 4).eval(), torch.randn(2, 5, 3)
    torch.testing.assert_close(CapsuleLayer(votes, router)(children), router(votes(children)))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (somcaps.SOMRouting, "frozen", "False"),
        (somcaps.SOMRouting, "sync", "no"),
        (somcaps.PerSampleSOMRouting, "sharpness", -1),
        (somcaps.DynamicRouting, "iterations", 0),
        (somcaps.KMeansRouting, "similarity", "euclidean"),
        (somcaps.EMRouting, "min_variance", 0),
        (somcaps.VMFRouting, "kappa", -1),
    ],
)
def test_a_bad_value_assigned_to_an_option_is_refused(kind, name, value):
    router = kind(3, 4)
    before = getattr(router, name)
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        setattr(router, name, value)
    assert getattr(router, name) == before


@pytest.mark.parametrize(
    ("route", "message"),
    [
        (lambda votes: (votes.sum()[..., 0], votes.sum()), "must return Routed.scores, capsules., got tuple"),
        (
            lambda votes: Routed(votes.sum(), votes.sum()[..., 0]),
            r"scores of Own.route must have shape \(2, 3\)",
        ),
        (lambda votes: votes.weighted_sum(torch.ones(2, 5)), r"weights must have shape \(2, 5, parents\)"),
    ],
)
@pytest.mark.parametrize("fused", [True, False])
def test_mistakes_in_a_rule_of_ones_own_are_named(route, message, fused):
    own = type("Own", (Router,), {"route": staticmethod(route)})(3, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        CapsuleLayer(ReducedVotes(5, 2, 3, 4), own, fused=fused)(torch.randn(2, 5, 2))


class OwnShares(somcaps.DynamicRouting):
    def assign(self, votes):
        return votes.tensor().sum(-1).softmax(-1)


class OwnRule(Router):
    def route(self, votes):
        capsules = votes.tensor().mean(1)
        return Routed(capsules.sum(-1), capsules)


class Heeding(Router):
    takes_weights = takes_parent_mask = True

    def route(self, votes):
        shares = votes.softmax(votes.similarity(votes.sum()))
        return Routed(votes.mass(shares), votes.weighted_sum(shares))


@pytest.mark.parametrize("kind", [OwnShares, OwnRule, type("Heir", (OwnShares,), {})])
@pytest.mark.parametrize("fused", [True, False])
def test_a_rule_that_has_not_said_so_refuses_weights_and_absent_parents(kind, fused):
    layer, x = CapsuleLayer(ReducedVotes(5, 2, 3, 4), kind(3, 4), fused=fused), torch.randn(2, 5, 2)
    assert layer(x).scores.shape == (2, 3)
    with pytest.raises(TypeError, match=f"{kind.__name__} got weights.*takes_weights = True"):
        layer(x, weights=torch.ones(2, 5))
    with pytest.raises(TypeError, match="takes_parent_mask = True"):
        layer(x, parent_mask=torch.ones(2, 3, dtype=torch.bool))
    with pytest.raises(TypeError, match="total_weight"):
        kind(3, 4, total_weight=5)(layer.votes(x))


def test_a_rule_that_asks_its_votes_heeds_both():
    votes, keep = torch.randn(2, 3, 3, 4), torch.tensor([True, False, True])
    found = Heeding(3, 4)(votes, weights=torch.tensor([[2.0, 0.0, 1.0]] * 2), parent_mask=keep.expand(2, -1))
    torch.testing.assert_close(
        [x[:, keep] for x in found], list(Heeding(2, 4)(votes[:, [0, 0, 2]][:, :, keep]))
    )


def test_a_subclass_that_keeps_the_rule_keeps_what_it_takes():
    kind = type("Named", (somcaps.DynamicRouting,), {"extra_repr": lambda self: "named"})
    assert kind.takes_weights
    assert kind.takes_parent_mask


def test_a_total_weight_reaches_the_equal_linear_layer():
    routing = somcaps.SOMRouting(3, 4, reduction="sum", total_weight=2)
    layer, x = CapsuleLayer(ReducedVotes(5, 2, 3, 4), routing).eval(), torch.randn(2, 5, 2)
    torch.testing.assert_close(layer.to_linear()(x.flatten(1)), layer(x).scores)
    with pytest.raises(ValueError, match="TiedVotes takes any number of children"):
        CapsuleLayer(somcaps.TiedVotes(2, 3, 4), routing).to_linear()
