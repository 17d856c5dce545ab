"""Images that a program holds: arrays, tensors, lists and `torch.utils.data.Dataset`s."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import IterableDataset

from somcaps.datasets._own.types import Example, Stream, clean
from somcaps.datasets._types import ONE_LABEL, DataError

MAX_CHANNELS = 16
Names = Sequence[str] | None


def as_array(value: Any) -> NDArray[Any]:
    """Return a tensor, on any device and of any type, or anything that numpy takes, as an array."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_planes(name: str, value: Any, *, whole_numbers: bool = False) -> NDArray[Any]:
    """Return one image, with its channels first, last or absent, as ``(C, H, W)``.

    With ``whole_numbers``, floats that run to 255 become uint8.
    """
    image = as_array(value)
    if image.dtype.kind not in "buif":
        raise DataError(f"{name}: pixels must be numbers, got {image.dtype}")
    if image.ndim == 3 and image.shape[0] not in (1, 3) and image.shape[2] < image.shape[0]:
        image = image.transpose(2, 0, 1)
    image = image[None] if image.ndim == 2 else image
    if image.ndim != 3 or not image.size or len(image) > MAX_CHANNELS:
        raise DataError(
            f"{name}: an image must have shape (H, W), (C, H, W) or (H, W, C) with at most "
            f"{MAX_CHANNELS} channels, got {as_array(value).shape}"
        )
    if whole_numbers and -0.5 < image.min() <= image.max() < 255.5:
        return np.rint(image).astype(np.uint8)
    return image


def runs_to_255(images: Iterable[Any]) -> bool:
    """Return whether the images are floats that were never divided by 255: whole numbers, some above 1."""
    for each in images:
        image = as_array(each)
        if image.dtype.kind != "f" or (image != np.rint(image)).any():
            return False
        if image.size and image.max() > 1:
            return True
    return False


def as_picture(name: str, value: Any, *, whole_numbers: bool = False) -> Any:
    """Return a path, an open file, bytes, a Pillow image, an array or a tensor as an `Example` holds it."""
    if isinstance(value, (str, os.PathLike)):
        return os.path.expanduser(value)
    if hasattr(value, "read"):
        with suppress(AttributeError, OSError):  # a stream cannot go back
            value.seek(0)
        if isinstance(value, io.TextIOBase) or not isinstance(value := value.read(), bytes):
            raise DataError(f"{name}: an open file must give bytes; open it with 'rb', or pass its bytes")
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    return value if isinstance(value, Image.Image) else as_planes(name, value, whole_numbers=whole_numbers)


def _plain(label: Any) -> Any:
    if isinstance(label, (torch.Tensor, np.ndarray, np.generic)):
        values = as_array(label).reshape(-1)
        if len(values) == 1:
            return values.tolist()[0]
        if values.dtype.kind in "buif" and np.count_nonzero(values) == 1 == values.max():
            return int(values.argmax())  # one-hot
    return label


def as_label(name: str, label: Any, classes: Names) -> str:
    """Return the name of a label's class. An integer is an index into ``classes``, if there are any."""
    label = _plain(label)
    label = label.decode(errors="replace") if isinstance(label, bytes) else label
    if isinstance(label, str) and clean(label):
        return sys.intern(clean(label))
    if not (isinstance(label, Integral) or (isinstance(label, Real) and float(label).is_integer())):
        raise DataError(
            f"{name}: a label must be text, a whole number or one-hot, got {label!r:.80}; {ONE_LABEL}"
        )
    index = int(label if isinstance(label, Integral) else float(label))
    if classes is None:
        return sys.intern(str(index))
    if not 0 <= index < len(classes):
        raise DataError(f"{name}: its label is {index}, but only {len(classes)} classes are named")
    return classes[index]


def _examples(name: str, pairs: Iterable[Any], classes: Names, whole: bool) -> Iterator[Example]:
    for index, (image, label) in enumerate(pairs):
        picture = as_picture(f"{name}[{index}]", image, whole_numbers=whole)
        title = picture if isinstance(picture, str) else f"{name}[{index}]"
        yield Example(title, picture, as_label(title, label, classes))


def paired(name: str, images: Any, count: int, labels: Any, classes: Names, *, floats: bool = True) -> Stream:
    """Return ``count`` images with their labels. For ``floats``, a first pass finds their range."""
    if isinstance(labels, (str, bytes)) or not hasattr(labels, "__len__") or getattr(labels, "ndim", 1) == 0:
        raise DataError(f"{name}: the labels must be a list or an array, got {type(labels).__name__}")
    if len(labels) != count:
        raise DataError(f"{name}: has {count:,} images, but {len(labels):,} labels")
    whole = floats and runs_to_255(image for image in images if hasattr(image, "dtype"))
    return Stream(lambda: _examples(name, zip(images, labels, strict=True), classes, whole))


def _pairs(name: str, dataset: Any) -> Iterator[tuple[Any, Any]]:
    indexed = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    for index, item in enumerate((dataset[at] for at in range(len(dataset))) if indexed else dataset):
        if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
            item = item["image"], item["label"]
        if not (isinstance(item, (tuple, list)) and len(item) == 2):
            raise DataError(
                f"{name}[{index}]: expected an (image, label) pair, got {type(item).__name__}; "
                "for images alone, pass their labels too"
            )
        yield item[0], item[1]


def from_memory(name: str, data: Any, labels: Any, classes: Names) -> tuple[Stream, bool]:
    """Return the examples in images and labels, or in a data set of pairs, and whether labels are numbers."""
    if labels is None and isinstance(data, tuple) and len(data) == 2:
        data, labels = data
    if isinstance(data, Iterator) or not (hasattr(data, "__getitem__") or isinstance(data, IterableDataset)):
        raise TypeError(f"{name} must be a path, an array, a list or a Dataset, got {type(data).__name__}")
    if labels is None:
        stream = Stream(lambda: _examples(name, _pairs(name, data), classes, False))
        first = next(_pairs(name, data), (0, 0))[1]
    else:
        stream, first = paired(name, data, len(data), labels, classes), next(iter(labels), 0)
    return stream, not isinstance(_plain(first), (str, bytes))
