"""A map beside some points: which nodes win them, and how far off they are. Gaps are skipped."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from somcaps._precision import no_autocast
from somcaps.maps._points import Points
from somcaps.maps.adapter import Map
from somcaps.ops.nearest import Distance, lowest, nearest
from somcaps.ops.norms import rescale
from somcaps.ops.pairs import exact_matmul

# A squared distance under this share of the point's squared length has lost digits, even in float64.
_CANCELLED = 1e-6


def lengths(x: Tensor) -> Tensor:
    """Return the rows' lengths in float64, also where their squares would overflow or underflow."""
    if x.dtype != torch.float64:
        return torch.linalg.vector_norm(x, dim=1, dtype=torch.float64)
    x, scale = rescale(x)
    return torch.linalg.vector_norm(x, dim=1) * scale[:, 0]


def distances(points: Tensor, nodes: Tensor, metric: str, gaps: bool = False) -> Tensor:
    """Return each point's distance from the node in the same row, in float64. Under "dot" it is Euclidean.

    A point with gaps is taken to differ as much in the entries that it lacks as in those that it has.
    """
    share: Tensor | float = 1.0
    if gaps:
        present = ~points.isnan()
        points, nodes, share = points.nan_to_num(), nodes * present, present.double().mean(1)
    if metric == "cosine":
        sizes = (lengths(points) * lengths(nodes)).clamp_min(1e-300)
        return (1 - (points.double() * nodes).sum(1) / sizes).clamp_min(0)
    if metric == "manhattan":
        return (points - nodes).abs().sum(1, dtype=torch.float64) / share
    return lengths(points - nodes) / share**0.5


class Search:
    """Compares points with a map. Only `table` waits for the device.

    Attributes:
        map: The map, on the points' device.
        nodes: As the map sees them, in the type of the points.
    """

    def __init__(self, som: Map, data: Points) -> None:
        tensors = {
            name: x for name in ("nodes", "standard", "known") if (x := getattr(som, name)) is not None
        }
        self.map = replace(som, **{name: x.to(data.device) for name, x in tensors.items()})
        self.data, self.nodes = data, self.map.seen_nodes()
        self.nodes = self.nodes.to(torch.promote_types(self.nodes.dtype, data.dtype))
        # With gaps, a node's length depends on the point, so its nearest is not its best by the cosine.
        self._by_products = som.metric == "dot" or (som.metric == "cosine" and data.gaps)

    def both(self, width: int = 1) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield the rows of each chunk, its points as they are, and those as the map sees them."""
        for rows, chunk in self.data.chunks(len(self.nodes) if self._by_products else width):
            yield rows, chunk, self.map.seen(chunk.to(self.nodes.dtype))

    def chunks(self, width: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk as the map sees it, after its rows."""
        return ((rows, seen) for rows, _, seen in self.both(width))

    def best(self, chunk: Tensor, ranks: int = 1) -> Tensor:
        """Return the best nodes, ``(points, ranks)``."""
        if self._by_products:
            return lowest(-self._similarities(chunk, self.nodes), ranks)
        metric: Distance = "manhattan" if self.map.metric == "manhattan" else "euclidean"
        return nearest(chunk, self.nodes, ranks, metric=metric, gaps=self.data.gaps)

    def winners(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield the rows of each chunk, its points, and the node that wins each."""
        for rows, chunk in self.chunks():
            yield rows, chunk, self.best(chunk)[:, 0]

    def nodes_won(self) -> Tensor:
        """Return the node that wins each point."""
        return self.data.collect(((rows, best) for rows, _, best in self.winners()), torch.int64)

    def errors(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield the rows of each chunk, their nodes, and their distances from those."""
        for rows, chunk, best in self.winners():
            yield rows, best, distances(chunk, self.nodes[best], self.map.metric, self.data.gaps)

    def _similarities(self, chunk: Tensor, nodes: Tensor) -> Tensor:
        with no_autocast(chunk.device):
            if not self.data.gaps:
                return exact_matmul(chunk, nodes.t())
            sizes = exact_matmul((~chunk.isnan()).to(chunk.dtype), nodes.square().t()).sqrt()
            return exact_matmul(chunk.nan_to_num(), nodes.t()) / sizes.clamp_min(1e-30)

    def table(self, chunk: Tensor) -> Tensor:
        """Return `distances` between all pairs, ``(points, J)``."""
        chunk, nodes = chunk.double(), self.nodes.double()
        if self.map.metric == "cosine":
            return (1 - self._similarities(chunk, nodes)).clamp_min(0)
        centre, present = nodes.sort(0).values[(len(nodes) - 1) // 2], (~chunk.isnan()).double()
        centred, scale = rescale(nodes - centre, (0, 1))
        points, share = ((chunk - centre) / scale).nan_to_num(), present.mean(1, keepdim=True)
        if self.map.metric == "manhattan":
            found = torch.cdist(points, centred, 1) - (1 - present) @ centred.abs().t()
            return found.clamp_min(0) / share * scale
        own = points.square().sum(1, keepdim=True)
        squares = own - 2 * points @ centred.t() + present @ centred.square().t()
        found = (squares / share).sqrt() * scale
        for pairs in (squares <= _CANCELLED * own).nonzero().split(len(chunk)):
            point, node = pairs.unbind(1)
            found[point, node] = distances(chunk[point], nodes[node], "euclidean", self.data.gaps)
        return found
