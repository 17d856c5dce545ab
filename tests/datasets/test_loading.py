import os
import pickle
from pathlib import Path

import pytest
import torch

from somcaps.datasets import DataError, SampleWarning, _loading, load

from .support import TEST_LABELS, TRAIN_IMAGES, TRAIN_LABELS, as_files, idx, refused, tiny_files, write

FULL = {
    "mnist": Path(__file__).parents[3] / "shared" / "data" / "mnist",
    "fashion-mnist": Path("/usr/share/datasets/fashion-mnist"),
}


def load_full(name):
    if not FULL[name].is_dir():
        pytest.skip(f"the full {name} is not in {FULL[name]}")
    return load(name, FULL[name])


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("spelling", ["-idx", ".idx"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mnist", "."),
        ("mnist", "raw"),
        ("mnist", "MNIST/raw"),
        ("fashion-mnist", "."),
        ("fashion-mnist", "FashionMNIST/raw"),
        ("fashion-mnist", "fashion-mnist"),
    ],
)
def test_every_layout_loads_from_a_path_with_spaces_and_accents(tmp_path, name, layout, spelling, gzipped):
    root, files = tmp_path / "mes données [1]", tiny_files()
    folder = write(root / layout, {k.replace("-idx", spelling): v for k, v in files.items()}, gzipped=gzipped)
    dataset = load(name, str(root))
    assert as_files(dataset) == files
    assert (dataset.name, dataset.is_sample, dataset.canonical) == (name, False, False)
    assert os.path.samefile(dataset.source, folder)


def test_tensors_are_ordinary(tmp_path):
    images, labels = load("mnist", write(tmp_path, tiny_files())).train
    assert (images.shape, images.stride(), images.dtype) == ((12, 1, 6, 7), (42, 42, 7, 1), torch.uint8)
    assert (labels.shape, labels.dtype) == ((12,), torch.int64)


def test_the_content_decides_whether_a_file_is_gzipped(tmp_path):
    files = tiny_files()
    for path in list(write(tmp_path / "packed", files, gzipped=True).iterdir()):
        path.rename(path.with_suffix(""))
    write(tmp_path / "unpacked", {f"{name}.gz": data for name, data in files.items()})
    assert as_files(load("mnist", tmp_path / "packed")) == files
    assert as_files(load("mnist", tmp_path / "unpacked")) == files


def test_a_folder_named_like_a_file_is_skipped(tmp_path):
    write(tmp_path, {name.replace("-idx", ".idx"): data for name, data in tiny_files().items()})
    (tmp_path / TRAIN_IMAGES).mkdir()
    assert as_files(load("mnist", tmp_path)) == tiny_files()


def test_one_root_serves_both_data_sets(tmp_path, published):
    write(tmp_path, published["mnist"])
    write(tmp_path / "FashionMNIST" / "raw", published["fashion-mnist"])
    for name, files in published.items():
        dataset = load(name, tmp_path)
        assert dataset.canonical
        assert as_files(dataset) == files


def test_published_images_with_new_labels_are_not_canonical(tmp_path, published):
    write(tmp_path, published["mnist"] | {TRAIN_LABELS: idx([3] * 12)})
    assert not load("mnist", tmp_path).canonical


def test_argument_then_environment_then_cache(tmp_path, monkeypatch, cache, published):
    write(cache / "mnist", published["mnist"])
    assert as_files(load("mnist")) == published["mnist"]
    monkeypatch.setenv("SOMCAPS_DATA", str(write(tmp_path / "env", tiny_files(3))))
    assert as_files(load("mnist")) == tiny_files(3)
    assert as_files(load("mnist", write(tmp_path / "argument", tiny_files(4)))) == tiny_files(4)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    write(tmp_path / "digits", tiny_files())
    assert as_files(load("mnist", "~/digits")) == tiny_files()


@pytest.mark.parametrize("by_environment", [False, True])
@pytest.mark.parametrize(
    ("given", "cause"), [("absent", "no such folder"), ("file", "not a folder"), ("empty", "no MNIST files")]
)
def test_a_wrong_folder_never_falls_back(
    tmp_path, monkeypatch, cache, published, given, cause, by_environment
):
    write(cache / "mnist", published["mnist"])
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    if by_environment:
        monkeypatch.setenv("SOMCAPS_DATA", str(tmp_path / given))
        with refused(tmp_path / given, "(from SOMCAPS_DATA)"):
            load("mnist")
    else:
        with refused(tmp_path / given, cause):
            load("mnist", tmp_path / given)


def test_a_missing_file_is_named(tmp_path):
    folder = write(tmp_path / "MNIST" / "raw", tiny_files())
    (folder / TEST_LABELS).unlink()
    with refused(folder / TEST_LABELS, "no such file"):
        load("mnist", tmp_path)


@pytest.mark.parametrize("data", ["", "two\nlines", "nul\0", "x" * 5000, "\udcff"], ids=range(5))
def test_a_strange_path_gets_one_line(tmp_path, monkeypatch, data):
    monkeypatch.chdir(write(tmp_path, tiny_files()))
    with pytest.raises(DataError) as caught:
        load("mnist", data)
    assert str(caught.value).isprintable()
    # Worker processes send their errors by pickle.
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"name must be one of 'mnist', .* got 'MNIST'"):
        load("MNIST")
    with pytest.raises(TypeError, match="data must be the path of a folder, got int"):
        load("mnist", 3)


def test_offline_mnist_is_the_balanced_sample_and_says_so(cache):
    with pytest.warns(SampleWarning, match="4,000 training.*SOMCAPS_OFFLINE is set.*--data") as caught:
        sample = load("mnist")
    assert [warning.filename for warning in caught] == [__file__]
    assert (sample.source, sample.is_sample, sample.canonical) == ("bundled sample", True, False)
    assert sample.train.images.shape == (4000, 1, 28, 28)
    assert sample.train.labels.bincount().tolist() == [400] * 10
    assert sample.test.labels.bincount().tolist() == [100] * 10
    assert not cache.exists()
    assert "CC BY-SA 3.0" in (_loading._SAMPLE / "LICENSE.md").read_text(encoding="utf-8")


def test_only_mnist_has_a_sample():
    with pytest.raises(DataError, match=r"Fashion-MNIST is not in .*SOMCAPS_OFFLINE is set.*--data"):
        load("fashion-mnist")


@pytest.mark.slow
def test_the_full_mnist_and_the_sample_drawn_from_it():
    full = load_full("mnist")
    assert full.canonical
    assert (full.train.images.shape, full.test.images.shape) == ((60000, 1, 28, 28), (10000, 1, 28, 28))
    assert full.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    with pytest.warns(SampleWarning):
        sample = load("mnist")
    for part, whole in ((sample.train, full.train), (sample.test, full.test)):
        for digit in range(10):
            first = torch.where(whole.labels == digit)[0][: len(part.labels) // 10]
            assert torch.equal(part.images[part.labels == digit], whole.images[first])


@pytest.mark.slow
def test_the_full_fashion_mnist():
    full = load_full("fashion-mnist")
    assert full.canonical
    assert full.train.labels.bincount().tolist() == [6000] * 10
    assert full.classes[full.train.labels[0]] == "Ankle boot"
