"""One training step of a codebook on a lattice: moving averages of what each code and its neighbours win."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from somcaps.ops.pairs import add_up

_TINY = 1e-19  # far enough from the denormal numbers, which are slow


def tally(codebook: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """Add up what each code has won. Tallies of several batches add up to that of the joined batch.

    Args:
        codebook: ``(J, D)``.
        indices: Each feature's code, ``(N,)``, or -1 if the feature does not count.
        offsets: The features less their codes, ``(N, D)``. Unlike the features', their sums do not drift.

    Returns:
        ``(J, 2, D + 1)``: the features' sum and count, then both with each feature weighted by its error.
    """
    rows = pad(offsets, (0, 1), value=1.0)
    rows = torch.cat([rows, rows * offsets.square().sum(1, keepdim=True)], 1)
    sums = add_up(rows, indices + 1, len(codebook) + 1)[1:].unflatten(1, (2, -1))
    return sums.addcmul(sums[..., -1:], pad(codebook, (0, 1))[:, None])


def pull(codebook: Tensor, tallies: Tensor, spread: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of the features' offsets from each code, ``(J, D)``, and its weight, ``(J,)``.

    A code weighs its own features with 1, and those of its neighbours, through ``spread``, in proportion to
    their errors. So an idle code, whose own mass fades, moves to where the codes around it fit worst.
    """
    own, by_error = tallies.unbind(1)
    count, error = tallies[..., -1].sum(0)
    by_error = by_error / (error / count).clamp_min(_TINY)
    sums = own + (spread(by_error) - by_error)
    return sums[:, :-1].addcmul(sums[:, -1:], codebook, value=-1), sums[:, -1]


def revive(codebook: Tensor, tallies: Tensor, dead: Tensor, lattice: tuple[int, int]) -> Tensor:
    """Move each ``dead`` code into the cell with the most error among the eight around it, if one has any.

    Averaging alone strands a code between neighbours that lie in different clusters.
    """
    by_error = tallies[:, 1]
    _, worst = max_pool2d(by_error[:, -1].reshape(1, *lattice), 3, 1, 1, return_indices=True)
    sums, error = by_error[worst.flatten()].split([codebook.shape[1], 1], 1)
    return torch.where(dead[:, None] & (error > 0), sums / error, codebook)
