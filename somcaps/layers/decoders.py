"""Decoders that draw an image from capsules."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_floats, check_int
from somcaps._options import Configured, Option
from somcaps.routed import Routed, capsules_of


def _sizes(name: str, value: Any, example: str) -> tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise TypeError(f"{name} must be a sequence of integers such as {example}, got {value!r}")
    return tuple(check_int(f"each of {name}", size) for size in value)


class _Decoder(Configured):
    """Flattened capsules through ``layers``, then a sigmoid."""

    layers: nn.Sequential
    image_shape: tuple[int, ...]

    _options: ClassVar = {
        "num_parents": Option(check_int, fixed=True),
        "dim": Option(check_int, fixed=True),
        "image_shape": Option(_sizes, "(1, 28, 28)", fixed=True),
    }

    def __init__(self, num_parents: int, dim: int, image_shape: Sequence[int]) -> None:
        super().__init__()
        self.num_parents = num_parents
        self.dim = dim
        self._configure(image_shape=image_shape)
        if len(self.image_shape) != 3:
            raise ValueError(f"image_shape must be (channels, height, width), got {self.image_shape}")

    def forward(self, capsules: Tensor | Routed) -> Tensor:
        capsules = check_floats("capsules", capsules_of(capsules), ("batch", self.num_parents, self.dim))
        return self.layers(capsules.flatten(1)).sigmoid()


class DenseDecoder(_Decoder):
    """Linear layers with ReLUs between them, then a sigmoid; by default those of Sabour et al. (2017).

    Args:
        num_parents: The number of capsules, J.
        dim: Their size, D.
        image_shape: ``(channels, height, width)``.
        hidden: The width of each hidden layer.

    Shape:
        - input: ``(B, J, D)``, usually from `somcaps.functional.mask_capsules`. A `Routed` is decoded whole.
        - output: ``(B, *image_shape)``, between 0 and 1.

    Examples:
        >>> DenseDecoder(10, 16, (1, 28, 28))(torch.randn(4, 10, 16)).shape
        torch.Size([4, 1, 28, 28])
    """

    def __init__(
        self,
        num_parents: int,
        dim: int,
        image_shape: Sequence[int],
        *,
        hidden: Sequence[int] = (512, 1024),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, image_shape)
        channels, height, width = self.image_shape
        widths = (self.num_parents * self.dim, *_sizes("hidden", hidden, "(512, 1024)"))
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.layers.extend([nn.Linear(inputs, outputs, device=device, dtype=dtype), nn.ReLU()])
        self.layers.append(nn.Linear(widths[-1], channels * height * width, device=device, dtype=dtype))
        self.layers.append(nn.Unflatten(1, self.image_shape))


class ConvDecoder(_Decoder):
    """A linear layer to a coarse grid, transposed convolutions that each double it, then a sigmoid.

    It has `DenseDecoder`'s arguments and shapes, but ``hidden`` is the channels of each grid, coarsest first.

    Examples:
        >>> ConvDecoder(10, 16, (3, 31, 36))(torch.randn(4, 10, 16)).shape
        torch.Size([4, 3, 31, 36])
    """

    def __init__(
        self,
        num_parents: int,
        dim: int,
        image_shape: Sequence[int],
        *,
        hidden: Sequence[int] = (32, 16),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, image_shape)
        channels = _sizes("hidden", hidden, "(32, 16)")
        if not channels:
            raise ValueError("hidden must hold the channels of at least one grid, got none")
        grids = [self.image_shape]
        for count in reversed(channels):
            grids.insert(0, (count, (grids[0][1] + 1) // 2, (grids[0][2] + 1) // 2))
        count, height, width = grids[0]
        self.layers = nn.Sequential(
            nn.Linear(self.num_parents * self.dim, count * height * width, device=device, dtype=dtype),
            nn.Unflatten(1, grids[0]),
        )
        for coarse, fine in pairwise(grids):
            # A kernel of 4 takes n to 2n, and one of 3 to 2n - 1, so nothing needs cropping.
            kernel = (4 - fine[1] % 2, 4 - fine[2] % 2)
            double = nn.ConvTranspose2d(coarse[0], fine[0], kernel, 2, 1, device=device, dtype=dtype)
            self.layers.extend([nn.ReLU(), double])
