import itertools

import pytest
import torch

from somcaps.generative import ConstellationModel, sample_constellations

from .helpers import KITE, SQUARE, TRIANGLE


def shape_error(learnt, true):
    """Root-mean-square distance in object radii, after the best rotation and order of parts."""
    a = torch.view_as_complex(learnt.contiguous())
    b = torch.view_as_complex(ConstellationModel([true]).parts)
    overlap = max((a[list(order)].conj() * b).mean().abs() for order in itertools.permutations(range(len(a))))
    return float(2 - 2 * overlap) ** 0.5 if overlap < 1 else 0.0


@pytest.mark.parametrize(("sigma", "limit"), [(0.0, 0.005), pytest.param(0.1, 0.05, marks=pytest.mark.slow)])
def test_the_benchmarks_shapes_are_recovered(sigma, limit):
    scenes = sample_constellations(64, sigma=sigma, seed=0)
    model = ConstellationModel.from_scenes(
        scenes.points * 500, scenes.mask, sizes=(4, 3), copies=(2, 1), restarts=3
    )
    assert model.sizes == (4, 4, 3)
    for learnt, true in zip(model.templates, [SQUARE, SQUARE, TRIANGLE], strict=True):
        assert shape_error(learnt, true) < limit


@pytest.mark.slow
def test_em_improves_on_its_start_when_no_object_is_ever_alone():
    scenes = sample_constellations(120, templates=[KITE, TRIANGLE], sigma=0.1, clutter=1, spread=60, seed=0)
    crowded = scenes.mask.sum(1) == 9
    with torch.device("meta"):
        model = ConstellationModel.from_scenes(scenes.points[crowded], scenes.mask[crowded], sizes=(5, 3))
    # One noisy example is off by about 0.06 (kite) or 0.07 (triangle).
    assert shape_error(model.templates[0], KITE) < 0.03
    assert shape_error(model.templates[1], TRIANGLE) < 0.04


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sizes": (12,)}, ValueError, "a scene of 12 distinct points"),
        ({"sizes": (4, 2)}, ValueError, r"sizes\[1\] must be at least 3"),
        ({"sizes": 4}, TypeError, "sizes must be a list"),
        ({"sizes": (4, 3), "copies": (2,)}, ValueError, "copies must have 2 entries"),
        ({"sizes": (4,), "steps": 0}, ValueError, "steps must be at least 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    scenes = sample_constellations(4, seed=0)
    with pytest.raises(error, match=message):
        ConstellationModel.from_scenes(scenes.points, scenes.mask, **arguments)
