"""`somcaps train` from start to end, in this process. tests/training/ stops, resumes and damages runs."""

import errno
import gzip
import io
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import somcaps
from somcaps import cli, datasets
from somcaps.models import ROUTERS, conv_capsnet
from somcaps.training import load_model
from somcaps.training.named import RECIPES
from somcaps.training.recipe import DATASETS
from tests.conftest import ROOT
from tests.datasets.support import (
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    TRAIN_LABELS,
    allocating_under,
    header,
    idx,
    norb_files,
    tiny_files,
    write,
)
from tests.training.support import (
    OUTPUTS,
    assert_refused,
    assert_same_run,
    contents,
    digits,
    flags,
    metrics,
    read,
    slow_but,
    stop_early,
    succeed,
    train,
)

ONE_STEP = ("--epochs", 1, "--limit", 8)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    return digits(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def cifar(folder):
    records = np.random.default_rng(0).integers(256, size=(6, 4, 3073), dtype=np.uint8)
    records[:, :, 0] %= 10
    names = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    return write(folder, {name: batch.tobytes() for name, batch in zip(names, records, strict=True)})


@pytest.mark.slow
def test_with_no_data_it_learns_the_sample_and_says_so():
    result = succeed("--epochs", 1, "--batch-size", 100, "--device", "cpu")
    out = Path("runs/mnist-1")
    found = metrics(out)
    assert sorted(contents(out)) == OUTPUTS
    assert found["test_accuracy"] > 0.85
    assert (found["test_samples"], found["train_samples"]) == (1000, 4000)
    assert (found["data_is_sample"], found["data_is_canonical"]) == (True, False)
    assert "Using the bundled sample" in result.out
    assert f"{found['test_accuracy']:.2%} on 1,000 images from the bundled sample" in result.out
    assert "40/40" in result.err

    with pytest.warns(datasets.SampleWarning):
        images, labels = datasets.load("mnist").test
    model = conv_capsnet().eval()
    model.load_state_dict(read(out / "weights.pt"))
    with torch.no_grad():
        right = model(images / 255).scores.argmax(1) == labels
    assert right.float().mean().item() == pytest.approx(found["test_accuracy"], abs=0.0011)


@pytest.mark.slow
def test_the_seed_decides_the_run(data):
    for out, seed in (("a", 5), ("b", 5), ("c", 6)):
        succeed(*flags(data, out, "--seed", seed))
    assert_same_run(Path("a"), Path("b"))
    assert metrics(Path("a"))["train_losses"] != metrics(Path("c"))["train_losses"]


@pytest.mark.slow
def test_flags_override_the_recipe(data, out):
    succeed(*flags(data, out, "--recipe", "best", "--lr", 0.001, "--limit", 9, "--precision", "float32"))
    found = metrics(out)
    expected = {"epochs": 3, "batch_size": 8, "lr": 0.001, "limit": 9, "precision": "float32"}
    assert found["recipe"].items() >= expected.items()
    assert found["recipe"]["stages"] == [list(stage) for stage in RECIPES["best"]["mnist"]["stages"]]
    assert (found["train_samples"], found["test_samples"], len(found["train_losses"])) == (9, 9, 3)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("routing", ROUTERS)
def test_every_router_trains_and_loads(data, out, routing, precision):
    succeed(*flags(data, out, "--routing", routing, "--precision", precision, "--epochs", 1))
    model = load_model(out)
    assert type(model.head.routing) is type(ROUTERS[routing](10, 16))
    torch.testing.assert_close(model.state_dict(), read(out / "weights.pt"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [*(("--recipe", name) for name in RECIPES), ("--model", "thesis")], ids=" ".join
)
@pytest.mark.parametrize("dataset", DATASETS)
def test_every_model_trains_on_every_data_set(tmp_path, out, dataset, model):
    makers = {"cifar10": cifar, "smallnorb": lambda folder: write(folder, norb_files()[0])}
    data = makers.get(dataset, lambda folder: digits(folder, train=40, size=(28, 28)))(tmp_path / "data")
    succeed(*flags(data, out, "--dataset", dataset, *model, "--epochs", 1, "--limit", 3))
    found = metrics(out)
    assert found["test_samples"] == (15 if dataset == "multimnist" else 3)
    assert found["data_is_sample"] is False
    shape = {"cifar10": (3, 32, 32), "multimnist": (1, 36, 36), "smallnorb": (2, 48, 48)}.get(
        dataset, (1, 28, 28)
    )
    loaded = load_model(out)
    assert loaded(torch.rand(2, *shape)).scores.shape == (2, 5 if dataset == "smallnorb" else 10)
    assert found["classes"] == list(loaded.classes)
    assert ("test_image_accuracy" in found) == (dataset == "multimnist")
    first = next(layer for layer in loaded.backbone.modules() if isinstance(layer, torch.nn.Conv2d))
    assert (first.out_channels == 256) == (model[1] in ("thesis", "sabour"))


def test_validation_reports_no_test_figure(data, out):
    result = succeed(*flags(data, out, "--validation"))
    found = metrics(out)
    assert (found["train_samples"], found["validation_samples"]) == (20, 4)
    assert not [key for key in found if key.startswith("test")]
    assert "Validation accuracy" in result.out


@pytest.mark.slow
def test_data_can_come_from_the_environment(data, out, monkeypatch):
    monkeypatch.setenv("SOMCAPS_DATA", str(data))
    succeed("--out", out, *ONE_STEP)
    assert metrics(out)["data_source"] == str(data)


ODD = {
    "two-images": tiny_files(train=2, test=1, size=(12, 12)),
    "one-over-a-batch": tiny_files(train=9, test=251, size=(9, 9)),
    "oblong": tiny_files(size=(9, 31)),
    "blank": tiny_files(size=(12, 12)) | {TRAIN_IMAGES: idx(np.zeros((12, 12, 12)))},
    "one-class": tiny_files(size=(12, 12)) | {TRAIN_LABELS: idx([7] * 12)},
}


@pytest.mark.parametrize("name", slow_but(ODD, "two-images"))
def test_odd_data_trains(tmp_path, out, name):
    succeed(*flags(write(tmp_path / "data", ODD[name]), out))
    assert all(math.isfinite(loss) for loss in metrics(out)["train_losses"])
    assert metrics(out)["test_samples"] == len(ODD[name][TEST_LABELS]) - 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "more", "cause"),
    [
        (tiny_files(train=1, size=(12, 12)), (), "at least 2 images, got 1"),
        (ODD["two-images"], ("--validation",), "at least 2 images, got 1"),
        (tiny_files(size=(1, 1)), (), "(1, 1, 1) does not fit"),
        (tiny_files(size=(8, 30)), (), "(1, 8, 30) does not fit"),
        (tiny_files(size=(12, 12)), ("--model", "thesis"), "(1, 12, 12) does not fit"),
        (tiny_files(train=2, test=1, size=(900, 900)), (), "over the limit of 80,000,000"),
        (ODD["one-class"], ("--dataset", "multimnist"), "every training digit in use is a 7"),
        (tiny_files(test=1), ("--dataset", "multimnist"), "every held-out digit"),
    ],
    ids=["one", "one-left", "dot", "narrow", "small-for-thesis", "huge", "one-class", "one-held-out"],
)
def test_data_that_cannot_be_trained_on_is_refused(tmp_path, out, files, more, cause):
    data = write(tmp_path / "data", files)
    assert_refused(train(*flags(data, out, *more)), data, cause)
    assert not out.exists()


