"""The closed forms against the paper's equations, written out with 4 x 4 matrices and every dummy row."""

import math

import pytest
import torch
from torch.distributions import Dirichlet, MultivariateNormal, Normal, kl_divergence

from somcaps.generative import ConstellationModel, PartAppearance
from somcaps.generative.constellation.appearance import Looks, Traits
from somcaps.generative.constellation.learning import part_statistics
from somcaps.generative.constellation.templates import Layout, to_complex
from somcaps.generative.constellation.variational import LAST_PRECISION, Problem, matched_elbo

from .helpers import KITE, SQUARE, TRIANGLE, design

MODEL = ConstellationModel([SQUARE, TRIANGLE, KITE], dtype=torch.float64)
LAYOUT = Layout(to_complex(MODEL.parts), MODEL.sizes)
M, N, D, Q = 7, 12, 3, 2


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def rand(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def random_appearance():
    return PartAppearance(
        [rand(n, D) for n in MODEL.sizes], [rand(n, D, Q) for n in MODEL.sizes], noise=rand(D).exp()
    )


def literal_posterior(resp, x, f, precision):
    """x is (M, N, d), f is (N, d, size) and precision is (d,). Returns one Gaussian an object."""
    posteriors = []
    for span in LAYOUT.spans:
        r, fs = resp[:, span], f[span]
        big = torch.eye(f.shape[-1]) + torch.einsum("mn,ndi,d,ndj->ij", r, fs, precision, fs)
        mean = big.inverse() @ torch.einsum("mn,ndi,d,mnd->i", r, fs, precision, x[:, span])
        posteriors.append(MultivariateNormal(mean, precision_matrix=big))
    return posteriors


def literal_step(resp, x, f, precision, mixture):
    """Return the ELBO of resp (N, N) and the next resp."""
    posteriors = literal_posterior(resp[:M], x, f, precision)
    ll = torch.empty(M, N, dtype=torch.float64)
    for n, k in enumerate(LAYOUT.owner):
        spread = (f[n] @ posteriors[k].covariance_matrix @ f[n].T).diag()
        density = Normal(f[n] @ posteriors[k].mean, precision.rsqrt()).log_prob(x[:, n])
        ll[:, n] = (density - precision * spread / 2).sum(-1)
    prior = MultivariateNormal(torch.zeros(f.shape[-1]).double(), torch.eye(f.shape[-1]).double())
    elbo = (resp[:M] * ll).sum() - sum(kl_divergence(q, prior) for q in posteriors)
    if mixture:
        alpha = 1 + resp[:M].sum(0)
        log_pi = alpha.digamma() - alpha.sum().digamma()
        elbo += (resp[:M] * (log_pi - resp[:M].log())).sum()
        return elbo - kl_divergence(Dirichlet(alpha), Dirichlet(torch.ones_like(alpha))), (
            ll + log_pi
        ).softmax(1)
    elbo -= (resp * (resp * N).log()).sum()
    log_r = torch.cat([ll - (precision[:2] / math.tau).log().sum() / 2, ll.new_zeros(N - M, N)]) - math.log(N)
    for _ in range(2):
        log_r = log_r.log_softmax(0).log_softmax(1)
    return elbo, log_r.exp()[:M]


@pytest.mark.parametrize("mixture", [False, True])
@pytest.mark.parametrize("with_looks", [False, True])
@pytest.mark.parametrize("precision", [2.0, 500.0])
def test_one_step_matches_the_literal_equations(mixture, with_looks, precision):
    points, resp = rand(M, 2) / 3, rand(M + 1, N).softmax(-1)
    x, f, precisions = (
        points[:, None].expand(M, N, 2),
        design(MODEL.parts),
        torch.full((2,), precision).double(),
    )
    looks = None
    if with_looks:
        appearance, features = random_appearance(), rand(M, D)
        looks = Looks.of(appearance, features[None])
        x = torch.cat([x, features[:, None] - appearance.means], dim=-1)
        f = torch.stack([torch.block_diag(*pair) for pair in zip(f, appearance.loadings, strict=True)])
        precisions = torch.cat([precisions, appearance.noise**-2])
    every_row = torch.cat([resp[:M], resp[M:].expand(N - M, N)])
    expected_elbo, expected = literal_step(every_row, x, f, precisions, mixture)

    # One more point, left out, must count as a dummy row.
    points = to_complex(torch.cat([points, rand(1, 2)]))[None]
    looks = looks and Looks.of(appearance, torch.cat([features, rand(1, D)])[None])
    problem = Problem(points, torch.arange(M + 1)[None] < M, LAYOUT, looks, mixture)
    resp = torch.cat([resp[:M], resp.new_zeros(1, N), resp[M:]])
    elbo, logits = problem.evaluate(resp[None], resp.new_tensor([[precision]]))
    torch.testing.assert_close(elbo[0], expected_elbo)
    torch.testing.assert_close(problem.normalise(logits)[0, :M], expected)


def test_the_mixture_elbo_never_falls():
    problem = Problem(to_complex(rand(8, M, 2)), torch.ones(8, M, dtype=torch.bool), LAYOUT, None, True)
    resp, trace = problem.normalise(rand(8, M, N)), []
    for _ in range(30):
        elbo, logits = problem.evaluate(resp, resp.new_full((8, 1), 50.0))
        resp = problem.normalise(logits)
        trace.append(elbo)
    assert torch.stack(trace).diff(dim=0).min() > -1e-9
    assert (trace[-1] > trace[0] + 1).all()


def test_the_template_update_matches_the_literal_expectations():
    # Faint responsibilities leave the poses uncertain, so that the covariance terms count.
    points, resp = rand(M, 2), rand(M, N).exp() / LAST_PRECISION
    precision = torch.full((2,), LAST_PRECISION).double()
    posteriors = literal_posterior(resp, points[:, None].expand(M, N, 2), design(MODEL.parts), precision)
    moment, weight = part_statistics(resp[None], to_complex(points)[None], LAYOUT)
    for n, k in enumerate(LAYOUT.owner):
        mean = posteriors[k].mean
        second = posteriors[k].covariance_matrix + mean.outer(mean)
        # t = y0 + i y1 and conj(a) = y2 + i y3.
        cross = torch.complex(second[2, 0] - second[3, 1], second[2, 1] + second[3, 0])
        expected = (resp[:, n] * (torch.complex(mean[2], mean[3]) * to_complex(points) - cross)).sum()
        torch.testing.assert_close(moment[n], expected, rtol=1e-8, atol=0)
        torch.testing.assert_close(
            weight[n], resp[:, n].sum() * (second[2, 2] + second[3, 3]), rtol=1e-8, atol=0
        )


def test_a_candidates_appearance_is_scored_by_the_factor_analysers_density():
    appearance, features, span = random_appearance(), rand(1, M, D), LAYOUT.spans[2]
    looks = Looks.of(appearance, features)
    candidate = torch.tensor([3, -1, 0, 6, 2])
    points, parts = candidate[candidate >= 0], torch.arange(N)[span][candidate >= 0]
    loadings = appearance.loadings[parts].flatten(0, 1)
    covariance = loadings @ loadings.T + appearance.noise.square().repeat(4).diag()
    expected = MultivariateNormal(appearance.means[parts].flatten(), covariance).log_prob(
        features[0, points].flatten()
    )
    got = looks.alone()[0, points, parts].sum() + looks.together(candidate[None, None], span)[0, 0]
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("matches", [[], [3, 0, 7, 11, 1], list(range(12))])
def test_sure_matches_need_no_matrix_for_their_elbo(matches):
    appearance, points, features = random_appearance(), to_complex(rand(1, N, 2)), rand(1, N, D)
    seen = torch.isin(torch.arange(N), torch.tensor(matches))[None]
    problem = Problem(points, seen, LAYOUT, Looks.of(appearance, features), False)
    expected = problem.elbo(problem.with_dummies(seen.double().diag_embed()))
    traits = Traits(appearance.means, appearance.loadings, appearance.noise)
    torch.testing.assert_close(
        matched_elbo(points, seen, LAYOUT) + traits.explain(features, seen, LAYOUT)[1], expected
    )
