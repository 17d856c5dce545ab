"""`somcaps train PATH`."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from somcaps.models import ROUTERS
from somcaps.training import data, labels, load_model
from somcaps.training.defaults import adapted
from somcaps.training.recipe import OWN, Recipe
from tests.datasets.pictures import COLOURS, colours, put
from tests.training.support import (
    BLUE,
    GREEN,
    OUTPUTS,
    RED,
    assert_refused,
    assert_same_run,
    contents,
    metrics,
    slow_but,
    stop_early,
    succeed,
    train,
)

SHORT = ("--epochs", 1, "--device", "cpu")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_learns_and_describes_itself(trained):
    found = metrics(trained[0])
    assert sorted(contents(trained[0])) == OUTPUTS
    assert found["classes"] == [GREEN, RED, BLUE]
    assert (found["validation_accuracy"], found["validation_samples"], found["train_samples"]) == (1, 6, 24)
    assert found["recipe"]["flip"] is False
    assert list(found["layer_backends"]) == ["head"]
    assert found["backends"] == found["layer_backends"]["head"] != []


@pytest.mark.slow
def test_a_table_gives_the_same_run_as_folders(photos):
    shutil.copytree(photos, "listed")
    rows = [f"{path.parent.name}\\{path.name};{path.parent.name}" for path in photos.glob("*/*")]
    Path("listed/labels.csv").write_text("\n".join(rows), "utf-16")
    result = succeed(photos, *SHORT, "--out", "a")
    succeed("listed/labels.csv", *SHORT)
    assert_same_run(Path("a"), Path("runs/labels-1"))
    assert "Routing back end: " in result.out


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights_and_only_on_the_same_images(photos):
    given = (shutil.copytree(photos, "my photos"), "--epochs", 3, "--flip", "--balance", "--device", "cpu")
    succeed(*given, "--out", "unbroken")
    stop_early(*given)
    out = Path("runs/my-photos-1")
    assert_refused(train("--resume", "--out", out, "--no-flip"), out / "checkpoint.pt", "flip=True")
    other = colours(Path("other"), seed=1)
    assert_refused(train(other, "--resume", "--out", out), out / "checkpoint.pt", "other data")
    succeed("my photos", "--resume", "--device", "cpu")
    assert_same_run(out, Path("unbroken"))


@pytest.mark.slow
def test_unreadable_images_are_all_listed_or_skipped(photos):
    succeed(photos, *SHORT, "--out", "clean")
    shutil.copytree(photos, "data")
    bad = [Path("data/blue/00.png"), Path("data/red/cut.png")]
    bad[0].touch()
    bad[1].write_bytes(Path("data/red/0.png").read_bytes()[:100])
    result = train("data", *SHORT, "--out", "out")
    first, *listed = result.err.splitlines()
    assert (result.status, "--skip-unreadable" in first, Path("out").exists()) == (1, True, False)
    assert [line.split(":")[0].strip() for line in listed] == [str(path) for path in bad]
    assert "skipped 2 images" in succeed("data", *SHORT, "--out", "out", "--skip-unreadable").err
    assert_same_run(Path("out"), Path("clean"))
    assert len(metrics(Path("out"))["skipped"]) == 2


PAIRS = ("a/1.png", "a/2.png", "b/1.png", "b/2.png")


@pytest.mark.parametrize(
    ("names", "more", "cause"),
    [
        ((*PAIRS, "emu/1.png"), (), "'emu' has only one"),
        (PAIRS[:2], (), "at least 2 classes, got only 'a'"),
        (
            (*(f"train/{name}" for name in PAIRS), "test/emu/1.png"),
            (),
            "test split has classes that training lacks: 'emu'",
        ),
        ([f"test/{name}" for name in PAIRS], (), "no training split"),
        (PAIRS, ("--validation-share", 0), "no split to score"),
        (PAIRS, ("--limit", 3), "raise --limit"),
    ],
    ids=["one-image", "one-class", "only-in-test", "no-train", "nothing-held-out", "limit"],
)
def test_what_cannot_be_trained_on_is_named(names, more, cause):
    assert_refused(train(put(Path("data"), *names), "--out", "deep/out", *more), "data", cause)
    assert not Path("deep").exists()


def test_too_many_classes_are_refused(photos, monkeypatch):
    monkeypatch.setattr(labels, "MAX_CLASSES", 2)
    assert_refused(train(photos), photos, "3 classes, over the limit of 2")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (("--image-size", 4), "at least 8"),
        (("--image-size", 10**6), "at most 2048"),
        (("--validation-share", 1), "below 1"),
        (("--fine-tune",), "needs a backbone"),
    ],
)
def test_a_bad_value_names_its_flag(photos, given, cause):
    assert_refused(train(photos, *given), given[0], cause)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("splits", "more", "expected"),
    [
        (("val", "test"), (), {"train": 24, "validation": 9, "test": 9}),
        (("test",), (), {"train": 18, "validation": 6, "test": 9}),
        (("test",), ("--validation-share", 0), {"train": 24, "test": 9}),
        (("test",), ("--validation",), {"train": 18, "validation": 6}),
        (("test",), ("--limit", 6), {"train": 3, "validation": 3, "test": 6}),
    ],
)
def test_which_splits_are_scored(photos, splits, more, expected):
    shutil.copytree(photos, "data/train")
    for seed, split in enumerate(splits, 1):
        colours(Path("data", split), 3, seed)
    assert "warning" not in succeed("data", *SHORT, "--out", "out", *more).err
    found = metrics(Path("out"))
    assert {key[:-8]: value for key, value in found.items() if key.endswith("_samples")} == expected


def test_the_split_is_stratified_and_follows_the_seed():
    names = ["a"] * 50 + ["b"] * 10 + ["c"] * 2
    (kept, held), again, other = (data.stratified(names, 0.2, seed) for seed in (0, 0, 1))
    assert sorted(kept + held) == list(range(62))
    assert Counter(names[at] for at in held) == {"a": 10, "b": 2, "c": 1}
    assert (kept, held) == again != other
    assert len(data.stratified(["a", "b"] * 20_000, 0.2, 0)[1]) == 5000


def test_identical_images_on_both_sides_and_imbalance_are_warned_of(photos):
    shutil.copytree(photos, "data/train")
    colours(Path("data/train"), 40, classes={"red": COLOURS["red"]})
    shutil.copy("data/train/blue/3.png", colours(Path("data/val"), 2, seed=1) / "blue/copy.png")
    colours(Path("data/train"), 9, 2, {"\uff32ed": COLOURS["red"]})  # Windows would merge "Red." with "red"
    said = succeed("data", *SHORT).err
    assert "'red', '\uff32ed' look alike" in said
    assert "1 of the 7 validation images are identical" in said
    assert f"{Path('data/val/blue/copy.png')} = {Path('data/train/blue/3.png')}" in said
    assert "'red' has 40 images and 'green' 8; --balance" in said


@pytest.mark.parametrize("routing", slow_but(ROUTERS, "dynamic"))
def test_every_router_trains_and_shows_its_regions(photos, routing):
    succeed(photos, *SHORT, "--routing", routing, "--image-size", 9, "--out", "out")
    model = load_model("out")
    assert (type(model.head.routing), model.image_shape) == (type(ROUTERS[routing](3, 16)), (3, 9, 9))
    assert model.regions(photos / "red/0.png").width > 640


def test_few_images_get_many_epochs_and_more_distortion_and_the_head_does_not_grow():
    few, many = (adapted(Recipe(dataset=OWN), count, (3, 48, 48), 5) for count in (200, 60_000))
    assert few["epochs"] * (200 // few["batch_size"]) > 900
    assert few["epochs"] > 10 * many["epochs"]
    assert (few["batch_size"], many["batch_size"]) == (16, 128)
    assert few["zoom"] > many["zoom"] > 0
    small, large = (
        Recipe(dataset=OWN, **adapted(Recipe(dataset=OWN), 200, shape, 5)).build(shape, 5)
        for shape in ((3, 32, 32), (3, 700, 500))
    )
    assert small.head.votes.weight.shape == large.head.votes.weight.shape
