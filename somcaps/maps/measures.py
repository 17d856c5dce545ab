"""What a map makes of points. Each function reads them in chunks, and changes nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from somcaps._checks import check_int
from somcaps._precision import no_autocast
from somcaps.functional import normalize
from somcaps.functional.lattice import adjacent, neighbours, positions
from somcaps.maps._points import Points, Search, check_finite, lengths
from somcaps.ops.norms import rescale
from somcaps.routing.som import SOMRouting


def _checked(som: SOMRouting) -> SOMRouting:
    if not isinstance(som, SOMRouting):
        hint = "; pass layer.routing" if isinstance(getattr(som, "routing", None), SOMRouting) else ""
        raise TypeError(f"som must be a SOMRouting, as fit_map returns, got {type(som).__name__}{hint}")
    return som


def lattice_of(som: SOMRouting) -> tuple[int, int]:
    """Return the map's lattice, or refuse a map that has none."""
    lattice = _checked(som).lattice
    if lattice is None:
        raise ValueError("som must have a lattice, got one without; build it with lattice=(rows, columns)")
    return lattice


def _read(som: SOMRouting, points: Any) -> Points:
    data, fitted = Points(points, _checked(som).dim), som.columns
    if fitted and data.columns and data.columns != fitted:
        raise ValueError(
            f"points must have the columns that the map was fitted to, {fitted}, got {data.columns}"
        )
    return data


def _chunks(som: SOMRouting, data: Points) -> Iterator[tuple[int, Tensor]]:
    """Yield the points as the map sees them."""
    for start, chunk in data.chunks(som.num_parents):
        yield start, chunk if som.vote_norm is None else normalize(chunk, som.vote_norm)


def _numbers(start: int, chunk: Tensor) -> Tensor:
    return torch.arange(start, start + len(chunk), device=chunk.device)


def _winners(som: SOMRouting, data: Points, ranks: int = 1) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield the rows of each chunk, its points, and their best nodes ``(points, ranks)``."""
    search = Search(som.parents, data)
    for start, chunk in _chunks(som, data):
        if som.metric == "euclidean":
            best = search.find(start, chunk, ranks)[1]
        else:
            check_finite(chunk, _numbers(start, chunk))
            with no_autocast(chunk.device):
                similarity = chunk @ som.parents.detach().to(chunk).t()
            best = similarity.argsort(descending=True, stable=True)[:, :ranks]
        yield slice(start, start + len(chunk)), chunk, best


def _distances(som: SOMRouting, data: Points) -> Iterator[tuple[slice, Tensor]]:
    nodes = som.parents.detach().to(data.device)
    for rows, chunk, best in _winners(som, data):
        yield rows, lengths(chunk - nodes[best[:, 0]])


def best_nodes(som: SOMRouting, points: Any) -> Tensor:
    """Return the node that wins each point, ``(N,)``. Node j is in row ``j // columns``.

    Args:
        som: A map, from `fit_map` or from a layer with shared votes.
        points: ``(N, D)``, in any form that `fit_map` takes.
    """
    data = _read(som, points)
    found = torch.empty(data.count, dtype=torch.int64, device=data.device)
    for rows, _, best in _winners(som, data):
        found[rows] = best[:, 0]
    return found


def novelty(som: SOMRouting, points: Any) -> Tensor:
    """Return each point's distance from the node that wins it, ``(N,)``: large where it is unlike the data.

    The score is in the points' units. Take a threshold from its quantiles on held-out usual points.

    Examples:
        >>> from somcaps.maps import fit_map
        >>> som = fit_map(torch.rand(500, 2), (4, 4))
        >>> (novelty(som, [[0.5, 0.5], [3.0, 3.0]]) > 1).tolist()
        [False, True]
    """
    data = _read(som, points)
    found = torch.empty(data.count, dtype=data.dtype, device=data.device)
    for rows, distances in _distances(som, data):
        found[rows] = distances
    return found


def quantization_error(som: SOMRouting, points: Any) -> float:
    """Return the points' mean distance from the nodes that win them: how closely the map fits."""
    data = _read(som, points).need_some()
    return sum(float(distances.sum()) for _, distances in _distances(som, data)) / data.count