BAD_FILES = {
    "cut": (TRAIN_IMAGES, lambda good: good[:-9], "cut short"),
    "empty": (TEST_LABELS, lambda good: b"", "empty"),
    "swapped": (TEST_IMAGES, lambda good: idx([1] * 10), "labels"),
    "html": (TRAIN_LABELS, lambda good: b"<!DOCTYPE html><html>Not found</html>", "web page"),
    "billions": (TRAIN_IMAGES, lambda good: header(4_000_000_000, 12, 12) + good[16:], "4,000,000,000"),
    "counts": (TRAIN_LABELS, lambda good: idx([1] * 23), "has 23 labels"),
    "bomb": (TRAIN_IMAGES, lambda good: gzip.compress(good) + gzip.compress(bytes(2**20)) * 2048, "too long"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_data_file_gets_one_line(data, out, kind):
    name, damage, cause = BAD_FILES[kind]
    (data / name).write_bytes(damage((data / name).read_bytes()))
    with allocating_under(16):
        assert_refused(train(*flags(data, out)), data / name, cause)
    assert not out.exists()


def test_own_images_given_as_data_are_pointed_to_the_right_command():
    Path("photos/roses").mkdir(parents=True)
    assert_refused(train("--data", "photos"), "photos", "somcaps train PATH")


def test_a_wrong_folder_never_falls_back_to_the_sample():
    assert_refused(train("--data", "nowhere"), "nowhere", "no such folder")
    assert_refused(train("--dataset", "fashion-mnist"), "Fashion-MNIST", "--data")
    assert_refused(train("--dataset", "cifar10"), "CIFAR-10", "--data")
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--epochs", "0", "at least 1, got 0"),
        ("--batch-size", "1", "at least 2, got 1"),
        ("--limit", "-5", "at least 2, got -5"),
        ("--seed", "-1", "at least 0, got -1"),
        ("--patience", "2", "needs a validation split; add --validation-share"),
        ("--lr", "0", "above 0, got 0"),
        ("--lr", "nan", "finite, got nan"),
        ("--lr", "inf", "finite, got inf"),
        ("--lr", "1e300", "got 1e+300"),
        ("--device", "gpu", "got 'gpu'"),
        ("--device", "cuda:99", "got 'cuda:99'"),
        ("--device", "meta", "got 'meta'"),
    ],
)
def test_a_bad_value_names_its_flag(data, out, flag, value, cause):
    assert_refused(train(*flags(data, out, flag, value)), flag, cause)
    assert not out.exists()


