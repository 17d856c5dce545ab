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
from somcaps.datasets._reading import as_dataset, check_start, find_file, find_files, open_data, read_up_to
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
        values = read_up_to(stream, size + 1)
    if len(values) != size:
        fault = "cut short" if len(values) < size else "too long"
        raise DataError(f"{path}: {fault}: its header claims {size:,} bytes")
    return np.frombuffer(values, dtype).reshape(shape)


def read_smallnorb(root: Path) -> Dataset:
    """Return the smallNORB that is in or under ``root``, with its ``info`` where those files are there."""
    paths = find_files(root, SMALLNORB, f"; {SMALLNORB_HINT}")
    kinds = [("u1", 4, "images"), ("<i4", 1, "labels")] * 2
    arrays = [_read(path, *kind) for path, kind in zip(paths, kinds, strict=True)]
    dataset = as_dataset(SMALLNORB, paths, arrays, False)
    for name, at in (("train", 0), ("test", 2)):
        if path := find_file(paths[at].parent, SMALLNORB.files[at].replace("-dat.", "-info.")):
            views = _read(path, "<i4", 2, "viewpoints")
            if views.shape != (len(arrays[at]), 4):
                raise DataError(f"{path}: must have shape ({len(arrays[at])}, 4), got {views.shape}")
            dataset.info[name] = torch.from_numpy(views.astype(np.int64))
    return dataset
