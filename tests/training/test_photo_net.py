"""The net of CIFAR-10's best recipe, and the augmentation that goes with it."""

import pytest
import torch
from torch.nn import functional as F

from somcaps.training import load_model
from somcaps.training.augment import distort
from somcaps.training.named import named_settings
from somcaps.training.photo_net import Stage, Whiten
from somcaps.training.recipe import Recipe
from tests.datasets.support import write
from tests.datasets.test_cifar import FILES
from tests.training.support import flags, metrics, succeed


def test_the_recipe_has_under_a_million_parameters():
    model = Recipe(**named_settings("best", "cifar10", None)).build((3, 32, 32), 10)
    assert 900_000 < sum(p.numel() for p in model.parameters()) < 1_000_000


def test_whitening_decorrelates_smooth_and_nearly_grey_patches():
    noise = torch.randn(64, 1, 20, 20) + 0.3 * torch.randn(64, 3, 20, 20)
    images = F.avg_pool2d(noise, 5, stride=1)
    assert torch.corrcoef(F.unfold(images, 2).transpose(0, 1).flatten(1)).min() > 0.5
    white = Whiten(3)(images).transpose(0, 1).flatten(1)
    torch.testing.assert_close(torch.cov(white), torch.eye(12), rtol=0, atol=0.06)


def test_whitening_keeps_its_precision_under_autocast():
    whiten, images = Whiten(3), 0.9 + 0.002 * torch.rand(4, 3, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        found = whiten(images)
    assert torch.equal(found, whiten(images))


@pytest.mark.parametrize(
    ("widths", "passes"), [((4,), True), ((4, 4), True), ((4, 6, 4), True), ((4, 6), False)]
)
def test_a_stage_has_a_shortcut_where_the_widths_allow(widths, passes):
    stage, features = Stage(2, widths).eval(), torch.rand(3, 2, 7, 7)
    for weight in stage.rest.parameters():
        torch.nn.init.zeros_(weight)
    assert torch.equal(stage(features), stage.entry(features) if passes else torch.zeros(3, 6, 4, 4))


def test_seamless_shifts_reflect_and_erasing_takes_the_mean():
    ramp = torch.arange(1.0, 5).div(4).expand(64, 1, 4, 4)
    rows = {tuple(row.tolist()) for row in 4 * distort(ramp, shift=1, seamless=True)[:, 0, 0]}
    assert rows == {(1, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 4)}
    erased = distort(ramp, erase=2, seamless=True)
    assert erased[erased != ramp].unique().tolist() == [0.625]


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "model"), [((), "photo"), (("--model", "conv"), "conv")])
def test_the_best_recipe_resumes_a_run_of_either_net(tmp_path, asked, model):
    best = flags(
        write(tmp_path / "data", FILES), tmp_path / "run", "--dataset", "cifar10", "--recipe", "best"
    )
    succeed(*best, *asked, "--epochs", 1)
    succeed(*best, "--resume", "--epochs", 1)
    assert metrics(tmp_path / "run")["recipe"]["model"] == model
    assert isinstance(load_model(tmp_path / "run").backbone[0], Whiten) == (model == "photo")
