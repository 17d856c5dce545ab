"""Where a map's nodes lie on their lattice, and the Gaussian neighbourhood between them."""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from somcaps.ops.pairs import exact_matmul

Topology = Literal["rectangular", "hexagonal"]
TOPOLOGIES: tuple[Topology, ...] = get_args(Topology)

_ROW_GAP = {"rectangular": 1.0, "hexagonal": math.sqrt(3) / 2}
# A weight under exp(-30) is dropped, before products of such weights turn denormal and slow.
_FAINTEST = 30.0


def positions(lattice: tuple[int, int], topology: str, like: Tensor) -> Tensor:
    """Return each node's (down, across), ``(J, 2)`` in row-major order, with the nearest nodes 1 apart.

    The odd rows of a hexagonal lattice lie half a step to the right.
    """
    down, across = (torch.arange(size, dtype=like.dtype, device=like.device) for size in lattice)
    across = across + (down[:, None] % 2) * (0.5 if topology == "hexagonal" else 0.0)
    return torch.stack([down[:, None].expand_as(across) * _ROW_GAP[topology], across], -1).flatten(0, 1)


def check_wrap(lattice: tuple[int, int], topology: str, wrap: bool) -> None:
    """Refuse a lattice whose opposite edges do not fit together."""
    if wrap and topology == "hexagonal" and lattice[0] > 1 and lattice[0] % 2:
        raise ValueError(f"wrap=True needs an even number of rows on a hexagonal lattice, got {lattice[0]}")


def _shorter_way(gaps: Tensor, length: float, wrap: bool) -> Tensor:
    return gaps - length * (gaps / length).round() if wrap else gaps


def adjacent(offsets: Tensor, lattice: tuple[int, int], topology: str, wrap: bool) -> Tensor:
    """Return which differences of `positions` ``(..., 2)`` stay among a node and its 8, or 6, neighbours."""
    down = _shorter_way(offsets[..., 0], lattice[0] * _ROW_GAP[topology], wrap)
    return down.square() + _shorter_way(offsets[..., 1], lattice[1], wrap).square() < 2.5


def neighbours(lattice: tuple[int, int], topology: str, wrap: bool) -> Tensor:
    """Return each pair of neighbouring nodes, in both orders, as ``(2, pairs)`` on the CPU."""
    rows, columns = lattice
    grid = torch.arange(rows * columns, device="cpu").view(lattice)
    around = [grid.roll((down, across), (0, 1)) for down in (-1, 0, 1) for across in (-1, 0, 1)]
    # A narrow lattice meets the same neighbour on both sides.
    pairs = (grid * grid.numel() + torch.stack(around)).unique()
    own, other = pairs // grid.numel(), pairs % grid.numel()
    places = positions(lattice, topology, grid.double())
    beside = (own != other) & adjacent(places[own] - places[other], lattice, topology, wrap)
    return torch.stack([own[beside], other[beside]])


def _gaussian(gaps: Tensor, radius: Tensor) -> Tensor:
    return torch.threshold((gaps / radius).square() * -0.5, -_FAINTEST, -torch.inf).exp()


def spread(x: Tensor, lattice: tuple[int, int], topology: str, radius: Any, wrap: bool = False) -> Tensor:
    """Return ``H @ x`` for ``x`` ``(..., J, size)``, where ``H[j, k] = exp(-distance(j, k)² / 2 radius²)``.

    H is a Gaussian along the rows times one along the columns, so the ``(J, J)`` matrix is never formed.
    With ``wrap``, a distance is the shorter way round.
    """
    (rows, columns), places = lattice, torch.arange(max(lattice), dtype=x.dtype, device=x.device)
    # A sum, which a compiler follows through a schedule. At radius 0 only the node itself is left.
    width = (radius if isinstance(radius, Tensor) else x.new_zeros(()) + radius).clamp_min(1e-3)
    gaps = places[:, None] - places
    if topology == "rectangular" and not wrap:  # one Gaussian serves both ways
        near = _gaussian(gaps, width)
        along, between = near[:columns, :columns], near[:rows, :rows]
    else:
        between = _gaussian(_shorter_way(gaps[:rows, :rows], rows, wrap) * _ROW_GAP[topology], width)
        gaps, odd = gaps[:columns, :columns], places[:rows, None, None] % 2
        if topology == "hexagonal":  # each row reaches the places of the even rows, and then those of the odd
            gaps = torch.cat([gaps, gaps + 0.5]) - odd / 2
        along = _gaussian(_shorter_way(gaps, columns, wrap), width)
    wide = exact_matmul(along, x.unflatten(-2, lattice))
    whole = exact_matmul(between, wide.flatten(-2)).unflatten(-1, wide.shape[-2:])
    if topology == "hexagonal":
        whole = torch.where(odd > 0, whole[..., columns:, :], whole[..., :columns, :])
    return whole.reshape(*x.shape[:-2], rows * columns, x.shape[-1])
