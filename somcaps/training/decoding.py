"""Decode examples once, in threads, at the size that the net takes."""

import hashlib
import itertools
import math
import os
import warnings
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from somcaps.datasets import DataError, DataWarning
from somcaps.datasets.own import Example, Levels, OutOfRange, Unreadable, fitted, reading_pictures, upright
from somcaps.training.rows import Rows

_CHUNK = 16
_THREADS = min(8, os.cpu_count() or 1)

Range = tuple[float, float] | None
Result = tuple[Example, NDArray[np.uint8] | str]


@dataclass
class Decoded:
    """The readable examples of a split, and a line for each of the others.

    Attributes:
        digests: Eight bytes for each image, which are equal where the pixels are.
    """

    images: Rows
    levels: Levels
    names: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    digests: bytearray = field(default_factory=bytearray)
    failures: list[str] = field(default_factory=list)


def describe(shape: tuple[int, ...], pixel_range: Range = None) -> dict[str, Any]:
    """Return what `decode` does, for a program that has to do the same."""
    channels, height, width = shape
    return {
        "channels": channels,
        "height": height,
        "width": width,
        "orientation": "turned by the EXIF tag",
        "colour": {1: "grey (ITU-R 601 luma of sRGB)", 3: "sRGB"}.get(channels, "as in training"),
        "transparency": "over white",
        "resize": "the whole image, by Pillow's bicubic filter",
        "layout": "NCHW",
        "range": [0.0, 1.0],
    } | ({"pixel_range": list(pixel_range)} if pixel_range else {})


def _try(chunk: list[Example], shape: tuple[int, ...], levels: Levels) -> list[Result]:
    results: list[Result] = []
    for example in chunk:
        try:
            results.append((example, np.ascontiguousarray(fitted(example.picture, shape, levels))))
        except Unreadable as error:
            if isinstance(error, OutOfRange) and isinstance(example.picture, np.ndarray):
                raise DataError(f"{example.name}: {error}") from None  # so are the others, most likely
            results.append((example, f"{example.name}: {error}"))
    return results


def _decoded(examples: Iterable[Example], shape: tuple[int, ...], levels: Levels) -> Iterator[Result]:
    """Yield each example in order with its pixels or its fault, working only a little ahead."""
    source = iter(examples)
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        while chunk := list(itertools.islice(source, _CHUNK)):
            pending.append(pool.submit(_try, chunk, shape, levels))
            if len(pending) > _THREADS:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def decode(
    examples: Iterable[Example], shape: tuple[int, ...], pixel_range: Range = None, *, progress: bool = False
) -> Decoded:
    """Return the examples as images of ``shape``."""
    found = Decoded(Rows(shape, np.uint8), Levels(pixel_range))
    total = len(examples) if isinstance(examples, list) else None
    bar = tqdm(desc="reading", total=total, unit="image", delay=2, leave=False, disable=not progress)
    with bar, reading_pictures():
        for example, pixels in _decoded(examples, shape, found.levels):
            bar.update()
            if isinstance(pixels, str):
                found.failures.append(pixels)
                continue
            found.images.append(pixels[None])
            found.names.append(example.name)
            found.labels.append(example.label)
            found.digests += hashlib.blake2b(pixels.data, digest_size=8).digest()
    return found


def report(source: str, parts: Collection[Decoded], *, skip: bool, stored: Any = None) -> None:
    """List the unreadable images, in an error or with ``skip`` in a warning, and warn of lost contrast.

    ``stored`` is a trained model's pixel range, which its user cannot change.
    """
    failures = [line for part in parts for line in part.failures]
    count = f"{len(failures):,} image{'s' * (len(failures) != 1)}"
    if failures and not skip:
        remedy = "mend or remove them, or pass --skip-unreadable (in Python, skip_unreadable=True)"
        raise DataError(f"{source}: {count} cannot be read; {remedy}", failures)
    if failures:
        warnings.warn(DataWarning(f"{source}: skipped {count} that cannot be read", failures), stacklevel=2)
    faint = [each for part in parts for each in part.levels.faint]
    total = sum(len(part.names) for part in parts)
    if len(faint) > total / 4:  # a few may well be blank
        remedy = f"train with --pixel-range {np.min(faint):.8g} {np.max(faint):.8g} (colour files as arrays)"
        remedy = f"the model takes {stored[0]:g} for black and {stored[1]:g} for white" if stored else remedy
        lost = f"{len(faint):,} of {total:,} images lose nearly all their contrast at 8 bits"
        warnings.warn(DataWarning(f"{source}: {lost}; {remedy}"), stacklevel=2)


def natural_shape(
    examples: Iterable[Example], largest: int, smallest: int, pixel_range: Range = None
) -> tuple[int, int, int]:
    """Return the shape to train at, from the first few images: their own, if they agree and are small."""
    shapes: list[tuple[int, ...]] = []
    seen: Counter[str] = Counter()
    with reading_pictures():
        for example in examples if isinstance(examples, list) else itertools.islice(examples, 32):
            if len(shapes) == 32:
                break
            if seen[example.label] < 8:
                try:
                    image = example.picture
                    image = image if isinstance(image, np.ndarray) else upright(image, Levels(pixel_range))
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
