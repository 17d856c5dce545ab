"""Layers that turn children into votes."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_floats, check_int, check_number
from somcaps._options import Configured, Option
from somcaps._precision import autocasting
from somcaps.ops.reference import form_votes
from somcaps.routed import Routed, capsules_of
from somcaps.votes import FactoredVotes, Votes


def checked_weight(weight: Tensor, children: Tensor) -> Tensor:
    """Return a layer's matrices if their type suits ``children``."""
    if children.dtype != weight.dtype and not autocasting(children.device):
        raise TypeError(
            f"children must have the layer's dtype, {weight.dtype}, got {children.dtype}; "
            "convert one of them, or use torch.autocast"
        )
    return weight


class VoteLayer(Configured):
    """K matrices for each child: vote k of child i is ``weight[k, :, i] @ children[:, i]``."""

    shared: ClassVar[bool]

    _options: ClassVar = {
        **{
            name: Option(check_int, fixed=True)
            for name in ("num_children", "child_dim", "num_parents", "m", "dim")
        },
        "gain": Option(check_number, 0, strict=True),
    }

    def __init__(
        self,
        num_children: int,
        child_dim: int,
        columns: int,
        dim: int,
        gain: float,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.num_children = num_children
        self.child_dim = child_dim
        self.dim = dim
        self.gain = gain
        self._columns = columns
        # Outputs first, as in nn.Linear: folding a parent in is then a product with long rows.
        self.weight = nn.Parameter(
            torch.empty(columns, dim, num_children, child_dim, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the matrices so that the sum of all votes is about ``gain`` times the size of one child."""
        bound = self.gain * math.sqrt(3 / (self.num_children * self.child_dim))
        nn.init.uniform_(self.weight, -bound, bound)

    def _read(self, x: Tensor) -> Tensor:
        """Return the children ``x``, checked for shape."""
        hint = (
            "; PrimaryCaps.num_children counts the children, given the size of the feature map that it takes"
        )
        return check_floats("children", x, ("batch", self.num_children, self.child_dim), hint)

    def forward(self, children: Tensor | Routed) -> Tensor:
        children = self._read(capsules_of(children))
        return form_votes(children, checked_weight(self.weight, children), self.shared).contiguous()

    def lazy_votes(self, children: Tensor, mask: Tensor | None = None) -> Votes:
        """Return what `forward` would, as a `Votes` that need not form it.

        Args:
            children: Shape ``(B, I, Di)``, already zero where ``mask`` ``(B, I)`` is False.
        """
        children = self._read(children)
        return FactoredVotes(children.contiguous(), checked_weight(self.weight, children), self.shared, mask)

    @property
    def vote_shape(self) -> tuple[int, int]:
        """The last two sizes of the votes."""
        return 1 if self.shared else self._columns, self.dim


class ReducedVotes(VoteLayer):
    """One vote from each child for each parent, seen by that parent alone.

    Args:
        num_children: The number of children, I.
        child_dim: Their size.
        num_parents: The number of parents, J.
        dim: The size of a vote.
        gain: Scales the starting matrices. In a stack without `CapsuleNorm` or `ResidualCapsules`, give each
            layer its router's ``stack_gain``, or the capsules fade to nothing.

    Attributes:
        weight: Shape ``(num_parents, dim, num_children, child_dim)``.

    Shape:
        - input: ``(B, num_children, child_dim)``, or an earlier layer's `Routed`.
        - output: ``(B, num_children, num_parents, dim)``.

    Examples:
        >>> ReducedVotes(32, 8, 10, 16)(torch.randn(4, 32, 8)).shape
        torch.Size([4, 32, 10, 16])
    """

    shared = False

    def __init__(
        self,
        num_children: int,
        child_dim: int,
        num_parents: int,
        dim: int,
        *,
        gain: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_children, child_dim, check_int("num_parents", num_parents), dim, gain, device, dtype
        )
        self.num_parents = self._columns


class SharedVotes(VoteLayer):
    """``m`` votes from each child, each seen by every parent. The other arguments are `ReducedVotes`'.

    Attributes:
        weight: Shape ``(m, dim, num_children, child_dim)``.

    Shape:
        - input: ``(B, num_children, child_dim)``, or an earlier layer's `Routed`.
        - output: ``(B, num_children * m, 1, dim)``; vote ``i * m + k`` comes from child ``i``.

    Examples:
        >>> SharedVotes(32, 8, 2, 16)(torch.randn(4, 32, 8)).shape
        torch.Size([4, 64, 1, 16])
    """

    shared = True

    def __init__(
        self,
        num_children: int,
        child_dim: int,
        m: int,
        dim: int,
        *,
        gain: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_children, child_dim, check_int("m", m), dim, gain, device, dtype)
        self.m = self._columns
