"""Read CIFAR-10: the binary version, runs of a label byte and 3 x 32 x 32 pixel bytes, or the pickled one."""

import hashlib
import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from somcaps.datasets._catalogue import CIFAR10
from somcaps.datasets._reading import (
    as_dataset,
    check_labels,
    check_start,
    find_file,
    find_files,
    open_data,
    read_up_to,
)
from somcaps.datasets._types import DataError, Dataset

CIFAR_HINT = (
    "unpack cifar-10-binary.tar.gz or cifar-10-python.tar.gz from https://www.cs.toronto.edu/~kriz/cifar.html"
)
PICKLES = CIFAR10._replace(
    folders=("cifar-10-batches-py", "cifar10", "."),
    files=tuple(name.removesuffix(".bin") for name in CIFAR10.files),
)
_RECORD_BYTES = 1 + 3 * 32 * 32
_MAX_RECORDS = 10_000
_MAX_PICKLE_BYTES = 48 << 20


def read_cifar(root: Path) -> Dataset:
    """Return the CIFAR-10 that is in or under ``root``."""
    binary, pickled = (
        any(find_file(root / folder, name) for folder in entry.folders for name in entry.files)
        for entry in (CIFAR10, PICKLES)
    )
    entry, read = (PICKLES, _read_pickle) if pickled and not binary else (CIFAR10, _read_batch)
    paths = find_files(root, entry, f"; {CIFAR_HINT}")
    batches = [read(path) for path in paths]
    # Either version is read into the records of the binary one, so one set of checksums serves both.
    checksums = tuple(hashlib.sha256(np.ascontiguousarray(batch).data).hexdigest() for batch in batches)
    arrays = []
    for split in (batches[:-1], batches[-1:]):
        arrays.append(np.concatenate([records[:, 1:] for records in split]).reshape(-1, 3, 32, 32))
        arrays.append(np.concatenate([records[:, 0] for records in split]))
    return as_dataset(CIFAR10, paths[:4], arrays, checksums == CIFAR10.checksums)


def _contents(path: Path, limit: int) -> bytearray:
    with open_data(path) as stream:
        if len(values := read_up_to(stream, limit + 1)) > limit:
            raise DataError(f"{path}: too long: over the limit of {_MAX_RECORDS:,} images a file")
    return values


def _read_batch(path: Path) -> NDArray[np.uint8]:
    values = _contents(path, _MAX_RECORDS * _RECORD_BYTES)
    # Pixels can spell anything, so the first bytes only explain a file that is already known to be wrong.
    if not values or len(values) % _RECORD_BYTES or max(values[::_RECORD_BYTES]) >= len(CIFAR10.classes):
        check_start(path, bytes(values[:16]))
    if len(values) % _RECORD_BYTES:
        raise DataError(
            f"{path}: cut short, or not CIFAR-10's binary version: "
            f"{len(values):,} bytes is not a whole number of {_RECORD_BYTES:,}-byte records"
        )
    records = np.frombuffer(values, np.uint8).reshape(-1, _RECORD_BYTES)
    check_labels(path, records[:, 0], CIFAR10)
    return records


class _Inert:
    """Stands in for numpy's array and dtype: it keeps what the pickle says, and acts on none of it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in Python 2's protocol
            return lambda text, _: text
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never run")


def _read_pickle(path: Path) -> NDArray[np.uint8]:
    values = _contents(path, _MAX_PICKLE_BYTES)
    check_start(path, bytes(values[:16]))
    try:
        stored = _Unpickler(io.BytesIO(values), encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in stored.items()}
        _, shape, dtype, fortran, data = batch["data"].state
        labels = np.array([int(label) for label in batch["labels"]], np.int64)
        if dtype.arguments[0] != "u1" or tuple(shape) != (len(labels), _RECORD_BYTES - 1) or not len(labels):
            raise ValueError(f"expected uint8 data of shape ({len(labels)}, 3072), got shape {shape}")
        pixels = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, np.uint8)
        pixels = pixels.reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # a damaged pickle can raise almost anything
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise DataError(f"{path}: damaged, or not a batch of CIFAR-10's Python version: {cause}") from None
    check_labels(path, labels, CIFAR10)
    return np.column_stack([labels.astype(np.uint8), pixels])
