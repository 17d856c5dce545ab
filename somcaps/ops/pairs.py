"""Points beside the nodes of a map: their distances, and the sum of each node's points."""

import torch
from torch import Tensor

from somcaps._precision import NO_FLOAT64, rounds_products
from somcaps.ops import modes


def exact_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right`` at the factors' full precision, also where torch may round them.

    Torch's setting is shared by all threads, so it is never changed.
    """
    if left.dtype != torch.float32 or left.device.type in NO_FLOAT64 or not modes.constant(rounds_products):
        return left @ right
    if left.is_cpu or torch.compiler.is_compiling():
        return (left.double() @ right.double()).float()
    # Most GPUs are slow in float64. So each factor is split into the 11 bits that TF32 keeps, and the rest.
    high, upper = ((x.detach().view(torch.int32) & -(2**13)).view(torch.float32) for x in (left, right))
    return torch.cat([left - high, high, high], -1) @ torch.cat([right, right - upper, upper], -2)


def joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Return `torch.cat`, without a copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def centre_of(nodes: Tensor) -> Tensor:
    """Return the point of the bounding box of ``(..., J, D)`` that is nearest to zero, ``(..., 1, D)``.

    It takes away what all nodes have in common and, unlike their mean, makes no entry larger.
    """
    return nodes.amin(-2, keepdim=True).clamp_min(0).minimum(nodes.amax(-2, keepdim=True))


def squared_distances(points: Tensor, nodes: Tensor) -> Tensor:
    """Return ``|points - nodes|²`` ``(..., N, J)``, for ``(..., N, D)`` and ``(..., J, D)``, with gradients.

    Its matrix product would cancel in float32 wherever clusters lie far apart, so it is taken in float64.
    """
    dtype = points.dtype
    if points.device.type not in NO_FLOAT64:
        points, nodes = points.double(), nodes.double()
    centre = centre_of(nodes.detach())
    points, nodes = points - centre, nodes - centre
    squares = points.square().sum(-1, keepdim=True) + nodes.square().sum(-1).unsqueeze(-2)
    return torch.add(squares, points @ nodes.mT, alpha=-2).clamp_min(0).to(dtype)


def add_up(rows: Tensor, nodes: Tensor, count: int) -> Tensor:
    """Return each of ``count`` nodes' sum of ``rows`` ``(N, D)``, given each row's node, in a fixed order."""
    sums = rows.new_zeros(count, rows.shape[1])
    # Each of the two adds atomically, and so in any order, on the other kind of device.
    return sums.index_add_(0, nodes, rows) if rows.is_cpu else sums.index_put_((nodes,), rows, True)
