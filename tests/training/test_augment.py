import itertools

import pytest
import torch
from torch.nn import functional as F

from somcaps.training.augment import distort, reframe


def which(outputs, candidates):
    """Return the index of the one candidate that each output equals."""
    equal = (outputs[:, None] == torch.stack(candidates)).flatten(2).all(2)
    assert (equal.sum(1) == 1).all()
    return equal.int().argmax(1)


def test_by_default_nothing_changes_and_nothing_is_drawn():
    images = torch.rand(3, 2, 5, 7)
    state = torch.get_rng_state()
    assert torch.equal(distort(images), images)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("size", [(6, 9), (28, 28)])
def test_shift_gives_every_whole_pixel_move_and_no_other(size):
    image = torch.rand(2, *size)
    moves = [F.pad(image, (x, -x, y, -y)) for x, y in itertools.product(range(-2, 3), repeat=2)]
    assert len(which(distort(image.expand(250, -1, -1, -1), shift=2), moves).unique()) == 25


def test_flip_mirrors_about_half_left_to_right():
    image = torch.rand(3, 5, 8)
    mirrored = which(distort(image.expand(400, -1, -1, -1), flip=True), [image, image.flip(2)])
    assert 160 < mirrored.sum() < 240


def test_erase_blanks_one_square_in_about_half():
    blank = distort(torch.ones(400, 2, 9, 12), erase=4) == 0
    rows, columns = blank[:, 0].any(2), blank[:, 0].any(1)
    assert torch.equal(blank, (rows[:, :, None] & columns[:, None])[:, None].expand_as(blank))
    assert 160 < rows.any(1).sum() < 240
    for line in (rows, columns):
        assert set(line.sum(1).tolist()) == {0, 2, 3, 4}  # cut off at the edges
        assert line.any(0).all()


@pytest.mark.parametrize("warp", [0.5, pytest.param(1.0, marks=pytest.mark.slow)])
def test_warp_spans_its_documented_ranges(warp, monkeypatch):
    # An image of its own coordinates shows the matrix in its slopes, exactly if sampled bilinearly.
    sample = F.grid_sample
    monkeypatch.setattr(
        F, "grid_sample", lambda x, grid, _, **options: sample(x, grid, "bilinear", **options)
    )
    ramps = torch.stack(torch.meshgrid(torch.arange(9.0), torch.arange(9.0), indexing="xy")).double()
    out = 8 * distort(ramps.expand(500, -1, -1, -1) / 8, warp=warp)
    torch.testing.assert_close(out[:, :, 4, 4], torch.full((500, 2), 4.0).double())
    (a, c), (b, d) = (out[:, :, 4, 5] - 4).T, (out[:, :, 5, 4] - 4).T
    # Undoing the two stretches leaves a rotation times a shear; a mirror image would have a negative area.
    area = a * d - b * c
    assert (1 + 0.2 * warp) ** -2 < area.min() < 0.9
    assert 1.1 < area.max() < (1 - 0.2 * warp) ** -2
    angle = (c / a).atan().rad2deg().abs().max()
    assert 18 * warp < angle < 30 * warp


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch", [0, 1, 5])
def test_all_together_follow_the_seed_and_leave_the_input_alone(batch, dtype):
    images = torch.rand(batch, 3, 7, 10, dtype=dtype)
    before, results = images.clone(), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(distort(images, shift=2, warp=1.0, flip=True, erase=3))
    assert torch.equal(*results)
    assert torch.equal(images, before)
    assert (results[0].shape, results[0].dtype) == (images.shape, dtype)
    assert ((results[0] >= 0) & (results[0] <= 1)).all()


def test_spared_images_stay_sharp():
    images = torch.rand(400, 1, 6, 6)
    same = (distort(images, warp=1.0, spared=0.3) - images).abs().amax((1, 2, 3)) < 1e-4
    assert 0.22 < same.float().mean() < 0.38


def test_reframing_brings_in_no_background_and_never_mirrors():
    torch.testing.assert_close(
        reframe(torch.full((50, 3, 6, 9), 0.7), zoom=0.4), torch.full((50, 3, 6, 9), 0.7)
    )
    slopes = reframe(torch.linspace(0, 1, 21).expand(400, 1, 21, 21), zoom=0.4)[:, 0, 10, 10:12].diff() * 20
    assert 0.5 < slopes.min() < 0.65
    assert 1.05 < slopes.max() < 1.22


def test_light_scales_brightness_and_contrast_within_its_share():
    images = torch.tensor([0.3, 0.5]).expand(400, 1, 1, 2)
    changed = reframe(images, light=0.2).flatten(1)
    brightness = changed.mean(1) / 0.4
    for factor in (brightness, changed.diff()[:, 0] / 0.2 / brightness):
        assert (factor.min(), factor.max()) == (pytest.approx(0.8, abs=0.01), pytest.approx(1.2, abs=0.01))
