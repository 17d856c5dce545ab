"""The recipes that follow a paper, and a model with a decoder."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import somcaps
from somcaps.models import conv_capsnet, thesis_net
from somcaps.models.reference import DecodingCapsNet
from somcaps.training import TrainingError, fit, load_model, reconstructions
from somcaps.training.classifier import DecodingClassifier
from somcaps.training.named import named_settings
from somcaps.training.objective import Objective
from somcaps.training.optimizer import learning_rate, make_optimizer
from somcaps.training.recipe import Recipe
from somcaps.training.samples import Sample
from tests.training.support import (
    assert_refused,
    assert_same_run,
    command,
    digits,
    flags,
    metrics,
    succeed,
    train,
)
from tests.training.test_fit import IMAGES, LABELS, SHORT


def named(name, dataset="mnist", **changes):
    return Recipe(**named_settings(name, dataset, None) | {"dataset": dataset} | changes)


def test_the_thesis_s_net_has_its_size_its_start_and_raw_mean_scores():
    net = named("thesis", "smallnorb").build((2, 48, 48), 5)
    assert sum(p.numel() for p in net.parameters()) == 670_528  # the thesis rounds it to 670,500
    assert repr(net.head.routing) == repr(somcaps.SOMRouting.thesis(5, 8))
    assert type(net.scale) is nn.Identity
    for conv in (net.backbone[0], net.backbone[2], net.primary.conv):
        bound = math.sqrt(6 / ((conv.in_channels + conv.out_channels) * math.prod(conv.kernel_size)))
        assert (conv.weight.abs().max().item(), conv.bias.any()) == (pytest.approx(bound, rel=0.01), False)
    assert net.head.votes.weight.var().item() == pytest.approx(2 / (784 * 8), rel=0.02)
    assert net.head.votes.weight.abs().max() > 3 * net.head.votes.weight.std()  # normal, not uniform


def test_the_thesis_s_steps_are_those_of_a_plain_loop():
    recipe = named("thesis")
    net, twin = recipe.build((1, 22, 22), 10), thesis_net((1, 22, 22)).double()
    twin.head.routing, twin.scale = somcaps.SOMRouting(10, 8).double(), nn.Identity()
    twin.load_state_dict(net.double().state_dict())
    ours, plain = make_optimizer(net, recipe), torch.optim.NAdam(twin.parameters(), 1e-3, eps=1e-7)
    for _ in range(2):
        images, labels = torch.rand(2, 1, 22, 22).double(), torch.randint(10, (2,))
        (Objective(net, recipe)(images, labels[:, None])[0] / 2).backward()
        F.cross_entropy(twin(images).scores, labels).backward()
        for optimizer in (ours, plain):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), atol=1e-5, rtol=0)
    assert {learning_rate(recipe, step, 100) for step in (0, 50, 99)} == {1e-3}


@pytest.mark.slow
def test_the_thesis_recipe_tests_its_best_epoch_and_can_be_given_more(tmp_path):
    given = ("--recipe", "thesis", "--option", "winners=softmax", "--batch-size", 18)
    data, whole, grown = digits(tmp_path / "data", train=20, size=(22, 22)), tmp_path / "a", tmp_path / "b"
    succeed(*flags(data, whole, *given, "--epochs", 2))
    succeed(*flags(data, grown, *given, "--epochs", 1))
    succeed("--resume", "--out", grown, "--epochs", 2, "--device", "cpu")
    assert_same_run(whole, grown)
    assert_refused(train("--resume", "--out", grown, "--epochs", 1), grown / "checkpoint.pt", "epochs=2")
    found = metrics(whole)
    assert [found[f"{split}_samples"] for split in ("train", "validation", "test")] == [18, 2, 10]
    recipe = found["recipe"]
    assert recipe["options"] == {"parent_norm": None, "reduction": "mean", "winners": "softmax"}
    assert (recipe["keep_best"], recipe["dim"], recipe["stages"]) == (True, None, None)


def test_another_router_does_not_get_the_thesis_s_options():
    assert Recipe(**named_settings("thesis", "mnist", None, "dynamic") | {"routing": "dynamic"}).options == {}


def decoding_net():
    """Return a small net of Sabour's form, for `IMAGES`."""
    head = somcaps.CapsuleLayer(somcaps.ReducedVotes(24, 4, 3, 4, gain=9), somcaps.DynamicRouting(3, 4))
    primary = somcaps.PrimaryCaps(3, 2, 4, 3, 2)
    net = DecodingCapsNet(nn.Identity(), primary, head, nn.Identity(), image_shape=(3, 8, 10))
    net.decoder = somcaps.DenseDecoder(3, 4, (3, 8, 10), hidden=(16,))
    return net


@pytest.mark.parametrize("objects", [1, 2])
def test_sabour_s_loss_is_the_margin_loss_and_the_reconstruction(objects):
    net, images, labels = decoding_net(), IMAGES[:4] / 255, torch.rand(4, 3).argsort(1)[:, :objects]
    routed, present = net(images), torch.zeros(4, 3).scatter(1, labels, 1.0)
    lengths = routed.capsules.norm(dim=2)
    margin = present * (0.9 - lengths).relu() ** 2 + 0.5 * (1 - present) * (lengths - 0.1).relu() ** 2
    drawn = sum(net.decoder(routed.capsules * F.one_hot(each, 3)[:, :, None]) for each in labels.T)
    expected = margin.sum() + 0.01 * (drawn.clamp(max=1) - images).square().sum()
    found = Objective(net, named("sabour"))(images, labels)[0]
    gradients = [torch.autograd.grad(loss, list(net.parameters())) for loss in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]))
    assert learning_rate(named("sabour"), 4000, 1) == pytest.approx(1e-3 * 0.96**2)


