"""How the nodes of a map compete for votes, in PyTorch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from somcaps.ops.winners import Contest, neighbourhood, rank_masks
from somcaps.votes.base import Votes, compared, counted


def ranking(
    votes: Votes, parents: Tensor, contest: Contest, sharpness: float = 1.0
) -> tuple[Tensor, list[Tensor]]:
    """Return each vote's pull on each parent, and each rank's mask, all ``(B, N, J)``."""
    logits = similarity = compared(votes, parents, contest.metric, sharpness)
    if votes.parent_mask is not None:
        # A sample with no parent lets all compete, or its softmax would be NaN, and drops what they win.
        competing = votes.parent_mask | ~votes.parent_mask.any(1, keepdim=True)
        logits = similarity + competing.to(votes.dtype).log().unsqueeze(1)
    masks = [votes.drop_absent(mask) for mask in rank_masks(logits, len(contest.thetas), contest.winners)]
    if contest.use_similarity:
        return sum(masks[1:], masks[0]) * similarity, masks
    return neighbourhood(masks, contest.thetas), masks


def compete(parts: Iterable[Votes], parents: Tensor, contest: Contest) -> tuple[Tensor, Tensor]:
    """Return `Votes.compete`, added up over groups of detached votes, each of which stays in the cache."""
    totals = None
    for part in parts:
        pull, masks = ranking(part, parents, contest)
        wins = [counted(part, mask).sum((0, 1)) for mask in masks]
        mass = wins[0] if pull is masks[0] else counted(part, pull).sum((0, 1))
        alike = pull is masks[0] and len(masks) == 1
        tallies = mass.expand(3, -1) if alike else torch.stack([mass, sum(wins[1:], wins[0]), wins[0]])
        won = part.pooled_sum(pull)
        totals = (won, tallies) if totals is None else (totals[0] + won, totals[1] + tallies)
    return totals or (torch.zeros_like(parents), parents.new_zeros(3, parents.shape[0]))
