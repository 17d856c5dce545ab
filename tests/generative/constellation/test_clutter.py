"""Clumps, repeated detections, far points and pure clutter give no wrong answer."""

import numpy as np
import pytest
import torch

from somcaps.generative import ConstellationModel, PartAppearance, object_metrics, sample_constellations

from .helpers import ARROW, GUIDED, HOUSE, SQUARE, TRIANGLE, name, place

MODEL = ConstellationModel([HOUSE, ARROW])
REAL = place(HOUSE, (180, 190), 105)
BOTH = np.concatenate([np.array(HOUSE) * 10 + 100, np.array(ARROW) * 10 + 300])
LABELS = [0] * 5 + [1] * 4


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def houses(result):
    return int((np.linalg.norm(result.parts[:, :5].numpy() - REAL, axis=-1).max(1) < 5).sum())


@pytest.mark.parametrize("copies", [1, None])
@pytest.mark.parametrize("strays", [4, 8, pytest.param(60, marks=pytest.mark.slow)])
def test_a_clump_neither_wins_nor_becomes_an_object(rng, strays, copies):
    clump = rng.normal((500, 400), 1, (8, strays, 2))
    points = np.concatenate([REAL + rng.normal(0, 0.5, (8, 5, 2)), clump], 1)
    result = ConstellationModel([HOUSE, ARROW], copies=copies).infer(points)
    assert houses(result) == 8
    assert (result.presence > 0).sum() <= 9


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, None])
@pytest.mark.parametrize(("repeats", "jitter"), [(2, 0.3), (4, 0.3), (12, 0.3), (2, 0.0)])
def test_repeated_detections_make_one_object(rng, repeats, jitter, copies):
    points = np.tile(REAL, (4, repeats, 1)) + rng.normal(0, jitter, (4, 5 * repeats, 2))
    result = ConstellationModel([HOUSE, ARROW], copies=copies).infer(points)
    assert houses(result) == (result.presence > 0).sum() == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "seen", "strays"), [(5, 3, 0), (10, 3, 0), (20, 3, 0), (20, 6, 0), (20, 6, 40)]
)
def test_a_few_exact_parts_of_many_are_found(rng, size, seen, strays):
    for _ in range(1 if strays else 3):
        template = rng.normal(size=(size, 2))
        points = np.concatenate([template[:seen] * 30 + 5, rng.normal(0, 50, (strays, 2))])
        result = ConstellationModel([template]).infer(points)
        assert result.matches.tolist() == [*range(seen), *[-1] * strays]


def test_an_exact_part_of_a_large_template_beats_a_rough_small_one(rng):
    large = rng.normal(size=(12, 2))
    large[:4] = np.array(SQUARE) + rng.normal(0, 0.2, (4, 2))
    assert ConstellationModel([SQUARE, large]).infer(large[:4]).objects.tolist() == [1] * 4


@pytest.mark.parametrize("options", GUIDED, ids=name)
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("far", [1e4, 1e9, 1e300])
def test_far_points_change_nothing(far, count, options):
    strays = far * np.array([(1, 0.7), (-0.9, 0.2), (0.1, -0.4)])[:count]
    result = MODEL.infer(np.concatenate([BOTH, strays]), **options)
    assert result.objects.tolist() == LABELS + [-1] * count
    np.testing.assert_allclose(result.parts, BOTH, atol=1e-3)


def test_a_far_point_leaves_noisy_groupings_alone():
    scenes = sample_constellations(40, sigma=0.25, seed=0)
    model, pad = ConstellationModel(scenes.templates), torch.nn.functional.pad
    far = model.infer(pad(scenes.points, (0, 0, 0, 1), value=1e6), pad(scenes.mask, (0, 1), value=True))
    assert torch.equal(far.objects[:, :-1], model.infer(scenes.points, scenes.mask).objects)


@pytest.mark.parametrize("offset", [10**9, 2**60])
def test_large_integers_are_exact(offset):
    result = MODEL.infer(torch.tensor(BOTH).long() + offset)
    assert result.objects.tolist() == LABELS
    assert result.centres[0].tolist() == pytest.approx([offset + 120, offset + 122], rel=1e-15)
    assert result.errors.max() < 1e-4


