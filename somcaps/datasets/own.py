"""The user's own images and tables: all that the trainer and the examples take from this package.

`labelled` and `unlabelled` find examples, in any of the forms of docs/your-images.md. `fitted` turns an
example's picture into pixels, inside `reading_pictures`. `readings` reads a table. None of this is public.
"""

import glob
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from somcaps.datasets._cache import cache_root
from somcaps.datasets._catalogue import CATALOGUE
from somcaps.datasets._own.arrays import Names, as_label, as_picture, from_memory, runs_to_255
from somcaps.datasets._own.cells import Reading, readings
from somcaps.datasets._own.discovery import discover, from_dataset
from somcaps.datasets._own.folders import images_under
from somcaps.datasets._own.levels import Levels, OutOfRange, Unreadable
from somcaps.datasets._own.pictures import fitted, is_image, reading_pictures, upright
from somcaps.datasets._own.types import TEST, TRAIN, VALIDATION, Collection, Example, Stream, clean, some
from somcaps.datasets._types import ONE_LABEL, DataError, Dataset, Message

__all__ = ["Collection", "Example", "Stream", "as_label", "labelled", "own_classes", "unlabelled"]
__all__ += ["Levels", "OutOfRange", "Unreadable", "fitted", "reading_pictures", "upright"]
__all__ += ["TEST", "TRAIN", "VALIDATION", "Reading", "clean", "readings"]
__all__ += ["CATALOGUE", "ONE_LABEL", "Message", "cache_root", "some"]


def own_classes(data: Any) -> tuple[str, ...] | None:
    """Return the names that a data set gives its integer labels, as torchvision's do."""
    names = getattr(data, "classes", None)
    if isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names):
        return tuple(map(clean, names))
    return None


def labelled(
    data: Any, labels: Any = None, column: str | None = None, classes: Names = None, name: str = "data"
) -> Collection:
    """Return the examples in a path, in images and labels, or in a data set."""
    if isinstance(data, (str, os.PathLike, Dataset)):
        if labels is not None:
            raise TypeError(f"labels must be left out, since {name} has its own")
        return from_dataset(data) if isinstance(data, Dataset) else discover(data, column)
    classes = own_classes(data) if classes is None else classes
    examples, numbered = from_memory(name, data, labels, classes)
    return Collection(
        name, {TRAIN: examples}, None if classes is None else tuple(classes), numbered and not classes
    )


def _files(given: str) -> list[str]:
    path = os.path.expanduser(given)
    if not path:
        raise DataError("the path of an image is empty")
    if os.path.isdir(path):
        if not (found := list(images_under(path))):
            raise DataError(f"{path}: has no images in it")
        return found
    # cmd.exe leaves wildcards to the program.
    matches = [] if os.path.lexists(path) else sorted(glob.glob(path))
    wanted = [each for each in matches if os.path.isdir(each) or is_image(each)]
    return [file for each in wanted for file in _files(each)] or [path]


def unlabelled(images: Any, channels: int) -> Iterator[Example]:
    """Yield the images in a path, bytes, an open file, a Pillow image or an array, or a list of them."""
    if isinstance(images, (np.ndarray, torch.Tensor)):
        # Three axes are one colour image or a batch of grey ones.
        one = images.ndim == 2 or (images.ndim == 3 and {channels, 3} & {images.shape[0], images.shape[2]})
        batch_of_grey = images.ndim == 3 and channels == 1 and images.shape[2] not in (1, 3)
        images = images[None] if one and not batch_of_grey else images
        whole = runs_to_255(images)
    else:
        single = isinstance(images, (str, bytes, bytearray, memoryview)) or hasattr(images, "read")
        images, whole = images if isinstance(images, Iterable) and not single else [images], False
    for at, each in enumerate(images):
        if isinstance(each, (str, os.PathLike)):
            yield from (Example(file, file, "") for file in _files(os.fspath(each)))
        else:
            whole_here = whole or (hasattr(each, "dtype") and runs_to_255([each]))
            yield Example(f"images[{at}]", as_picture(f"images[{at}]", each, whole_numbers=whole_here), "")
