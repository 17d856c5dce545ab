"""Decode examples once, in threads, at the size that the net takes."""

import hashlib
import itertools
import math
import os
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from somcaps.datasets._own.pictures import Pixels, Unreadable, fitted, quiet_pillow, upright
from somcaps.datasets._own.rows import Rows
from somcaps.datasets._own.types import Example
from somcaps.datasets._types import DataError, DataWarning

_CHUNK = 16
_THREADS = min(8, os.cpu_count() or 1)


@dataclass
class Decoded:
    """The readable examples of a split, and a line for each of the others.

    Attributes:
        digests: Eight bytes for each image, which are equal where the pixels are.
    """

    images: Rows
    names: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    digests: bytearray = field(default_factory=bytearray)
    failures: list[str] = field(default_factory=list)


def _try(chunk: list[Example], shape: tuple[int, ...]) -> list[tuple[Example, Pixels | str]]:
    results: list[tuple[Example, Pixels | str]] = []
    for example in chunk:
        try:
            results.append((example, np.ascontiguousarray(fitted(example.picture, shape))))
        except Unreadable as error:
            results.append((example, f"{example.name}: {error}"))
    return results


def _decoded(examples: Iterable[Example], shape: tuple[int, ...]) -> Iterator[tuple[Example, Pixels | str]]:
    """Yield each example in order with its pixels or its fault, working only a little ahead."""
    source = iter(examples)
    pending: deque[Future[list[tuple[Example, Pixels | str]]]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        while chunk := list(itertools.islice(source, _CHUNK)):
            pending.append(pool.submit(_try, chunk, shape))
            if len(pending) > _THREADS:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def decode(examples: Iterable[Example], shape: tuple[int, ...], *, progress: bool = False) -> Decoded:
    """Return the examples as images of ``shape``."""
    found = Decoded(Rows(shape, np.uint8))
    total = len(examples) if isinstance(examples, list) else None
    bar = tqdm(desc="reading", total=total, unit="image", delay=2, leave=False, disable=not progress)
    with bar, quiet_pillow():
        for example, pixels in _decoded(examples, shape):
            bar.update()
            if isinstance(pixels, str):
                found.failures.append(pixels)
                continue
            found.images.append(pixels[None])
            found.names.append(example.name)
            found.labels.append(example.label)
            found.digests += hashlib.blake2b(pixels.data, digest_size=8).digest()
    return found


def report(source: str, failures: list[str], *, skip: bool) -> None:
    """List all the images that could not be read: in an error, or with ``skip`` in a warning."""
    count = f"{len(failures):,} image{'s' * (len(failures) != 1)}"
    if failures and not skip:
        message = f"{source}: {count} cannot be read; mend or remove them, or pass --skip-unreadable"
        raise DataError(message, failures)
    if failures:
        warnings.warn(DataWarning(f"{source}: skipped {count} that cannot be read", failures), stacklevel=2)


def natural_shape(examples: Iterable[Example], largest: int, smallest: int) -> tuple[int, int, int]:
    """Return the shape to train at, from the first few images: their own, if they agree and are small."""
    shapes: list[tuple[int, ...]] = []
    seen: Counter[str] = Counter()
    with quiet_pillow():
        for example in examples if isinstance(examples, list) else itertools.islice(examples, 32):
            if len(shapes) == 32:
                break
            if seen[example.label] < 8:
                try:
                    image = upright(example.picture)
                except Unreadable:
                    continue
                shapes.append(
                    image.shape if isinstance(image, np.ndarray) else (3, image.height, image.width)
                )
                seen[example.label] += 1
    if not shapes:
        return 3, largest, largest
    channels, height, width = np.max(shapes, 0).tolist()
    if len({shape[1:] for shape in shapes}) > 1:
        height = width = max(height, width)
    shrink = min(1.0, largest / math.sqrt(height * width))
    return channels, max(smallest, round(height * shrink)), max(smallest, round(width * shrink))
