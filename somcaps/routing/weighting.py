"""Check a call's ``weights`` and ``parent_mask``, and attach them to its votes."""

import torch
from torch import Tensor

from somcaps._checks import check_shape
from somcaps.ops.modes import free_to_read
from somcaps.ops.update import divisor
from somcaps.votes.base import Votes, zero_absent


def spare_weightless(x: Tensor, weights: Tensor) -> Tensor:
    """Zero the entries of ``x`` ``(B, N, ...)`` that are not finite and have the weight 0.

    The finite ones stay, since they give that weight its gradient.
    """
    counted = (weights != 0)[(..., *[None] * (x.dim() - weights.dim()))]
    return torch.where(counted | (x.detach().abs() < torch.inf), x, 0.0)


def _checked_weights(weights: Tensor, votes: Votes) -> Tensor:
    if check_shape("weights", weights, votes.shape[:2]).is_complex():
        raise TypeError(f"weights must be a real tensor, got {weights.dtype}")
    weights = zero_absent(weights.to(votes.dtype), votes.mask)
    negative = weights < 0
    if not free_to_read(weights):
        return torch.where(negative, torch.nan, weights)
    if negative.any():
        hint = "a router of poses takes the scores of the layer before it, unless it is given weights"
        raise ValueError(f"weights must be at least 0, got {weights.detach()[negative].min():g}; {hint}")
    return weights


def weigh(
    votes: Votes, weights: Tensor | None, parent_mask: Tensor | None, num_parents: int, total: float | None
) -> Votes:
    """Return the votes with these weights, scaled to add up to ``total`` if given, and these parents."""
    if votes.weights is not None or votes.parent_mask is not None:  # one router hands them to another
        if weights is not None or parent_mask is not None:
            raise ValueError("weights and parent_mask must be None beside a Votes that has its own")
        weights, parent_mask = votes.weights, votes.parent_mask
    elif weights is not None:
        weights = _checked_weights(weights, votes)
    if parent_mask is not None:
        check_shape("parent_mask", parent_mask, (votes.shape[0], num_parents))
        if parent_mask.dtype != torch.bool:
            raise TypeError(f"parent_mask must be a bool tensor (True = present), got {parent_mask.dtype}")
    if total is not None:
        weights = votes.counts() if weights is None else weights
        weights = weights / divisor(weights.sum(1, keepdim=True)) * total
    return votes.weighted(weights, parent_mask)
