import pytest
import torch
from torch.nn import functional as F

import somcaps
from somcaps.models import ROUTERS, ScoreScale, conv_backbone, conv_capsnet, thesis_net
from somcaps.training.named import RECIPES
from somcaps.training.recipe import Recipe


def test_the_best_mnist_recipe_has_under_200k_parameters():
    model = Recipe(**RECIPES["best"]["mnist"]).build((1, 28, 28), 10)
    assert sum(p.numel() for p in model.parameters()) < 200_000


def test_the_thesis_net_routes_64_children_to_capsules_of_size_8():
    model, images = thesis_net(), torch.rand(2, 1, 28, 28)
    assert model.primary_capsules(images).shape == (2, 64, 8)
    assert model(images).capsules.shape == (2, 10, 8)


@pytest.mark.parametrize("routing", ROUTERS)
def test_every_parameter_gets_a_gradient(routing):
    model = conv_capsnet((3, 13, 18), 4, routing=routing, dim=5)
    scores, capsules = model(torch.rand(6, 3, 13, 18))
    assert (scores.shape, capsules.shape) == ((6, 4), (6, 4, 5))
    F.cross_entropy(scores, torch.arange(6) % 4).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert model.backbone[0].weight.grad.abs().max() > 0


@pytest.mark.parametrize("routing", ROUTERS)
def test_in_eval_a_score_does_not_depend_on_the_batch(routing):
    model, images = conv_capsnet((1, 12, 12), routing=routing), torch.rand(5, 1, 12, 12)
    model(images)
    together = model.eval()(images).scores
    torch.testing.assert_close(model(images[3:4]).scores, together[3:4], rtol=1e-4, atol=1e-4)


def test_a_new_model_is_in_training_mode_and_has_seen_no_batch():
    model = conv_capsnet()
    assert all(module.training for module in model.modules())
    assert {int(value) for name, value in model.state_dict().items() if "num_batches" in name} == {0}


@pytest.mark.parametrize("pool", [False, True])
def test_each_stage_halves_the_size_rounding_up(pool):
    assert conv_backbone(2, ((4,), (5, 6)), pool=pool)(torch.rand(2, 2, 9, 16)).shape == (2, 6, 3, 4)


def test_the_score_scale_is_one_affine_map_for_all_classes():
    scores = 5 * torch.randn(7, 3) + torch.tensor([0.0, 10.0, 20.0])
    torch.testing.assert_close(ScoreScale()(scores), 2 * (scores - scores.mean()) / scores.std(correction=0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: conv_capsnet(routing="kohonen"), ValueError, "routing must be one of 'som'"),
        (lambda: conv_capsnet((1, 8, 8)), ValueError, r"image_shape \(1, 8, 8\) does not fit"),
        (lambda: thesis_net((1, 8, 8)), ValueError, r"image_shape \(1, 8, 8\) does not fit"),
        (lambda: conv_capsnet((28, 28)), ValueError, "image_shape"),
        (lambda: conv_capsnet(stages=()), ValueError, "stages must hold at least one width"),
        (lambda: conv_capsnet(stages=((8,), ())), ValueError, "stages must hold at least one width"),
        (lambda: conv_capsnet(stages=((8, 0),)), ValueError, "each width must be at least 1"),
        (lambda: conv_capsnet()(torch.zeros(2, 1, 28, 28).byte()), TypeError, "images must be a floating"),
        (lambda: conv_capsnet()(torch.zeros(1, 28, 28)), ValueError, "images must have shape"),
        (lambda: conv_capsnet((1, 36, 36))(torch.zeros(2, 1, 28, 28)), ValueError, r"\(batch, 1, 36, 36\)"),
        (lambda: thesis_net()(torch.zeros(2, 3, 28, 28)), ValueError, r"\(batch, 1, 28, 28\), got \(2, 3"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_score_scale_is_public_and_takes_what_a_router_returns():
    assert somcaps.ScoreScale is ScoreScale
    routed = somcaps.SOMRouting(3, 4)(torch.randn(5, 6, 3, 4))
    scaled = ScoreScale()(routed)
    assert type(scaled) is type(routed)
    assert scaled.capsules is routed.capsules
    torch.testing.assert_close(scaled.scores, ScoreScale()(routed.scores))
