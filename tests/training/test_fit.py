import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import somcaps
from somcaps.datasets import DataError
from somcaps.models import CapsNet
from somcaps.training import TrainingError, fit, load_model
from tests.training.support import (
    assert_refused,
    assert_same_run,
    command,
    interrupted_after,
    read,
    slow_but,
    succeed,
)

LABELS = torch.arange(24) % 3
IMAGES = (60 * torch.rand(24, 3, 8, 10, generator=torch.Generator().manual_seed(0))).byte()
IMAGES[range(24), LABELS] += 150
SHORT = {"epochs": 1, "verbose": False, "device": "cpu"}


class Flowing(IterableDataset):
    def __iter__(self):
        return ({"image": image, "label": int(label)} for image, label in zip(IMAGES, LABELS, strict=True))


class Own(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.conv, self.last, self.unused = nn.Conv2d(3, 4, 3), nn.Linear(4 * 6 * 8, classes), nn.Linear(1, 1)
        self.conv.bias.requires_grad_(False)

    def forward(self, images):
        return self.last(nn.functional.dropout(self.conv(images), 0.1, self.training).view(len(images), -1))


@pytest.fixture(scope="module")
def expected():
    return fit(IMAGES, LABELS, **SHORT).state_dict()


FORMS = {
    "numpy-channels-last": (IMAGES.permute(0, 2, 3, 1).numpy(), LABELS.numpy()),
    "floats-and-text": (IMAGES / 255, [f"class {label}" for label in LABELS.tolist()]),
    "pillow": ([Image.fromarray(image.permute(1, 2, 0).numpy()) for image in IMAGES], LABELS.tolist()),
    "pair": ((IMAGES, LABELS),),
    "dataset": (TensorDataset(IMAGES / 255, LABELS),),
    "iterable": (Flowing(),),
}


@pytest.mark.parametrize("form", slow_but(FORMS, "pillow", "iterable"))
def test_every_form_of_data_trains_the_same_model(expected, form):
    torch.testing.assert_close(fit(*FORMS[form], **SHORT).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_the_command_is_fit(photos, tmp_path):
    succeed(photos, "--epochs", 1, "--device", "cpu", "--out", tmp_path / "a")
    model = fit(photos, out=tmp_path / "b", **SHORT | {"epochs": np.int64(1)})
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert model.predict(photos) == load_model(tmp_path / "b").predict(photos)


def test_it_leaves_no_trace_and_the_result_takes_images_in_any_form(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    model = fit(
        IMAGES, LABELS, classes=["r", "g", "b"], test_data=(IMAGES.flip(3), LABELS), **SHORT | {"epochs": 10}
    )
    assert (list(tmp_path.iterdir()), tuple(capsys.readouterr())) == ([], ("", ""))
    assert torch.equal(torch.get_rng_state(), state)
    assert (isinstance(model, CapsNet), model.training, model.metrics["test_accuracy"]) == (True, False, 1)

    green = IMAGES[1].permute(1, 2, 0).numpy()
    Image.fromarray(green).save("green.png")
    model.train()
    forms = ("green.png", tmp_path, green, IMAGES[1], IMAGES[1:2] / 255, [Image.open("green.png")])
    assert len({model.predict(form)[0][1:] for form in forms}) == 1
    assert (model.predict(green)[0].label, model.training) == ("g", True)
    assert (model.predict([]), model.probabilities([]).shape) == ([], (0, 3))
    assert model.evaluate(IMAGES, LABELS).accuracy == 1


@pytest.mark.slow
def test_each_data_set_s_own_class_names_are_followed():
    forward, backward = TensorDataset(IMAGES, LABELS), TensorDataset(IMAGES.flip(3), 2 - LABELS)
    forward.classes, backward.classes = ["r", "g", "b"], ["b", "g", "r"]
    model = fit(forward, validation_data=backward, **SHORT | {"epochs": 10})
    assert model.classes == ("r", "g", "b")
    assert model.metrics["validation_accuracy"] == model.evaluate(backward).accuracy == 1


def test_grey_arrays_and_numbered_classes():
    model = fit(IMAGES[:, 0], torch.tensor([10, 2, 7])[LABELS], **SHORT)
    assert (model.classes, model.image_shape) == (("2", "7", "10"), (1, 8, 10))
    counts = [
        len(model.predict(images)) for images in (IMAGES[0, 0], IMAGES[0, :1], IMAGES[:3, 0], IMAGES[:5])
    ]
    assert counts == [1, 1, 3, 5]


@pytest.mark.slow
def test_a_thousand_classes():
    model = fit(torch.rand(2000, 1, 8, 8), torch.arange(2000) // 2, batch_size=250, num_types=2, **SHORT)
    assert model.primary_capsules(torch.rand(1, 1, 8, 8)).shape[1] == 2 * 2 * 2
    assert (model.classes[-1], model.metrics["validation_samples"]) == ("999", 1000)


@pytest.mark.slow
def test_your_own_model_is_trained_in_place_resumed_and_loaded(tmp_path):
    def new():
        torch.manual_seed(0)
        return Own()

    given, own = SHORT | {"epochs": 20, "lr": 0.02}, new()
    model = fit(IMAGES, LABELS, model=own, out=tmp_path / "a", **given)
    assert model.metrics["validation_accuracy"] == 1
    assert torch.equal(own.conv.bias, new().conv.bias)
    torch.testing.assert_close(read(tmp_path / "a/weights.pt"), own.state_dict(), rtol=0, atol=0)
    with interrupted_after(2), pytest.raises(KeyboardInterrupt):
        fit(IMAGES, LABELS, model=new(), out=tmp_path / "b", **given)
    fit(IMAGES, LABELS, model=Own(), out=tmp_path / "b", resume=True, **given)
    assert_same_run(tmp_path / "a", tmp_path / "b")

    assert load_model(tmp_path / "a", model=Own()).predict(IMAGES) == model.predict(IMAGES)
    with pytest.raises(TrainingError, match="names and shapes of this model's"):
        load_model(tmp_path / "a", model=Own(4))
    assert_refused(command("predict", tmp_path / "a", "a.png"), tmp_path / "a/checkpoint.pt", "as model=")


def test_your_own_capsule_net_reports_each_layer():
    primary = somcaps.PrimaryCaps(3, 2, 4, 3, 2)
    hidden = somcaps.CapsuleLayer(somcaps.ReducedVotes(24, 4, 5, 4, gain=9), somcaps.DynamicRouting(5, 4))
    last = somcaps.CapsuleLayer(somcaps.ReducedVotes(5, 4, 3, 4), somcaps.SOMRouting(3, 4), fused=False)
    found = fit(IMAGES, LABELS, model=nn.Sequential(primary, hidden, last), **SHORT).metrics["layer_backends"]
    assert (list(found), found["model.2"]) == (["model.1", "model.2"], ["reference"])


@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        ((IMAGES, LABELS[:5]), {}, DataError, "24 images, but 5 labels"),
        ((IMAGES,), {}, DataError, "pass their labels too"),
        ((5,), {}, TypeError, "data must be a path"),
        (("folder", LABELS), {}, TypeError, "labels must be left out"),
        ((IMAGES / 255 - 0.5, LABELS), {}, DataError, "no mean taken off"),
        ((IMAGES, LABELS), {"epoch": 1}, TypeError, "no setting 'epoch'"),
        ((IMAGES, LABELS), {"lr": 0}, ValueError, "lr must be above 0"),
        ((IMAGES, LABELS), {"resume": True}, ValueError, "resume needs the out"),
        ((IMAGES, LABELS), {"classes": ["a", "a", "b"]}, DataError, "'a' is there twice"),
        ((IMAGES, LABELS), {"model": Own}, TypeError, "model must be a torch.nn.Module"),
        (
            (IMAGES, LABELS),
            {"model": Own(4)},
            TrainingError,
            r"shape \(2, 3\), one for each class, got \(2, 4\)",
        ),
        ((IMAGES, LABELS), {"model": Own(), "image_size": 9}, TrainingError, r"fails on .*\(2, 3, 9, 9\)"),
    ],
)
def test_bad_arguments_are_named(given, options, error, message):
    with pytest.raises(error, match=message):
        fit(*given, **SHORT | options)
