"""Find and open data files, gzipped or not, without trusting their size."""

import gzip
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from somcaps.datasets._catalogue import Entry
from somcaps.datasets._types import DataError, Dataset, Split

CHUNK_BYTES = 1 << 20


def find_file(folder: Path, name: str) -> Path | None:
    """Return the file in ``folder`` that has any usual spelling of ``name``."""
    for stem in (name, name.replace("-idx", ".idx")):
        # Kaggle's archives put each file in a folder of its own name.
        for path in (stem, f"{stem}.gz", f"{name}/{stem}", f"{stem}/{name}", f"{stem}/{stem}"):
            # Unlike Path.is_file before Python 3.14, this does not raise for a folder we may not enter.
            if os.path.isfile(folder / path):
                return folder / path
    return None


def find_files(root: Path, entry: Entry, hint: str = "") -> list[Path]:
    """Return the data set's files, from the first of its usual folders under ``root`` that has them all."""
    found = {root / sub: [find_file(root / sub, name) for name in entry.files] for sub in entry.folders}
    folder = min(found, key=lambda folder: found[folder].count(None))
    paths = [path for path in found[folder] if path]
    if not paths:
        raise DataError(
            f"{root}: no {entry.title} files; expected {entry.files[0]} and the rest, "
            f"here or in {entry.folders[0]}{hint}"
        )
    if len(paths) < len(entry.files):
        raise DataError(f"{folder / entry.files[found[folder].index(None)]}: no such file, gzipped or not")
    return paths


@contextmanager
def open_data(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file as its uncompressed bytes. A failure to read it becomes a :class:`DataError`."""
    try:
        with open(path, "rb") as file:
            # The content decides, since browsers unpack .gz files and keep the name.
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except EOFError:
        raise DataError(f"{path}: cut short: the gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path}: damaged gzip data ({error})") from None
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror or error})") from None


def chunks(stream: BufferedIOBase, limit: int) -> Iterator[bytes]:
    """Yield at most ``limit`` bytes, a little at a time."""
    while limit > 0 and (chunk := stream.read(min(limit, CHUNK_BYTES))):
        limit -= len(chunk)
        yield chunk


def read_up_to(stream: BufferedIOBase, limit: int) -> bytearray:
    """Return at most ``limit`` bytes. Memory is taken only for those that are there."""
    values = bytearray()
    for chunk in chunks(stream, limit):
        values += chunk
    return values


def misdownloaded(start: bytes) -> str | None:
    """Return which common result of a failed download a file's first bytes show, if any."""
    if not start:
        return "the file is empty"
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!", b"<?xml", b"<h")):
        return "a web page (HTML), not data; download the file again"
    if start.startswith(b"version http"):
        return "a Git LFS pointer, not data; run git lfs pull"
    return None


def check_start(path: Path, start: bytes) -> None:
    """Refuse a file that `misdownloaded` knows."""
    if why := misdownloaded(start):
        raise DataError(f"{path}: {why}")


def check_labels(path: Path, labels: NDArray[Any], entry: Entry) -> None:
    """Refuse a label that is not one of the data set's classes."""
    if labels.max() >= len(entry.classes) or labels.min() < 0:
        index = labels.argmin() if labels.min() < 0 else labels.argmax()
        raise DataError(
            f"{path}: label {labels[index]} at index {index} is out of range; "
            f"{entry.title} has classes 0 to {len(entry.classes) - 1}"
        )


def _check_shapes(paths: Sequence[Path], shapes: Sequence[tuple[int, ...]]) -> None:
    """Refuse training images and labels, and test images and labels, that do not belong together."""
    for at in (0, 2):
        if (images := shapes[at][0]) != (labels := shapes[at + 1][0]):
            raise DataError(
                f"{paths[at + 1]}: has {labels:,} labels, but {paths[at].name} has {images:,} images"
            )
    train, test = (" x ".join(map(str, shape[1:])) for shape in shapes[::2])
    if train != test:
        raise DataError(f"{paths[2]}: its images are {test}, but those in {paths[0].name} are {train}")


def as_dataset(
    entry: Entry, paths: Sequence[Path], arrays: Sequence[NDArray[Any]], canonical: bool
) -> Dataset:
    """Return the data set of training images and labels and test images and labels, read from ``paths``."""
    _check_shapes(paths, [array.shape for array in arrays])
    splits = []
    for path, images, labels in zip(paths[1::2], arrays[::2], arrays[1::2], strict=True):
        check_labels(path, labels, entry)
        pixels = torch.from_numpy(images).view(len(images), -1, *images.shape[-2:])
        splits.append(Split(pixels, torch.from_numpy(labels.astype(np.int64))))
    return Dataset(entry.name, splits[0], splits[1], entry.classes, str(paths[0].parent), False, canonical)
