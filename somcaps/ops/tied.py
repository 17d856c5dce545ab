"""The products of `somcaps.ops.reference` in PyTorch, for T types of children at P positions.

A similarity is ``x . (W' c)`` and a weighted sum ``W (sum of a x)``, so the matrices are applied once for
each type, not for each child. Inside, what spans votes and parents is ``(B, T, J, P)``.
"""

import torch
from torch import Tensor

from somcaps.ops.reference import form_votes


def by_type(x: Tensor, w: Tensor) -> Tensor:
    """View ``(B, P * T, size)`` as ``(B, T, P, size)``."""
    return x.unflatten(1, (x.shape[1] // w.shape[2], w.shape[2])).transpose(1, 2)


def by_child(x: Tensor) -> Tensor:
    """Return ``(B, T, J, P)`` as ``(P * T, J, B)``."""
    return x.permute(0, 3, 1, 2).flatten(1, 2).permute(1, 2, 0)


def _compare(groups: Tensor, w: Tensor, c: Tensor) -> Tensor:
    rows = c.transpose(0, 1) if c.dim() == 3 else c.unsqueeze(1)
    return (rows @ w.flatten(2)).unflatten(2, w.shape[2:]).permute(1, 2, 0, 3) @ groups.mT


def _collect(groups: Tensor, w: Tensor, a: Tensor) -> Tensor:
    return ((a @ groups).permute(2, 0, 1, 3).flatten(2) @ w.flatten(2).mT).transpose(0, 1)


def similarity(x: Tensor, w: Tensor, c: Tensor) -> Tensor:
    return by_child(_compare(by_type(x, w).contiguous(), w, c))


def weighted_sum(x: Tensor, w: Tensor, a: Tensor) -> Tensor:
    return _collect(by_type(x, w).contiguous(), w, by_type(a.permute(2, 0, 1), w).mT)


def soft_step(x: Tensor, w: Tensor, c: Tensor, weights: Tensor | None, detach: bool) -> Tensor:
    """Return `Votes.soft_step`, with the softmax taken where the similarities lie."""
    groups = by_type(x, w).contiguous()
    couplings = _compare(groups, w, c).softmax(2)
    groups = groups if weights is None else groups * by_type(weights.unsqueeze(-1), w)
    return _collect(groups, w, couplings.detach() if detach else couplings)


def total_distances(x: Tensor, w: Tensor, c: Tensor, counts: Tensor) -> Tensor:
    """Return each sample's sum of ``counts`` ``(B, N)`` times the votes' squared distances, ``(B, J)``.

    About each type's mean child m, ``|W x - c|²`` is ``|W m - c|² + 2 (W m - c) . W (x - m) + |W (x - m)|²``.
    So only the means vote, and the terms do not cancel far from the origin.
    """
    groups, counts, matrices = by_type(x, w), by_type(counts.unsqueeze(-1), w), w.permute(2, 0, 1, 3)
    count = counts.sum(2, keepdim=True)
    means = ((counts * groups).sum(2, keepdim=True) / (count + (count == 0))).detach()
    offsets, grams = counts * (groups - means), (matrices.mT @ matrices).transpose(0, 1)
    scatter = (offsets.mT @ (groups - means)).flatten(1) @ grams.flatten(1).t()
    apart, drift = form_votes(means[:, :, 0], w) - c.unsqueeze(-3), form_votes(offsets.sum(2), w)
    return (apart * (count * apart + 2 * drift)).sum((1, 3)) + scatter


def untie(x: Tensor, w: Tensor, c: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return untied factors with the same distances from 0: each sample's type is a child, at P samples."""
    groups, matrices = by_type(x, w), w.permute(2, 0, 1, 3).expand(x.shape[0], -1, -1, -1, -1)
    if c is not None:  # W x - c is [W, -c] times [x, 1]
        groups = torch.nn.functional.pad(groups, (0, 1), value=1.0)
        matrices = torch.cat([matrices, -c[:, None, :, :, None].expand(*matrices.shape[:4], 1)], 4)
    return groups.flatten(0, 1).transpose(0, 1), matrices.flatten(0, 1).permute(1, 2, 0, 3)
