"""The geometry of grids ``(B, *grid, types, dim)``: their sizes, and their windows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from somcaps._checks import check_int

Size = int | Sequence[int]
Pair = int | tuple[int, int]

#: The names of a grid's axes, by their number.
AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
FORMS = {1: "a (length,) tuple", 2: "a (height, width) pair", 3: "a (depth, height, width) triple"}


def check_sizes(name: str, value: Any, axes: int, minimum: int = 1) -> tuple[int, ...]:
    """Return one integer for each axis, given one for all or one for each."""
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,) * axes
    if len(sizes) != axes:
        raise ValueError(f"{name} must be an integer or {FORMS[axes]}, got {value!r}")
    return tuple(check_int(name, size, minimum) for size in sizes)


def describe(grid: Sequence[int]) -> str:
    """Return, for example, "height 4 and width 8"."""
    return " and ".join([f"{axis} {size}" for axis, size in zip(AXES[len(grid)], grid, strict=True)])


def output_grid(
    grid: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """Return how many windows fit along each axis."""
    counts = []
    for axis, size in enumerate(grid):
        spare = size + 2 * padding[axis] - (dilation[axis] if dilation else 1) * (kernel_size[axis] - 1) - 1
        if spare < 0:
            spread = f" at dilation={dilation}" if dilation and max(dilation) > 1 else ""
            raise ValueError(
                f"the input must be at least as large as kernel_size={kernel_size}{spread} after "
                f"padding={padding}, got {describe(grid)}"
            )
        counts.append(spare // stride[axis] + 1)
    return tuple(counts)


class Taps(NamedTuple):
    """Windows along one axis: the n-th of ``number`` holds the positions ``n * step + offsets``.

    None of them lies more than ``overhang`` positions past the end.
    """

    offsets: Sequence[int]
    number: int
    step: int
    overhang: int


def cut(x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Cut a grid into ``(B * windows, positions of a window * types, dim)``, with zeros outside it."""
    axes = len(taps)
    margins = [(max(0, -min(each.offsets)), max(0, each.overhang)) for each in taps]
    if any(before or after for before, after in margins):
        x = nn.functional.pad(x, [0, 0, 0, 0, *[size for pair in margins[::-1] for size in pair]])
    # Slices, because `unfold` has no batching rule for its gradient and `index_select`'s is not
    # deterministic on every device.
    for axis, (offsets, number, step, _) in enumerate(taps):
        starts = [margins[axis][0] + offset for offset in offsets]
        lead = (slice(None),) * (1 + axis)
        parts = [x[(*lead, slice(start, start + (number - 1) * step + 1, step))] for start in starts]
        x = torch.stack(parts, 1 + axes + axis)
    return x.flatten(1 + axes, -2).flatten(0, axes)
