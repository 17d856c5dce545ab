"""NumPy's .npz files, read an image at a time and never unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from somcaps.datasets._own.arrays import as_label, paired
from somcaps.datasets._own.pictures import MAX_PIXELS
from somcaps.datasets._own.types import SPLIT_NAMES, TRAIN, Collection, Example, some
from somcaps.datasets._types import DataError

# The most that is unpacked at once: all the labels, or images that are stored column by column.
_MAX_WHOLE_BYTES = 1 << 30
_IMAGES, _LABELS = ("x", "images", "data", "arr_0"), ("y", "labels", "targets", "target", "arr_1")


class _Member:
    """One array of the file."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self.title = path, name, f"{path}:{name.removesuffix('.npy')}"
        with self._open():
            if self.dtype.hasobject:
                raise DataError(f"{self.title}: holds pickled objects; save it as numbers or text")
            if not (self.shape and all(self.shape) and self.dtype.itemsize):
                raise DataError(f"{self.title}: holds no data; its shape is {self.shape}")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with _archive(self.path) as archive, archive.open(self.name) as stream:
            old = npy.read_magic(stream) == (1, 0)
            header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
            self.shape, self.fortran, self.dtype = header
            yield stream

    def whole(self) -> NDArray[Any]:
        if (size := math.prod(self.shape) * self.dtype.itemsize) > _MAX_WHOLE_BYTES:
            raise DataError(f"{self.title}: {size:,} bytes is over the limit for labels or Fortran order")
        with self._open() as stream:
            values = np.frombuffer(stream.read(size), self.dtype)
            return values.reshape(self.shape, order="F" if self.fortran else "C")

    def __iter__(self) -> Iterator[NDArray[Any]]:
        shape, values = self.shape[1:], math.prod(self.shape[1:])
        if values > MAX_PIXELS:
            raise DataError(
                f"{self.title}: images of shape {shape} are over the limit of {MAX_PIXELS:,} pixels"
            )
        if len(shape) == 1 and math.isqrt(values) ** 2 == values:  # flattened, as for scikit-learn
            shape = (math.isqrt(values),) * 2
        if self.fortran:
            yield from (row.reshape(shape) for row in self.whole())
            return
        with self._open() as stream:
            for _ in range(self.shape[0]):
                yield np.frombuffer(stream.read(values * self.dtype.itemsize), self.dtype).reshape(shape)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror or error})") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise DataError(f"{path}: damaged, or not an .npz file ({error})") from None


def read_npz(path: Path) -> Collection:
    """Return the images in ``x`` and ``y``, in Keras's ``x_train``, ..., or in ``train_images``, ...."""
    with _archive(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

    def find(words: Iterable[str], split: str = "") -> _Member | None:
        keys = [
            key for word in words for key in ((f"{word}_{split}", f"{split}_{word}") if split else (word,))
        ]
        return next((_Member(path, members[key]) for key in keys if key in members), None)

    classes = None
    if named := find(("classes", "class_names")):
        classes = tuple(as_label(named.title, name, None) for name in named.whole())
    parts: dict[str, Iterable[Example]] = {}
    numbered = True
    for word, split in (*SPLIT_NAMES.items(), ("", TRAIN)):
        if split not in parts and (images := find(_IMAGES, word)) and (labels := find(_LABELS, word)):
            parts[split] = paired(images.title, images, images.shape[0], labels.whole(), classes)
            numbered = numbered and labels.dtype.kind not in "SU"
    if not parts:
        raise DataError(
            f"{path}: expected arrays named x and y, images and labels, or x_train, y_train, x_test and "
            f"y_test; found {some(members) or 'none'}"
        )
    return Collection(str(path), parts, classes, numbered)
