"""Points beside the nodes of a map: their distances, and the sum of each node's points."""

import torch
from torch import Tensor


def squared_distances(points: Tensor, nodes: Tensor) -> Tensor:
    """Return ``|points - nodes|²`` ``(..., N, J)``, for ``(..., N, D)`` and ``(..., J, D)``, with gradients.

    Its matrix product would cancel in float32 wherever clusters lie far apart, so it is taken in float64.
    """
    dtype = points.dtype
    if points.device.type != "mps":  # which has no float64
        points, nodes = points.double(), nodes.double()
    centre = nodes.detach().mean(-2, keepdim=True)
    points, nodes = points - centre, nodes - centre
    squares = points.square().sum(-1, keepdim=True) + nodes.square().sum(-1).unsqueeze(-2)
    return torch.add(squares, points @ nodes.mT, alpha=-2).clamp_min(0).to(dtype)


def add_up(rows: Tensor, nodes: Tensor, count: int) -> Tensor:
    """Return each of ``count`` nodes' sum of ``rows`` ``(N, D)``, given each row's node, in a fixed order."""
    sums = rows.new_zeros(count, rows.shape[1])
    # Each of the two adds atomically, and so in any order, on the other kind of device.
    return sums.index_add(0, nodes, rows) if rows.is_cpu else sums.index_put((nodes,), rows, accumulate=True)
