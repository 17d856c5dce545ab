"""The products of `somcaps.ops.reference` in PyTorch, without the votes, a block of children at a time.

A block stays in the cache, and the backward pass computes it again, so no intermediate is held whole. Inside,
the batch is last: children x ``(I, Di, B)``, parents c ``(J, D, B)`` and couplings a ``(I, J, B)``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from somcaps.ops.dispatch import cut

Grads = Sequence[Any]
Needs = Sequence[bool]


def lay_out(children: Tensor) -> Tensor:
    """Return ``children`` ``(B, I, Di)`` with the batch last in memory, as the products below want them."""
    # Two copies that move whole rows are several times faster than one that strides across the batch.
    return children.transpose(0, 1).contiguous().mT.contiguous().permute(2, 0, 1)


def _last(x: Tensor) -> Tensor:
    return x.permute(1, 2, 0).contiguous()


def _first(x: Tensor | None) -> Any:
    return None if x is None else x.permute(2, 0, 1)


def _blanks(needs: Needs, *tensors: Any) -> list[Any]:
    return [x.new_empty(x.shape) if needed else None for x, needed in zip(tensors, needs, strict=True)]


def _derivatives(x: Tensor, w: Tensor, c: Any, a: Any, needs: Needs) -> list[Any]:
    """Return the derivatives of the sum of ``a * (W x . c)`` by x, W, c and a, where they are needed.

    That by a is the similarity, and that by c the weighted sum. With a gradient for a or c, the rest follow.
    """
    x, c, a = _last(x), None if c is None else _last(c), None if a is None else a.contiguous()
    by_x, by_w = _blanks(needs[:2], x, w)
    by_c = x.new_zeros(*w.shape[:2], x.shape[2]) if needs[2] else None
    by_a = x.new_empty(len(x), len(w), x.shape[2]) if needs[3] else None
    parts = cut(len(x), len(w) * x[0].numel(), x.device)
    scratch = x.new_empty(1 + (needs[0] and needs[3]), len(w) * x[parts[0]].numel())
    for part in parts:
        children, matrices = x[part], w[:, :, part].flatten(2)
        spaces = scratch[:, : len(w) * children.numel()].unflatten(1, (len(w), *children.shape))
        wide, shares = spaces[0], 0 if a is None else a[part].transpose(0, 1).unsqueeze(2)
        if by_a is not None or by_x is not None:
            torch.bmm(matrices.mT, c, out=wide.flatten(1, 2))  # the parents as each child sees them
        if by_a is not None:
            by_a[part] = torch.mul(wide, children, out=spaces[-1]).sum(2).transpose(0, 1)
        if by_x is not None:
            torch.sum(wide.mul_(shares), 0, out=by_x[part])
        if by_w is not None or by_c is not None:
            torch.mul(children, shares, out=wide)  # the children as each parent weighs them
        if by_w is not None:
            by_w[:, :, part] = torch.bmm(c, wide.flatten(1, 2).mT).unflatten(2, children.shape[:2])
        if by_c is not None:
            by_c.baddbmm_(matrices, wide.flatten(1, 2))
    return [_first(by_x), by_w, _first(by_c), by_a]


def whole_similarity(x: Tensor, w: Tensor, c: Tensor) -> Tensor:
    pulled = torch.bmm(w.flatten(2).mT, _last(c)).unflatten(1, w.shape[2:])
    return (pulled * _last(x)).sum(2).transpose(0, 1)


def similarity(x: Tensor, w: Tensor, c: Tensor) -> list[Tensor]:
    return _derivatives(x, w, c, None, (False, False, False, True))[3:]


def similarity_backward(grads: Grads, needs: Needs, kept: Any, x: Tensor, w: Tensor, c: Tensor) -> list[Any]:
    return _derivatives(x, w, c, grads[0], (*needs, False))[:3]


def whole_weighted_sum(x: Tensor, w: Tensor, a: Tensor) -> Tensor:
    spread = a.transpose(0, 1).contiguous().unsqueeze(2) * _last(x)
    return _first(torch.bmm(w.flatten(2), spread.flatten(1, 2)))


def weighted_sum(x: Tensor, w: Tensor, a: Tensor) -> tuple[Tensor]:
    return (_derivatives(x, w, None, a, (False, False, True, False))[2].detach(),)


def weighted_sum_backward(grads: Grads, needs: Needs, _: Any, x: Tensor, w: Tensor, a: Tensor) -> list[Any]:
    by_x, by_w, _, by_a = _derivatives(x, w, grads[0], a, (*needs[:2], False, needs[2]))
    return [by_x, by_w, by_a]


# Distances come from stored votes. The quadratic form x' (W' W) x is cheaper, but squares the rounding
# error of a vote that nearly cancels, as many do once a matrix is close to a low rank.


def _offsets(x: Tensor, matrices: Tensor, c: Tensor | None) -> Tensor:
    votes = torch.bmm(matrices.flatten(1, 2), x).unflatten(1, matrices.shape[1:3])
    return votes if c is None else votes - c


def _by_child(x: Tensor, w: Tensor, c: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    return x.permute(1, 2, 0), w.permute(2, 0, 1, 3).contiguous(), None if c is None else _last(c)


def _vote_blocks(x: Tensor, matrices: Tensor) -> list[slice]:
    return cut(len(x), matrices.shape[1] * matrices.shape[2] * x.shape[2], x.device)


def whole_distances(x: Tensor, w: Tensor, c: Tensor | None) -> Tensor:
    return _offsets(*_by_child(x, w, c)).square().sum(2)


def distances(x: Tensor, w: Tensor, c: Tensor | None) -> tuple[Tensor]:
    x, matrices, c = _by_child(x, w, c)
    out = x.new_empty(*matrices.shape[:2], x.shape[2])
    for part in _vote_blocks(x, matrices):
        torch.sum(_offsets(x[part], matrices[part], c).square_(), 2, out=out[part])
    return (out,)


def distances_backward(grads: Grads, needs: Needs, kept: Any, x: Tensor, w: Tensor, c: Any) -> list[Any]:
    x, matrices, c = _by_child(x, w, c)
    by_x, by_matrices = _blanks(needs[:2], x, matrices)
    by_c = torch.zeros_like(c) if needs[2] else None
    for part in _vote_blocks(x, matrices):
        by_votes = _offsets(x[part], matrices[part], c).mul_(2 * grads[0][part].unsqueeze(2))
        if by_x is not None:
            torch.bmm(matrices[part].flatten(1, 2).mT, by_votes.flatten(1, 2), out=by_x[part])
        if by_matrices is not None:
            torch.bmm(by_votes.flatten(1, 2), x[part].mT, out=by_matrices[part].flatten(1, 2))
        if by_c is not None:
            by_c -= by_votes.sum(0)
    return [_first(by_x), None if by_matrices is None else by_matrices.permute(1, 2, 0, 3), _first(by_c)]
