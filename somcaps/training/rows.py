"""A tensor's worth of images or features in a temporary file, so that memory need not hold them."""

import copy
import math
import tempfile
import weakref
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from somcaps.datasets import DataError
from somcaps.datasets.own import cache_root


class _File:
    """A file with no name, which the system removes however the process ends."""

    def __init__(self) -> None:
        try:
            # Not the system's temporary folder at first, since that is often in memory.
            self.folder = str(cache_root())
            cache_root().mkdir(parents=True, exist_ok=True)
            self.stream: IO[bytes] = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
        except OSError:
            self.folder = tempfile.gettempdir()
            self.stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.stream.close)


class Rows:
    """Arrays of one shape. Indexing selects rows without reading them, and `read` returns them as a tensor.

    The rows are read, not mapped: every page of a map that was touched counts as the process's memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._file, self._row, self._dtype = _File(), shape, np.dtype(dtype)
        self._bytes = math.prod(shape) * self._dtype.itemsize
        self._count = 0
        self._chosen: NDArray[np.int64] | None = None

    def append(self, rows: NDArray[Any]) -> None:
        """Add rows at the end."""
        data = np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        try:
            self._file.stream.seek(self._count * self._bytes)
            while data:
                data = data[self._file.stream.write(data) :]
        except OSError as error:
            raise DataError(
                f"{self._file.folder}: cannot hold the decoded images ({error.strerror}); "
                "set SOMCAPS_CACHE to a folder with more room, or lower --image-size"
            ) from None
        self._count += len(rows)

    def __len__(self) -> int:
        return self._count if self._chosen is None else len(self._chosen)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._row

    def _numbers(self) -> NDArray[np.int64]:
        return np.arange(self._count) if self._chosen is None else self._chosen

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        selection = copy.copy(self)
        selection._chosen = self._numbers()[index if isinstance(index, slice) else index.numpy()]
        return selection

    def split(self, size: int) -> list["Rows"]:
        """Return runs of ``size`` rows, as `Tensor.split` does."""
        whole = self[:]
        return [whole[start : start + size] for start in range(0, len(self), size)]

    def read(self) -> Tensor:
        """Return the rows."""
        rows = np.empty(self.shape, self._dtype)
        for row, number in zip(rows, self._numbers().tolist(), strict=True):
            self._file.stream.seek(number * self._bytes)
            self._file.stream.readinto(row)  # type: ignore[attr-defined]
        return torch.from_numpy(rows)
