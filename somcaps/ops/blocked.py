"""Products whose intermediates are nearly as large as the votes, in PyTorch, a block of children at a time.

A block stays in the cache, and the backward pass computes it again, so the intermediates are never
held whole. Shapes have the batch last: children x ``(I, Di, B)``, matrices w ``(J, D, I, Di)``,
parents c ``(J, D, B)`` and weights a ``(I, J, B)``.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from somcaps._precision import no_autocast
from somcaps.ops import modes
from somcaps.ops.registration import Form, Operator

# Entries in a block's intermediate. On other devices a kernel launch costs more than a cache miss, and
# blocks are there only to bound the memory, at 256 MB.
CPU_BLOCK = 2**20
ACCELERATOR_BLOCK = 2**26

Grads = Sequence[Any]


def cut(num_children: int, entries: int, device: torch.device) -> list[slice]:
    """Return blocks of the children, each of which adds this many entries to an intermediate."""
    step = max(1, (CPU_BLOCK if device.type == "cpu" else ACCELERATOR_BLOCK) // max(1, entries))
    return [slice(start, start + step) for start in range(0, num_children, step)]


def _fits(x: Tensor, entries: int, *others: Tensor) -> bool:
    """Return whether to take an intermediate of this many entries whole, as plain tensor code."""
    # On an accelerator the compiler fuses the plain code, which leaves it nothing to gain from blocks.
    if modes.exporting() or (torch.compiler.is_compiling() and x.device.type != "cpu"):
        return True
    limit = CPU_BLOCK if x.device.type == "cpu" else ACCELERATOR_BLOCK
    return modes.needs_plain_code((x, *others)) is not None or entries <= limit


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
    x = x.contiguous()
    parts = cut(len(x), len(w) * x[0].numel(), x.device)
    scratch = x.new_empty(spaces, len(w) * x[parts[0]].numel())
    return (_Block(part, x, w, scratch) for part in parts)


def _blanks(needs: Sequence[bool], *tensors: Tensor) -> list[Any]:
    return [x.new_empty(x.shape) if needed else None for x, needed in zip(tensors, needs, strict=True)]


def _whole_similarity(x: Tensor, w: Tensor, c: Tensor) -> Tensor:
    pulled = torch.bmm(w.flatten(2).mT, c.contiguous()).unflatten(1, w.shape[2:])
    return (pulled * x).sum(2).transpose(0, 1)


def similarity_forward(x: Tensor, w: Tensor, c: Tensor) -> tuple[Tensor]:
    out, c = x.new_empty(len(x), len(w), x.shape[2]), c.contiguous()
    for block in _blocks(x, w):
        block.compare(block.pull(c), out)
    return (out,)


def similarity_backward(grads: Grads, needs: Sequence[bool], x: Tensor, w: Tensor, c: Tensor) -> list[Any]:
    grad, c = grads[0].contiguous(), c.contiguous()
    by_x, by_w, by_c = found = _blanks(needs, x, w, c)
    for index, block in enumerate(_blocks(x, w)):
        if by_x is not None:
            block.collect(block.pull(c), grad, by_x)
        if by_w is not None or by_c is not None:
            spread = block.spread(grad)
            if by_w is not None:
                block.outer(c, spread, by_w)
            if by_c is not None:
                by_c.baddbmm_(block.w, spread, beta=min(index, 1))
    return found


def _whole_weighted_sum(a: Tensor, x: Tensor, w: Tensor) -> Tensor:
    return torch.bmm(w.flatten(2), (a.transpose(0, 1).contiguous().unsqueeze(2) * x).flatten(1, 2))


def weighted_sum_forward(a: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor]:
    out, a = x.new_zeros(*w.shape[:2], x.shape[2]), a.contiguous()
    for block in _blocks(x, w):
        out.baddbmm_(block.w, block.spread(a))
    return (out,)


def weighted_sum_backward(grads: Grads, needs: Sequence[bool], a: Tensor, x: Tensor, w: Tensor) -> list[Any]:
    grad, a = grads[0].contiguous(), a.contiguous()
    by_a, by_x, by_w = found = _blanks(needs, a, x, w)
    for block in _blocks(x, w, 2 if needs[0] and needs[1] else 1):
        if by_a is not None or by_x is not None:
            pulled = block.pull(grad)
            if by_a is not None:
                block.compare(pulled, by_a)
            if by_x is not None:
                block.collect(pulled, a, by_x)
        if by_w is not None:
            block.outer(grad, block.spread(a), by_w)
    return found


# Lengths come from formed votes. The quadratic form x' (W' W) x is cheaper, but squares the rounding
# error of a vote that nearly cancels, as many do once a matrix is close to a low rank.


def _votes(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(matrices.flatten(1, 2), x).unflatten(1, matrices.shape[1:3])


def _vote_blocks(x: Tensor, matrices: Tensor) -> list[slice]:
    return cut(len(x), matrices.shape[1] * matrices.shape[2] * x.shape[2], x.device)


def _whole_squared_lengths(x: Tensor, matrices: Tensor) -> Tensor:
    return _votes(x, matrices).square().sum(2)


def squared_lengths_forward(x: Tensor, matrices: Tensor) -> tuple[Tensor]:
    out = x.new_empty(*matrices.shape[:2], x.shape[2])
    for part in _vote_blocks(x, matrices):
        torch.sum(_votes(x[part], matrices[part]).square_(), 2, out=out[part])
    return (out,)


def squared_lengths_backward(grads: Grads, needs: Sequence[bool], x: Tensor, matrices: Tensor) -> list[Any]:
    by_x, by_matrices = found = _blanks(needs, x, matrices)
    for part in _vote_blocks(x, matrices):
        by_votes = _votes(x[part], matrices[part]).mul_(2 * grads[0][part].unsqueeze(2)).flatten(1, 2)
        if by_x is not None:
            torch.bmm(matrices[part].flatten(1, 2).mT, by_votes, out=by_x[part])
        if by_matrices is not None:
            torch.bmm(by_votes, x[part].mT, out=by_matrices[part].flatten(1, 2))
    return found


def _operator(name: str, signature: str, whole: Any, forward: Any, backward: Any) -> Operator:
    def exact(kernel: Any) -> Any:
        def run(*arguments: Any) -> Any:
            with no_autocast(arguments[-1].device):
                return kernel(*arguments)

        return run

    return Operator(name, signature, 1, whole, {"torch": Form(exact(forward), exact(backward))})


SIMILARITY = _operator(
    "similarity", "Tensor x, Tensor w, Tensor c", _whole_similarity, similarity_forward, similarity_backward
)
WEIGHTED_SUM = _operator(
    "weighted_sum",
    "Tensor a, Tensor x, Tensor w",
    _whole_weighted_sum,
    weighted_sum_forward,
    weighted_sum_backward,
)
SQUARED_LENGTHS = _operator(
    "squared_lengths",
    "Tensor x, Tensor matrices",
    _whole_squared_lengths,
    squared_lengths_forward,
    squared_lengths_backward,
)


def similarity(x: Tensor, w: Tensor, c: Tensor) -> Tensor:
    """Return each vote's inner product with its own sample's parent, ``(I, J, B)``."""
    if _fits(x, w.shape[0] * x.numel(), w, c):
        return _whole_similarity(x, w, c)
    return SIMILARITY("torch", x, w, c)


def weighted_sum(a: Tensor, x: Tensor, w: Tensor) -> Tensor:
    """Return each sample's weighted sum of its votes, ``(J, D, B)``."""
    if _fits(x, w.shape[0] * x.numel(), w, a):
        return _whole_weighted_sum(a, x, w)
    return WEIGHTED_SUM("torch", a, x, w)


def squared_lengths(x: Tensor, matrices: Tensor) -> Tensor:
    """Return each vote's squared length, ``(I, K, B)``, for ``matrices`` laid out as ``(I, K, D, Di)``."""
    if _fits(x, matrices.numel() // x.shape[1] * x.shape[2], matrices):
        return _whole_squared_lengths(x, matrices)
    return SQUARED_LENGTHS("torch", x, matrices)
