"""A run that is stopped in any way loses at most the epoch in hand."""

import math
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from somcaps.training import checkpoint, epochs, objective
from tests.conftest import ROOT
from tests.datasets.support import TEST_IMAGES, tiny_files, write
from tests.training.support import (
    OUTPUTS,
    assert_refused,
    assert_same_run,
    contents,
    digits,
    flags,
    read,
    stop_early,
    succeed,
    train,
)

# The process signals itself on the given call of a function, so the moment does not depend on the clock.
SIGNALLED = """
import itertools, os, runpy, signal
from somcaps.training import objective

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
calls, original = itertools.count(1), {function}

def signalling(*arguments):
    if next(calls) == {call}:
        os.kill(os.getpid(), signal.{name})
    return original(*arguments)

{function} = signalling
runpy.run_module("somcaps", run_name="__main__")
"""


def signalled(given, **moment):
    command = [sys.executable, "-c", SIGNALLED.format(**moment), "train", *given]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=600)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_in_a_step_prints_a_command_that_finishes_the_run(data, unbroken, tmp_path):
    out = tmp_path / "it's a run"
    process = signalled(flags(data, out), name="SIGINT", function="objective.summed_loss", call=5)
    assert process.returncode == 130, process.stderr
    assert "Traceback" not in process.stderr
    assert sorted(contents(out)) == OUTPUTS[:2]
    advice = process.stderr.splitlines()[-1].removeprefix("somcaps: interrupted. Go on with: somcaps train")
    assert "Resuming after epoch 1 of 3" in succeed(*shlex.split(advice), "--device", "cpu").out
    assert_same_run(out, unbroken)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_kill_while_a_checkpoint_is_written_leaves_the_last_one(data, unbroken, tmp_path):
    process = signalled(flags(data, tmp_path), name="SIGKILL", function="os.fsync", call=6)
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert len(read(tmp_path / "checkpoint.pt")["history"]) == 2
    assert list(tmp_path.glob(".*.tmp"))
    succeed(*flags(data, tmp_path, "--resume"))
    assert_same_run(tmp_path, unbroken)
    assert sorted(contents(tmp_path)) == OUTPUTS


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ("--dataset", "multimnist"),
        ("--recipe", "best", "--precision", "bfloat16"),
        ("--routing", "em"),
        ("--routing", "vmf"),
        ("--routing", "self-attention"),
    ],
    ids=" ".join,
)
def test_a_run_stopped_in_every_epoch_ends_the_same(data, tmp_path, more):
    succeed(*flags(data, tmp_path / "unbroken", *more))
    stop_early(*flags(data, tmp_path, *more), epochs=0)
    for done in (1, 2):
        stop_early("--resume", "--out", tmp_path, "--device", "cpu", epochs=done)
    succeed(*flags(data, tmp_path, *more, "--resume"))
    assert_same_run(tmp_path, tmp_path / "unbroken")


def test_a_run_stopped_after_its_last_epoch_is_only_scored(unbroken, tmp_path):
    shutil.copy(unbroken / "checkpoint.pt", tmp_path)
    succeed("--resume", "--out", tmp_path, "--device", "cpu")
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (("--epochs", 4), "epochs=3, and cannot be resumed with 4"),
        pytest.param(("--seed", 1), "seed=0", marks=pytest.mark.slow),
        pytest.param(("--validation",), "validation=False", marks=pytest.mark.slow),
        pytest.param(("--dataset", "fashion-mnist"), "dataset='mnist'", marks=pytest.mark.slow),
        (("--recipe", "best"), "cannot be resumed"),
    ],
)
def test_other_settings_are_refused(stopped, more, cause):
    before = contents(stopped)
    assert_refused(train("--resume", "--out", stopped, *more), stopped / "checkpoint.pt", cause)
    assert contents(stopped) == before