def test_fit_trains_a_decoder_and_turns_lengths_into_probabilities(tmp_path):
    net = decoding_net()

    def error():
        return (net.reconstruct(net(IMAGES / 255), LABELS) - IMAGES / 255).square().mean()

    before = error()
    model = fit(IMAGES, LABELS, model=net, out=tmp_path, **SHORT | {"epochs": 12, "lr": 0.1})
    assert error() < before / 3
    assert model(IMAGES / 255).scores.max() < 1
    # As logits, lengths would give at most e / (e + 2).
    assert model.probabilities(IMAGES)[range(24), LABELS].mean() > 0.7
    assert load_model(tmp_path, model=decoding_net()).predict(IMAGES) == model.predict(IMAGES)


def test_fit_says_what_it_would_leave_untrained_or_misread():
    net = decoding_net()
    with pytest.warns(UserWarning, match="decoder is not trained"):
        fit(IMAGES, LABELS, model=net, reconstruction=0, **SHORT)
    bare = nn.Sequential(net.primary, net.head)
    with pytest.warns(UserWarning, match="lengths of its capsules.*loss='margin'"):
        fit(IMAGES, LABELS, model=bare, **SHORT)
    with pytest.raises(TrainingError, match="needs a model with a method reconstruct"):
        fit(IMAGES, LABELS, model=bare, reconstruction=1, **SHORT)


def test_the_metrics_say_nothing_of_a_net_that_was_not_trained():
    own = conv_capsnet((1, 12, 12), 3, routing="dynamic")
    recipe = fit(torch.rand(24, 1, 12, 12), LABELS, model=own, **SHORT).metrics["recipe"]
    assert {recipe[name] for name in ("routing", "stages", "num_types", "dim", "pool", "options")} == {None}
    assert (Recipe().described()["dim"], Recipe(model="photo").described()["pool"]) == (16, None)


def test_the_pictures_show_what_the_decoder_draws():
    model = DecodingClassifier(decoding_net(), ("a", "b", "c")).eval()
    sample = Sample(IMAGES, LABELS[:, None], None, None)
    routed = model(IMAGES[:3] / 255)
    moved = somcaps.functional.mask_capsules(routed)[:1].clone()
    moved[0, routed.scores[0].argmax(), 3] += 0.25

    def ends_with(picture, image):
        """Compare the last cell, in which each pixel is 6 x 6."""
        cell = np.asarray(picture, float)[-52:-4:6, -64:-4:6].transpose(2, 0, 1)
        return np.abs(cell - 255 * image.detach().numpy()).max() < 0.6

    assert ends_with(reconstructions.side_by_side(model, sample), model.reconstruct(routed)[2])
    assert ends_with(reconstructions.dimensions(model, sample), model.decoder(moved)[0])
    assert not ends_with(reconstructions.dimensions(model, sample), model.reconstruct(routed)[0])


@pytest.mark.slow
@pytest.mark.parametrize("routing", ["dynamic", "som"])
def test_the_sabour_recipe_trains_and_evaluate_saves_its_pictures(tmp_path, routing):
    given = flags(digits(tmp_path / "data", size=(17, 17)), tmp_path / "run", "--recipe", "sabour")
    succeed(*given, "--routing", routing, "--epochs", 1, "--limit", 2)
    found = json.loads(command("evaluate", tmp_path / "run", "--json", "--device", "cpu").out)
    assert found["accuracy"] == metrics(tmp_path / "run")["test_accuracy"]
    for name, rows in (("reconstructions.png", 2), ("dimensions.png", 16)):
        with Image.open(tmp_path / "run" / name) as picture:
            assert picture.height // (3 * 17 + 4) == rows


def test_affine_distortion_is_the_same_each_time_and_brings_in_no_background():
    images = torch.full((300, 1, 28, 28), 90, dtype=torch.uint8)
    images[:, :, 4:24, 13:15] = 250
    sample, state = Sample(images, torch.zeros(300, 1).long(), None, None), torch.get_rng_state()
    first, second = (sample.distorted().images.read() for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)
    assert (first[:, 0, :, 0] == 90).all()
    top, bottom = (first[:, 0, row].argmax(1) for row in (9, 18))
    assert 3 <= (top - bottom).abs().max() <= 8


def test_evaluate_scores_on_distorted_images(trained):
    result = command("evaluate", trained[0], "--affine", "--json")
    assert (json.loads(result.out)["samples"], "affinely distorted" in result.err) == (6, True)
    model, wrong = load_model(trained[0]), (IMAGES, torch.zeros(24).long())
    plain, distorted = (model.evaluate(*wrong, affine=affine).mistakes for affine in (False, True))
    assert [each.probability for each in plain] != [each.probability for each in distorted]
