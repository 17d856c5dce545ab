"""The history of a run, and what acts on it."""

import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from somcaps.datasets import DataError
from somcaps.training import drawing, epochs, fit, load_model
from tests.datasets.support import TEST_IMAGES, tiny_files, write
from tests.training.support import (
    assert_refused,
    assert_same_run,
    digits,
    flags,
    metrics,
    read,
    stop_early,
    succeed,
    train,
)
from tests.training.test_fit import IMAGES, LABELS, SHORT

WATCHED = ("--validation-share", 0.25, "--batch-size", 18)


@pytest.fixture
def scripted(monkeypatch):
    """Give the validation loss these values by epoch."""
    losses, record = [3.0, 1.0, 2.0, 1.0, 0.5], epochs.Run.record
    monkeypatch.setattr(
        epochs.Run,
        "record",
        lambda run, entry: record(run, entry | {"validation_loss": losses[len(run.history)]}),
    )


def test_an_entry_has_the_validation_loss_and_accuracy_of_its_epoch_and_the_wins():
    held_out, expected, counts = (IMAGES.flip(3), LABELS), [], [0]

    def callback(entry, model):
        scores = model.eval()(held_out[0] / 255).scores
        counts.append(model.head.routing.win_counts.clone())
        won = counts[-1] - counts[-2]
        expected.append(
            {
                "epoch": len(expected) + 1,
                "train_loss": entry["train_loss"],
                "validation_loss": pytest.approx(
                    F.cross_entropy(scores, LABELS, label_smoothing=0.1).item(), 1e-4
                ),
                "validation_accuracy": int((scores.argmax(1) == LABELS).sum()) / 24,
                "win_shares": {"head.routing": pytest.approx((won / won.sum()).tolist(), abs=1e-5)},
            }
        )
        return entry  # only True stops a run

    given = SHORT | {"epochs": 3, "precision": "float32"}
    found = fit(IMAGES, LABELS, validation_data=held_out, callback=callback, **given).metrics
    assert found["history"] == expected
    assert [entry["train_loss"] for entry in expected] == found["train_losses"]


@pytest.mark.slow
def test_the_test_split_is_never_in_the_history(data, unbroken, tmp_path):
    assert [sorted(entry) for entry in metrics(unbroken)["history"]] == [
        ["epoch", "train_loss", "win_shares"]
    ] * 3
    other = write(digits(tmp_path / "other"), {TEST_IMAGES: tiny_files(1, 24, 10, (12, 12))[TEST_IMAGES]})
    for name, folder in (("a", data), ("b", other)):
        succeed(*flags(folder, tmp_path / name, *WATCHED, "--epochs", 1))
    assert metrics(tmp_path / "a")["history"] == metrics(tmp_path / "b")["history"]
    assert "validation_loss" in metrics(tmp_path / "a")["history"][0]


@pytest.mark.slow
@pytest.mark.usefixtures("scripted")
def test_patience_alone_says_that_the_best_epoch_was_not_kept(data, tmp_path):
    said = succeed(*flags(data, tmp_path, *WATCHED, "--epochs", 5, "--patience", 1)).out
    assert "Kept the last epoch. With --keep-best, a run would keep epoch 2." in said


@pytest.mark.usefixtures("scripted")
def test_the_best_epoch_is_kept_and_patience_ends_the_run_also_when_it_is_resumed(data, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    given = (*WATCHED, "--epochs", 5, "--keep-best", "--patience", 2)
    said = succeed(*flags(data, whole, *given)).out
    assert "Stopped after epoch 4 of 5.\nKept epoch 2" in said
    stop_early(*flags(data, broken, *given), epochs=2)
    second = read(broken / "checkpoint.pt")["model"]
    stop_early("--resume", "--out", broken, "--device", "cpu", epochs=3)
    for _ in range(2):
        succeed("--resume", "--out", broken, "--device", "cpu")
        assert_same_run(whole, broken)
    for kept in (read(whole / "weights.pt"), load_model(whole).state_dict()):
        torch.testing.assert_close(kept, second, rtol=0, atol=0)
    found = metrics(whole)
    assert found["validation_accuracy"] == found["history"][1]["validation_accuracy"]


def test_a_callback_can_end_a_run_and_its_error_loses_no_epoch(tmp_path):
    given = SHORT | {"epochs": 5, "out": tmp_path}
    with pytest.raises(ZeroDivisionError):
        fit(IMAGES, LABELS, callback=lambda entry, model: 1 / 0, **given)
    seen = []
    model = fit(
        IMAGES,
        LABELS,
        resume=True,
        callback=lambda entry, _: seen.append(entry["epoch"]) or len(seen) == 2,
        **given,
    )
    assert (seen, len(model.metrics["history"])) == ([2, 3], 3)
    assert load_model(tmp_path).predict(IMAGES) == model.predict(IMAGES)  # and gives no warning


def test_what_cannot_be_watched_is_refused(data, tmp_path, monkeypatch):
    with pytest.raises(DataError, match="--keep-best needs a validation split"):
        fit(IMAGES, LABELS, test_data=(IMAGES, LABELS), validation_share=0, keep_best=True)
    with pytest.raises(TypeError, match="callback must be a function"):
        fit(IMAGES, LABELS, callback=[print])
    with pytest.raises(ValueError, match="tensorboard needs an out"):
        fit(IMAGES, LABELS, tensorboard=True)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert_refused(
        train(*flags("nowhere", tmp_path, "--tensorboard")), "--tensorboard", "pip install tensorboard"
    )


@pytest.mark.slow
def test_tensorboard_has_each_epoch_once_with_each_parent_s_share(data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    stop_early(*flags(data, tmp_path, *WATCHED, "--tensorboard"))
    succeed("--resume", "--out", tmp_path, "--device", "cpu")
    log, history = (
        events.EventAccumulator(str(tmp_path / "tensorboard")).Reload(),
        metrics(tmp_path)["history"],
    )
    assert len(log.Tags()["scalars"]) == 3 + 10
    assert [each.step for each in log.Scalars("train/loss")] == [1, 2, 3]
    for tag, values in {
        "validation/loss": [entry["validation_loss"] for entry in history],
        "wins of head.routing/parent 7": [entry["win_shares"]["head.routing"][7] for entry in history],
    }.items():
        assert [each.value for each in log.Scalars(tag)] == pytest.approx(values)
    succeed(*flags(data, tmp_path, "--overwrite", "--epochs", 1))
    assert not list((tmp_path / "tensorboard").iterdir())


def test_the_curves_fall_where_the_loss_does():
    history = [
        {"epoch": at, "train_loss": 5.0 - at, "validation_loss": at / 2, "validation_accuracy": 1.0}
        for at in range(1, 5)
    ]
    drawn = np.asarray(drawing.curves(history, 1))[28:, :440]
    for colour, sign in (((8, 64, 140), 1), ((217, 96, 10), -1)):
        assert sign * np.corrcoef((drawn == colour).all(2).nonzero())[0, 1] > 0.99
    assert drawing.curves([{"epoch": 1, "train_loss": 0.0}], None).width == 440
