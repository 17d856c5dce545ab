import os
from pathlib import Path

import pytest

from somcaps.datasets import DataWarning
from somcaps.datasets._own.discovery import discover
from tests.datasets.pictures import put
from tests.datasets.support import refused

pytestmark = pytest.mark.filterwarnings("error")
PETS = ("cat/1.JPG", "cat/more/2.jpeg", "dog/1.png", "dog/2.webp")
LISTED = [("1.JPG", "cat"), ("2.jpeg", "cat"), ("1.png", "dog"), ("2.webp", "dog")]


def listing(path):
    parts = discover(path).parts
    return {split: [(Path(each.name).name, each.label) for each in part] for split, part in parts.items()}


def under(folder):
    return [f"{folder}/{name}" for name in PETS]


@pytest.mark.parametrize("wrapper", [".", "pets", "archive/pets"])
def test_clutter_and_wrapping_folders_change_nothing(tmp_path, wrapper):
    clutter = (".DS_Store", "cat/._1.JPG", "cat/Thumbs.db", "cat/.ipynb_checkpoints/1.png", "LICENSE.txt")
    clutter += ("dog/run/checkpoint.pt", "dog/run/confusion.png", "dog/run/curves.png")
    put(put(tmp_path, "__MACOSX/cat/1.JPG") / wrapper, *PETS, *clutter)
    (tmp_path / wrapper / "notes.csv").write_text("day,weather\n1,fine\n", encoding="utf-8")
    assert listing(tmp_path) == {"train": LISTED}


@pytest.mark.parametrize("name", ["val", "valid", "Validation"])
def test_splits(tmp_path, name):
    put(tmp_path, *under("Train"), *under(name), *under("test"))
    assert listing(tmp_path) == dict.fromkeys(("train", "validation", "test"), LISTED)


def test_class_names_stay_as_typed_and_train_can_be_one(tmp_path):
    put(tmp_path, *(f"{name}/1.png" for name in ("08", "8", "5.0", "NA", "train", "cafe\u0301")))
    assert [label for _, label in listing(tmp_path)["train"]] == ["08", "5.0", "8", "NA", "café", "train"]


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_links_are_followed_but_not_in_a_circle(tmp_path):
    root = put(tmp_path / "pets", *PETS[:2])
    (root / "dog").symlink_to(put(tmp_path / "elsewhere", *PETS[2:]) / "dog")
    (root / "cat" / "up").symlink_to(root)
    assert listing(root) == {"train": LISTED}


def test_an_empty_class_and_an_unlabelled_test_folder_are_mentioned(tmp_path):
    put(tmp_path, *under("train"), "test/1.png")
    (tmp_path / "train" / "emu").mkdir()
    with pytest.warns(DataWarning) as caught:
        assert listing(tmp_path) == {"train": LISTED}
    assert ["no class folders" in str(caught[0].message), "'emu'" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ((*PETS, "stray.png"), "also 'stray.png' in no class"),
        ((*under("train"), "emu/1.png"), "the splits 'train', and also 'emu'"),
        ((*under("train"), *under("val"), *under("valid")), "name the same split"),
        ((*under("seg_a"), *under("seg_b")), "'seg_a', 'seg_b' each hold 'cat', 'dog'"),
        (("1.png", "2.png"), "have no labels"),
        (("notes.txt",), "no images found"),
    ],
)
def test_an_unclear_layout_is_named(tmp_path, names, cause):
    with refused(put(tmp_path, *names), cause):
        discover(tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("absent", "no such file or folder"), ("pets.zip", "unpack it")])
def test_a_path_that_is_no_data(tmp_path, name, cause):
    with refused(put(tmp_path, "pets.zip") / name, cause):
        discover(tmp_path / name)