def topographic_error(som: SOMRouting, points: Any) -> float:
    """Return the share of points whose two best nodes are not neighbours: how much the map is folded.

    A node has eight neighbours on a rectangular lattice, and six on a hexagonal one.
    """
    lattice, data = lattice_of(som), _read(som, points).need_some()
    places = positions(lattice, som.topology, torch.empty(0, dtype=torch.float32, device=data.device))
    pairs = (places[best] for _, _, best in _winners(som, data, min(2, som.num_parents)))
    return (
        sum(
            int((~adjacent(pair[:, 0] - pair[:, -1], lattice, som.topology, som.wrap)).sum())
            for pair in pairs
        )
        / data.count
    )


def u_matrix(som: SOMRouting) -> Tensor:
    """Return each node's mean distance from its neighbours, ``(rows, columns)``. Ridges part clusters."""
    lattice, nodes = lattice_of(som), som.parents.detach().cpu().double()
    own, other = neighbours(lattice, som.topology, som.wrap)
    total = nodes.new_zeros(len(nodes)).index_add_(0, own, lengths(nodes[own] - nodes[other]))
    return (total / own.bincount(minlength=len(nodes)).clamp_min(1)).view(lattice).to(som.parents)


def hit_map(som: SOMRouting, points: Any) -> Tensor:
    """Return how many points each node wins, ``(rows, columns)``."""
    lattice, data = lattice_of(som), _read(som, points)
    hits = torch.zeros(som.num_parents, dtype=torch.int64, device=data.device)
    for _, _, best in _winners(som, data):
        hits += best[:, 0].bincount(minlength=len(hits))
    return hits.view(lattice)


def label_map(som: SOMRouting, points: Any, labels: Any) -> Tensor:
    """Return the commonest label among each node's points, ``(rows, columns)``, or -1 where it has none.

    Args:
        som: A map with a lattice.
        points: ``(N, D)``.
        labels: ``(N,)`` integers from 0. The lowest wins a tie.
    """
    lattice, data = lattice_of(som), _read(som, points)
    labels = np.asarray(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
    if labels.dtype.kind not in "biu":
        raise TypeError(
            f"labels must be integers, got {labels.dtype}; number them with np.unique(return_inverse=True)"
        )
    if labels.shape != (data.count,):
        raise ValueError(f"labels must have shape ({data.count},), one for each point, got {labels.shape}")
    if labels.min(initial=0) < 0:
        raise ValueError(f"labels must be at least 0, got {labels.min()}")
    classes = np.unique(labels)
    counts = np.zeros((som.num_parents, 1 + len(classes)), dtype=np.int64)  # column 0 stands for none
    for rows, _, best in _winners(som, data):
        np.add.at(counts, (best[:, 0].cpu().numpy(), 1 + classes.searchsorted(labels[rows])), 1)
    commonest = np.concatenate([[-1], classes.astype(np.int64)])[counts.argmax(1)]
    return torch.from_numpy(commonest).view(lattice).to(data.device)


def nearest_inputs(som: SOMRouting, points: Any, count: int = 1) -> Tensor:
    """Return the numbers of the ``count`` points nearest to each node, nearest first, ``(J, count)``."""
    data = _read(som, points).need_some()
    if check_int("count", count) > data.count:
        raise ValueError(f"count must be at most the number of points, {data.count}, got {count}")
    nodes = som.parents.detach().to(data.device).double()
    centre = nodes.median(0).values
    nodes, scale = rescale(nodes - centre, (0, 1))
    least = nodes.new_empty(len(nodes), 0)
    found = least.long()
    for start, chunk in _chunks(som, data):
        numbers = _numbers(start, chunk)
        check_finite(chunk, numbers)
        least = torch.cat([least, torch.cdist(nodes, (chunk - centre) / scale)], 1)
        least, best = least.topk(min(count, least.shape[1]), largest=False)
        found = torch.cat([found, numbers.expand(len(nodes), -1)], 1).gather(1, best)
    return found
