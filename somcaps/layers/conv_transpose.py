"""Routing from a grid of capsules up to a finer one."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._options import Option
from somcaps.layers._grids import FORMS, Size, Taps, check_sizes, cut, describe
from somcaps.layers.capsule import CapsuleLayer, is_plain, weights_for
from somcaps.layers.voting import VoteLayer, checked_weight
from somcaps.layers.windows import CapsuleConvNd, geometry, route_windows
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import FactoredVotes
from somcaps.votes.base import zero_absent


def _geometry(axes: int) -> dict[str, Option]:
    return {**geometry(axes), "output_padding": Option(check_sizes, axes, 0, fixed=True)}


class CapsuleConvTransposeNd(CapsuleConvNd):
    """The transposed capsule convolution along any number of axes. `CapsuleConvTranspose2d` describes it."""

    output_padding: tuple[int, ...]

    def __init__(
        self,
        num_types: int,
        child_dim: int,
        routing: Router,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        dilation: Size = 1,
        **options: Any,
    ) -> None:
        super().__init__(num_types, child_dim, routing, kernel_size, stride, padding, dilation, **options)
        self._configure(output_padding=output_padding)
        if any(extra >= limit for extra, limit in zip(self.output_padding, self._choices(), strict=True)):
            raise ValueError(
                f"output_padding must be below stride={self.stride} or dilation={self.dilation}, "
                f"got {self.output_padding}"
            )

    def forward(
        self,
        children: Tensor | Routed,
        mask: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        output_size: Sequence[int] | None = None,
    ) -> Routed:
        children, weights = self._read(children), weights_for(self.window.routing, children, weights)
        marks, taps = self._marks(children, mask, weights), self._taps(children.shape[1:-2], output_size)
        phases = self._phases(taps) if weights is None and self._may_skip() else None
        if phases is None:
            return route_windows(self.window, self._cut, children, marks, taps)
        weight = checked_weight(self.window.votes.weight, children)
        weight = weight.unflatten(2, (*self.kernel_size, self.num_types))
        children, found = zero_absent(children, marks["mask"]), []
        for phase in product(*phases):
            own = weight[(slice(None), slice(None), *[places for places, _ in phase])]
            window = partial(self._route_places, own.flatten(2, -2).contiguous())
            found.append(route_windows(window, cut, children, marks, [reach for _, reach in phase]))
        return Routed(*[self._weave(parts, taps) for parts in zip(*found, strict=True)])

    def assignments(
        self,
        children: Tensor | Routed,
        mask: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Return each window's assignments, for the ``output_size`` that `forward` was given."""
        return self._assignments(children, mask, weights, partial(self._taps, output_size=output_size))

    def output_mask(self, mask: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """Return the next layer's mask, for the ``output_size`` that `forward` was given."""
        return self._output_mask(mask, partial(self._taps, output_size=output_size))

    def _choices(self) -> list[int]:
        """Return how many sizes of output each axis can have."""
        return [max(pair) for pair in zip(self.stride, self.dilation, strict=True)]

    def _sparsity(self) -> int:
        return math.prod(self.stride)

    def _has_gaps(self) -> bool:
        return True

    def _taps(self, grid: Sequence[int], output_size: Sequence[int] | None = None) -> list[Taps]:
        """Return where the windows lie on the grid, once `_cut` has spread it out."""
        if output_size is not None and not (
            isinstance(output_size, Sequence) and len(output_size) == self._axes
        ):
            raise ValueError(f"output_size must be {FORMS[self._axes]}, got {output_size!r}")
        taps = []
        for axis, size in enumerate(grid):
            stride, padding, dilation = self.stride[axis], self.padding[axis], self.dilation[axis]
            offsets = [padding - k * dilation for k in range(self.kernel_size[axis])]
            least, spare = (size - 1) * stride + 1 - padding - offsets[-1], self._choices()[axis] - 1
            number = least + self.output_padding[axis] if output_size is None else output_size[axis]
            if not least <= number <= least + spare:
                raise ValueError(
                    f"output_size[{axis}] must be from {least} to {least + spare} for an input of "
                    f"{describe(grid)}, got {number}"
                )
            if number < 1:
                raise ValueError(f"padding={self.padding} leaves nothing of an input of {describe(grid)}")
            taps.append(Taps(offsets, number, 1, 1 - stride - offsets[-1] + spare))
        return taps

    def _cut(self, x: Tensor, taps: Sequence[Taps]) -> Tensor:
        """Follow each position with ``stride - 1`` empty ones along each axis, and cut that grid."""
        for axis, stride in enumerate(self.stride, 1):
            x = nn.functional.pad(x.unsqueeze(axis + 1), [0, 0] * (x.dim() - axis - 1) + [0, stride - 1])
            x = x.flatten(axis, axis + 1)
        return cut(x, taps)

    def _may_skip(self) -> bool:
        """Return whether nothing could tell that the places without children are left out of each window."""
        window, votes, routing = self.window, self.window.votes, self.window.routing
        if not (is_plain(window, CapsuleLayer) and is_plain(votes, VoteLayer) and is_plain(routing, Router)):
            return False
        # A rule of the user's, or one with a number for each vote, may depend on where a vote stands.
        ours = (
            type(routing).__module__.startswith("somcaps.") and type(votes).lazy_votes is VoteLayer.lazy_votes
        )
        by_place = [getattr(routing, name, None) is not None for name in ("prior", "logits")]
        # A shared map must see all the windows before it moves.
        return window.fused and ours and not any(by_place) and not getattr(routing, "moves", False)

    def _phases(self, taps: Sequence[Taps]) -> list[list[tuple[slice, Taps]]] | None:
        """Return, for each axis and each remainder by its stride, the places that reach those positions.

        Their taps lie on the grid as it came. None means that whole windows must be routed.
        """
        phases: list[list[tuple[slice, Taps]]] = [[] for _ in taps]
        for axis, (offsets, number, _, overhang) in enumerate(taps):
            stride = self.stride[axis]
            for phase in range(stride):
                places = [k for k, offset in enumerate(offsets) if (phase + offset) % stride == 0]
                if not places:
                    return None
                own = [(phase + offsets[k]) // stride for k in places]
                every = places[1] - places[0] if len(places) > 1 else len(offsets)
                reach = Taps(own, (number + stride - 1) // stride, 1, overhang // stride + 2)
                phases[axis].append((slice(places[0], None, every), reach))
        return phases

    def _route_places(self, weight: Tensor, children: Tensor, mask: Tensor | None) -> Routed:
        """Do as ``window`` does, with only the matrices of some places."""
        votes = FactoredVotes(children, weight, self.window.votes.shared, mask)
        return self.window.routing(votes.using(self.window.backend))

    def _weave(self, parts: Sequence[Tensor], taps: Sequence[Taps]) -> Tensor:
        """Interleave the phases' grids into one."""
        x = torch.stack(list(parts), 1 + self._axes).unflatten(1 + self._axes, self.stride)
        for axis, each in enumerate(taps, 1):
            x = x.movedim(1 + self._axes, axis + 1).flatten(axis, axis + 1).narrow(axis, 0, each.number)
        return x.contiguous()


class CapsuleConvTranspose1d(CapsuleConvTransposeNd):
    """`CapsuleConvTranspose2d` along one axis, with the shapes of `CapsuleConv1d`."""

    _axes = 1
    _options: ClassVar = _geometry(1)


class CapsuleConvTranspose2d(CapsuleConvTransposeNd):
    """The transposed `CapsuleConv2d`, which makes a grid finer.

    As in `torch.nn.ConvTranspose2d`, the child at i votes at ``i * stride - padding + k * dilation`` by the
    matrices of place k in the kernel. Each position of the output routes the votes that reach it.

    Only one place in ``stride ** 2`` reaches any one position. With "reduced" or "shared" votes and a router
    of ours, the others are skipped. Otherwise, or given ``weights``, or under a hook on ``window`` or its
    parts, they are routed as absent children, to the same result.

    Args:
        output_padding: Rows and columns added at the end, as in `torch.nn.ConvTranspose2d`.

    The other arguments are `CapsuleConv2d`'s.

    Shape:
        - children, mask, weights: As in `CapsuleConv2d`.
        - output_size: The output's height and width, in place of ``output_padding``. Give the grid that a
          strided `CapsuleConv2d` took, to undo its rounding.
        - output: `Routed` scores ``(B, *grid_size(H, W), J)`` and capsules ``(B, *grid_size(H, W), J, D)``.

    Examples:
        >>> from somcaps import DynamicRouting
        >>> layer = CapsuleConvTranspose2d(4, 8, DynamicRouting(5, 12), kernel_size=3, stride=2, padding=1)
        >>> layer(torch.randn(2, 3, 5, 4, 8), output_size=(6, 9)).capsules.shape
        torch.Size([2, 6, 9, 5, 12])
    """

    _axes = 2
    _options: ClassVar = _geometry(2)


class CapsuleConvTranspose3d(CapsuleConvTransposeNd):
    """`CapsuleConvTranspose2d` along three axes, with the shapes of `CapsuleConv3d`."""

    _axes = 3
    _options: ClassVar = _geometry(3)
