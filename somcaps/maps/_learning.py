"""Kohonen's batch rule: each node moves to the mean of the points that it and its neighbours have won."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from somcaps._precision import no_autocast
from somcaps.functional import normalize
from somcaps.functional.lattice import spread
from somcaps.functional.placing import plane, principal_axes
from somcaps.maps._points import Points
from somcaps.maps._ranks import Ranks
from somcaps.maps._search import Search
from somcaps.maps.adapter import Map
from somcaps.ops.pairs import exact_matmul

# The map is put in order on a sample: so many points for each node, within these bounds.
_PER_NODE, _FEWEST_POINTS, _MOST_ENTRIES = 16, 8192, 2**24
# It sees the sample along this many principal axes, for steps in which the radius shrinks and then stays.
_AXES, _SHRINKING, _SETTLING = 64, 20, 8
# Where those axes misrepresent the points, these steps follow on the points as they are.
_MENDING = 3
STEPS = _SHRINKING + _SETTLING

#: Is told how many more rows have been searched.
Progress = Callable[[int], object]
_ALONE = Ranks(False)


def draw(data: Points, nodes: int, generator: torch.Generator, ranks: Ranks) -> Points:
    """Return one point from each of many equal runs of all ranks' rows, so that sorted data is covered too.

    Where rows have weights, the runs are of equal weight. A small table is its own sample.
    """
    live = None if data.weights is None else data.weights.nonzero()[:, 0]
    counts = ranks.gather(data.count if live is None else len(live))
    total, before = sum(counts), sum(counts[: ranks.rank])
    size = min(total, max(_PER_NODE * nodes, _FEWEST_POINTS), max(_MOST_ENTRIES // data.dim, nodes))
    if data.weights is None or size == total:
        edges = torch.arange(size + 1, device="cpu") * total // size
        marks = edges[:-1] + torch.randint(2**62, (size,), generator=generator, device="cpu") % edges.diff()
        own = (before <= marks) & (marks < before + counts[ranks.rank])
        rows = marks[own] - before if live is None else live
    else:
        ends = data.weights.cumsum(0)
        edges = torch.tensor(
            [0, *ranks.gather(float(ends[-1:].sum()))], dtype=ends.dtype, device="cpu"
        ).cumsum(0)
        marks = torch.rand(size, dtype=ends.dtype, generator=generator, device="cpu")
        marks = (marks + torch.arange(size, device="cpu")) / size * edges[-1]
        own = (edges[ranks.rank] <= marks) & (marks < edges[ranks.rank + 1])
        rows = torch.searchsorted(ends, marks[own] - edges[ranks.rank]).clamp_max(data.count - 1)

    def joined(part: Tensor) -> Tensor:
        if ranks.count == 1:
            return part
        whole = part.new_zeros(size, *part.shape[1:])
        return ranks.add(whole.index_copy_(0, own.nonzero()[:, 0].to(part.device), part))

    sample = Points(joined(data.read(rows)))
    sample.gaps = data.gaps
    if data.weights is not None and size == total:
        sample.weights = joined(data.weights[rows])
    return sample


def ordered(som: Map, sample: Points, radius: float, generator: torch.Generator, progress: Progress) -> Map:
    """Return the map with nodes that lie in order among the sample. Each column must have some value."""
    everything = slice(0, sample.count)
    points, weights = som.seen(sample.read(everything)), sample.weigh(everything)[:, None]
    weights = weights / weights.mean()
    if sample.gaps or sample.weights is not None:
        centre = (weights * points).nansum(0) / (weights * ~points.isnan()).sum(0)
    else:
        centre = points.mean(0)
    centred = points - centre
    _check_sums(centre)
    filled = centred.nan_to_num_() if sample.gaps else centred
    weighted = filled if sample.weights is None else filled * weights.sqrt()
    with no_autocast(sample.device):
        axes = principal_axes(weighted, _AXES, generator)
        nodes = plane(weighted, axes, som.shape, som.topology, som.wrap)
        # Neither a gap nor the Manhattan distance survives a change of axes, but wide points need one.
        bound = sample.gaps or som.metric == "manhattan"
        turned = points.shape[1] > _AXES or not bound
        points = exact_matmul(filled, axes) if turned else points
        nodes = (exact_matmul(nodes, axes) if turned else nodes + centre).double()
    seen = few = Points(points)
    if sample.count >= _FEWEST_POINTS and sample.weights is None:  # a wide neighbourhood needs few points
        few = Points(points[torch.randperm(sample.count, generator=generator, device="cpu")[::5]])
    seen.weights = sample.weights
    seen.gaps = few.gaps = sample.gaps and not turned
    sheet = Map(nodes, som.shape, som.topology, som.wrap, "euclidean" if turned else som.metric)
    widest = max(som.shape) / (6 if som.wrap else 3)
    widths = np.geomspace(max(widest, radius), max(radius, 0.2), _SHRINKING).tolist() + [radius] * _SETTLING
    for width in widths:
        sheet = step(sheet, few if width > max(2 * radius, 1.5) else seen, width)[0]
        progress(sample.count)
    nodes = sheet.nodes @ axes.t().double() + centre if turned else sheet.nodes
    som = replace(som, nodes=som.restored(nodes))
    for _ in range(_MENDING if turned and bound else 0):
        som = step(som, sample, radius)[0]
    return som


def _check_sums(sums: Tensor) -> None:
    if not sums.abs().amax().isfinite():
        raise ValueError("points must be small enough to add up, got sums that overflow; scale them down")


def step(
    som: Map,
    data: Points,
    radius: float,
    ranks: Ranks = _ALONE,
    earlier: Tensor | None = None,
    progress: Progress = int,
) -> tuple[Map, Tensor]:
    """Pass over the points once. The device is waited for only at the end.

    Args:
        earlier: The masses of points that were seen before, and still hold the nodes where they are.

    Returns:
        The moved map in float64, and the masses: the weights of which each entry of a node is now the mean,
        ``(J, D)``, or ``(J, 1)`` without gaps.
    """
    search = Search(replace(som, nodes=som.nodes.to(data.dtype)), data)
    totals = ranks.add(_tally(search, progress))
    dim = search.nodes.shape[1]
    offsets, won = totals[:, :dim], totals[:, dim:]
    # The search's nodes are rounded, which must not add up over a stream of small steps.
    nodes = replace(search.map, nodes=search.map.nodes.double()).seen_nodes()
    centre = nodes[len(nodes) // 2]
    nodes, sums = nodes - centre, offsets + won * (search.nodes - centre)
    both = torch.cat([sums, won], 1)
    kept = both * _stray(sums, won).repeat(1, 2) if data.gaps else 0
    both = spread(both - kept, som.shape, som.topology, radius, som.wrap) + kept
    _check_sums(both)
    sums, masses = both[:, :dim], both[:, dim:]
    if earlier is not None:
        earlier = earlier.to(nodes)
        sums, masses = sums + earlier * nodes, masses + earlier
    nodes = torch.where(masses > 0, sums / masses, nodes) + centre
    if som.metric == "cosine":
        nodes = normalize(nodes, "unit")
    return replace(som, nodes=search.map.restored(nodes)), masses


def _stray(sums: Tensor, won: Tensor) -> Tensor:
    """Return the entries in which a few rows lie further off than the rest of the map is wide.

    Neighbours that followed them would keep only the rows with a gap there, and take those far off too.
    """
    means = sums / won
    low, high = means.nanquantile(0.1, 0), means.nanquantile(0.9, 0)
    far = (means - means.clamp(low, high)).abs() > (high - low).nan_to_num().norm()
    return far & (won < 0.05 * won.sum(0))


def _tally(search: Search, progress: Progress) -> Tensor:
    """Return side by side each node's sum of offsets to its points, and their weight or that of each entry.

    Offsets are small, so that a chunk's can be added in float32 wherever the points lie.
    """
    data, offsets = search.data, torch.zeros_like(search.nodes, dtype=torch.float64)
    hits, entries = offsets.new_zeros(len(offsets)), torch.zeros_like(offsets)
    for rows, chunk, best in search.winners():
        weights, winners = data.weigh(rows), search.nodes.index_select(0, best)
        if data.gaps:
            present = ~chunk.isnan()
            entries += torch.zeros_like(search.nodes).index_add_(0, best, present * weights[:, None])
            if search.map.metric == "cosine":  # the entries that a point has are only part of a unit vector
                chunk = chunk * (winners * present).norm(dim=1, keepdim=True)
        steps = torch.sub(chunk, winners, out=winners)
        steps = steps.nan_to_num_() if data.gaps else steps
        steps = steps if data.weights is None else steps.mul_(weights[:, None])
        offsets += torch.zeros_like(search.nodes).index_add_(0, best, steps)
        hits.index_add_(0, best, weights.double())
        progress(len(best))
    return torch.cat([offsets, entries if data.gaps else hits[:, None]], 1)
