"""The first capsules, from a feature map."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_floats, check_int, check_pair
from somcaps._options import Configured, Option
from somcaps.functional import squash

Pair = int | tuple[int, int]


def output_grid(
    height: int, width: int, kernel_size: tuple[int, int], stride: tuple[int, int], padding: tuple[int, int]
) -> tuple[int, int]:
    """Return the rows and columns of windows that fit on a ``height`` x ``width`` input."""
    spare = (height + 2 * padding[0] - kernel_size[0], width + 2 * padding[1] - kernel_size[1])
    if spare[0] < 0 or spare[1] < 0:
        raise ValueError(
            f"the input must be at least as large as kernel_size={kernel_size} after padding={padding}, "
            f"got height {height} and width {width}"
        )
    return spare[0] // stride[0] + 1, spare[1] // stride[1] + 1


class PrimaryCaps(Configured):
    """A convolution whose channels, at each position, are cut into capsules and squashed.

    Args:
        in_channels: Channels of the feature map.
        num_types: Capsules at each position.
        dim: The size of a capsule.
        kernel_size: As in `torch.nn.Conv2d`.
        stride: Likewise.
        padding: Likewise, as numbers.

    Shape:
        - input: ``(B, in_channels, H, W)``.
        - output: ``(B, num_children(H, W), dim)``, ordered by row, column, then type.

    Examples:
        >>> primary = PrimaryCaps(256, num_types=32, dim=8, kernel_size=9, stride=2)
        >>> primary.num_children(20, 20), primary.grid_size(20, 20)
        (1152, (6, 6))
    """

    in_channels: int
    dim: int
    num_types: int
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]

    _options: ClassVar = {
        **{name: Option(check_int) for name in ("in_channels", "num_types", "dim")},
        "kernel_size": Option(check_pair, fixed=True),
        "stride": Option(check_pair),
        "padding": Option(check_pair, 0),
    }

    def __init__(
        self,
        in_channels: int,
        num_types: int,
        dim: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._configure(in_channels=in_channels, num_types=num_types, dim=dim)
        self._configure(kernel_size=kernel_size, stride=stride, padding=padding)
        self.conv = nn.Conv2d(
            in_channels,
            num_types * dim,
            self.kernel_size,
            self.stride,
            self.padding,
            device=device,
            dtype=dtype,
        )

    def _admit(self, name: str, value: Any) -> None:
        if name in ("stride", "padding") and "conv" in self._modules:
            setattr(self.conv, name, value)

    def reset_parameters(self) -> None:
        self.conv.reset_parameters()

    def grid_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of capsules for a feature map of this size."""
        size = check_int("height", height), check_int("width", width)
        return output_grid(*size, self.kernel_size, self.stride, self.padding)

    def num_children(self, height: int, width: int) -> int:
        """Return the number of capsules for a feature map of this size."""
        rows, columns = self.grid_size(height, width)
        return rows * columns * self.num_types

    def forward(self, features: Tensor) -> Tensor:
        check_floats("features", features, ("batch", self.in_channels, "height", "width"))
        output_grid(features.shape[2], features.shape[3], self.kernel_size, self.stride, self.padding)
        channels_last = self.conv(features).permute(0, 2, 3, 1)
        return squash(channels_last.unflatten(3, (self.num_types, self.dim)).flatten(1, 3))

    def extra_repr(self) -> str:
        return f"num_types={self.num_types}, dim={self.dim}"