@pytest.mark.parametrize(
    "given",
    [
        ("--epochs", "1.5"),
        ("--routing", "kohonen"),
        ("--dataset", "MNIST"),
        ("--epoch", "1"),
        ("--out", ""),
        ("--resume", "--overwrite"),
        ("--backbone", "facebook/dinov2-small"),
        ("--data", "data", "photos"),
        ("--option", "thetas"),
        ("--model", "conv", "--recipe", "sabour"),
    ],
    ids=" ".join,
)
def test_bad_usage_is_status_2(data, out, given):
    result = train(*flags(data, out, *given))
    assert result.status == 2
    assert given[0] in result.err.splitlines()[-1]
    assert os.listdir() == ["data"]


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--seed", "--limit", "--batch-size"])
def test_a_huge_value_trains_and_loads(data, out, flag):
    succeed(*flags(data, out, "--epochs", 1, flag, 10**30))
    assert metrics(out)["train_samples"] == 24
    assert not load_model(out).training


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"somcaps {somcaps.__version__}\n"


@pytest.mark.parametrize("name", ["checkpoint.pt", "metrics.json", "weights.pt"])
def test_nothing_is_overwritten_unasked(data, out, name):
    write(out, {name: b"precious"})
    assert_refused(train(*flags(data, out)), out / name, "--overwrite")
    assert contents(out) == {name: b"precious"}


@pytest.mark.slow
def test_overwrite_replaces_the_run_only_once_a_new_one_can_start(data, out):
    before = contents(write(out, dict.fromkeys([*OUTPUTS, "notes.txt"], b"old")))
    assert train(*flags("nowhere", out, "--overwrite")).status == 1
    assert contents(out) == before
    stop_early(*flags(data, out, "--overwrite"))
    assert sorted(contents(out)) == ["checkpoint.pt", "curves.png", "notes.txt"]
    assert len(read(out / "checkpoint.pt")["history"]) == 1


