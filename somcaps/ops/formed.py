"""A whole `SoftRule` in few PyTorch operators, for accelerators: samples in blocks, with gradients by hand.

No sample affects another, so a block's votes are formed, routed and dropped. The backward pass forms them
again. Inside, a row is one sample's parent: votes are ``(rows, I, D)`` and couplings ``(rows, 1, I)``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from somcaps.ops import polar
from somcaps.ops.dispatch import cut
from somcaps.ops.pairs import joined
from somcaps.ops.polar import Polar
from somcaps.ops.rule import SoftRule
from somcaps.ops.winners import scaled


def _blocks(children: Tensor, weight: Tensor) -> list[slice]:
    return cut(len(children), weight.numel() // children.shape[2], children.device)


def _times(left: Tensor, right: Tensor, factor: float) -> Tensor:
    """Return ``factor * left @ right`` by one operator."""
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=factor)


def _votes(children: Tensor, matrices: Tensor, dim: int) -> Tensor:
    return torch.bmm(children.transpose(0, 1), matrices).view(len(matrices), -1, dim).transpose(0, 1)


def iterate(children: Tensor, weight: Tensor, start: Tensor | None, *others: Any) -> list[Tensor]:
    rule: SoftRule = others[-1]
    matrices, (count, dim) = weight.flatten(0, 1).permute(1, 2, 0).contiguous(), weight.shape[:2]
    if start is not None:
        start = start.expand(len(children), count, dim)
        start = start if rule.norm is None else polar.join(polar.split(start), rule.norm)
    sums, kept = [], []
    for block in _blocks(children, weight):
        votes = _votes(children[block], matrices, dim)
        parents = origin = None if start is None else start[block].reshape(-1, 1, dim)
        for step in range(rule.steps):
            if parents is None:
                couplings = votes.new_full((len(votes), 1, len(matrices)), 1 if rule.summed else 1 / count)
                kept += [couplings, couplings]
            else:
                logits = _times(parents, votes.mT, rule.sharpness).view(-1, count, len(matrices))
                couplings = logits.softmax(1).flatten(0, 1)[:, None]
                kept += [couplings, parents]
            won = couplings.bmm(votes)
            if step + 1 < rule.steps:
                moved = scaled(won, rule.rate) if origin is None else torch.add(origin, won, alpha=rule.rate)
                vectors = Polar(moved, moved) if rule.norm is None else polar.split(moved)
                moved = moved if rule.norm is None else polar.join(vectors, rule.norm)
                parents = parents + moved if rule.accumulate and parents is not None else moved
                kept += vectors
        sums.append(won.view(-1, count, dim))
    won = joined(sums).detach()  # no view, so that the caller may change it
    vectors = polar.split(won)
    lengths = polar.curve(vectors, rule.capsule_norm)
    if rule.capsule_norm is None:
        return [won, lengths.squeeze(-1).detach(), matrices, vectors.direction, vectors.direction, *kept]
    return [vectors.direction * lengths, lengths.squeeze(-1).detach(), matrices, *vectors, *kept]


def iterate_backward(grads: Sequence[Any], needs: Sequence[bool], kept: Any, *arguments: Any) -> list[Any]:
    children, weight, start, *_, rule = arguments
    (matrices, *kept), (count, dim) = kept, weight.shape[:2]
    by_size = None if grads[1] is None else grads[1].unsqueeze(-1)
    by_sums = polar.through(Polar(*kept[:2]), rule.capsule_norm, grads[0], by_size)
    by_children, by_matrices, each = [], None, 4 * rule.steps - 2
    for index, block in enumerate(_blocks(children, weight)):
        own, x = kept[2 + index * each :], children[block].transpose(0, 1)
        grad, later, factors, rows = by_sums[block].reshape(-1, 1, dim), None, [], []
        votes = None if rule.detach else _votes(children[block], matrices, dim)
        for step in reversed(range(rule.steps)):
            couplings, parents = own[4 * step : 4 * step + 2]
            factors.append(couplings), rows.append(grad)  # type: ignore[func-returns-value]
            if votes is None or (step == 0 and start is None):
                break
            shares = couplings.view(-1, count, len(matrices))
            by_shares = _times(grad, votes.mT, rule.sharpness).view_as(shares)
            by_logits = torch.ops.aten._softmax_backward_data(by_shares, shares, 1, shares.dtype)
            factors.append(by_logits.view_as(couplings)), rows.append(parents)  # type: ignore[func-returns-value]
            if step > 0:
                by_parents = factors[-1].bmm(votes)
                later = later + by_parents if rule.accumulate and later is not None else by_parents
                vectors = Polar(*own[4 * step - 2 : 4 * step])
                grad = scaled(polar.through(vectors, rule.norm, later), rule.rate)
        # The votes' gradient takes the place of the votes.
        by_votes = x.new_empty(len(x), len(grad), dim).transpose(0, 1) if votes is None else votes
        torch.bmm(torch.cat(factors, 1).mT, torch.cat(rows, 1), out=by_votes)
        by_votes = by_votes.transpose(0, 1).view(len(x), -1, count * dim)
        if needs[0]:
            by_children.append(torch.bmm(by_votes, matrices.mT).transpose(0, 1))
        if needs[1]:
            by_matrices = x.mT.bmm(by_votes) if by_matrices is None else by_matrices.baddbmm_(x.mT, by_votes)
    by_weight = None if by_matrices is None else by_matrices.permute(2, 0, 1).unflatten(0, (count, dim))
    return [joined(by_children) if needs[0] else None, by_weight, None, None, None, None]
