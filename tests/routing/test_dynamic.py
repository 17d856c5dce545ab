import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from somcaps import CapsuleLayer, DynamicRouting, ReducedVotes, SharedVotes, TiedVotes
from tests.contract.support import assert_near, gradients, loss_of
from tests.references.dynamic import dynamic_routing
from tests.references.voting import cast_votes


@pytest.mark.parametrize("iterations", [1, 2, 3, 5])
@pytest.mark.parametrize("detach", [False, True])
@settings(max_examples=8)
@given(seed=st.integers(0, 2**16))
def test_both_paths_equal_the_reference(iterations, detach, seed):
    torch.manual_seed(seed)
    batch, children, child_dim, parents, dim = torch.randint(1, 6, (5,)).tolist()
    routing = DynamicRouting(parents, dim, iterations=iterations, detach=detach)
    layer = CapsuleLayer(ReducedVotes(children, child_dim, parents, dim), routing).double()
    x = (3 * torch.randn(batch, children, child_dim)).double().requires_grad_()
    mask = torch.rand(batch, children) < 0.7 if seed % 2 else None
    votes = cast_votes(x, layer.votes.weight, shared=False)
    *expected, couplings = dynamic_routing(votes, mask, iterations=iterations, detach=detach)
    by_reference = gradients(loss_of(expected) + 0 * x.sum(), layer, (x,))
    for layer.fused in (True, False):
        found = layer(x, mask)
        assert_near(list(found), expected)
        assert_near(gradients(loss_of(found), layer, (x,)), by_reference)
        assert_near(layer.assignments(x, mask), couplings)


@pytest.mark.parametrize("iterations", [1, 3])
@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_starting_logits_equal_the_reference(iterations, detach, shared):
    routing = DynamicRouting(
        3, 4, iterations=iterations, detach=detach, logits=nn.Parameter(torch.randn(9, 3))
    )
    layer = CapsuleLayer(TiedVotes(5, 3, 4, shared=shared), routing).double()
    x, mask = torch.randn(2, 6, 5).double().requires_grad_(), torch.rand(2, 6) < 0.7
    options = {"iterations": iterations, "detach": detach, "start": routing.logits}
    *expected, couplings = dynamic_routing(layer.votes(x).expand(-1, -1, 3, -1), mask, **options)
    by_reference = gradients(loss_of(expected), layer, (x,))
    for layer.fused in (True, False):
        found = layer(x, mask)
        assert_near(list(found), expected)
        assert_near(gradients(loss_of(found), layer, (x,)), by_reference)
        assert_near(layer.assignments(x, mask), couplings)


def test_starting_logits_go_with_weights_and_absent_parents():
    logits, votes, keep = torch.randn(3, 4), torch.randn(2, 3, 1, 5), torch.tensor([True, False, True, True])
    weights, twice = torch.tensor([[2.0, 0.0, 1.0]] * 2), [0, 0, 2]
    found = DynamicRouting(4, 5, logits=logits)(votes, weights=weights, parent_mask=keep.expand(2, -1))
    expected = DynamicRouting(3, 5, logits=logits[twice][:, keep])(votes[:, twice])
    assert_near([out[:, keep] for out in found], list(expected), 1e-5)


def test_starting_logits_are_copied_saved_and_checked():
    logits = torch.randn(3, 4)
    routing = DynamicRouting(4, 5, logits=logits)
    logits.zero_()
    assert routing.state_dict()["logits"].all()
    assert not list(routing.parameters())
    with pytest.raises(ValueError, match="at most the 3 rows of logits, got 4"):
        routing(torch.randn(2, 4, 1, 5))
    with pytest.raises(ValueError, match=r"logits must have shape \(votes, 3\), got \(3, 4\)"):
        DynamicRouting(3, 5, logits=logits)
    with pytest.raises(ValueError, match="logits must be finite"):
        DynamicRouting(4, 5, logits=logits.log())


def test_a_child_shares_its_vote_among_the_parents():
    couplings = DynamicRouting(3, 4).assignments(torch.randn(2, 7, 3, 4))
    assert_near(couplings.sum(2), torch.ones(2, 7), 1e-6)


def test_shared_votes_are_refused_when_the_layer_is_built():
    with pytest.raises(ValueError, match="cannot tell its 3 parents apart"):
        CapsuleLayer(SharedVotes(5, 2, 2, 4), DynamicRouting(3, 4))


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="iterations must be at least 1, got 0"):
        DynamicRouting(3, 4, iterations=0)
    with pytest.raises(TypeError, match="detach must be True or False"):
        DynamicRouting(3, 4, detach=1)


def test_detach_holds_learnt_logits_still():
    routing = DynamicRouting(4, 5, detach=True, logits=torch.nn.Parameter(torch.randn(6, 4)))
    routing(torch.randn(2, 6, 4, 5, requires_grad=True)).scores.sum().backward()
    assert [parameter.grad for parameter in routing.parameters()] == [None]