@pytest.mark.slow
def test_runs_without_out_are_numbered_and_the_newest_resumes(data):
    assert_refused(train("--resume"), Path("runs/mnist-1/checkpoint.pt"), "no such file")
    for name in ("mnist-9", "mnist-old", "fashion-mnist-20"):
        write(Path("runs", name), {"checkpoint.pt": b"old"})
    stop_early("--data", data, "--epochs", 2)
    Path("runs/mnist-11").mkdir()
    succeed("--resume")
    assert sorted(contents(Path("runs/mnist-10"))) == OUTPUTS


@pytest.mark.slow
def test_runs_that_start_together_get_a_folder_each(data, monkeypatch):
    load = datasets.load

    def start_another(*given):
        monkeypatch.setattr(datasets, "load", load)
        succeed("--data", data, "--seed", 2, *ONE_STEP)
        return load(*given)

    monkeypatch.setattr(datasets, "load", start_another)
    succeed("--data", data, "--seed", 1, *ONE_STEP)
    assert [metrics(Path(f"runs/mnist-{number}"))["recipe"]["seed"] for number in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    ("out", "cause"),
    [("file", "file is not a folder"), ("file/run", "Not a directory"), ("x" * 300, "too long")],
    ids=["file", "under-a-file", "long"],
)
def test_an_out_that_cannot_be_a_folder_is_refused_before_training(data, out, cause):
    Path("file").write_text("precious", encoding="utf-8")
    # Windows has other words for these, and another slash.
    assert_refused(train(*flags(data, out)), Path(out), "cannot write" if os.name == "nt" else cause)
    assert Path("file").read_text(encoding="utf-8") == "precious"


def test_so_is_a_file_named_runs(data):
    Path("runs").touch()
    assert_refused(train("--data", data), "runs", "--out")


@pytest.mark.slow
@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS, errno.ENOSPC])
def test_so_is_a_disk_that_refuses_the_write(data, out, monkeypatch, code):
    def refuse(descriptor):  # chmod would not stop root
        raise OSError(code, os.strerror(code))

    stop_early(*flags(data, "old"))
    before = contents(Path("old"))
    monkeypatch.setattr(os, "fsync", refuse)
    assert_refused(train(*flags(data, out)), out / "checkpoint.pt", os.strerror(code))
    assert_refused(train("--resume", "--out", "old"), Path("old/checkpoint.pt"), os.strerror(code))
    assert (out.exists(), contents(Path("old"))) == (False, before)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_spaces_and_accents_work_on_any_terminal(tmp_path, monkeypatch, encoding):
    data, out = digits(tmp_path / "mes données 数"), Path("résultat d'été/n° 1")
    stop_early(*flags(data, out))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert cli.main(["train", "--resume", "--out", str(out)]) == 0
    assert str(out).encode(encoding, "backslashreplace") in sys.stdout.buffer.getvalue()
    assert metrics(out)["data_source"] == str(data)
    assert not load_model(out).training


def test_a_line_break_in_a_path_still_gets_one_line():
    assert_refused(train("--resume", "--out", "two\nlines"), "two\\nlines", "no such file")


@pytest.mark.slow
def test_a_tilde_is_the_home_folder(data, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    stop_early(*flags("~/data", "~/out"))
    succeed("--resume", "--out", tmp_path / "out")
    assert not load_model("~/out").training


@pytest.mark.slow
def test_importing_somcaps_loads_nothing_but_torch():
    script = "import sys, torch; old = set(sys.modules); import somcaps; print(*set(sys.modules) - old)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, encoding="utf-8").split())
    assert "somcaps.routing.som" in loaded
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names <= {"somcaps", "torch"}
    heavy = {f"somcaps.{name}" for name in ("cli", "datasets", "models", "plots", "training")}
    assert not loaded & {*heavy, "torch._dynamo"}
