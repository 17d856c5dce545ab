"""The search against least squares and against trying every set."""

import itertools
import math

import pytest
import torch

from somcaps.generative import ConstellationModel, sample_constellations
from somcaps.generative.constellation import scoring
from somcaps.generative.constellation.proposals import propose
from somcaps.generative.constellation.search import search
from somcaps.generative.constellation.templates import Layout, to_complex

from .helpers import KITE, SQUARE, TRIANGLE, tensors


def literal_terms(points, parts, matched):
    """Return (gain, error, spare) of parts matched to these points, by a least-squares solver."""
    seen = [n for n, m in enumerate(matched) if m >= 0]
    x, p, count = points[[matched[n] for n in seen]], parts[seen], len(seen)
    shift, turn = torch.linalg.lstsq(torch.stack([torch.ones_like(p), p], 1), x[:, None]).solution[:, 0]
    area = 4 * torch.view_as_real(points).abs().max() ** 2
    gain = (count - 1) * math.log(area / turn.abs() ** 2) - math.log(
        count * (p - p.mean()).abs().square().sum()
    )
    gain -= scoring.MISSING_COST * (len(parts) - count) + scoring.OBJECT_COST
    error = ((x - shift - turn * p) / turn).abs().square().sum()
    return torch.stack([gain + 0.01 * turn.angle().cos(), error, error.new_tensor(count - 2)])


def test_candidates_carry_their_least_squares_fit():
    points = torch.randn(1, 8, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))
    parts = to_complex(ConstellationModel([KITE], dtype=torch.float64).parts)
    found = propose(points, parts, None, 1.0, 120)
    assert set(found.spare[0].tolist()) == {1, 2, 3}
    sets = [frozenset(matched) - {-1} for matched in found.points[0].tolist()]
    assert len(set(sets)) == 120
    for h, matched in enumerate(found.points[0].tolist()):
        assert len(sets[h]) == found.spare[0, h] + 2
        got = torch.stack([found.gain[0, h], found.error[0, h], found.spare[0, h]])
        torch.testing.assert_close(got, literal_terms(points[0], parts, matched))


@pytest.mark.parametrize("seed", range(4))
def test_the_beam_finds_the_best_set_of_candidates(seed):
    points = torch.randn(1, 8, dtype=torch.complex128, generator=torch.Generator().manual_seed(seed))
    model = ConstellationModel([SQUARE, TRIANGLE, SQUARE], dtype=torch.float64)
    options = []
    for template in model.templates[:2]:
        found = propose(points, to_complex(template), None, 1.0, 64)
        terms = torch.stack([found.gain, found.error, found.spare], -1)[0]
        options.append([(set(m) - {-1}, t) for m, t in zip(found.points[0].tolist(), terms, strict=True)])
    squares, triangles = options
    # Eight points hold two objects at most.
    pairs = itertools.chain(itertools.combinations(squares, 2), itertools.product(squares, triangles))
    sets = squares + triangles + [(a[0] | b[0], a[1] + b[1]) for a, b in pairs if not a[0] & b[0]]
    strays = torch.tensor([8.0 - len(used) for used, _ in sets]).double()
    scores = scoring.evidence(*torch.stack([terms for _, terms in sets]).T) + scoring.clutter(strays)
    _, odds = search(points, Layout(to_complex(model.parts), model.sizes), 1.0)
    torch.testing.assert_close(odds[0], scores.max() - scoring.clutter(strays.new_tensor(8)))


@pytest.mark.parametrize(("error", "spare"), [(0.01, 1), (0.3, 5)])
def test_the_noise_level_is_integrated_out(error, spare):
    log_noise = torch.linspace(-10, 10, 4001, dtype=torch.float64)
    variance = (2 * log_noise).exp()
    floored = error + 2 * spare * scoring.NOISE_FLOOR**2
    density = (math.tau * variance) ** -spare * (-floored / (2 * variance)).exp()
    got = scoring.evidence(*variance.new_tensor([0, error, spare]))
    torch.testing.assert_close(got, torch.trapezoid(density, 2 * log_noise).log(), atol=1e-6, rtol=0)


def test_a_small_memory_budget_changes_nothing(monkeypatch):
    scenes = sample_constellations(6, sigma=0.1, clutter=1, seed=0)
    model = ConstellationModel(scenes.templates)
    whole = model.infer(scenes.points, scenes.mask)
    monkeypatch.setattr("somcaps.generative.constellation.proposals.BUDGET", 4000)
    monkeypatch.setattr("somcaps.generative.constellation.frames.BUDGET", 4000)
    torch.testing.assert_close(tensors(model.infer(scenes.points, scenes.mask)), tensors(whole))
