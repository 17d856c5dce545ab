"""Vote layers for any number of children: all children of a type share their matrices."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_flag, check_floats, check_int, check_number
from somcaps._options import Configured, Option
from somcaps._precision import wide_dtype
from somcaps.layers.voting import checked_weight
from somcaps.ops.reference import form_votes
from somcaps.routed import Routed, capsules_of
from somcaps.votes import Votes
from somcaps.votes.base import zero_absent
from somcaps.votes.tied import TiedFactors


class TypedVoteLayer(Configured):
    """Child i has the type ``i % num_types``, and votes by that type's matrices."""

    #: `CapsuleLayer` hands a grid over as it is.
    takes_grid: ClassVar[bool] = True

    child_dim: int
    num_types: int
    num_parents: int
    dim: int
    gain: float
    shared = False
    weight: Tensor

    _options: ClassVar = {
        **{name: Option(check_int, fixed=True) for name in ("child_dim", "num_types", "num_parents", "dim")},
        "gain": Option(check_number, 0, strict=True),
    }

    def _read(self, x: Tensor | Routed) -> Tensor:
        """Return the children in ``x``, a set or a grid, checked for shape."""
        children = capsules_of(x)
        if isinstance(children, Tensor) and children.dim() > 3:
            grid = ["size"] * (children.dim() - 3)
            return check_floats("children", children, ("batch", *grid, self.num_types, self.child_dim))
        check_floats("children", children, ("batch", "children", self.child_dim))
        if children.shape[1] % self.num_types != 0:
            raise ValueError(
                f"children must number a multiple of num_types={self.num_types}, got {children.shape[1]}"
            )
        return children

    def _factors(self, children: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return children ``(B, I, Di)`` and the matrices ``(K, D, T, Di)`` that take them to votes."""
        return children.flatten(1, -2), checked_weight(self.weight, children)

    def forward(self, children: Tensor | Routed) -> Tensor:
        return form_votes(*self._factors(self._read(children), None)).contiguous()

    def lazy_votes(self, children: Tensor, mask: Tensor | None = None) -> Votes:
        """Return what `forward` would, as `VoteLayer.lazy_votes` does."""
        return TiedFactors(*self._factors(self._read(children), mask), mask)

    @property
    def vote_shape(self) -> tuple[int, int]:
        """The last two sizes of the votes."""
        return 1 if self.shared else self.num_parents, self.dim


class TiedVotes(TypedVoteLayer):
    """Votes from any number of children, by one matrix for each type of child and each parent.

    The weights do not grow with the children. In a `CapsuleLayer` time and memory are linear in the
    children and in the parents, and most rules do not store the votes unless they are ``shared``. Where sets
    differ much in size, give the router a ``total_weight``.

    Args:
        child_dim: The size of a child.
        num_parents: The number of parents, J.
        dim: The size of a vote.
        num_types: Child i has the type ``i % num_types``.
        shared: Cast one vote from each child, which every parent sees.
        gain: Scales the starting matrices, which are those of a `ReducedVotes` with one child of each type.

    Attributes:
        weight: Shape ``(num_parents, dim, num_types, child_dim)``; the first size is 1 if ``shared``.

    Shape:
        - input: ``(B, I, child_dim)`` for any multiple I of ``num_types``; a grid
          ``(B, *grid, num_types, child_dim)``; or an earlier layer's `Routed`.
        - output: ``(B, I, num_parents, dim)``, or ``(B, I, 1, dim)`` if ``shared``.

    Examples:
        >>> TiedVotes(8, 10, 16)(torch.randn(4, 37, 8)).shape
        torch.Size([4, 37, 10, 16])
    """

    _options: ClassVar = {"shared": Option(check_flag, fixed=True)}

    def __init__(
        self,
        child_dim: int,
        num_parents: int,
        dim: int,
        *,
        num_types: int = 1,
        shared: bool = False,
        gain: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._configure(child_dim=child_dim, num_parents=num_parents, dim=dim)
        self._configure(num_types=num_types, shared=shared, gain=gain)
        shape = (*self.vote_shape, self.num_types, self.child_dim)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.gain * math.sqrt(3 / (self.num_types * self.child_dim))
        nn.init.uniform_(self.weight, -bound, bound)


class MatrixVotes(TypedVoteLayer):
    """The votes of matrix capsules (Hinton, Sabour and Frosst 2018): each pose times a learnt matrix.

    A child is a square pose M, flattened row by row. Its vote for parent j is ``M @ weight[type, j]``.

    Args:
        num_types: Child i has the type ``i % num_types``.
        num_parents: The number of parents, J.
        pose_size: The side of a pose.
        coordinates: The paper's coordinate addition. The children must then come as a grid. The centre of a
            child's cell, from 0 to 1 along each axis, is added to the top of its votes' last column.
        gain: Scales the starting matrices. At 1 a vote is about as large as its pose.

    Attributes:
        weight: Shape ``(num_types, num_parents, pose_size, pose_size)``.

    Shape:
        - input: ``(B, I, pose_size ** 2)`` for any multiple I of ``num_types``; a grid
          ``(B, *grid, num_types, pose_size ** 2)``; or an earlier layer's `Routed`.
        - output: ``(B, I, num_parents, pose_size ** 2)``.

    Examples:
        >>> MatrixVotes(8, 5, coordinates=True)(torch.randn(2, 4, 4, 8, 16)).shape
        torch.Size([2, 128, 5, 16])
    """

    pose_size: int
    coordinates: bool

    _options: ClassVar = {"pose_size": Option(check_int, fixed=True), "coordinates": Option(check_flag)}

    def __init__(
        self,
        num_types: int,
        num_parents: int,
        pose_size: int = 4,
        *,
        coordinates: bool = False,
        gain: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._configure(num_types=num_types, num_parents=num_parents, pose_size=pose_size)
        self._configure(
            child_dim=self.pose_size**2, dim=self.pose_size**2, coordinates=coordinates, gain=gain
        )
        shape = self.num_types, self.num_parents, self.pose_size, self.pose_size
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.gain * math.sqrt(3 / self.pose_size)
        nn.init.uniform_(self.weight, -bound, bound)

    def _factors(self, children: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        flat, weight = super()._factors(children, mask)
        side = self.pose_size
        rows = torch.eye(side, dtype=weight.dtype, device=weight.device)
        # On flattened poses the product is one block-diagonal matrix: (J, row, column, T, row, column).
        blocks = weight.permute(1, 3, 0, 2)[:, None, :, :, None] * rows[:, None, None, :, None]
        matrices = blocks.flatten(4).flatten(1, 2)
        if not self.coordinates:
            return flat, matrices
        axes = children.dim() - 3
        if not 1 <= axes <= side:
            raise ValueError(
                f"children must have shape (batch, *grid, {self.num_types}, {self.child_dim}) with 1 to "
                f"{side} axes in the grid for coordinates=True, got {tuple(children.shape)}"
            )
        # The coordinates join each child as further entries, which fixed columns carry into its votes.
        like: dict[str, Any] = {"device": flat.device, "dtype": wide_dtype(flat.dtype)}
        centres = [(torch.arange(size, **like) + 0.5) / size for size in children.shape[1:-2]]
        places = torch.stack(torch.meshgrid(*centres, indexing="ij"), -1).to(flat.dtype)
        places = places.unsqueeze(-2).expand(*children.shape[:-1], axes).flatten(1, -2)
        carry = (rows[:, None, :axes] * rows[-1][:, None]).flatten(0, 1)
        carry = carry[:, None].expand(self.num_parents, -1, self.num_types, -1)
        return torch.cat([flat, zero_absent(places, mask)], -1), torch.cat([matrices, carry], -1)