def test_objects_far_from_each_other_are_both_found_or_the_method_refuses():
    points = np.concatenate([BOTH[:5], BOTH[5:] + 1e9])
    assert MODEL.infer(points).objects.tolist() == LABELS
    with pytest.raises(ValueError, match="use method='ransac'"):
        MODEL.infer(points, method="sinkhorn")


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, None])
def test_pure_clutter_seldom_yields_an_object_by_default(rng, copies):
    result = ConstellationModel([SQUARE, TRIANGLE], copies=copies).infer(rng.random((20, 40, 2)))
    assert result.presence.any(1).sum() <= 2


@pytest.mark.slow
@pytest.mark.parametrize("clumps", [0, 4])
def test_the_false_alarm_rate_is_kept_and_is_not_far_too_strict(rng, clumps):
    points = rng.random((200, 24, 2))
    if clumps:
        points = points[:, :clumps].repeat(24 // clumps, 1) + rng.normal(0, 0.01, points.shape)
    model = ConstellationModel([TRIANGLE])
    surprise = model.infer(points, false_alarm=1).surprise[:, 0]
    assert 0.05 < (surprise >= -np.log10(0.3)).double().mean() < 0.3
    # Asking for a rate cuts at that surprise.
    assert torch.equal(
        model.infer(points[:40], false_alarm=0.3).presence[:, 0] > 0, surprise[:40] >= -np.log10(0.3)
    )


def test_whole_pixels_fit_exactly_by_chance_and_that_is_no_surprise(rng):
    result = ConstellationModel([TRIANGLE]).infer(rng.integers(30, size=(10, 40, 2)))
    assert not result.presence.any()


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "shift"), [(1 / 512, 0), (1, 0.5), (0.65, 3.1), (4, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pixels_in_other_units_are_no_surprise_either(rng, factor, shift, dtype):
    points = (rng.integers(512, size=(3, 200, 2)) * factor + shift).astype(dtype)
    assert not ConstellationModel([HOUSE], copies=None).infer(points, false_alarm=0.01).presence.any()


def test_errors_are_the_distances_from_points_to_parts(rng):
    points = BOTH + rng.normal(0, 0.5, BOTH.shape)
    for options in GUIDED:
        result = ConstellationModel([HOUSE, ARROW, SQUARE]).infer(points, **options)
        squares = np.square(points - result.parts[result.matches].numpy()).sum(1)
        np.testing.assert_allclose(
            result.errors, np.sqrt([squares[:5].mean(), squares[5:].mean(), 0]), rtol=1e-5
        )
        assert result.surprise[0] > result.surprise[1] > result.surprise[2] == -np.inf


def test_the_same_fit_is_less_surprising_in_denser_clutter(rng):
    house, strays = REAL + rng.normal(0, 0.2, REAL.shape), rng.uniform(-150, 150, (100, 2))
    scenes = [np.concatenate([house, strays + centre]) for centre in (185, 2000)]
    among, apart = ConstellationModel([HOUSE]).infer(scenes).surprise[:, 0]
    assert 2 < among < apart - 2


def test_features_name_the_parts_and_can_refuse_an_object_in_clutter(rng):
    looks = PartAppearance([3 * np.eye(4)], [np.zeros((4, 4, 1))], noise=0.3)
    points = np.concatenate([place(SQUARE, (5, 5), 2, 0.1), rng.uniform(0, 10, (50, 2))])
    features = 3 * np.eye(4)[np.concatenate([[2, 3, 0, 1], rng.integers(4, size=50)])]
    model = ConstellationModel([SQUARE], appearance=looks)
    assert model.infer(points, features=features).matches.tolist() == [2, 3, 0, 1] + [-1] * 50
    assert not model.infer(points, features=features[[0, 2, 1, *range(3, 54)]]).presence.any()


@pytest.mark.parametrize(("sigma", "least"), [(0.0, 1.0), (0.03, 0.95), (0.1, 0.7)])
def test_a_crowd_of_an_unknown_number(sigma, least):
    scenes = sample_constellations(
        1, sigma=sigma, templates=[SQUARE, TRIANGLE, SQUARE] * 40, spread=150, seed=1
    )
    result = ConstellationModel([SQUARE, TRIANGLE], copies=None).infer(scenes.points, scenes.mask)
    metrics = object_metrics(result.objects, scenes.objects, scenes.mask)
    assert min(metrics["precision"], metrics["recall"]) >= least
