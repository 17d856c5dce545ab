"""The first capsules, from a feature map."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_flag, check_floats, check_int
from somcaps._options import Configured, Option
from somcaps.functional import squash
from somcaps.layers._grids import AXES, Pair, Size, check_sizes, output_grid


class _PrimaryCapsNd(Configured):
    """A convolution whose channels, at each position, are cut into capsules and squashed."""

    _axes: ClassVar[int]

    in_channels: int
    dim: int
    num_types: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    _options: ClassVar = {name: Option(check_int, fixed=True) for name in ("in_channels", "num_types", "dim")}

    def __init__(
        self,
        in_channels: int,
        num_types: int,
        dim: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._configure(in_channels=in_channels, num_types=num_types, dim=dim)
        self._configure(kernel_size=kernel_size, stride=stride, padding=padding)
        kind, geometry = getattr(nn, f"Conv{self._axes}d"), (self.kernel_size, self.stride, self.padding)
        self.conv = kind(in_channels, num_types * dim, *geometry, device=device, dtype=dtype)

    def _admit(self, name: str, value: Any) -> None:
        if name in ("stride", "padding") and "conv" in self._modules:
            setattr(self.conv, name, value)

    def grid_size(self, *size: int) -> tuple[int, ...]:
        """Return the grid of capsules for a feature map of this size, given as one integer an axis."""
        names = AXES[self._axes]
        if len(size) != len(names):
            raise TypeError(f"grid_size takes the {' and '.join(names)}, got {size}")
        checked = [check_int(name, each) for name, each in zip(names, size, strict=True)]
        return output_grid(checked, self.kernel_size, self.stride, self.padding)

    def _convolve(self, features: Tensor) -> Tensor:
        check_floats("features", features, ("batch", self.in_channels, *AXES[self._axes]))
        output_grid(features.shape[2:], self.kernel_size, self.stride, self.padding)
        return self.conv(features)

    def forward(self, features: Tensor) -> Tensor:
        channels_last = self._convolve(features).movedim(1, -1)
        return squash(channels_last.unflatten(-1, (self.num_types, self.dim)).contiguous())


def _geometry(axes: int) -> dict[str, Option]:
    return {
        "kernel_size": Option(check_sizes, axes, fixed=True),
        "stride": Option(check_sizes, axes),
        "padding": Option(check_sizes, axes, 0),
    }


class PrimaryCaps(_PrimaryCapsNd):
    """A convolution whose channels, at each position, are cut into capsules and squashed.

    Args:
        in_channels: Channels of the feature map.
        num_types: Capsules at each position.
        dim: The size of a capsule.
        kernel_size: As in `torch.nn.Conv2d`.
        stride: Likewise.
        padding: Likewise, as numbers.
        flatten: False keeps the grid, as `CapsuleConv2d` needs.

    Shape:
        - input: ``(B, in_channels, H, W)``.
        - output: ``(B, num_children(H, W), dim)``, ordered by row, column, then type; or with
          ``flatten=False``, ``(B, *grid_size(H, W), num_types, dim)``.

    Examples:
        >>> primary = PrimaryCaps(256, num_types=32, dim=8, kernel_size=9, stride=2)
        >>> primary.num_children(20, 20), primary.grid_size(20, 20)
        (1152, (6, 6))
    """

    _axes = 2
    _options: ClassVar = {**_geometry(2), "flatten": Option(check_flag)}

    flatten = True

    def __init__(
        self,
        in_channels: int,
        num_types: int,
        dim: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        flatten: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, num_types, dim, kernel_size, stride, padding, device=device, dtype=dtype
        )
        self.flatten = flatten

    def grid_size(self, height: int, width: int) -> tuple[int, int]:  # type: ignore[override]
        """Return the rows and columns of capsules for a feature map of this size."""
        rows, columns = super().grid_size(height, width)
        return rows, columns

    def num_children(self, height: int, width: int) -> int:
        """Return the number of capsules for a feature map of this size."""
        rows, columns = self.grid_size(height, width)
        return rows * columns * self.num_types

    def forward(self, features: Tensor) -> Tensor:
        grid = super().forward(features)
        return grid.flatten(1, -2) if self.flatten else grid


class PrimaryCaps1d(_PrimaryCapsNd):
    """`PrimaryCaps` for signals ``(B, in_channels, L)``. It always keeps its grid, so has no ``flatten``."""

    _axes = 1
    _options: ClassVar = _geometry(1)


class PrimaryCaps3d(_PrimaryCapsNd):
    """`PrimaryCaps1d` for volumes ``(B, in_channels, depth, H, W)``."""

    _axes = 3
    _options: ClassVar = _geometry(3)
