"""Where to put a map's nodes, given a sample of the data."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from somcaps.functional.lattice import positions
from somcaps.ops.norms import rescale
from somcaps.ops.pairs import exact_matmul


def principal_axes(centred: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return ``(D, count or fewer)``: where centred points ``(M, D)`` vary most, in order."""
    points, dim = rescale(centred, (0, 1))[0], centred.shape[1]
    if dim <= count + 8:
        basis = torch.eye(dim, dtype=points.dtype, device=points.device)
    else:  # a few power iterations, since the whole covariance would take time and memory of order D²
        basis = torch.randn(dim, count + 8, generator=generator, device="cpu").to(points)
        for _ in range(2):
            basis = torch.linalg.qr(exact_matmul(points.t(), exact_matmul(points, basis))).Q
    seen = exact_matmul(points, basis)
    turns = torch.linalg.eigh(exact_matmul(seen.t(), seen).cpu().double()).eigenvectors
    axes = exact_matmul(basis, turns.flip(1)[:, :count].to(basis.dtype).to(basis.device))
    # The solver's signs are arbitrary, and would mirror the map from one machine to the next.
    return axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()


def plane(centred: Tensor, axes: Tensor, lattice: tuple[int, int], topology: str, wrap: bool) -> Tensor:
    """Return nodes ``(J, D)`` in a flat sheet as wide as the points, its longer side on the first axis.

    With ``wrap``, each side is bent into a circle on two axes.
    """
    places = positions(lattice, "rectangular" if wrap else topology, centred)
    places = places - places.mean(0)
    sides = places.square().mean(0).sqrt()
    if wrap:
        longer_first = sorted((0, 1), key=lambda side: -lattice[side])
        angles = [2 * math.pi * places[:, side] / lattice[side] for side in longer_first if lattice[side] > 1]
        waves = [wave(angle) for wave in (torch.sin, torch.cos) for angle in angles]
        places = math.sqrt(2) * torch.stack(waves, 1) if waves else places
    else:
        places = (places / sides.clamp_min(1e-6))[:, sides.argsort(descending=True, stable=True)]
    axes = axes[:, : places.shape[1]]
    along, scale = rescale(exact_matmul(centred, axes), 0)
    return exact_matmul(places[:, : axes.shape[1]] * along.square().mean(0).sqrt() * scale, axes.t())


def scatter(
    votes: Tensor,
    present: Callable[[int], Tensor],
    nodes: Tensor,
    moving: Tensor,
    places: Tensor | None,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Put nodes on votes, one by one, each drawn by its squared distance from its winner, as k-means++ does.

    Args:
        votes: ``(M, J or 1, D)``.
        present: Takes a node to the votes that it may take, ``(M,)``.
        nodes: ``(J, D)``.
        moving: Which of them to place, ``(J,)``. The others are the first winners.
        places: The nodes' `positions`, if each is to take a vote from the nearest winners on the lattice.
        generator: Draws the votes.

    Returns:
        The nodes, and which have moved. One stays if every vote that it may take has a node on it.
    """
    votes, nodes, moved = votes.expand(-1, len(nodes), -1), nodes.clone(), torch.zeros_like(moving)
    costs = torch.full_like(votes[:, 0, 0], torch.inf)
    winners = torch.zeros_like(costs, dtype=torch.int64)

    def compete(node: int) -> None:
        squares = (votes[:, node] - nodes[node]).square_().sum(1)
        won = present(node) & (squares < costs)
        costs[won], winners[won] = squares[won], node

    for node in (~moving).nonzero()[:, 0].tolist():
        compete(node)
    for node in moving.nonzero()[:, 0].tolist():
        odds = torch.where(present(node), costs, 0.0)
        if odds.isinf().any():  # votes that no node may take yet
            odds = odds.isinf().to(odds.dtype)
        elif not odds.any():
            continue
        elif places is not None:
            steps = (places[winners] - places[node]).norm(dim=1)
            odds = odds * (steps < steps[odds > 0].min() + 0.5)
        nodes[node], moved[node] = votes[torch.multinomial(odds, 1, generator=generator)[0], node], True
        compete(node)
    return nodes, moved
