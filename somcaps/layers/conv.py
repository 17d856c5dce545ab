"""Routing over local windows of a grid of capsules."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from somcaps._checks import check_floats, check_shape
from somcaps._options import Option
from somcaps.layers import _grids
from somcaps.layers._grids import Pair, check_sizes
from somcaps.layers.windows import CapsuleConvNd, geometry
from somcaps.ops.dispatch import Backend
from somcaps.routed import Routed, capsules_of
from somcaps.routing.base import Router


class CapsuleConv1d(CapsuleConvNd):
    """`CapsuleConv2d` along one axis, for signals and sequences. It takes the same arguments.

    Shape:
        - children: ``(B, L, num_types, child_dim)``, or the `Routed` of such a grid.
        - mask, weights: ``(B, L)`` or ``(B, L, num_types)``.
        - output: `Routed` scores ``(B, *grid_size(L), J)`` and capsules ``(B, *grid_size(L), J, D)``.

    Examples:
        >>> from somcaps import DynamicRouting
        >>> CapsuleConv1d(4, 8, DynamicRouting(5, 12), 3, dilation=2)(torch.randn(2, 20, 4, 8)).scores.shape
        torch.Size([2, 16, 5])
    """

    _axes = 1
    _options: ClassVar = geometry(1)


class CapsuleConv2d(CapsuleConvNd):
    """One `CapsuleLayer`, applied to every window of a grid of capsules of any size.

    Each window is routed alone, with the same matrices. A child that lies in several windows votes fully in
    each: unlike in Hinton et al. (2018), parents at different positions do not compete for it.

    Args:
        num_types: Children at each position.
        child_dim: Their size.
        routing: Any `Router` but `SOMRouting`. Its J parents are the types of the output.
        kernel_size: As in `torch.nn.Conv2d`.
        stride: Likewise.
        padding: Likewise, as numbers. Padded children are absent.
        dilation: Likewise.
        votes: "reduced" has a matrix for each place in the window, type and parent. "shared" has one for
            each place and type, and "tied" one for each type and parent. "matrix" is "reduced" with the
            poses of `MatrixVotes`. Or give a vote layer for the children of one window.
        gain: The sum of a window's votes starts about this many times the size of a child. The default
            is the router's ``stack_gain``; for ``EMRouting(poses=True)``, each vote starts a child's size.
        fused: As in `CapsuleLayer`.
        backend: Likewise.
        device: If given, the router is moved there too.
        dtype: If given, the router is converted too.

    Attributes:
        window: The `CapsuleLayer`. Its children are ordered by kernel row, kernel column, then type.

    Shape:
        - children: ``(B, H, W, num_types, child_dim)``, or the `Routed` of such a grid.
        - mask: ``(B, H, W)`` or ``(B, H, W, num_types)``, True where a child is present.
        - weights: Shaped like the mask; see `CapsuleLayer`. For matrix capsules, the last layer's scores.
        - output: `Routed` scores ``(B, *grid_size(H, W), J)`` and capsules ``(B, *grid_size(H, W), J, D)``.

    Examples:
        >>> from somcaps import DynamicRouting
        >>> layer = CapsuleConv2d(4, 8, DynamicRouting(5, 12), kernel_size=3, stride=2, padding=1)
        >>> layer(torch.randn(2, 6, 9, 4, 8)).capsules.shape
        torch.Size([2, 3, 5, 5, 12])
    """

    _axes = 2
    _options: ClassVar = geometry(2)


class CapsuleConv3d(CapsuleConvNd):
    """`CapsuleConv2d` along three axes, for volumes and video. It takes the same arguments.

    Shape:
        - children: ``(B, depth, H, W, num_types, child_dim)``, or the `Routed` of such a grid.
        - mask, weights: ``(B, depth, H, W)`` or ``(B, depth, H, W, num_types)``.
        - output: `Routed` scores ``(B, *grid, J)`` and capsules ``(B, *grid, J, D)``, where ``grid`` is
          ``grid_size(depth, H, W)``.

    Examples:
        >>> from somcaps import DynamicRouting
        >>> CapsuleConv3d(2, 8, DynamicRouting(5, 12), 3)(torch.randn(2, 4, 5, 6, 2, 8)).scores.shape
        torch.Size([2, 2, 3, 4, 5])
    """

    _axes = 3
    _options: ClassVar = geometry(3)


class ConvCapsuleLayer(CapsuleConv2d):
    """`CapsuleConv2d` for one size of grid, on flat lists of capsules.

    It refuses another grid where it can tell: when given a grid, and in eager code when given the very
    output of a `PrimaryCaps` or `ConvCapsuleLayer`. Of any other flat input it can only check the length.

    Args:
        in_grid: The rows and columns of the input: `PrimaryCaps.grid_size`, or the last layer's ``out_grid``.

    The other arguments are `CapsuleConv2d`'s, without ``dilation``, ``votes`` and ``gain``.

    Attributes:
        out_grid: The rows and columns of the output.
        num_outputs: The number of output capsules, which is the next layer's ``num_children``.

    Shape:
        - children: ``(B, rows * columns * num_types, child_dim)`` ordered by row, column, then type, as
          `PrimaryCaps` gives them; ``(B, rows, columns, num_types, child_dim)``; or the `Routed` of either.
        - mask: ``(B, rows * columns * num_types)``, True where a child is present; or a grid's mask.
        - weights: Shaped like the mask.
        - output: `Routed` scores ``(B, num_outputs)`` and capsules ``(B, num_outputs, D)``, ordered alike.

    Examples:
        >>> from somcaps import DynamicRouting
        >>> layer = ConvCapsuleLayer((6, 6), 4, 8, DynamicRouting(5, 12), kernel_size=3, stride=2, padding=1)
        >>> layer.out_grid, layer(torch.randn(2, 144, 8)).capsules.shape
        ((3, 3), torch.Size([2, 45, 12]))
    """

    in_grid: tuple[int, int]
    dilation = (1, 1)

    _options: ClassVar = {"in_grid": Option(check_sizes, 2, fixed=True)}

    def __init__(
        self,
        in_grid: Pair,
        num_types: int,
        child_dim: int,
        routing: Router,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        fused: bool = True,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options: dict[str, Any] = {"fused": fused, "backend": backend, "device": device, "dtype": dtype}
        super().__init__(num_types, child_dim, routing, kernel_size, stride, padding, **options)
        self._configure(in_grid=in_grid)
        self.out_grid = self.grid_size(*self.in_grid)
        self.num_outputs = math.prod(self.out_grid) * routing.num_parents

    def forward(
        self, children: Tensor | Routed, mask: Tensor | None = None, *, weights: Tensor | None = None
    ) -> Routed:
        scores, capsules = super().forward(children, mask, weights=weights)
        return Routed(scores.flatten(1), _grids.flatten(capsules))

    def output_mask(self, mask: Tensor) -> Tensor:
        """Return the next layer's mask, ``(B, num_outputs)``: True where a window has a child present."""
        shape = (*self.in_grid, self.num_types)
        check_shape("mask", mask, ("batch", math.prod(shape)))
        return super().output_mask(mask.unflatten(1, shape)).flatten(1)

    def _read(self, x: Tensor | Routed) -> Tensor:
        children, shape = capsules_of(x), (*self.in_grid, self.num_types)
        hint = f"; that is in_grid={self.in_grid} with num_types={self.num_types}"
        if isinstance(children, Tensor) and children.dim() == 5:
            return check_floats("children", children, ("batch", *shape, self.child_dim), hint)
        check_floats("children", children, ("batch", math.prod(shape), self.child_dim), hint)
        former = _grids.former_shape(children)
        if former is not None and former != shape and former[-1] == self.num_types:
            raise ValueError(
                f"children must come from a grid of in_grid={self.in_grid}, got one of {former[:-1]}; "
                "CapsuleConv2d takes a grid of any size"
            )
        return children.unflatten(1, shape)

    def _per_child(self, name: str, value: Tensor, children: Tensor) -> Tensor:
        if isinstance(value, Tensor) and value.dim() <= 2:
            check_shape(name, value, (children.shape[0], math.prod(children.shape[1:-1])))
            return value.unflatten(1, children.shape[1:-1])
        return super()._per_child(name, value, children)

    def extra_repr(self) -> str:
        return f"in_grid={self.in_grid}, out_grid={self.out_grid}, {super().extra_repr()}"
