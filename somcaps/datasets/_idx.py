"""The IDX format of MNIST: two zero bytes, a type, a number of axes, each axis's size, then the values."""

import hashlib
import math
import struct
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from somcaps.datasets._reading import check_start, chunks, open_data, read_up_to
from somcaps.datasets._types import DataError

MAX_BYTES = 256 << 20
MAX_ITEMS = 10_000_000  # Labels take eight times the room in memory that they do in the file.
_MAX_STREAMED_BYTES = 16 << 30
_TRUSTED_BYTES = 64 << 20
_UNSIGNED_BYTES = b"\x00\x00\x08"
_CONTENTS = {1: "labels", 3: "images"}


def header(shape: tuple[int, ...]) -> bytes:
    """Return the header of an IDX file of unsigned bytes."""
    return _UNSIGNED_BYTES + struct.pack(f">B{len(shape)}I", len(shape), *shape)


def checksum(array: NDArray[np.uint8]) -> str:
    """Return the SHA-256 of the uncompressed IDX file that holds ``array``."""
    digest = hashlib.sha256(header(array.shape))
    digest.update(array.data)
    return digest.hexdigest()


def read_idx(path: Path, axes: int) -> NDArray[np.uint8]:
    """Return the images (three axes) or labels (one) in a file, which must hold just what it claims."""
    with open_data(path) as stream:
        shape = _read_header(path, stream, axes)
        size = math.prod(shape)
        if size > _TRUSTED_BYTES:
            # Measure first, so that a false claim never costs a large allocation.
            _check_size(path, size, sum(map(len, chunks(stream, size + 1))))
            stream.seek(len(header(shape)))
        values = read_up_to(stream, size + 1)
    _check_size(path, size, len(values))
    return np.frombuffer(values, np.uint8).reshape(shape)


def stream_idx(path: Path) -> tuple[int, Iterator[NDArray[np.uint8]]]:
    """Return the number of images in a file, and the images one by one, so that it may be far larger."""
    with open_data(path) as stream:
        count, height, width = _read_header(path, stream, 3, _MAX_STREAMED_BYTES)
    if height * width > _TRUSTED_BYTES:
        raise DataError(f"{path}: its header claims images of {height} x {width}, which is over the limit")

    def images() -> Iterator[NDArray[np.uint8]]:
        with open_data(path) as stream:
            stream.seek(len(header((count, height, width))))
            size = height * width
            for index in range(count):
                if len(values := stream.read(size)) < size:
                    _check_size(path, count * size, index * size + len(values))
                yield np.frombuffer(values, np.uint8).reshape(height, width)
            _check_size(path, count * size, count * size + len(stream.read(1)))

    return count, images()


def _read_header(path: Path, stream: BufferedIOBase, axes: int, limit: int = MAX_BYTES) -> tuple[int, ...]:
    start = stream.read(16)
    check_start(path, start)
    contents, length = _CONTENTS[axes], 4 + 4 * axes
    if not _UNSIGNED_BYTES.startswith(start[:3]):
        raise DataError(f"{path}: not an IDX file of unsigned bytes; it starts with {start[:8]!r}")
    if len(start) > 3 and start[3] != axes:
        if start[3] in _CONTENTS:
            raise DataError(f"{path}: holds {_CONTENTS[start[3]]}, not {contents}; are the files swapped?")
        raise DataError(f"{path}: has {start[3]} axes, but {contents} have {axes}")
    if len(start) < length:
        raise DataError(f"{path}: cut short inside the header, after {len(start)} bytes")
    shape = struct.unpack(f">{axes}I", start[4:length])
    claim = f"{shape[0]:,} {contents}" + (f" of {shape[1]} x {shape[2]}" if axes == 3 else "")
    if 0 in shape:
        raise DataError(f"{path}: holds no data; its header claims {claim}")
    if shape[0] > MAX_ITEMS or math.prod(shape) > limit:
        raise DataError(
            f"{path}: its header claims {claim}, "
            f"over the limit of {limit >> 20} MiB and {MAX_ITEMS:,} {contents} a file"
        )
    stream.seek(length)
    return shape


def _check_size(path: Path, claimed: int, found: int) -> None:
    if found < claimed:
        raise DataError(f"{path}: cut short: its header claims {claimed:,} bytes, but {found:,} follow")
    if found > claimed:
        raise DataError(f"{path}: too long: holds more than the {claimed:,} bytes that its header claims")
