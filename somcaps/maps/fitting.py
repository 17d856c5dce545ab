"""Fit a map to points by Kohonen's batch rule."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from somcaps._checks import check_int
from somcaps._precision import no_autocast
from somcaps.functional.lattice import Topology, spread
from somcaps.functional.placing import plane, principal_axes
from somcaps.maps._points import Points, Search, check_finite
from somcaps.routing.som import SOMRouting
from somcaps.routing.som_rule import check_lattice

# The map is put in order on a sample: so many points for each node, within these bounds.
_PER_NODE, _FEWEST_POINTS, _MOST_ENTRIES = 16, 8192, 2**24
# It sees the sample along this many principal axes, for steps in which the radius shrinks and then stays.
_AXES, _SHRINKING, _SETTLING = 64, 30, 10


@torch.no_grad()
def fit_map(
    points: Any,
    lattice: tuple[int, int],
    *,
    seed: int = 0,
    topology: Topology = "rectangular",
    radius: float | None = None,
    epochs: int = 2,
) -> SOMRouting:
    """Fit a self-organising map to points as they are: they need no centring or scaling.

    Each step moves every node to the mean of the points that it and its neighbours have won. The map starts
    as a flat sheet, is put in order on a sample of the points while the radius shrinks, and then passes over
    all of them. Memory does not grow with their number.

    Args:
        points: ``(N, D)``: a tensor, an array, which may be memory-mapped, or a data frame of numbers.
        lattice: The map's ``(rows, columns)``.
        seed: Picks the sample and the start. The global random generators are left alone.
        topology: "rectangular" or "hexagonal".
        radius: The neighbourhood's final width, in steps of the lattice. A smaller one fits the points more
            closely, and a larger one keeps the map smoother. By default ``sqrt(rows * columns) / 9``,
            kept between 0.4 and 2.
        epochs: Passes over all the points.

    Returns:
        A Euclidean `SOMRouting` in eval mode, on the points' device. Its ``parents`` are the nodes, in
        float64 if the points need that, and its ``win_counts`` are those of the last pass.

    Examples:
        >>> som = fit_map(torch.rand(500, 3) + 100, (4, 5))
        >>> som.parents.shape, som.idle_parents().tolist()
        (torch.Size([20, 3]), [])
    """
    data = Points(points).need_some()
    lattice, epochs = check_lattice("lattice", lattice), check_int("epochs", epochs)
    generator = torch.Generator().manual_seed(check_int("seed", seed, 0))
    count = math.prod(lattice)
    som = SOMRouting(
        count,
        data.dim,
        metric="euclidean",
        lattice=lattice,
        topology=topology,
        radius=min(max(round(math.sqrt(count) / 9, 2), 0.4), 2.0) if radius is None else radius,
        device="meta",
        dtype=data.dtype,
    )
    with no_autocast(data.device):
        nodes = _ordered(_sample(data, count, generator), som, lattice, generator)
        for _ in range(epochs):
            nodes, hits = _step(data, nodes, lattice, topology, som.radius)
    som.load_state_dict({"parents": nodes.to(data.dtype)}, assign=True)
    som.win_counts += hits
    som.columns = data.columns
    return som.eval()


def _sample(data: Points, nodes: int, generator: torch.Generator) -> Tensor:
    """Return one point from each of many equal runs of the rows, so that sorted data is covered too."""
    size = min(data.count, max(_PER_NODE * nodes, _FEWEST_POINTS), max(_MOST_ENTRIES // data.dim, nodes))
    edges = torch.arange(size + 1, device="cpu") * data.count // size
    rows = edges[:-1] + torch.randint(2**62, (size,), generator=generator, device="cpu") % edges.diff()
    sample = data.read(rows)
    check_finite(sample, rows.to(sample.device))
    return sample


def _check_sums(sums: Tensor) -> None:
    if not sums.abs().amax().isfinite():
        raise ValueError("points must be small enough to add up, got sums that overflow; scale them down")


def _ordered(sample: Tensor, som: SOMRouting, lattice: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Return nodes that lie in order among the sample, which this changes."""
    centre = sample.mean(0)
    sample -= centre
    _check_sums(sample)
    axes = principal_axes(sample, _AXES, generator)
    nodes = (plane(sample, axes, lattice, som.topology, False) @ axes).double()
    seen = Points(sample @ axes)
    radii = np.geomspace(max(max(lattice) / 3, som.radius), max(som.radius, 0.2), _SHRINKING).tolist()
    for radius in radii + [som.radius] * _SETTLING:
        nodes = _step(seen, nodes, lattice, som.topology, radius)[0]
    return nodes @ axes.t().double() + centre


def _step(
    data: Points, nodes: Tensor, lattice: tuple[int, int], topology: str, radius: float
) -> tuple[Tensor, Tensor]:
    """Return the nodes after one pass of the batch rule, in float64, and how many points each won in it."""
    search, won = Search(nodes, data), torch.zeros_like(nodes)
    hits = torch.zeros(len(nodes), dtype=torch.int64, device=nodes.device)
    for start, chunk in data.chunks(len(nodes)):
        centred, best = search.find(start, chunk)
        won += centred.new_zeros(nodes.shape).index_add_(0, best[:, 0], centred)
        hits += best[:, 0].bincount(minlength=len(nodes))
    both = spread(torch.cat([won, hits[:, None]], 1), lattice, topology, radius)
    _check_sums(both)
    won, mass = both[:, :-1], both[:, -1:]
    return torch.where(mass > 0, won / mass + search.centre, nodes), hits