@pytest.mark.parametrize("other", [{"seed": 1}, {"size": (9, 16)}], ids=["pixels", "same-bytes-reshaped"])
def test_other_data_is_refused(stopped, tmp_path, other):
    result = train("--resume", "--out", stopped, "--data", digits(tmp_path / "other", **other))
    assert_refused(result, stopped / "checkpoint.pt", "was trained on other data")


@pytest.mark.slow
def test_other_test_images_never_replace_a_score(unbroken, tmp_path):
    out, before = shutil.copytree(unbroken, tmp_path / "run"), contents(unbroken)
    other = digits(tmp_path / "other")
    write(other, {TEST_IMAGES: tiny_files(1, 24, 10, (12, 12))[TEST_IMAGES]})
    assert_refused(
        train("--resume", "--out", out, "--data", other), out / "checkpoint.pt", "other held-out images"
    )
    assert contents(out) == before


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_a_second_run_is_kept_out_of_a_live_run_s_folder(data, unbroken, tmp_path, monkeypatch, flag):
    train_epoch, results = epochs.train_epoch, []

    def intrude(*arguments):
        monkeypatch.setattr(epochs, "train_epoch", train_epoch)
        results.append(train(*flags(data, tmp_path, flag)))
        return train_epoch(*arguments)

    monkeypatch.setattr(epochs, "train_epoch", intrude)
    succeed(*flags(data, tmp_path))
    assert_refused(results[0], tmp_path, "another run is using this folder")
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "expected"), [(0, [0, 1, 2, 3]), (10**6, [0, 3])])
def test_a_large_model_is_saved_by_the_clock_and_at_the_end(data, tmp_path, monkeypatch, seconds, expected):
    saved = []
    monkeypatch.setattr(epochs, "LARGE_PARAMETERS", 1)
    monkeypatch.setattr(epochs, "LARGE_SAVE_SECONDS", seconds)
    monkeypatch.setattr(checkpoint, "save_run", lambda stored, _: saved.append(len(stored.history)))
    succeed(*flags(data, tmp_path))
    assert saved == expected


@pytest.mark.slow
def test_the_data_is_found_from_another_folder_and_may_move(unbroken, tmp_path, monkeypatch):
    out, resume = tmp_path / "out", ("--resume", "--out", tmp_path / "out", "--device", "cpu")
    monkeypatch.chdir(tmp_path)
    stop_early(*flags(digits(tmp_path / "first").name, out), epochs=0)
    monkeypatch.chdir(out)
    stop_early(*resume, epochs=1)
    (tmp_path / "first").rename(tmp_path / "second")
    assert_refused(train(*resume), tmp_path / "first", "no such folder")
    stop_early(*resume, "--data", "../second", epochs=2)
    succeed(*resume)
    assert_same_run(out, unbroken)


def test_a_run_that_diverges_stops_with_a_message(data, tmp_path):
    result = train(*flags(data, tmp_path, "--lr", "1e6", "--epochs", 10))
    assert result.status == 1
    assert result.err.splitlines()[-1].startswith("somcaps: error: the ")
    assert result.err.endswith("; try a lower --lr\n")
    assert set(contents(tmp_path)) - {"curves.png"} == {"checkpoint.pt"}
    assert all(tensor.isfinite().all() for tensor in read(tmp_path / "checkpoint.pt")["model"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "message"),
    [(1, "the loss is nan at step 2 of epoch 2"), (3, "the weights are not finite after epoch 2")],
)
def test_a_bad_gradient_never_replaces_a_good_checkpoint(stopped, monkeypatch, step, message):
    before, steps, summed_loss = read(stopped / "checkpoint.pt"), iter(range(1, 10)), objective.summed_loss

    def spoiling(logits, *others):
        if next(steps) == step:
            logits.register_hook(lambda gradient: gradient * math.nan)
        return summed_loss(logits, *others)

    monkeypatch.setattr(objective, "summed_loss", spoiling)
    result = train("--resume", "--out", stopped)
    assert result.status == 1
    assert message in result.err.splitlines()[-1]
    torch.testing.assert_close(read(stopped / "checkpoint.pt")["model"], before["model"], rtol=0, atol=0)
