"""Fit a map to points, as a router."""

import math
from typing import Any

import torch

from somcaps._checks import check_int
from somcaps.functional.lattice import Topology
from somcaps.maps import _learning
from somcaps.maps._points import Points
from somcaps.maps.adapter import as_map
from somcaps.routing.som import SOMRouting
from somcaps.routing.som_rule import check_lattice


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

    For a table with gaps or weights, or for a map that is to go on learning from a few points at a time, use
    `SelfOrganizingMap`: in training mode, a router's `lr` of 1 moves a node all the way to a lone point.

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
    router = SOMRouting(
        math.prod(lattice),
        data.dim,
        metric="euclidean",
        lattice=lattice,
        topology=topology,
        radius=_learning.usual_radius(lattice) if radius is None else radius,
        device="meta",
        dtype=data.dtype,
    )
    sample = _learning.draw(data.check(gaps=False), router.num_parents, generator)
    som = _learning.ordered(as_map(router), sample, router.radius, generator)
    for _ in range(epochs):
        som, hits, _ = _learning.step(som, data, router.radius)
    router.load_state_dict({"parents": som.nodes.to(data.dtype)}, assign=True)
    router.win_counts += hits.long()
    router.columns = data.columns
    return router.eval()
