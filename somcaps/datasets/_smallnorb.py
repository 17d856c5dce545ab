"""Read smallNORB (LeCun, Huang and Bottou 2004): stereo pairs of toys, in the authors' binary matrix format.

A file is little-endian: a magic number, a count of axes, at least three sizes, then the values.
"""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from somcaps.datasets._catalogue import SMALLNORB
from somcaps.datasets._reading import (
    as_split,
    check_labels,
    check_start,
    chunks,
    find_file,
    find_files,
    open_data,
)
from somcaps.datasets._types import DataError, Dataset

SMALLNORB_HINT = "fetch its dat and cat files from https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"
MAX_BYTES = 512 << 20  # A published file of images has 427 MiB.
_MAGIC = {"u1": 0x1E3D4C55, "<i4": 0x1E3D4C54}


def _read(path: Path, dtype: str, axes: int, contents: str) -> NDArray[Any]:
    with open_data(path) as stream:
        length = 8 + 4 * max(3, axes)
        start = stream.read(length)
        check_start(path, start)
        if len(start) < length or struct.unpack("<2i", start[:8]) != (_MAGIC[dtype], axes):
            raise DataError(f"{path}: not a smallNORB file of {contents}; it starts with {start[:8]!r}")
        shape = struct.unpack(f"<{axes}i", start[8 : 8 + 4 * axes])
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if min(shape) < 1 or size > MAX_BYTES:
            raise DataError(f"{path}: its header claims shape {shape}: empty, or over {MAX_BYTES >> 20} MiB")
        values = bytearray()
        for chunk in chunks(stream, size + 1):
            values += chunk
    if len(values) != size:
        fault = "cut short" if len(values) < size else "too long"
        raise DataError(f"{path}: {fault}: its header claims {size:,} bytes")
    return np.frombuffer(values, dtype).reshape(shape)


def read_smallnorb(root: Path) -> Dataset:
    """Return the smallNORB that is in or under ``root``, with its ``info`` where those files are there."""
    paths = find_files(root, SMALLNORB, f"; {SMALLNORB_HINT}")
    splits, info = [], {}
    for name, at in (("train", 0), ("test", 2)):
        images, labels = _read(paths[at], "u1", 4, "images"), _read(paths[at + 1], "<i4", 1, "labels")
        if len(labels) != len(images):
            raise DataError(
                f"{paths[at + 1]}: has {len(labels):,} labels, "
                f"but {paths[at].name} has {len(images):,} images"
            )
        check_labels(paths[at + 1], labels, SMALLNORB)
        splits.append(as_split(images, labels))
        if path := find_file(paths[at].parent, SMALLNORB.files[at].replace("-dat.", "-info.")):
            views = _read(path, "<i4", 2, "viewpoints")
            if views.shape != (len(images), 4):
                raise DataError(f"{path}: must have shape ({len(images)}, 4), got {views.shape}")
            info[name] = torch.from_numpy(views.astype(np.int64))
    train, test = (tuple(split.images.shape[1:]) for split in splits)
    if train != test:
        raise DataError(f"{paths[2]}: its images are {test}, but those in {paths[0].name} are {train}")
    source = str(paths[0].parent)
    return Dataset(SMALLNORB.name, splits[0], splits[1], SMALLNORB.classes, source, False, False, info)
