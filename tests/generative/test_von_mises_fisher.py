import math
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch.distributions import Independent, kl_divergence
from torch.nn.functional import normalize
from torch.testing import assert_close

from somcaps.generative import VonMisesFisher

DTYPES = [torch.float32, torch.float64]
# Both sides of the switch from the series to the expansion are among these, at every dim.
KAPPAS = [0.0, 1e-6, 1e-2, 1.0, 5.0, 10.0, 25.0, 29.9, 30.1, 100.0, 1e3, 1e4]
CORNERS = [(2, 0.0), (2, 3.0), (2, 1e4), (3, 1.0), (3, 1e4), (8, 10.0), (64, 0.0), (64, 50.0), (64, 1e4)]


def direction(*shape, dtype=torch.float64):
    return normalize(torch.randn(*shape, dtype=torch.float64), dim=-1).to(dtype)


def scipy_log_prob(x, loc, kappa):
    if kappa == 0:
        return np.full(len(x), special.gammaln(len(loc) / 2) - math.log(2 * math.pi ** (len(loc) / 2)))
    return stats.vonmises_fisher(loc, kappa).logpdf(x)


def scipy_mean_length(dim, kappa):
    return special.ive(dim / 2, kappa) / special.ive(dim / 2 - 1, kappa) if kappa else 0.0


def angle_cdf(dim, kappa):
    """Return a grid of angles from the mode, and the probability of a smaller one."""
    grid = np.linspace(0, min(math.pi, 20 / math.sqrt(kappa + 1)), 20001)
    density = np.exp(kappa * (np.cos(grid) - 1)) * np.sin(grid) ** (dim - 2)
    cdf = integrate.cumulative_simpson(density / density.max(), x=grid, initial=0)
    return grid, cdf / cdf[-1]


def angles(x, loc):
    return 2 * torch.atan2((x.double() - loc).norm(dim=-1), (x.double() + loc).norm(dim=-1))


@pytest.mark.parametrize(
    ("dim", "kappa", "log_c"), [(3, 1, -2.692464), (8, 10, -7.915902), (16, 10, -4.057299)]
)
def test_known_normalisers(dim, kappa, log_c):
    axes = torch.eye(dim, dtype=torch.float64)
    assert VonMisesFisher(axes[0], kappa).log_prob(axes[1]).item() == pytest.approx(log_c, abs=1e-6)


@pytest.mark.parametrize(
    ("dtype", "tol"), [(torch.float32, 5e-5), pytest.param(torch.float64, 1e-10, marks=pytest.mark.slow)]
)
def test_log_prob_matches_scipy_at_every_dim(dtype, tol):
    kappas = torch.tensor(KAPPAS, dtype=torch.float64)
    for dim in range(2, 65):
        loc = direction(dim)
        near = normalize(loc + torch.randn(3, dim) / 100, dim=-1)
        x = torch.cat([loc[None], -loc[None], near, direction(3, dim)])
        expected = np.stack([scipy_log_prob(x.numpy(), loc.numpy(), kappa) for kappa in KAPPAS], 1)
        got = VonMisesFisher(loc.to(dtype), kappas.to(dtype)).log_prob(x[:, None].to(dtype))
        assert got.dtype == dtype
        assert_close(got.double(), torch.from_numpy(expected), atol=tol, rtol=tol / 50)


