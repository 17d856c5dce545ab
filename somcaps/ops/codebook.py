"""One training step of a codebook on a lattice: moving averages of what each code and its neighbours win."""

from collections.abc import Callable

import torch
from torch import Tensor


def tally(features: Tensor, indices: Tensor, errors: Tensor, present: Tensor, codes: int) -> Tensor:
    """Add up what each code has won. Tallies of several batches add up to that of the joined batch.

    Args:
        features: ``(N, D)``.
        indices: Their codes, ``(N,)``.
        errors: Their squared distances from those, ``(N,)``.
        present: ``(N,)``, 1 where a feature counts. Elsewhere it and its error are 0.
        codes: Their number, J.

    Returns:
        ``(J, 2, D + 1)``: the features' sum and count, then both with each feature weighted by its error.
    """
    rows = torch.cat([features, present[:, None]], 1)
    rows = torch.cat([rows, rows * errors[:, None]], 1)
    zeros = rows.new_zeros(codes, rows.shape[1])
    # On its kind of device, each of these adds in a fixed order.
    sums = zeros.index_add(0, indices, rows) if rows.is_cpu else zeros.index_put((indices,), rows, True)
    return sums.view(codes, 2, -1)


def average(
    codebook: Tensor, mass: Tensor, tallies: Tensor, spread: Callable[[Tensor], Tensor], keep: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the codes ``(J, D)`` and the masses ``(J,)`` behind them after one step.

    A code averages its own features with weight 1, and those of its neighbours in proportion to their
    errors. So an idle code, whose own mass fades, moves to where the codes around it fit worst.

    Args:
        codebook: The codes.
        mass: The total weight of the features that each has averaged.
        tallies: From `tally`.
        spread: Multiplies ``(J, size)`` by the neighbourhood matrix.
        keep: The share of the mass that outlasts this step.
    """
    tiny = torch.finfo(mass.dtype).tiny ** 0.5  # far enough from the denormal numbers, which are slow
    own, by_error = tallies.unbind(1)
    mean_error = by_error[:, -1].sum() / own[:, -1].sum().clamp_min(1)
    by_error = by_error / mean_error.clamp_min(tiny)
    pull = own + (spread(by_error) - by_error)
    mass = (keep * mass + pull[:, -1]).clamp_min(tiny)
    return codebook + (pull[:, :-1] - pull[:, -1:] * codebook) / mass[:, None], mass


def revive(codebook: Tensor, tallies: Tensor, dead: Tensor, lattice: tuple[int, int], wrap: bool) -> Tensor:
    """Move each ``dead`` code into the cell of its neighbour with the most error, if one has any.

    Averaging alone strands a code between neighbours that lie in different clusters. The neighbours here
    are the four along the row and the column, which a hexagonal lattice has too.
    """
    grid = torch.arange(len(codebook), device=codebook.device).view(lattice)
    around = []
    for axis, size in enumerate(lattice):
        for step in (-1, 1):
            places = torch.arange(size, device=grid.device) + step
            around.append(grid.index_select(axis, places % size if wrap else places.clamp(0, size - 1)))
    neighbours, by_error = torch.stack(around, -1).flatten(0, 1), tallies[:, 1]
    worst = neighbours.gather(1, by_error[:, -1][neighbours].argmax(1, keepdim=True))[:, 0]
    sums, error = by_error[worst].split([codebook.shape[1], 1], 1)
    return torch.where(dead[:, None] & (error > 0), sums / error, codebook)
