import math

import pytest
import torch
from torch.testing import assert_close

from somcaps import ReducedVotes, SOMRouting, squash
from somcaps.generative import TopDownAttention, top_down_attention


def literal_energy(child, predictions, beta):
    return child.dot(child) / 2 - sum((beta * child.dot(m)).exp() for m in predictions).log() / beta


def test_a_step_is_a_unit_gradient_step_on_the_energy():
    attention = TopDownAttention(3, 4, 5, 2, beta=2.0, dtype=torch.float64)
    children = torch.randn(1, 3, 4, dtype=torch.float64, requires_grad=True)
    parents = torch.randn(1, 5, 2, dtype=torch.float64, requires_grad=True)
    energy = sum(
        literal_energy(children[0, i], [parents[0, j] @ attention.weight[j, :, i] for j in range(5)], 2.0)
        for i in range(3)
    )
    expected = children - torch.autograd.grad(energy, children, create_graph=True)[0]
    got = attention(children, parents)
    assert_close(got.energy[0, 0], energy)
    assert_close(got.children, expected)
    assert_close(got.children, (got.couplings[..., None] * attention.predict(parents)).sum(2))
    inputs, probe = (children, parents, attention.weight), torch.randn_like(expected)
    assert_close(
        torch.autograd.grad(got.children, inputs, probe), torch.autograd.grad(expected, inputs, probe)
    )


@pytest.mark.parametrize("beta", [0.1, 1.0, 10.0, 1e4])
def test_the_energy_never_rises(beta):
    children, predictions = torch.randn(20, 1, 4).double(), torch.randn(20, 1, 6, 4).double()
    result = top_down_attention(children, predictions, beta=beta, steps=8)
    assert result.energy.shape == (9, 20)
    assert (result.energy.diff(dim=0) < 1e-12).all()
    assert (result.energy[-1] < result.energy[0]).all()
    assert_close(result.energy[-1], top_down_attention(result.children, predictions, beta=beta).energy[0])


@pytest.mark.parametrize(("beta", "coupling"), [(1.0, 0.19), (10.0, 0.92)])
def test_beta_sets_how_sharply_a_child_finds_its_parent(beta, coupling):
    predictions = squash(torch.randn(1, 4000, 10, 8))
    couplings = top_down_attention(predictions[:, :, 0], predictions, beta=beta).couplings
    assert couplings[..., 0].mean().item() == pytest.approx(coupling, abs=0.01)


def test_a_masked_child_equals_a_removed_one():
    children, predictions = torch.randn(2, 4, 3), torch.randn(2, 4, 5, 3)
    children[:, 3] = predictions[:, 3] = math.nan
    mask = (torch.arange(4) < 3).expand(2, 4)
    masked = top_down_attention(children, predictions.requires_grad_(), mask, steps=2)
    removed = top_down_attention(children[:, :3], predictions[:, :3], steps=2)
    assert_close((masked.children[:, :3], masked.couplings[:, :3], masked.energy), tuple(removed))
    assert not masked.children[:, 3].any()
    assert not masked.couplings[:, 3].any()
    assert torch.autograd.grad(masked.children.sum(), predictions)[0].isfinite().all()


def test_tied_to_a_vote_layer_it_attends_by_that_layers_agreement():
    votes, attention = ReducedVotes(6, 4, 3, 5), TopDownAttention(6, 4, 3, 5)
    attention.weight = votes.weight
    children, parents = torch.randn(2, 6, 4), torch.randn(2, 3, 5)
    agreement = (votes(children) * parents[:, None]).sum(-1)
    assert_close(attention(children, parents).couplings, agreement.softmax(-1))


def test_bad_arguments_are_named():
    children, attention = torch.randn(2, 6, 4), TopDownAttention(6, 4, 3, 5)
    with pytest.raises(ValueError, match=r"predictions must have shape \(2, 6, parents, 4\)"):
        top_down_attention(children, torch.randn(2, 6, 3, 5))
    with pytest.raises(ValueError, match="beta must be above 0"):
        top_down_attention(children, torch.randn(2, 6, 3, 4), beta=0)
    with pytest.raises(ValueError, match="steps"):
        TopDownAttention(6, 4, 3, 5, steps=0)
    with pytest.raises(ValueError, match=r"children must have shape \(1, 6, 4\)"):
        attention(children, torch.randn(1, 3, 5))
    with pytest.raises(TypeError, match="parents must have the module's dtype"):
        attention(children, torch.randn(2, 3, 5).double())
    with pytest.raises(ValueError, match="capsules are its map"):
        attention(children, SOMRouting.thesis(3, 5)(torch.randn(2, 6, 3, 5)))
