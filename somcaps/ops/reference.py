"""What each operation on children ``(B, I, Di)`` and matrices ``(K, D, T, Di)`` means, in plain PyTorch.

Child i takes the matrices ``i % T``. These functions materialise the votes. Every faster form is tested
against them, and they supply its higher derivatives.
"""

import torch
from torch import Tensor

from somcaps.ops import norms
from somcaps.ops.rule import SoftRule
from somcaps.ops.winners import neighbourhood, rank_masks, shares


def form_votes(children: Tensor, weight: Tensor, shared: bool = False) -> Tensor:
    """Return the votes ``(B, I, K, D)`` or, if every parent sees them all, ``(B, I * K, 1, D)``."""
    (batch, count, _), (columns, dim, types, _) = children.shape, weight.shape
    by_type = children.unflatten(1, (count // types, types)).flatten(0, 1).transpose(0, 1)
    votes = torch.bmm(by_type, weight.flatten(0, 1).permute(1, 2, 0))
    votes = votes.transpose(0, 1).reshape(batch, count, columns, dim)
    return votes.flatten(1, 2).unsqueeze(2) if shared else votes


def similarity(children: Tensor, weight: Tensor, parents: Tensor) -> Tensor:
    """Return each vote's inner product with its parent in ``(B, J, D)``, as ``(I, J, B)``."""
    return (form_votes(children, weight) * parents.unsqueeze(1)).sum(-1).permute(1, 2, 0)


def weighted_sum(children: Tensor, weight: Tensor, couplings: Tensor) -> Tensor:
    """Return each sample's sum of its votes times ``couplings`` ``(I, J, B)``, as ``(B, J, D)``."""
    return (form_votes(children, weight) * couplings.permute(2, 0, 1).unsqueeze(-1)).sum(1)


def distances(children: Tensor, weight: Tensor, parents: Tensor | None) -> Tensor:
    """Return each vote's squared distance from its parent in ``(B, J, D)``, or from 0, as ``(I, J, B)``."""
    votes = form_votes(children, weight)
    return (votes if parents is None else votes - parents.unsqueeze(1)).square().sum(-1).permute(1, 2, 0)


def iterate(
    children: Tensor,
    weight: Tensor,
    start: Tensor | None,
    weights: Tensor | None,
    bias: Tensor | None,
    numbers: Tensor | None,
    vote_norm: str | None,
    rule: SoftRule,
) -> tuple[Tensor, Tensor]:
    """Run a whole `SoftRule`. By distance it takes one step, which has a ``start``.

    Args:
        children: Shape ``(B, I, Di)``.
        weight: Shape ``(J, D, T, Di)``.
        start: Shape ``(B, J, D)`` or ``(J, D)``.
        weights: How often each child counts, ``(B, I)``.
        bias: A constant ``(B, J)``: -inf for an absent parent, and otherwise 0.
        numbers: The rate and the sharpness, in place of the rule's, so that a compiled graph can vary them.
        vote_norm: A norm of the votes. It cannot go with ``cosine``.
        rule: The other options.

    Returns:
        The capsules ``(B, J, D)``, and their lengths ``(B, J)`` or, by distance, the sums of the couplings.
    """

    def normed(x: Tensor, norm: str | None) -> Tensor:
        return x if norm is None else norms.normalize(x, norm)

    rate, sharpness = (rule.rate, rule.sharpness) if numbers is None else numbers.detach()
    votes = normed(form_votes(children, weight), vote_norm)
    compared = normed(votes, "unit" if rule.cosine else None)
    parents = origin = votes.new_zeros(weight.shape[:2]) if start is None else normed(start, rule.norm)
    for step in range(rule.steps):
        own = parents.unsqueeze(-3)
        logits = ((compared - own).square() / -2 if rule.metric == "euclidean" else compared * own).sum(-1)
        couplings = shares(sharpness * logits, bias)
        if step == 0 and start is None and rule.summed:
            couplings = torch.ones_like(couplings)
        couplings = couplings.detach() if rule.detach else couplings
        couplings = couplings if weights is None else couplings * weights.unsqueeze(-1)
        won = (couplings.unsqueeze(-1) * votes).sum(1)
        moved = normed(origin + rate * won, rule.norm)
        parents = parents + moved if rule.accumulate else moved
    capsules = normed(won, rule.capsule_norm)
    return capsules, couplings.sum(1) if rule.metric == "euclidean" else norms.length(capsules)


def compete(
    children: Tensor,
    weight: Tensor,
    parents: Tensor,
    thetas: Tensor,
    weights: Tensor | None,
    shared: bool,
    norm: str | None,
    winners: str,
    use_similarity: bool,
    euclidean: bool,
) -> tuple[Tensor, Tensor]:
    """Let one map ``(J, D)`` compete for the votes of the whole batch; `SOMRouting` describes the options.

    Returns:
        Each parent's weighted sum of votes ``(J, D)``, and three tallies ``(3, J)``: the sum of those
        weights, its wins at any rank, and its wins at the first. None of them passes gradients.
    """
    votes = form_votes(children, weight, shared).detach()
    votes = votes if norm is None else norms.normalize(votes, norm)
    parents = parents.detach()
    similarity = ((votes - parents).square() / -2 if euclidean else votes * parents).sum(-1)
    masks = rank_masks(similarity, len(thetas), winners)
    if weights is not None:
        each = weights.detach().repeat_interleave(len(weight) if shared else 1, 1)
        masks = [mask * each.unsqueeze(-1) for mask in masks]
    wins = torch.stack(masks).sum(0)
    pull = wins * similarity if use_similarity else neighbourhood(masks, thetas)
    return (pull.unsqueeze(-1) * votes).sum((0, 1)), torch.stack([pull, wins, masks[0]]).sum((1, 2))
