"""The forms that scenes, templates and results may take, and what earlier releases stored."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from somcaps.generative import ConstellationModel, PartAppearance, sample_constellations
from tests.conftest import ROOT

from .helpers import ARROW, GUIDED, HOUSE, KITE, SQUARE, TRIANGLE, name, place, tensors

MODEL = ConstellationModel([HOUSE, ARROW])
SCENE = np.concatenate([np.array(HOUSE) * 10 + 100, np.array(ARROW) * 10 + 300, [(40, 250)]])
LABELS = [0] * 5 + [1] * 4 + [-1]
STRAYS = np.random.default_rng(0).uniform(-100, 400, (70, 2))
clean_or_cluttered = pytest.mark.parametrize("strays", [STRAYS[:0], STRAYS], ids=["clean", "cluttered"])


@pytest.mark.parametrize(
    "form",
    [
        np.array,
        np.ndarray.tolist,
        torch.tensor,
        lambda points: [tuple(row) for row in points],
        lambda points: list(torch.tensor(points)),
        lambda points: points.astype(">f4"),
        lambda points: points.astype(np.uint16),
        lambda points: np.asfortranarray(points[::-1])[::-1],
    ],
)
def test_one_scene_in_any_form_is_a_batch_of_one_without_the_axis(form):
    result, batch = MODEL.infer(form(SCENE)), MODEL.infer(SCENE[None])
    assert result.objects.tolist() == LABELS
    assert_close(tensors(result), {key: x[0] for key, x in tensors(batch).items()}, check_dtype=False)
    assert result.errors.shape == result.surprise.shape == result.angles.shape == (2,)


def test_scenes_of_different_sizes_are_padded():
    scenes = [SCENE.tolist(), [], torch.tensor(SCENE[5:9]), SCENE[:5].astype(int)]
    result = MODEL.infer(scenes, [np.arange(len(scene)) > 0 for scene in scenes])
    assert result.objects.tolist() == [
        [-1, *LABELS[1:]],
        [-1] * 10,
        [-1, 1, 1, 1] + [-1] * 6,
        [-1] + [0] * 4 + [-1] * 5,
    ]
    assert result.unexplained.nonzero().tolist() == [[0, 9]]
    assert MODEL.infer([]).objects.shape == (0,)


def test_features_and_learning_take_lists_too():
    looks = PartAppearance([np.zeros((4, 1))], [np.ones((4, 1, 1))], noise=0.01)
    model = ConstellationModel([ARROW], copies=2, appearance=looks)
    two = [*ARROW, *(np.array(ARROW) + 9)]
    result = model.infer([ARROW, two], features=[[[1.0]] * 4, [[-1.0]] * 4 + [[0.5]] * 4])
    assert_close(result.latents[..., 0], torch.tensor([[1, 0], [-1, 0.5]]), atol=1e-3, rtol=0)
    learnt = ConstellationModel.from_scenes([ARROW, two], sizes=[4], copies=[2], restarts=1)
    assert learnt.infer(ARROW).errors.max() < 0.01


def test_copies_are_templates_listed_that_often():
    scenes = sample_constellations(8, sigma=0.1, seed=0)
    model, listed = (
        ConstellationModel([SQUARE, TRIANGLE], copies=(2, 1)),
        ConstellationModel([SQUARE, SQUARE, TRIANGLE]),
    )
    model.load_state_dict(listed.state_dict())
    result = model.infer(scenes.points, scenes.mask)
    assert_close(tensors(result), tensors(listed.infer(scenes.points, scenes.mask)))
    assert result.template_ids.tolist() == [0, 0, 1]


@clean_or_cluttered
@pytest.mark.parametrize("options", GUIDED[:2], ids=name)
def test_an_unknown_number_gets_as_many_objects_as_are_found(options, strays):
    arrows = [place(ARROW, (60 * k, 0), 10 + k, k) for k in range(3)]
    scenes = [np.concatenate([*arrows[:count], place(KITE, (50, 90), 20), strays]) for count in (3, 1)]
    result = ConstellationModel([ARROW, KITE], copies=[None, 1]).infer(scenes, **options)
    assert (result.template_ids.tolist(), result.sizes) == ([0, 0, 0, 1], (4, 4, 4, 5))
    assert result.presence.round(decimals=3).tolist() == [[1, 1, 1, 1], [1, 0, 0, 1]]
    assert ConstellationModel([ARROW], copies=2).infer(scenes[0]).presence.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("copies", "error", "message"),
    [
        (0, ValueError, "at least 1"),
        ([1], ValueError, "2 entries"),
        ("any", TypeError, "None for any"),
        ([1, 2.5], TypeError, r"copies\[1\]"),
    ],
)
def test_bad_copies(copies, error, message):
    with pytest.raises(error, match=message):
        ConstellationModel([HOUSE, ARROW], copies=copies)


@clean_or_cluttered
@pytest.mark.parametrize("options", GUIDED, ids=name)
def test_mirror_images_and_readable_poses(options, strays):
    mirrored = place(np.array(KITE) * (1, -1), (200, 50), 30, -2.5)
    objects = np.concatenate(
        [place(KITE, (0, 10), 20, 1), mirrored, place(np.array(HOUSE) * (1, -1), (90, 200), 40)]
    )
    model, points = ConstellationModel([KITE, HOUSE], copies=(2, 1)), np.concatenate([objects, strays])
    result = model.infer(points, mirror=True, **options)
    # A house is its own mirror image, turned.
    assert result.mirrored.tolist() == [False, True, False]
    np.testing.assert_allclose(result.centres, [(0, 10), (200, 50), (90, 200)], atol=1e-3)
    np.testing.assert_allclose(result.scales, [20, 30, 40], atol=1e-3)
    np.testing.assert_allclose(result.angles.abs(), [1, 2.5, math.pi], atol=1e-4)
    assert result.angles[1] < 0 < result.angles[0]
    np.testing.assert_allclose(result.parts[result.matches[:15]], objects, atol=1e-3)
    assert model.infer(points, tolerance=0.01, min_parts=4).objects[5:10].tolist() == [-1] * 5


@clean_or_cluttered
def test_radius_admits_only_objects_of_that_size(strays):
    points = np.concatenate([place(KITE, (0, 0), 20), place(KITE, (90, 0), 23), strays])
    model = ConstellationModel([KITE], copies=2)
    for radius, expected in [
        ((15, 21), [20, 0]),
        (np.array([21.0, 30]), [23, 0]),
        (torch.tensor([0, 30]), [20, 23]),
    ]:
        np.testing.assert_allclose(
            model.infer(points, radius=radius, tolerance=0.02).scales, expected, atol=1e-4
        )


@clean_or_cluttered
def test_a_symmetric_template_is_turned_least(strays):
    result = ConstellationModel([SQUARE]).infer(
        np.concatenate([place(SQUARE, (9, 9), 30, 0.3 - math.pi / 2), strays])
    )
    assert result.angles.item() == pytest.approx(0.3)
    assert result.matches[:4].tolist() == [3, 0, 1, 2]


def test_a_result_is_whole_when_saved_or_copied_and_so_is_one_that_version_0_3_saved(tmp_path):
    result = MODEL.infer(SCENE)
    torch.save(result, tmp_path / "result.pt")
    files = tmp_path / "result.pt", ROOT / "tests/fixtures/format-3/constellation_result.pt"
    for other in (copy.deepcopy(result), *(torch.load(file, weights_only=True) for file in files)):
        assert torch.equal(other.responsibilities, torch.eye(10, 9).double())
        assert_close(tensors(other), tensors(result))
        assert_close(other.surprise, result.surprise)
        assert (other.template_ids.tolist(), other.sizes) == ([0, 1], (5, 4))


@pytest.mark.parametrize("case", ["plain", "features", "sinkhorn"])
def test_what_the_first_release_stored_gives_the_results_that_it_stored(case):
    with torch.serialization.safe_globals([ConstellationModel, PartAppearance, set]):
        stored = torch.load(ROOT / "tests/fixtures/format-1/constellations.pt", weights_only=True)
    blank = PartAppearance(
        torch.zeros(11, 3).split([4, 3, 4]), torch.zeros(11, 3, 1).split([4, 3, 4]), noise=1.0
    )
    rebuilt = ConstellationModel([ARROW, TRIANGLE, ARROW], appearance=blank)
    rebuilt.load_state_dict(stored["state"])
    options = {"method": "sinkhorn" if case == "sinkhorn" else "ransac"}
    options["features"] = None if case == "plain" else stored["features"]
    for model in (stored["model"], rebuilt):
        found = model(stored["points"], stored["mask"], **options)
        assert_close(tensors(found), tensors(stored["results"][case]), atol=2e-3, rtol=1e-4)
    assert repr(stored["model"]) == repr(rebuilt)
