"""Scenes in any units, and with no points, strays, duplicates or missing parts."""

import pytest
import torch

from somcaps.generative import ConstellationModel, sample_constellations

from .helpers import GUIDED, KITE, RANDOM, SQUARE, TRIANGLE, name, posed, tensors

MODEL = ConstellationModel([SQUARE, TRIANGLE, SQUARE])
SCENE = torch.cat([posed(SQUARE, (0, 0), 1, 0.3), posed(TRIANGLE, (4, 1), 1.5, -1)])
LABELS = [0, 0, 0, 0, 1, 1, 1]
guided = pytest.mark.parametrize("options", GUIDED, ids=name)
every = pytest.mark.parametrize("options", GUIDED + RANDOM, ids=name)


@pytest.mark.slow
@guided
@pytest.mark.parametrize(("scale", "shift"), [(300, 2000), (1e-3, 0), (1e30, 0), (1e-30, 0), (1, 1e3)])
def test_units_do_not_matter(options, scale, shift):
    scenes = sample_constellations(12, sigma=0.1, seed=0)
    plain = MODEL.infer(scenes.points, scenes.mask, **options)
    moved = MODEL.infer(scenes.points * scale + shift, scenes.mask, **options)
    assert torch.equal(moved.objects, plain.objects)
    seen = plain.presence > 0
    torch.testing.assert_close(
        (moved.poses[seen][:, :2] - shift) / scale, plain.poses[seen][:, :2], atol=1e-3, rtol=0
    )


@every
@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 0, 2), (2, 5, 2)])
def test_empty_scenes(options, shape):
    result = MODEL.infer(torch.full(shape, torch.nan), torch.zeros(shape[:2], dtype=torch.bool), **options)
    assert result.objects.shape == shape[:2]
    assert (result.objects == -1).all()
    assert not any(x.any() for key, x in tensors(result).items() if key != "objects")


@every
@pytest.mark.parametrize("points", [SCENE[:1], SCENE[:2], SCENE[:1].expand(4, 2)], ids=["one", "two", "heap"])
def test_too_few_distinct_points_are_unexplained(options, points):
    result = MODEL.infer(points[None], **options)
    assert result.unexplained.all()
    assert not result.presence.any()
    assert not result.poses.any()
    assert result.elbo.isfinite().all()


@guided
def test_later_copies_of_a_point_are_unexplained(options):
    result = MODEL.infer(torch.cat([SCENE, SCENE[[0, 5, 0]]])[None], **options)
    assert result.objects[0].tolist() == [*LABELS, -1, -1, -1]


def test_two_objects_may_have_a_part_in_the_same_place():
    points = torch.tensor([[*SQUARE, (3, 3), (7, 1), (7, 5)]])
    objects = MODEL.infer(points).objects[0].tolist()
    assert objects in ([0, 0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 0, 1, 1])


@guided
@pytest.mark.parametrize("strays", [[(2, 3)], [(2, 3), (-2, 1.7), (1.9, -2.8)], [(3000, 50)]])
def test_clutter_is_marked(options, strays):
    result = MODEL.infer(torch.cat([SCENE, torch.tensor(strays)])[None], **options)
    assert result.objects[0].tolist() == LABELS + [-1] * len(strays)
    assert result.unexplained[0].tolist() == [False] * 7 + [True] * len(strays)


def test_heavy_clutter_is_not_turned_into_the_absent_objects():
    scenes = sample_constellations(30, clutter=10, seed=7)
    wrong = MODEL.infer(scenes.points, scenes.mask).unexplained != (scenes.mask & (scenes.objects < 0))
    assert wrong.any(1).sum() <= 2


def test_a_tight_tolerance_rejects_a_chance_object():
    points = torch.tensor([[(0, 0), (4, 1), (3, 3.5)]])
    assert not MODEL.infer(points).unexplained.any()
    assert MODEL.infer(points, tolerance=0.05).unexplained.all()


@guided
@pytest.mark.parametrize("hidden", range(5))
def test_a_missing_part_is_predicted(options, hidden):
    points = torch.cat([posed(KITE, (0, 0), 2, 1), posed(TRIANGLE, (1, 2), 1, 0)])
    result = ConstellationModel([KITE, TRIANGLE]).infer(
        points[None], torch.arange(8)[None] != hidden, **options
    )
    assert result.objects[0].tolist() == [-1 if m == hidden else m // 5 for m in range(8)]
    torch.testing.assert_close(result.presence[0], torch.tensor([0.8, 1]))
    torch.testing.assert_close(result.parts[0], points)


@guided
def test_more_points_than_parts(options):
    strays = 8 * torch.rand(20, 2, generator=torch.Generator().manual_seed(0)) - 2
    result = ConstellationModel([SQUARE, TRIANGLE]).infer(torch.cat([SCENE, strays])[None], **options)
    assert result.objects[0].tolist() == LABELS + [-1] * 20


def test_more_points_than_parts_from_a_random_start():
    model, points = ConstellationModel([SQUARE]), SCENE[None, [0, 1, 2, 3, 0]]
    with pytest.raises(ValueError, match=r"at most 4 a scene, got 5 in scene 0.*a part for every point"):
        model.infer(points, method="sinkhorn", start="random")
    assert model.infer(points, method="mixture", start="random").objects.tolist() == [[0] * 5]


@every
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_points_are_refused(options, value):
    points = SCENE.repeat(2, 1, 1)
    points[1, 3, 0] = value
    with pytest.raises(ValueError, match=r"points must be finite.*points\[1, 3\]"):
        MODEL.infer(points, **options)
