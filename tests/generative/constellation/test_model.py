import math

import numpy as np
import pytest
import torch

from somcaps.generative import ConstellationModel, sample_constellations, segmentation_metrics

from .helpers import GUIDED, KITE, RANDOM, SQUARE, TRIANGLE, design, name, posed, tensors

MODEL = ConstellationModel([SQUARE, TRIANGLE, SQUARE])


def accuracy(model, scenes, **options):
    result = model.infer(scenes.points, scenes.mask, **options)
    return segmentation_metrics(result.objects, scenes.objects, scenes.mask)["scene_accuracy"].mean()


@pytest.mark.slow
@pytest.mark.parametrize(("sigma", "least"), [(0.0, 0.995), (0.1, 0.95), (0.25, 0.82)])
@pytest.mark.parametrize("options", [{}, {"method": "sinkhorn"}], ids=["default", "sinkhorn"])
def test_benchmark_accuracy(sigma, least, options):
    assert accuracy(MODEL, sample_constellations(500, sigma=sigma, seed=7), **options) >= least


@pytest.mark.slow
@pytest.mark.parametrize(("method", "least"), [("sinkhorn", 0.74), ("mixture", 0.6)])
def test_the_papers_random_start_solves_most_scenes(method, least):
    assert (
        accuracy(MODEL, sample_constellations(64, sigma=0.1, seed=7), method=method, start="random") >= least
    )


def test_ten_times_the_objects():
    scenes = sample_constellations(2, templates=[SQUARE, TRIANGLE, SQUARE] * 10, spread=76, seed=7)
    assert accuracy(ConstellationModel(scenes.templates), scenes) == 1


@pytest.mark.parametrize("sizes", [(3, 5, 8), (20, 6), (4,)])
def test_any_templates(sizes):
    rng = np.random.default_rng(0)
    templates = [rng.normal(size=(size, 2)) for size in sizes]
    scenes = sample_constellations(6, templates=templates, sigma=0.002, seed=0)
    result = ConstellationModel(templates).infer(scenes.points, scenes.mask)
    assert torch.equal(result.objects, scenes.objects)
    assert torch.equal(result.responsibilities.argmax(-1)[scenes.mask], scenes.parts[scenes.mask])


@pytest.mark.parametrize(
    "template", [[(0, 0), (1, 0)], [(0, 0), (1, 0), (3, 0)], [(0, 0), (0, 0), (1, 0), (0, 2)]]
)
@pytest.mark.parametrize("options", GUIDED[:2], ids=name)
def test_pairs_lines_and_coincident_parts(template, options):
    points = torch.cat([posed(KITE, (0, 0), 2, 1), posed(template, (6, 1), 1, 0.3)])
    result = ConstellationModel([KITE, template]).infer(points[None], **options)
    assert result.objects[0].tolist() == [0] * 5 + [1] * len(template)


@pytest.mark.parametrize("options", GUIDED, ids=name)
def test_poses_are_in_the_users_units(options):
    model = ConstellationModel([KITE, SQUARE, TRIANGLE])
    points = torch.cat([posed(KITE, (400, 120), 50, 2.5), posed(TRIANGLE, (90, 300), 30, -1)])
    result = model.infer(points[None], **options)
    expected = [
        [400, 120, 50 * math.cos(2.5), -50 * math.sin(2.5)],
        [0, 0, 0, 0],
        [90, 300, 30 * math.cos(-1), -30 * math.sin(-1)],
    ]
    torch.testing.assert_close(result.poses[0], torch.tensor(expected), atol=1e-3, rtol=0)
    torch.testing.assert_close(result.presence[0], torch.tensor([1.0, 0, 1]))
    torch.testing.assert_close(result.responsibilities[0] @ result.parts[0], points)
    torch.testing.assert_close(design(model.templates[0]) @ result.poses[0, 0], points[:5])


