"""Read a table of points a chunk at a time, on the device that works on it."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from somcaps._precision import NO_FLOAT64

#: The most entries and the most rows in a chunk. A CPU wants them in its cache, and a GPU few launches.
CHUNK = {"cpu": (2**21, 2**16), "other": (2**24, 2**20)}


def is_pandas(x: Any) -> bool:
    return hasattr(x, "iloc") and x.ndim == 2


def is_polars(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("polars"), "DataFrame", ()))


def _kind(frame: Any, column: int, dtype: Any) -> str:
    """Return the NumPy kind of a pandas column. None or NA among numbers makes it one of objects."""
    held = dtype == "O" and sys.modules["pandas"].api.types.infer_dtype(frame.iloc[:, column])
    numbers = "floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"
    return "f" if held in numbers else dtype.kind


def _table(name: str, points: Any) -> tuple[Any, list[tuple[str, str, int]]]:
    """Return the points in a form that can be sliced, and the name, NumPy kind and size of their types."""
    if isinstance(points, Tensor):
        if points.layout != torch.strided:
            raise TypeError(f"{name} must be dense, got {points.layout}; pass {name}.to_dense()")
        kind = "c" if points.is_complex() else "f" if points.is_floating_point() else "i"
        return points.detach(), [(f"a tensor of {points.dtype}", kind, points.element_size())]
    # As one array, a data frame could be a copy, of objects.
    if is_pandas(points):
        return points, [
            (f"{dtype} in the column {name!r}", _kind(points, at, dtype), getattr(dtype, "itemsize", 8))
            for at, (name, dtype) in enumerate(points.dtypes.items())
        ]
    if is_polars(points):
        types = [(column, column.clear().to_numpy().dtype) for column in points]
        return points, [
            (
                f"{column.dtype} in the column {column.name!r}",
                "f" if column.dtype.is_decimal() or column.null_count() == len(column) else dtype.kind,
                dtype.itemsize,
            )
            for column, dtype in types
        ]
    if isinstance(points, np.ma.MaskedArray) and np.ma.is_masked(points):
        raise ValueError(f"{name} must have no masked entries; fill them in, or drop their rows")
    try:
        values = np.asarray(points)
    except ValueError as error:
        raise ValueError(f"{name} must have shape (points, dim), got uneven rows: {error}") from None
    return values, [(f"{type(points).__name__} of {values.dtype}", values.dtype.kind, values.itemsize)]


class Points:
    """An ``(N, D)`` tensor, data frame or array, which may be mapped from a file and is never copied whole.

    Args:
        device: Where to work. By default, where the points are.
        name: What errors call them.

    Attributes:
        columns: A data frame's names for its columns: text, or whole numbers.
        dtype: float64 if float32 cannot hold the values' type.
        home: Where the points are, and results go.
        device: Where the chunks are.
        rounding: The relative error of each column's type.
        reach: The size from which each column's values are read as gaps, if there is one.
        gaps: Whether `check` has found NaN.
        total: The sum of the values that it has seen.
        weights: The rows', in float64 on the CPU, if they differ.
    """

    def __init__(self, points: Any, device: torch.device | None = None, name: str = "points") -> None:
        values, types = _table(name, points)
        for what, kind, _ in types:
            if kind not in "biuf" and values.shape[:1] != (0,):  # a table without rows has no telling types
                hint = "; leave it out, or show it through explore's details" * ("column" in what)
                raise TypeError(f"{name} must hold real numbers, got {what}{hint}")
        if len(values.shape) != 2 or values.shape[1] == 0:
            hint = "; flatten each point, or reshape to (-1, dim)" if len(values.shape) > 2 else ""
            raise ValueError(f"{name} must have shape (points, dim), got {tuple(values.shape)}{hint}")
        self._values, self.name = values, name
        self.columns = [each if type(each) is int else str(each) for each in getattr(values, "columns", ())]
        self.rounding = [0.0 if kind != "f" else 2e-16 if size > 4 else 1e-7 for _, kind, size in types]
        self.count, self.dim = values.shape
        wide = any(size > (4 if kind == "f" else 2) for _, kind, size in types)
        self.dtype = torch.float64 if wide else torch.float32
        self.is_tensor = isinstance(values, Tensor)
        self.home: torch.device = values.device if self.is_tensor else torch.device("cpu")
        self.device = device or self.home
        if self.device.type in NO_FLOAT64:
            self.device = torch.device("cpu")
        self.gaps, self.total = False, 0.0
        self.weights: Tensor | None = None
        self.reach: Tensor | None = None

    def called(self, columns: list[int]) -> str:
        """Return the names of the first few of these columns."""
        names = ", ".join(repr(self.columns[at] if self.columns else at) for at in columns[:10])
        return f"{names} and {len(columns) - 10} more" if len(columns) > 10 else names

    def need_some(self) -> "Points":
        if self.count == 0:
            raise ValueError(f"{self.name} must hold at least one point, got shape (0, {self.dim})")
        return self

    def send(self, x: Tensor) -> Tensor:
        """Return ``x`` as the chunks are, without waiting for a GPU to finish its work."""
        if x.is_cpu and self.device.type == "cuda":
            return x.to(self.dtype).contiguous().pin_memory().to(self.device, non_blocking=True)
        return x.to(self.device).to(self.dtype)

    def read(self, rows: slice | Tensor) -> Tensor:
        """Return these rows. A slice of them may share the user's memory."""
        part = self.send(self._values[rows] if self.is_tensor else torch.from_numpy(self._array(rows)))
        if part.numel() == 1:  # it counts as contiguous whatever its strides
            part = part.clone(memory_format=torch.contiguous_format)
        return part if self.reach is None else part.masked_fill(part.abs() > self.reach, torch.nan)

    def _array(self, rows: slice | Tensor) -> np.ndarray:
        index = rows if isinstance(rows, slice) else rows.numpy()
        dtype = "f8" if self.dtype == torch.float64 else "f4"
        if is_pandas(self._values):
            part = self._values.iloc[index]
            part = part.where(part.notna(), np.nan) if (part.dtypes == "O").any() else part
            part = part.to_numpy(dtype, na_value=np.nan)
        elif is_polars(self._values):
            part = self._values[index].cast(sys.modules["polars"].Float64).to_numpy()
        else:
            part = self._values[index]
        return np.require(part, dtype, ["C", "A", "W"])

    def chunks(self, width: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk after its rows, for work with ``width`` entries a point."""
        entries, most = CHUNK["cpu" if self.device.type == "cpu" else "other"]
        step = min(max(64, entries // max(width, self.dim)), most)
        for start in range(0, self.count, step):
            rows = slice(start, min(start + step, self.count))
            yield rows, self.read(rows)

    def numbers(self, rows: slice) -> Tensor:
        return torch.arange(rows.start, rows.stop, device=self.device)

    def weigh(self, rows: slice) -> Tensor:
        """Return the weights of these rows, as the chunks are."""
        if self.weights is None:
            return torch.ones(rows.stop - rows.start, dtype=self.dtype, device=self.device)
        return self.send(self.weights[rows])

    def collect(self, parts: Iterable[tuple[slice, Tensor]], dtype: torch.dtype, *shape: int) -> Tensor:
        """Join a result for each chunk. A table of them could fill a GPU, so that goes home in parts."""
        place = self.home if shape and self.home.type not in NO_FLOAT64 else self.device
        found = torch.empty(self.count, *shape, dtype=dtype, device=place)
        for rows, part in parts:
            found[rows] = part
        return found

    def check(self, gaps: bool, known: Tensor | None = None) -> "Points":
        """Refuse infinity, and NaN unless there may be ``gaps``, in the ``known`` columns or in all.

        A GPU is waited for twice at most.
        """
        self.gaps, columns = False, slice(None) if known is None else known.to(self.device)
        self.total = float(sum(chunk[:, columns].sum() for _, chunk in self.chunks()))
        if math.isfinite(self.total):
            return self
        first = torch.full((3,), self.count, device=self.device)
        for rows, chunk in self.chunks():
            missing = chunk[:, columns].isnan()
            faults = torch.stack([chunk.isinf().any(1), missing.any(1), missing.all(1)])
            first = first.minimum(torch.where(faults, self.numbers(rows), self.count).amin(1))
        infinite, gap, empty = first.tolist()
        if not gaps and min(infinite, gap) < self.count:
            raise ValueError(f"{self.name} must be finite, got inf or NaN in row {min(infinite, gap)}")
        if infinite < self.count:
            raise ValueError(f"{self.name} must hold numbers or NaN, got inf in row {infinite}")
        if empty < self.count:
            raise ValueError(f"{self.name} must have a value in each row, got only gaps in row {empty}")
        self.gaps = gap < self.count
        return self
