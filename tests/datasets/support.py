"""Files for the data tests, written without the code under test."""

import gzip
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from somcaps.datasets import DataError

TRAIN_IMAGES, TRAIN_LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TEST_IMAGES, TEST_LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def header(*shape):
    return bytes([0, 0, 8, len(shape)]) + b"".join(size.to_bytes(4, "big") for size in shape)


def idx(values):
    values = np.asarray(values, np.uint8)
    return header(*values.shape) + values.tobytes()


def tiny_files(seed=0, train=12, test=5, size=(6, 7)):
    rng = np.random.default_rng(seed)
    return {
        TRAIN_IMAGES: idx(rng.integers(256, size=(train, *size))),
        TRAIN_LABELS: idx(rng.integers(10, size=train)),
        TEST_IMAGES: idx(rng.integers(256, size=(test, *size))),
        TEST_LABELS: idx(rng.integers(10, size=test)),
    }


def norb_files():
    """Return smallNORB's six files, with 6 training and 4 test pairs, and the arrays in them."""
    rng, files, arrays = np.random.default_rng(0), {}, []
    for name, count in (("46789x9x18x6x2x96x96-training", 6), ("01235x9x18x6x2x96x96-testing", 4)):
        images = rng.integers(256, size=(count, 2, 96, 96), dtype=np.uint8)
        labels, views = np.arange(count, dtype="<i4") % 5, rng.integers(9, size=(count, 4)).astype("<i4")
        for kind, values in (("dat", images), ("cat", labels), ("info", views)):
            sizes = [*values.shape, 1, 1][: max(3, values.ndim)]
            start = np.array([0x1E3D4C55 if kind == "dat" else 0x1E3D4C54, values.ndim, *sizes], "<i4")
            files[f"smallnorb-5x{name}-{kind}.mat"] = start.tobytes() + values.tobytes()
            arrays.append(values)
    return files, arrays


def write(folder, files, *, gzipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / (name + ".gz" * gzipped)).write_bytes(gzip.compress(data) if gzipped else data)
    return folder


def as_files(dataset):
    """Turn a loaded data set back into the files that it should have come from."""
    arrays = (
        dataset.train.images[:, 0],
        dataset.train.labels,
        dataset.test.images[:, 0],
        dataset.test.labels,
    )
    names = (TRAIN_IMAGES, TRAIN_LABELS, TEST_IMAGES, TEST_LABELS)
    return {name: idx(array.numpy()) for name, array in zip(names, arrays, strict=True)}


@contextmanager
def refused(path, cause):
    """Expect a one-line DataError that starts with the path and then gives the cause."""
    with pytest.raises(DataError) as caught:
        yield
    message = str(caught.value)
    assert message.isprintable()
    assert message.startswith(f"{path}: ")
    # Not in the whole message, since pytest names its folders after the test.
    assert cause in message.removeprefix(str(path))


@contextmanager
def allocating_under(mebibytes):
    tracemalloc.start()
    try:
        # pathlib interns its parts, and now and then Python's table of such strings is rebuilt, in many MiB.
        with mock.patch("sys.intern", str):
            yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes << 20
    finally:
        tracemalloc.stop()