def test_a_symmetric_template_gets_its_smallest_rotation_and_twins_go_in_order():
    points = torch.cat([posed(SQUARE, (9, 0), 1, 0.2 + math.pi / 2), posed(SQUARE, (0, 0), 2, -0.5)])
    result = MODEL.infer(points[None])
    assert result.objects[0].tolist() == [0] * 4 + [2] * 4
    angles = torch.atan2(-result.poses[0, ::2, 3], result.poses[0, ::2, 2])
    torch.testing.assert_close(angles, torch.tensor([0.2, -0.5]))


@pytest.mark.slow
@pytest.mark.parametrize("options", GUIDED + RANDOM, ids=name)
def test_a_scene_does_not_depend_on_its_batch_or_padding(options):
    scenes = sample_constellations(5, sigma=0.1, seed=3)
    points = scenes.points * torch.tensor([1, 1000, 1, 0.01, 5])[:, None, None]
    state = torch.get_rng_state()
    batch = MODEL.infer(points.masked_fill(~scenes.mask[..., None], torch.nan), scenes.mask, **options)
    assert torch.equal(state, torch.get_rng_state())
    assert len(scenes.mask.sum(1).unique()) < 5
    for b, mask in enumerate(scenes.mask):
        alone = MODEL.infer(points[b, mask][None], **options)
        assert torch.equal(alone.objects[0], batch.objects[b, mask])
        torch.testing.assert_close(alone.poses[0], batch.poses[b], rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(alone.elbo[0], batch.elbo[b], rtol=1e-4, atol=1e-2)

    assert (batch.objects[~scenes.mask] == -1).all()
    assert torch.equal(batch.unexplained, scenes.mask & (batch.objects == -1))
    torch.testing.assert_close(batch.responsibilities.sum(-1), (batch.objects >= 0).float())
    assert all(field.isfinite().all() for field in tensors(batch).values())


def test_the_order_of_points_does_not_matter():
    scenes = sample_constellations(50, sigma=0.25, clutter=1, seed=0)
    forward, backward = MODEL(scenes.points, scenes.mask), MODEL(scenes.points.flip(1), scenes.mask.flip(1))
    assert segmentation_metrics(forward.objects, backward.objects.flip(1))["scene_accuracy"].all()


def test_the_elbo_prefers_the_cleaner_scene_and_agrees_between_ransac_and_sinkhorn():
    clean = torch.cat([posed(SQUARE, (0, 0), 1, 0), posed(TRIANGLE, (4, 0), 1, 1)])
    points = torch.stack([clean, clean + 0.2 * torch.arange(14.0).view(7, 2).square().sin()])
    full = ConstellationModel([SQUARE, TRIANGLE])
    elbo = full.infer(points).elbo
    assert elbo[0] > elbo[1] + 1
    torch.testing.assert_close(full.infer(points, method="sinkhorn").elbo, elbo)
    # An absent square makes each match 1 in 11, not 1 in 7, and adds four dummy rows over its four parts.
    torch.testing.assert_close(MODEL.infer(points).elbo, elbo - 7 * math.log(11 / 7) - 4 * math.log(11 / 4))


@pytest.mark.slow
def test_seed_and_restarts_steer_the_random_start():
    scenes = sample_constellations(8, seed=0)
    first, again, other, more = (
        MODEL.infer(
            scenes.points, scenes.mask, method="mixture", start="random", seed=seed, restarts=restarts
        )
        for seed, restarts in [(0, 1), (0, 1), (1, 1), (0, 8)]
    )
    assert torch.equal(first.responsibilities, again.responsibilities)
    assert not torch.equal(first.objects, other.objects)
    assert more.elbo.mean() > first.elbo.mean()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8])
def test_types(dtype):
    points = (torch.tensor([SQUARE]) * 60).to(dtype)
    result = MODEL.infer(points)
    assert result.poses.dtype == (dtype if dtype == torch.float64 else torch.float32)
    assert result.poses[0, 0, :2].tolist() == pytest.approx([120, 120])


@pytest.mark.parametrize("options", [GUIDED[0], RANDOM[1]], ids=name)
def test_autocast_gradients_and_the_default_device_do_not_leak_in(options):
    points = posed(SQUARE, (3, 1), 1, 0.4)[None]
    expected = MODEL.infer(points, **options)
    with torch.autocast("cpu"), torch.device("meta"):
        result = MODEL.infer(points.clone().requires_grad_(), **options)
    torch.testing.assert_close(tensors(result), tensors(expected))
    assert not result.poses.requires_grad