@pytest.mark.parametrize(
    ("dtype", "tol"), [(torch.float32, 1e-6), pytest.param(torch.float64, 1e-9, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("dim", [2, 3, 8, 33, 61, 62, 64])
def test_mean_entropy_and_score_match_scipy(dim, dtype, tol):
    loc, kappas = direction(dim), torch.tensor(KAPPAS, dtype=dtype, requires_grad=True)
    sphere = VonMisesFisher(loc.to(dtype), kappas)
    lengths = torch.tensor([scipy_mean_length(dim, kappa) for kappa in KAPPAS], dtype=torch.float64)
    assert_close(sphere.mean.double(), lengths[:, None] * loc, atol=tol, rtol=0)
    entropy = torch.tensor([stats.vonmises_fisher(loc.numpy(), max(k, 1e-7)).entropy() for k in KAPPAS])
    assert_close(sphere.entropy().double(), entropy, atol=10 * tol, rtol=tol)
    x = direction(dim)
    (score,) = torch.autograd.grad(sphere.log_prob(x.to(dtype)).sum(), kappas)
    assert_close(score.double(), x @ loc - lengths, atol=tol, rtol=0)


def test_log_prob_has_two_derivatives():
    loc, x = direction(3, 4).requires_grad_(), direction(3, 4)
    kappa = torch.tensor([0.1, 20.0, 50.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda *args: VonMisesFisher(*args).log_prob(x), (loc, kappa), fast_mode=True
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "kappa"), CORNERS)
def test_samples_follow_the_density(dim, kappa, dtype):
    loc = direction(dim)
    x = VonMisesFisher(loc.to(dtype), kappa).sample((3000,))
    assert_close(x.norm(dim=-1), torch.ones(3000, dtype=dtype))
    grid, cdf = angle_cdf(dim, kappa)
    assert stats.kstest(np.interp(angles(x, loc), grid, cdf), "uniform").pvalue > 1e-3
    across = direction(dim)
    across = normalize(across - (across @ loc) * loc, dim=0)
    theirs = stats.vonmises_fisher(loc.numpy(), max(kappa, 1e-3)).rvs(3000, random_state=0)
    assert stats.ks_2samp(x.double() @ across, theirs @ across.numpy()).pvalue > 1e-3


@pytest.mark.parametrize("sign", [1.0, -1.0])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_loc_on_an_axis_is_not_special(axis, sign):
    loc = (sign * torch.eye(3)[axis]).requires_grad_()
    x = VonMisesFisher(loc, 1e4).rsample((50,))
    assert (x @ loc > 0.998).all()
    assert torch.autograd.grad(x.sum(), loc)[0].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "kappa"), CORNERS)
def test_each_sample_moves_with_kappa_as_its_quantile_does(dim, kappa, dtype):
    loc, kappas = direction(dim), torch.full((200,), kappa, dtype=dtype, requires_grad=True)
    angle = angles(VonMisesFisher(loc.to(dtype), kappas).rsample(), loc)
    (got,) = torch.autograd.grad(angle.sum(), kappas)
    quantile, step = np.interp(angle.detach(), *angle_cdf(dim, kappa)), 1e-2 * max(kappa / 10, 1)
    below, above = (np.interp(quantile, *angle_cdf(dim, kappa + s)[::-1]) for s in (-step, step))
    assert_close(got.double(), torch.from_numpy((above - below) / (2 * step)), atol=0, rtol=5e-3)


@pytest.mark.parametrize(("dim", "kappa"), CORNERS)
def test_sample_gradients_average_to_those_of_the_mean(dim, kappa):
    locs = direction(dim).repeat(3000, 1).requires_grad_()
    kappas = torch.full((3000,), kappa, dtype=torch.float64, requires_grad=True)
    loc, probe = locs[0].detach(), direction(dim)
    by_loc, by_kappa = torch.autograd.grad(
        (VonMisesFisher(locs, kappas).rsample() @ probe).sum(), (locs, kappas)
    )
    size = scipy_mean_length(dim, kappa)
    slope = 1 - size**2 - (dim - 1) * size / kappa if kappa else 1 / dim
    for got, expected in ((by_loc, size * (probe - (probe @ loc) * loc)), (by_kappa, slope * (probe @ loc))):
        assert ((got.mean(0) - expected).abs() <= 4.5 * got.std(0) / math.sqrt(3000)).all()


def test_a_second_derivative_of_a_sample_by_kappa_is_refused():
    kappa = torch.tensor(2.0, requires_grad=True)
    (slope,) = torch.autograd.grad(
        VonMisesFisher(torch.ones(3), kappa).rsample().sum(), kappa, create_graph=True
    )
    with pytest.raises(RuntimeError, match="twice"):
        slope.backward()


def test_kl_divergence_is_the_mean_log_ratio():
    p, q = VonMisesFisher(direction(5), 8.0), VonMisesFisher(direction(2, 5), torch.tensor([0.0, 3.0]))
    x = p.sample((20000, 1))
    assert_close(kl_divergence(p, q), (p.log_prob(x) - q.log_prob(x)).mean(0), atol=0.04, rtol=0)
    assert kl_divergence(p, p) == 0
    with pytest.raises(ValueError, match="same dim, got 5 and 4"):
        kl_divergence(p, VonMisesFisher(direction(4), 1.0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_behaves_as_a_torch_distribution(dtype):
    kappa = torch.rand(4, 1, requires_grad=True)
    sphere = VonMisesFisher(3 * torch.randn(2, 5, dtype=dtype), kappa)
    assert (sphere.batch_shape, sphere.event_shape) == ((4, 2), (5,))
    x = sphere.rsample((3,))
    assert (x.shape, x.dtype) == ((3, 4, 2, 5), dtype)
    assert torch.autograd.grad(x[..., 0].sum(), kappa)[0].shape == (4, 1)
    assert sphere.sample((0,)).shape == (0, 4, 2, 5)
    assert sphere.entropy().shape == (4, 2)
    assert_close(sphere.expand((3, 4, 2)).log_prob(x), sphere.log_prob(x), atol=1e-2, rtol=0)
    assert_close(Independent(sphere, 1).log_prob(x), sphere.log_prob(x).sum(-1))
    assert_close(pickle.loads(pickle.dumps(sphere)).log_prob(x), sphere.log_prob(x))


def test_an_unvalidated_nan_shows_in_the_sample():
    x = VonMisesFisher(torch.ones(3), torch.tensor([1.0, math.nan]), validate_args=False).sample()
    assert x.isnan().all(-1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("loc", "kappa", "error", "message"),
    [
        (torch.zeros(3), 1.0, ValueError, "loc"),
        (torch.full((3,), math.nan), 1.0, ValueError, "loc"),
        (torch.ones(1), 1.0, ValueError, "dim at least 2"),
        (torch.ones(3, dtype=torch.int64), 1.0, TypeError, "loc"),
        (torch.ones(3), -1.0, ValueError, "concentration"),
        (torch.ones(3), torch.tensor(-1.0), ValueError, "concentration"),
        (torch.ones(3), torch.tensor(math.inf), ValueError, "concentration"),
        (torch.ones(2, 3), torch.ones(3), ValueError, "broadcast"),
    ],
)
def test_bad_parameters_are_named(loc, kappa, error, message):
    with pytest.raises(error, match=message):
        VonMisesFisher(loc, kappa, validate_args=True)


def test_a_value_off_the_sphere_is_refused():
    with pytest.raises(ValueError, match="UnitSphere"):
        VonMisesFisher(torch.ones(3), 1.0, validate_args=True).log_prob(torch.ones(3))


@pytest.mark.parametrize("dim", [3, 16, 128])
def test_kl_divergence_holds_up_at_a_large_concentration_in_float32(dim):
    loc = direction(dim, dtype=torch.float32)
    ratios = torch.tensor([1 + 2**-23, 1 - 2**-23, 1.01, 2.0], dtype=torch.float64)
    got = kl_divergence(VonMisesFisher(loc, 1e5), VonMisesFisher(loc, 1e5 * ratios.float()))
    assert (got >= 0).all()
    # So concentrated, the two are Gaussians in dim - 1 dimensions.
    assert_close(got.double(), (dim - 1) / 2 * (ratios - 1 - ratios.log()), atol=1e-7, rtol=2e-3)
