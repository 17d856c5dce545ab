"""One capsule layer on every window of a grid, in any number of dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from somcaps._checks import (
    check_choice,
    check_flag,
    check_floats,
    check_int,
    check_mask,
    check_number,
    check_shape,
)
from somcaps._options import Configured, Option
from somcaps.layers._grids import AXES, Size, Taps, check_sizes, cut, output_grid
from somcaps.layers.capsule import CapsuleLayer, weights_for
from somcaps.layers.tied import MatrixVotes, TiedVotes
from somcaps.layers.voting import ReducedVotes, SharedVotes
from somcaps.ops.dispatch import REQUESTS, Backend
from somcaps.routed import Routed, capsules_of
from somcaps.routing.base import Router

T = TypeVar("T")
VoteKind = Literal["reduced", "shared", "tied", "matrix"]
Cutter = Callable[[Tensor, Sequence[Taps]], Tensor]


def _vote_layer(
    kind: str, taps: int, types: int, child_dim: int, routing: Router, gain: float, **factory: Any
) -> nn.Module:
    """Return the vote layer of a window. Whatever its kind, its votes add up to about the same size."""
    parents, dim = routing.num_parents, routing.dim
    if check_choice("votes", kind, get_args(VoteKind)) == "reduced":
        return ReducedVotes(taps * types, child_dim, parents, dim, gain=gain, **factory)
    if kind == "shared":
        return SharedVotes(taps * types, child_dim, 1, dim, gain=gain, **factory)
    if kind == "tied":
        return TiedVotes(child_dim, parents, dim, num_types=types, gain=gain / math.sqrt(taps), **factory)
    side = math.isqrt(dim)
    if not child_dim == dim == side**2:
        raise ValueError(
            f"votes='matrix' needs children and parents of one square size, such as 16, "
            f"got child_dim={child_dim} and dim={dim}"
        )
    return MatrixVotes(taps * types, parents, side, gain=gain / math.sqrt(taps * types), **factory)


def geometry(axes: int) -> dict[str, Option]:
    """Return the options that place the windows on a grid of this many axes."""
    options = {name: Option(check_sizes, axes, fixed=True) for name in ("kernel_size", "stride", "dilation")}
    return {**options, "padding": Option(check_sizes, axes, 0, fixed=True)}


class CapsuleConvNd(Configured):
    """The capsule convolution in any number of dimensions. `CapsuleConv2d` describes it."""

    _axes: ClassVar[int]

    child_dim: int
    num_types: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    _options: ClassVar = {
        **{name: Option(check_int, fixed=True) for name in ("num_types", "child_dim")},
        "fused": Option(check_flag),
        "backend": Option(check_choice, REQUESTS),
    }

    def __init__(
        self,
        num_types: int,
        child_dim: int,
        routing: Router,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        votes: VoteKind | nn.Module = "reduced",
        gain: float | None = None,
        fused: bool = True,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(routing, Router):
            raise TypeError(f"routing must be a somcaps.Router, got {type(routing).__name__}")
        self._configure(num_types=num_types, child_dim=child_dim)
        self._configure(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        if not isinstance(votes, nn.Module):
            taps = math.prod(self.kernel_size)
            if gain is None:
                # A pose is the mean of its votes, not their sum, so each vote starts as large as a child.
                poses = getattr(routing, "poses", False)
                gain = math.sqrt(taps * self.num_types) if poses else routing.stack_gain
            gain = check_number("gain", gain, 0, strict=True)
            gain *= math.sqrt(min(taps, self._sparsity()))
            votes = _vote_layer(votes, taps, self.num_types, self.child_dim, routing, gain, **factory)
        elif gain is not None:
            raise ValueError(f"gain must be None when votes is a module, which has its own, got {gain!r}")
        self.window = CapsuleLayer(votes, routing, fused=fused, backend=backend, **factory)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("votes", "routing"):
            raise AttributeError(f"a {type(self).__name__} keeps its {name} as window.{name}; assign to that")
        super().__setattr__(name, value)

    def _admit(self, name: str, value: Any) -> None:
        if name in ("fused", "backend"):
            setattr(self.window, name, value)

    def grid_size(self, *size: int) -> tuple[int, ...]:
        """Return the grid of the output, given that of the input as one integer an axis."""
        if len(size) != self._axes:
            raise ValueError(f"size must be one integer for each of {AXES[self._axes]}, got {size}")
        return tuple(each.number for each in self._taps(check_sizes("size", size, self._axes)))

    def forward(
        self, children: Tensor | Routed, mask: Tensor | None = None, *, weights: Tensor | None = None
    ) -> Routed:
        children, weights = self._read(children), weights_for(self.window.routing, children, weights)
        marks, taps = self._marks(children, mask, weights), self._taps(children.shape[1:-2])
        return route_windows(self.window, self._cut, children, marks, taps)

    def assignments(
        self, children: Tensor | Routed, mask: Tensor | None = None, *, weights: Tensor | None = None
    ) -> Tensor:
        """Return `Router.assignments` for each window, ``(B, *output grid, votes of a window, J)``."""
        return self._assignments(children, mask, weights, self._taps)

    def _assignments(
        self,
        children: Tensor | Routed,
        mask: Tensor | None,
        weights: Tensor | None,
        find_taps: Callable[[Sequence[int]], list[Taps]],
    ) -> Tensor:
        children, weights = self._read(children), weights_for(self.window.routing, children, weights)
        marks, taps = self._marks(children, mask, weights), find_taps(children.shape[1:-2])
        found = _on_windows(self.window.assignments, self._cut, children, marks, taps)
        return _join(found, children.shape[0], taps)

    def output_mask(self, mask: Tensor) -> Tensor:
        """Return the next layer's mask, in the form of this one: True where a window has a child present."""
        return self._output_mask(mask, self._taps)

    def _output_mask(self, mask: Tensor, find_taps: Callable[[Sequence[int]], list[Taps]]) -> Tensor:
        by_position = isinstance(mask, Tensor) and mask.dim() == self._axes + 1
        shape: list[int | str] = ["batch", *AXES[self._axes], *([] if by_position else [self.num_types])]
        check_mask(mask, check_shape("mask", mask, shape).shape)
        taps = find_taps(mask.shape[1 : 1 + self._axes])
        occupied = (mask if by_position else mask.any(-1))[..., None, None]
        present = _join(self._cut(occupied, taps).any(1), mask.shape[0], taps)
        parents = self.window.routing.num_parents
        return present[..., 0] if by_position else present.expand(*present.shape[:-1], parents).contiguous()

    def _read(self, x: Tensor | Routed) -> Tensor:
        """Return the grid in ``x``, checked for shape."""
        shape: tuple[int | str, ...] = ("batch", *AXES[self._axes], self.num_types, self.child_dim)
        hint = "; PrimaryCaps gives such a grid with flatten=False" if self._axes == 2 else ""
        return check_floats("children", capsules_of(x), shape, hint)

    def _marks(self, children: Tensor, mask: Tensor | None, weights: Tensor | None) -> dict[str, Tensor]:
        """Return the window's keywords, each with one entry for every child of the grid."""
        marks = {}
        if mask is not None:
            marks["mask"] = check_mask(self._per_child("mask", mask, children), children.shape[:-1])
        elif self._has_gaps():
            marks["mask"] = torch.ones_like(children[..., 0], dtype=torch.bool)
        if weights is not None:
            marks["weights"] = self._per_child("weights", weights, children)
        return marks

    def _per_child(self, name: str, value: Tensor, children: Tensor) -> Tensor:
        if isinstance(value, Tensor) and value.dim() == self._axes + 1:
            return check_shape(name, value, children.shape[:-2]).unsqueeze(-1).expand(children.shape[:-1])
        return check_shape(name, value, children.shape[:-1])

    def _sparsity(self) -> int:
        """Return n, if one place of a window in n holds children."""
        return 1

    def _has_gaps(self) -> bool:
        return max(self.padding) > 0

    def _taps(self, grid: Sequence[int]) -> list[Taps]:
        """Return where the windows lie on a grid of this size."""
        counts = output_grid(grid, self.kernel_size, self.stride, self.padding, self.dilation)
        sizes = zip(counts, self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        return [
            Taps([k * dilation - padding for k in range(kernel)], count, stride, padding)
            for count, kernel, stride, padding, dilation in sizes
        ]

    def _cut(self, x: Tensor, taps: Sequence[Taps]) -> Tensor:
        return cut(x, taps)


def _on_windows(
    call: Callable[..., T], cutter: Cutter, children: Tensor, marks: dict[str, Tensor], taps: Sequence[Taps]
) -> T:
    """Make one call on the windows of all samples."""
    keywords = {name: cutter(value.unsqueeze(-1), taps)[:, :, 0] for name, value in marks.items()}
    return call(cutter(children, taps), keywords.pop("mask", None), **keywords)


def route_windows(
    window: Callable[..., Routed],
    cutter: Cutter,
    children: Tensor,
    marks: dict[str, Tensor],
    taps: Sequence[Taps],
) -> Routed:
    """Call ``window`` on the windows of a grid, and return its outputs as a grid."""
    routed, batch = _on_windows(window, cutter, children, marks, taps), children.shape[0]
    return Routed(_join(routed.scores, batch, taps), _join(capsules_of(routed), batch, taps))


def _join(x: Tensor, batch: int, taps: Sequence[Taps]) -> Tensor:
    """View ``(B * windows, ...)`` as ``(B, *output grid, ...)``."""
    return x.unflatten(0, (batch, *[each.number for each in taps]))
