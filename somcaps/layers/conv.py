"""Routing over local windows of a grid of capsules."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import (
    check_choice,
    check_flag,
    check_floats,
    check_int,
    check_mask,
    check_pair,
    check_shape,
)
from somcaps._options import Configured, Option
from somcaps.layers.capsule import CapsuleLayer
from somcaps.layers.primary import Pair, output_grid
from somcaps.layers.voting import ReducedVotes
from somcaps.ops.dispatch import REQUESTS, Backend
from somcaps.routed import Routed, capsules_of
from somcaps.routing.base import Router


class ConvCapsuleLayer(Configured):
    """One `CapsuleLayer`, applied to every window of a grid of capsules.

    Each window is routed alone, with the same matrices. A child that lies in several windows votes fully in
    each: unlike in Hinton et al. (2018), parents at different positions do not compete for it.
    The matrices start 3 J times as large as those of `ReducedVotes`, so that capsules survive a stack.

    Args:
        in_grid: The rows and columns of the input: `PrimaryCaps.grid_size`, or the last layer's ``out_grid``.
        num_types: Children at each position.
        child_dim: Their size.
        routing: Any `Router` but `SOMRouting`. Its J parents are the types of the output.
        kernel_size: As in `torch.nn.Conv2d`.
        stride: Likewise.
        padding: Likewise, as numbers. Padded children are absent.
        fused: As in `CapsuleLayer`.
        backend: Likewise.
        device: If given, the router is moved there too.
        dtype: If given, the router is converted too.

    Attributes:
        out_grid: The rows and columns of the output.
        num_outputs: The number of output capsules, which is the next layer's ``num_children``.
        window: The `CapsuleLayer`. Its children are ordered by kernel row, kernel column, then type.

    Shape:
        - children: ``(B, rows * columns * num_types, child_dim)`` ordered by row, column, then type, as
          `PrimaryCaps` gives them; or an earlier layer's `Routed`.
        - mask: ``(B, rows * columns * num_types)``, True where a child is present.
        - output: `Routed` scores ``(B, num_outputs)`` and capsules ``(B, num_outputs, D)``, ordered alike.

    Examples:
        >>> from somcaps import DynamicRouting
        >>> layer = ConvCapsuleLayer((6, 6), 4, 8, DynamicRouting(5, 12), kernel_size=3, stride=2, padding=1)
        >>> layer.out_grid, layer(torch.randn(2, 144, 8)).capsules.shape
        ((3, 3), torch.Size([2, 45, 12]))
    """

    in_grid: tuple[int, int]
    child_dim: int
    num_types: int
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]

    _options: ClassVar = {
        **{name: Option(check_int, fixed=True) for name in ("num_types", "child_dim")},
        **{name: Option(check_pair, fixed=True) for name in ("in_grid", "kernel_size", "stride")},
        "padding": Option(check_pair, 0, fixed=True),
        "fused": Option(check_flag),
        "backend": Option(check_choice, REQUESTS),
    }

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
        super().__init__()
        if not isinstance(routing, Router):
            raise TypeError(f"routing must be a somcaps.Router, got {type(routing).__name__}")
        if not routing.per_sample:
            raise TypeError(
                f"routing must be a per-sample router such as PerSampleSOMRouting, got {type(routing).__name__}, "
                "whose capsules are its shared map: the same for every window of every sample"
            )
        self._configure(in_grid=in_grid, num_types=num_types, child_dim=child_dim)
        self._configure(kernel_size=kernel_size, stride=stride, padding=padding)
        self.out_grid = output_grid(*self.in_grid, self.kernel_size, self.stride, self.padding)
        self.num_outputs = self.out_grid[0] * self.out_grid[1] * routing.num_parents
        self._num_children = self.in_grid[0] * self.in_grid[1] * self.num_types
        per_window = self.kernel_size[0] * self.kernel_size[1] * self.num_types
        # Couplings start near 1 / J, and squash squares a short length unless it is first at least
        # doubled. At a gain of 1, two hidden layers can leave lengths of 1e-20 and never train.
        gain = 3 * routing.num_parents
        votes = ReducedVotes(
            per_window, child_dim, routing.num_parents, routing.dim, gain=gain, device=device, dtype=dtype
        )
        self.window = CapsuleLayer(votes, routing, fused=fused, backend=backend, device=device, dtype=dtype)

    def _admit(self, name: str, value: Any) -> None:
        if name in ("fused", "backend"):
            setattr(self.window, name, value)

    def reset_parameters(self) -> None:
        self.window.reset_parameters()

    def forward(self, children: Tensor | Routed, mask: Tensor | None = None) -> Routed:
        routed = self.window(*self._cut(children, mask))
        return Routed(self._join(routed.scores).flatten(1, 3), self._join(capsules_of(routed)).flatten(1, 3))

    def assignments(self, children: Tensor | Routed, mask: Tensor | None = None) -> Tensor:
        """Return `Router.assignments` for each window, ``(B, *out_grid, children of a window, J)``."""
        return self._join(self.window.assignments(*self._cut(children, mask)))

    def output_mask(self, mask: Tensor) -> Tensor:
        """Return the next layer's mask, ``(B, num_outputs)``: True where a window has a child present."""
        shape = check_shape("mask", mask, ("batch", self._num_children)).shape
        present = self._windows(check_mask(mask, shape).unsqueeze(-1)).any(1)
        return self._join(present.expand(-1, self.window.routing.num_parents)).flatten(1)

    def _cut(self, x: Tensor | Routed, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the windows of all samples as one batch, and their mask."""
        hint = f"; that is in_grid={self.in_grid} with num_types={self.num_types}"
        children = check_floats(
            "children", capsules_of(x), ("batch", self._num_children, self.child_dim), hint
        )
        if mask is not None:
            check_mask(mask, children.shape[:2])
        elif self.padding != (0, 0):
            mask = torch.ones_like(children[:, :, 0], dtype=torch.bool)
        return self._windows(children), None if mask is None else self._windows(mask.unsqueeze(-1))[:, :, 0]

    def _windows(self, x: Tensor) -> Tensor:
        """Cut ``(B, children, size)`` into ``(B * windows, children of a window, size)``, zero-padded."""
        x = x.unflatten(1, (*self.in_grid, self.num_types))
        if self.padding != (0, 0):
            x = nn.functional.pad(x, (0, 0, 0, 0, *[self.padding[1]] * 2, *[self.padding[0]] * 2))
        # Slices, because `unfold` has no batching rule for its gradient and `index_select`'s is not
        # deterministic on every device.
        (rows, columns), (down, across) = self.out_grid, self.stride
        x = torch.stack([x[:, k : k + rows * down : down] for k in range(self.kernel_size[0])], 3)
        x = torch.stack([x[:, :, k : k + columns * across : across] for k in range(self.kernel_size[1])], 4)
        return x.flatten(3, 5).flatten(0, 2)

    def _join(self, x: Tensor) -> Tensor:
        """View ``(B * windows, ...)`` as ``(B, *out_grid, ...)``."""
        return x.unflatten(0, (x.shape[0] // (self.out_grid[0] * self.out_grid[1]), *self.out_grid))

    def extra_repr(self) -> str:
        return (
            f"in_grid={self.in_grid}, out_grid={self.out_grid}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}"
        )
