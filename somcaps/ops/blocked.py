"""The products of `somcaps.ops.reference` in PyTorch, without the votes, a block of children at a time.

A block stays in the cache, and the backward pass computes it again, so no intermediate is held whole. Inside,
the batch is last: children x ``(I, Di, B)``, parents c ``(J, D, B)`` and couplings a ``(I, J, B)``.
"""

from collections.abc import Iterator, Sequence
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


class _Block:
    """Some of the children, their matrices, and two tensors ``(J, children, Di, B)`` to work in."""

    def __init__(self, part: slice, x: Tensor, w: Tensor, scratch: Tensor) -> None:
        self.part, self.x, self.w = part, x[part], w[:, :, part].flatten(2)
        spaces = scratch[:, : len(w) * self.x.numel()].unflatten(1, (len(w), *self.x.shape))
        self._wide, self._spare = spaces[0], spaces[-1]

    def pull(self, c: Tensor) -> Tensor:
        """Return the parents as each child sees them, W' c."""
        torch.bmm(self.w.mT, c, out=self._wide.flatten(1, 2))
        return self._wide

    def compare(self, pulled: Tensor, out: Tensor) -> None:
        """Write the products of the children with what `pull` gave."""
        out[self.part] = torch.mul(pulled, self.x, out=self._spare).sum(2).transpose(0, 1)

    def collect(self, pulled: Tensor, a: Tensor, out: Tensor) -> None:
        """Write the weighted sum over parents of what `pull` gave, using that up."""
        torch.sum(pulled.mul_(a[self.part].transpose(0, 1).unsqueeze(2)), 0, out=out[self.part])

    def spread(self, a: Tensor) -> Tensor:
        """Return the children as each parent weighs them, ``(J, children * Di, B)``."""
        return torch.mul(a[self.part].transpose(0, 1).unsqueeze(2), self.x, out=self._wide).flatten(1, 2)

    def outer(self, c: Tensor, spread: Tensor, out: Tensor) -> None:
        """Write the gradient of the matrices, from what `spread` gave."""
        out[:, :, self.part] = torch.bmm(c, spread.mT).unflatten(2, self.x.shape[:2])


def _blocks(x: Tensor, w: Tensor, spaces: int = 1) -> Iterator[_Block]:
    parts = cut(len(x), len(w) * x[0].numel(), x.device)
    scratch = x.new_empty(spaces, len(w) * x[parts[0]].numel())
    return (_Block(part, x, w, scratch) for part in parts)


def _blanks(needs: Needs, *tensors: Any) -> list[Any]:
    return [x.new_empty(x.shape) if needed else None for x, needed in zip(tensors, needs, strict=True)]


def whole_similarity(x: Tensor, w: Tensor, c: Tensor) -> Tensor:
    pulled = torch.bmm(w.flatten(2).mT, _last(c)).unflatten(1, w.shape[2:])
    return (pulled * _last(x)).sum(2).transpose(0, 1)


def similarity(x: Tensor, w: Tensor, c: Tensor) -> tuple[Tensor]:
    x, c = _last(x), _last(c)
    out = x.new_empty(len(x), len(w), x.shape[2])
    for block in _blocks(x, w):
        block.compare(block.pull(c), out)
    return (out,)


def similarity_backward(grads: Grads, needs: Needs, kept: Any, x: Tensor, w: Tensor, c: Tensor) -> list[Any]:
    grad, x, c = grads[0].contiguous(), _last(x), _last(c)
    by_x, by_w, by_c = _blanks(needs, x, w, c)
    for index, block in enumerate(_blocks(x, w)):
        if by_x is not None:
            block.collect(block.pull(c), grad, by_x)
        if by_w is not None or by_c is not None:
            spread = block.spread(grad)
            if by_w is not None:
                block.outer(c, spread, by_w)
            if by_c is not None:
                by_c.baddbmm_(block.w, spread, beta=min(index, 1))
    return [_first(by_x), by_w, _first(by_c)]


def whole_weighted_sum(x: Tensor, w: Tensor, a: Tensor) -> Tensor:
    spread = a.transpose(0, 1).contiguous().unsqueeze(2) * _last(x)
    return _first(torch.bmm(w.flatten(2), spread.flatten(1, 2)))


def weighted_sum(x: Tensor, w: Tensor, a: Tensor) -> tuple[Tensor]:
    out, a = x.new_zeros(*w.shape[:2], len(x)), a.contiguous()
    for block in _blocks(_last(x), w):
        out.baddbmm_(block.w, block.spread(a))
    return (_first(out).detach(),)


def weighted_sum_backward(
    grads: Grads, needs: Needs, kept: Any, x: Tensor, w: Tensor, a: Tensor
) -> list[Any]:
    grad, x, a = _last(grads[0]), _last(x), a.contiguous()
    by_x, by_w, by_a = _blanks(needs, x, w, a)
    for block in _blocks(x, w, 2 if needs[0] and needs[2] else 1):
        if by_a is not None or by_x is not None:
            pulled = block.pull(grad)
            if by_a is not None:
                block.compare(pulled, by_a)
            if by_x is not None:
                block.collect(pulled, a, by_x)
        if by_w is not None:
            block.outer(grad, block.spread(a), by_w)
    return [_first(by_x), by_w, by_a]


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
