import math

import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal
from torch.nn.functional import normalize, one_hot
from torch.testing import assert_close

from somcaps import SOMRouting
from somcaps.generative import CapsuleMixture, VonMisesFisher


def literal_mixture(model, parents):
    """Build the model out of distributions, with one batch entry for each sample and child."""
    rows = [
        torch.stack([parents[:, j] @ model.weight[j, :, i] for j in range(model.num_parents)], 1)
        for i in range(model.num_children)
    ]
    predictions = torch.stack(rows, 1)
    logits = VonMisesFisher(predictions, model.kappa).log_prob(normalize(model.queries, dim=-1)[:, None])
    return MixtureSameFamily(Categorical(logits=logits), Independent(Normal(predictions, model.sigma), 1))


def log_joint(model, children, parents):
    return model.log_prob(children, parents) + Normal(0, 1).log_prob(parents).sum((1, 2))


@pytest.mark.parametrize("kappa", [0.0, 3.0])
def test_matches_a_mixture_of_torch_distributions(kappa):
    model = CapsuleMixture(5, 3, 4, 2, kappa=kappa, sigma=0.7, dtype=torch.float64)
    children, parents = (
        torch.randn(*s, dtype=torch.float64, requires_grad=True) for s in ((2, 5, 3), (2, 4, 2))
    )
    mixture = literal_mixture(model, parents)
    got, expected = model(children, parents), mixture.log_prob(children).sum(-1)
    assert_close(got, expected)
    inputs = (children, parents, *model.parameters())
    assert_close(torch.autograd.grad(got.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))
    weights = mixture.mixture_distribution.probs
    assert_close(model.mixing_weights(parents), weights)
    joint = weights * mixture.component_distribution.log_prob(children[:, :, None]).exp()
    assert_close(model.responsibilities(children, parents), joint / joint.sum(-1, keepdim=True))


def test_samples_follow_the_mixing_weights_and_the_noise():
    model, parents = CapsuleMixture(3, 4, 3, 2, kappa=2.0, sigma=0.3), torch.randn(1, 3, 2)
    children, owners = model.sample(parents.repeat(5000, 1, 1))
    assert_close(one_hot(owners).float().mean(0), model.mixing_weights(parents)[0], atol=0.025, rtol=0)
    noise = children - model.predict(parents)[0, torch.arange(3), owners]
    assert_close(noise.mean(0), torch.zeros(3, 4), atol=0.02, rtol=0)
    assert_close(noise.std(0), torch.full((3, 4), 0.3), atol=0.015, rtol=0)
    assert_close(*(model.sample(parents, generator=torch.Generator().manual_seed(1)) for _ in range(2)))


@pytest.mark.parametrize("kappa", [0.0, 1.0, 10.0])
@pytest.mark.parametrize("size", [(48, 8, 3, 4), (128, 8, 10, 16)])
def test_recovers_planted_parents(size, kappa):
    model, planted = CapsuleMixture(*size, kappa=kappa), torch.randn(8, *size[2:])
    children, owners = model.sample(planted)
    result = model.infer(children)
    assert result.converged.all()
    assert torch.equal(result.responsibilities.argmax(-1), owners)
    assert ((result.parents - planted).norm(dim=-1) / planted.norm(dim=-1)).median() < 0.05
    assert (result.log_joint[-1] > log_joint(model, children, planted)).all()


@pytest.mark.parametrize("kappa", [0.0, 5.0])
def test_climbs_to_a_maximum_of_the_log_joint(kappa):
    model = CapsuleMixture(24, 4, 3, 3, kappa=kappa, sigma=0.5, dtype=torch.float64)
    children, _ = model.sample(2 * torch.randn(4, 3, 3, dtype=torch.float64))
    result = model.infer(children, tol=1e-12)
    assert result.converged.all()
    assert (result.log_joint.diff(dim=0) >= 0).all()
    assert result.log_joint[-1].sum() > result.log_joint[0].sum()  # a sample may start at its maximum
    density = log_joint(model, children, result.parents.requires_grad_())
    assert_close(result.log_joint[-1], density)
    assert_close(result.responsibilities, model.responsibilities(children, result.parents))
    assert torch.autograd.grad(density.sum(), result.parents)[0].abs().max() < 1e-3
    assert not model.infer(children, tol=1e-12, max_steps=1).converged.all()


def test_fits_at_a_small_sigma_with_fewer_observations_than_unknowns():
    model = CapsuleMixture(4, 4, 2, 16, sigma=1e-4)
    children, _ = model.sample(torch.randn(5, 2, 16))
    result = model.infer(children)
    explained = (result.responsibilities[..., None] * model.predict(result.parents)).sum(2)
    assert_close(explained, children, atol=1e-3, rtol=0)
    assert result.parents.abs().max() < 5


def test_a_masked_child_equals_a_removed_one():
    model, fewer = CapsuleMixture(20, 4, 2, 3).double(), CapsuleMixture(15, 4, 2, 3).double()
    fewer.load_state_dict({"weight": model.weight[:, :, :15], "queries": model.queries[:15]})
    parents = torch.randn(3, 2, 3, dtype=torch.float64)
    children, mask = model.sample(parents)[0], (torch.arange(20) < 15).expand(3, 20)
    children[:, 15:] = math.nan
    density = model.log_prob(children, parents, mask)
    assert_close(density, fewer.log_prob(children[:, :15], parents))
    assert torch.autograd.grad(density.sum(), model.weight)[0].isfinite().all()
    masked, removed = model.infer(children, mask), fewer.infer(children[:, :15])
    assert_close((masked.parents, masked.log_joint), (removed.parents, removed.log_joint))
    assert not masked.responsibilities[:, 15:].any()
    assert not model.responsibilities(children, parents, mask)[:, 15:].any()


def test_without_evidence_the_parents_stay_at_the_mode_of_the_prior():
    model = CapsuleMixture(6, 4, 2, 3)
    result = model.infer(torch.randn(2, 6, 4), torch.zeros(2, 6, dtype=torch.bool))
    assert result.converged.all()
    assert not result.parents.any()
    assert model.infer(torch.zeros(2, 6, 4)).log_joint.isfinite().all()
    assert model.infer(model.sample(torch.zeros(0, 2, 3))[0]).parents.shape == (0, 2, 3)


def test_infers_in_half_precision_and_under_autocast():
    model, planted = CapsuleMixture(48, 8, 3, 4), torch.randn(2, 3, 4)
    children, _ = model.sample(planted)
    expected = model.infer(children).parents
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert torch.equal(model.infer(children).parents, expected)
    assert_close(model.half().infer(children.half()).parents, expected.half(), atol=0.01, rtol=0)


def test_bad_arguments_are_named():
    model, children, parents = CapsuleMixture(6, 4, 2, 3), torch.randn(5, 6, 4), torch.randn(5, 2, 3)
    for name, value in (("kappa", -1.0), ("sigma", 0.0)):
        with pytest.raises(ValueError, match=name):
            CapsuleMixture(6, 4, 2, 3, **{name: value})
    with pytest.raises(ValueError, match=r"children must have shape \(5, 6, 4\)"):
        model.log_prob(children[:1], parents)
    with pytest.raises(ValueError, match="children must be finite"):
        model.infer(children * math.inf)
    with pytest.raises(ValueError, match="parents and weight must be finite"):
        model.sample(parents * math.nan)
    with pytest.raises(TypeError, match="mask must be a bool tensor"):
        model.infer(children, torch.ones(5, 6))
    with pytest.raises(ValueError, match="capsules are its map"):
        model.sample(SOMRouting.thesis(2, 3)(torch.randn(5, 6, 2, 3)))