def test_templates_are_normalised_and_saved():
    model = ConstellationModel([torch.tensor(SQUARE) * 100.0 + 5000, KITE[:4]])
    for template in model.templates:
        torch.testing.assert_close(template.mean(0), torch.zeros(2))
        torch.testing.assert_close(template.square().sum(), torch.tensor(4.0))
    twins = ConstellationModel([SQUARE, SQUARE])
    twins.load_state_dict(model.state_dict())
    assert twins.infer(posed(KITE[:4], (0, 0), 1, 0)[None]).objects.tolist() == [[1] * 4]


@pytest.mark.parametrize(
    ("templates", "error", "message"),
    [
        ([], ValueError, "templates must hold at least one"),
        (None, TypeError, "templates must be a list"),
        (SQUARE, ValueError, r"templates\[0\] must have shape \(parts, 2\)"),
        ([SQUARE, [(1, 1), (1, 1)]], ValueError, r"templates\[1\] must have at least two distinct"),
        ([[(1, 1)]], ValueError, "two distinct"),
        ([[(0, 0), (1, math.nan)]], ValueError, "finite"),
        ([[(0, 0), (1,)]], TypeError, "array of numbers"),
    ],
)
def test_bad_templates(templates, error, message):
    with pytest.raises(error, match=message):
        ConstellationModel(templates)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"points": torch.zeros(2, 4)}, ValueError, r"or \(points, 2\), got \(2, 4\)"),
        ({"points": torch.zeros(1, 4, 3)}, ValueError, "points must have shape"),
        ({"points": "stars.csv"}, TypeError, "points must be an array of numbers"),
        ({"points": [(0, 0), (1,)]}, TypeError, "rows of one length"),
        ({"points": [SQUARE, [(1, 2, 3)]]}, ValueError, r"points\[1\] must have shape \(points, 2\)"),
        ({"points": np.zeros((4, 2), complex)}, TypeError, "real numbers"),
        ({"points": [SQUARE, TRIANGLE], "mask": [[True] * 3, [True] * 4]}, ValueError, "for each point"),
        ({"points": np.ma.masked_equal(SQUARE, 3)}, ValueError, r"finite.*points\[1\]"),
        ({"radius": 5}, TypeError, "radius must be a pair"),
        ({"radius": (5, 5)}, ValueError, "room for noise"),
        ({"radius": (-1, 5)}, ValueError, r"radius\[0\] must be at least 0"),
        ({"radius": (1, math.nan)}, ValueError, r"radius\[1\] must be finite"),
        ({"false_alarm": 0}, ValueError, "false_alarm must be above 0"),
        ({"false_alarm": 5}, ValueError, "false_alarm must be at most 1"),
        ({"min_parts": 2}, ValueError, "min_parts must be at least 3"),
        ({"mirror": "no"}, TypeError, "mirror must be True or False"),
        ({"mirror": True, "method": "mixture", "start": "random"}, ValueError, "mirror needs start='ransac'"),
        ({"mask": torch.ones(1, 4)}, TypeError, "mask must be a bool"),
        ({"mask": torch.ones(1, 5, dtype=torch.bool)}, ValueError, "mask must have shape"),
        ({"method": "em"}, ValueError, "method must be one of"),
        ({"start": "random"}, ValueError, "needs method"),
        ({"tolerance": 0}, ValueError, "tolerance must be above 0"),
        ({"restarts": 0}, ValueError, "restarts must be at least 1"),
        ({"features": torch.zeros(1, 4, 3)}, ValueError, "appearance=PartAppearance"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        MODEL.infer(**{"points": torch.zeros(1, 4, 2), **arguments})


def test_a_flipped_numpy_template_is_taken():
    corners = torch.tensor([[0.0, 0.0], [0.0, 9.0], [5.0, 9.0]])
    flipped, plain = ConstellationModel([corners.numpy()[:, ::-1]]), ConstellationModel([corners.flip(1)])
    torch.testing.assert_close(flipped.templates, plain.templates)
