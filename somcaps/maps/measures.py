"""What a map makes of points. Each function reads them in chunks, and changes nothing.

A router answers with tensors. An estimator takes gaps, and answers with arrays unless it is given tensors.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from somcaps._checks import check_flag, check_int
from somcaps.functional.lattice import adjacent, neighbours, positions
from somcaps.maps._search import Search, distances
from somcaps.maps.adapter import as_map, check_aligned


def _search(som: Any, points: Any) -> Search:
    described = as_map(som)
    return Search(described, described.read(points))


def best_nodes(som: Any, points: Any) -> Any:
    """Return the node that wins each point, ``(N,)``. Node j is in row ``j // columns``.

    Args:
        som: A fitted estimator, a pipeline that ends in one, a `SOMQuantizer`, or a router with shared votes.
        points: ``(N, D)``: a tensor, an array or a data frame.
    """
    search = _search(som, points)
    return search.map.answer(search.nodes_won(), search.data)


def novelty(som: Any, points: Any) -> Any:
    """Return each point's distance from the node that wins it, ``(N,)``: large where it is unlike the data.

    The score is in the points' units, or standardised if the map is. Take a threshold from its quantiles on
    held-out usual points.

    Examples:
        >>> from somcaps.maps import SelfOrganizingMap
        >>> som = SelfOrganizingMap((4, 4)).fit(torch.rand(500, 2))
        >>> (novelty(som, [[0.5, 0.5], [3.0, 3.0]]) > 1).tolist()
        [False, True]
    """
    search = _search(som, points)
    found = search.data.collect(((rows, errors) for rows, _, errors in search.errors()), search.data.dtype)
    return search.map.answer(found, search.data)


def quantization_error(som: Any, points: Any) -> float:
    """Return the points' mean distance from the nodes that win them: how closely the map fits."""
    search = _search(som, points)
    count = search.data.need_some().count
    return float(sum(errors.sum() for _, _, errors in search.errors())) / count


def topographic_error(som: Any, points: Any) -> float:
    """Return the share of points whose two best nodes are not neighbours: how much the map is folded.

    A node has eight neighbours on a rectangular lattice, and six on a hexagonal one.
    """
    search = _search(som, points)
    count, layout = search.data.need_some().count, (search.map.shape, search.map.topology)
    places = positions(*layout, search.nodes)
    pairs = (places[search.best(chunk, min(2, len(places)))] for _, chunk in search.chunks())
    apart = (~adjacent(pair[:, 0] - pair[:, -1], *layout, search.map.wrap) for pair in pairs)
    return int(sum(each.sum() for each in apart)) / count


def u_matrix(som: Any) -> Any:
    """Return each node's mean distance from its neighbours, ``(rows, columns)``. Ridges part clusters."""
    described = as_map(som)
    nodes = described.seen_nodes().cpu().double()
    own, other = neighbours(described.shape, described.topology, described.wrap)
    parts = zip(own.split(len(nodes)), other.split(len(nodes)), strict=True)
    apart = torch.cat([distances(nodes[a], nodes[b], described.metric) for a, b in parts])
    found = nodes.new_zeros(len(nodes)).index_add_(0, own, apart)
    found = (found / own.bincount(minlength=len(nodes)).clamp_min(1)).view(described.shape)
    found = found.to(described.nodes.dtype).to(described.nodes.device)
    return found.numpy() if described.arrays else found


def hit_map(som: Any, points: Any) -> Any:
    """Return how many points each node wins, ``(rows, columns)``."""
    search = _search(som, points)
    hits = torch.zeros(search.map.shape, dtype=torch.int64, device=search.data.device)
    for _, _, best in search.winners():
        hits.view(-1).index_add_(0, best, torch.ones_like(best))
    return search.map.answer(hits, search.data)


def label_map(som: Any, points: Any, labels: Any) -> Any:
    """Return the commonest label among each node's points, ``(rows, columns)``, or -1 where it has none.

    Args:
        som: A map with a lattice.
        points: ``(N, D)``.
        labels: ``(N,)`` integers from 0. The lowest wins a tie.
    """
    search = _search(som, points)
    lattice, data = search.map.shape, search.data
    check_aligned("labels", labels, points)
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
    counts = np.zeros((len(search.nodes), 1 + len(classes)), dtype=np.int64)  # column 0 stands for none
    for rows, _, best in search.winners():
        np.add.at(counts, (best.cpu().numpy(), 1 + classes.searchsorted(labels[rows])), 1)
    commonest = np.concatenate([[-1], classes.astype(np.int64)])[counts.argmax(1)]
    return search.map.answer(torch.from_numpy(commonest).view(lattice).to(data.device), data)


def nearest_inputs(som: Any, points: Any, count: int = 1, *, own: bool = False) -> Any:
    """Return the numbers of the ``count`` points nearest to each node, nearest first, ``(J, count)``.

    Args:
        som: A map.
        points: ``(N, D)``.
        count: At most N.
        own: Keep to the points that the node wins, and give -1 where it has too few. In many dimensions,
            a few central points are otherwise the nearest to most nodes.
    """
    search = _search(som, points)
    data, check = search.data.need_some(), check_flag("own", own)
    if check_int("count", count) > data.count:
        raise ValueError(f"count must be at most the number of points, {data.count}, got {count}")
    return search.map.answer((_nearest_own if check else _nearest_of_all)(search, count), data)


def _nearest_of_all(search: Search, count: int) -> Tensor:
    least = search.nodes.new_empty(len(search.nodes), 0).double()
    found = least.long()
    for rows, chunk in search.chunks(len(search.nodes)):
        least = torch.cat([least, search.table(chunk).t()], 1)
        least, best = least.topk(min(count, least.shape[1]), largest=False)
        found = torch.cat([found, search.data.numbers(rows).expand(len(found), -1)], 1).gather(1, best)
    return found


def _nearest_own(search: Search, count: int) -> Tensor:
    nodes = torch.arange(len(search.nodes), device=search.data.device)
    owners, wanted = nodes.repeat_interleave(count), torch.arange(count, device=nodes.device)
    found, least = torch.full_like(owners, -1), torch.full_like(owners, torch.inf, dtype=torch.float64)
    for rows, best, errors in search.errors():
        # Sorted by node and then by distance, each node's run starts with the points to keep.
        least, by_distance = torch.cat([least, errors]).sort(stable=True)
        runs, by_node = torch.cat([owners, best])[by_distance].sort(stable=True)
        kept = by_node[torch.searchsorted(runs, nodes)[:, None] + wanted].flatten()
        found, least = torch.cat([found, search.data.numbers(rows)])[by_distance[kept]], least[kept]
    return found.view(-1, count)
