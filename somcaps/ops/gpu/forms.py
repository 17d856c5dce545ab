"""The Triton form of each operation, forward and backward. `somcaps.ops.reference` says what they compute."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

from somcaps.ops.gpu import plans
from somcaps.ops.gpu.launching import Launch, dense, on_device_of, padded
from somcaps.ops.gpu.plans import Plan, plan

Grads = Sequence[Any]
Needs = Sequence[bool]
#: Couplings, the gradients of what they won, the gradients of their logits, and their parents: all stacks.
Pairs = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def _forward(form: Callable[..., Any]) -> Callable[..., Any]:
    """Have a form run on its tensors' device, with each of them `dense`."""

    @wraps(form)
    def run(*arguments: Any) -> Any:
        with on_device_of(arguments[0]):
            return form(*map(dense, arguments))

    return run


def _backward(form: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(form)
    def run(grads: Grads, needs: Needs, kept: Sequence[Tensor], *arguments: Any) -> Any:
        with on_device_of(arguments[0]):
            return form([dense(grad) for grad in grads], needs, kept, *map(dense, arguments))

    return run


def _parts(launch: Launch, like: Tensor, *shape: int) -> Tensor:
    """Return room for a result, or for each of its parts."""
    return like.new_empty(shape if launch.grid[1] == 1 else (launch.grid[1], *shape))


def _summed(launch: Launch, shape: Sequence[int], like: Tensor, *arguments: Any) -> Tensor:
    """Launch a kernel that writes the parts of a result to its last tensor, and return their sum."""
    launch(*arguments, parts := _parts(launch, like, *shape))
    return parts if launch.grid[1] == 1 else parts.sum(0)


def _similarity(p: Plan, x: Tensor, w: Tensor, c: Tensor) -> Tensor:
    out = w.new_empty(p.I, p.J, p.B)
    p.launch("similarity", False)(x, w, c, None, out, 0, 0)
    return out


def _gather(p: Plan, x: Tensor, w: Tensor, a: Tensor) -> Tensor:
    return _summed(p.launch("gather"), (p.B, p.J, p.D), w, x, w, a, 0)


def _factors(p: Plan, needs: Needs, x: Tensor, w: Tensor, pairs: Pairs, steps: int, first: int) -> list[Any]:
    """Return the gradients of the children and the matrices, over all the pairs."""
    by_x = by_w = None
    if needs[0]:
        by_x = _summed(p.launch("scatter", steps, first), x.shape, w, w, *pairs).to(x.dtype)
    if needs[1]:
        launch = p.launch("outer", steps, first)
        by_w = _summed(launch, (p.J, p.D, launch.fixed["period"] or p.I, p.K), w, x, *pairs)
        by_w = by_w if p.T == p.I else by_w.unflatten(2, (-1, p.T)).sum(2)
    return [by_x, by_w]


@_forward
def similarity(x: Tensor, w: Tensor, c: Tensor) -> tuple[Tensor]:
    return (_similarity(plan(x, w), x, w, c),)


@_backward
def similarity_backward(grads: Grads, needs: Needs, kept: Any, x: Tensor, w: Tensor, c: Tensor) -> list[Any]:
    p, pairs = plan(x, w), (grads[0], c, None, None)
    return [*_factors(p, needs, x, w, pairs, 1, 1), _gather(p, x, w, grads[0]) if needs[2] else None]


@_forward
def weighted_sum(x: Tensor, w: Tensor, a: Tensor) -> tuple[Tensor]:
    return (_gather(plan(x, w), x, w, a),)


@_backward
def weighted_sum_backward(grads: Grads, needs: Needs, _: Any, x: Tensor, w: Tensor, a: Tensor) -> list[Any]:
    p, pairs = plan(x, w), (a, grads[0], None, None)
    return [*_factors(p, needs, x, w, pairs, 1, 1), _similarity(p, x, w, grads[0]) if needs[2] else None]


def iterate_kept(x: Tensor, w: Tensor, *others: Any) -> list[tuple[int, ...]]:
    (batch, count, _), (parents, dim, _, _), rule = x.shape, w.shape, others[-1]
    return [(2, rule.steps, batch, parents, dim), (1 if rule.detach else rule.steps, count, parents, batch)]


@_forward
def iterate(x: Tensor, w: Tensor, start: Tensor | None, *others: Any) -> list[Tensor]:
    _, _, numbers, _, rule = others
    p, steps, tuning = plan(x, w), rule.steps, (float(rule.rate), float(rule.sharpness))
    compare, gather = p.launch("similarity", True), p.launch("gather")
    move = p.launch("rows", "move", rule.norm, rule.accumulate)
    trail, couplings = map(w.new_empty, iterate_kept(x, w, rule))
    parts = _parts(gather, w, p.B, p.J, p.D)
    capsules, lengths = w.new_empty(p.B, p.J, p.D), w.new_empty(p.B, p.J)
    sizes = gather.grid[1], p.B * p.J, 1 if start is None else start.numel() // p.D
    for step in range(steps):
        to = 0 if rule.detach else step
        if step == 0 and start is None:
            couplings[0].fill_(1 if rule.summed else 1 / p.J)
        else:
            move(parts, start, numbers, trail, *tuning, step - 1, steps, *sizes)
            compare(x, w, trail, None, couplings, step, to)
        gather(x, w, couplings, to, parts)
    p.launch("rows", "finish", rule.capsule_norm)(parts, trail, capsules, lengths, 2 * steps - 1, *sizes[:2])
    return [capsules, lengths, trail, couplings]


@_backward
def iterate_backward(grads: Grads, needs: Needs, kept: Any, x: Tensor, w: Tensor, *others: Any) -> list[Any]:
    (start, _, _, numbers, _, rule), (trail, couplings), p = others, kept, plan(x, w)
    steps, rows = 1 if rule.detach else rule.steps, p.B * p.J
    # From this step on, gradients pass through the softmax.
    first = 1 if rule.detach or start is None else 0
    by_won, finish = w.new_empty(steps, p.B, p.J, p.D), p.launch("rows", "finish_back", rule.capsule_norm)
    finish(trail, *grads, by_won, 2 * rule.steps - 1, steps - 1, rows)
    by_logits = w.new_empty(steps - first, p.I, p.J, p.B) if steps > first else None
    compare, gather = p.launch("similarity", True), p.launch("gather")
    parts, later = _parts(gather, w, p.B, p.J, p.D), torch.empty_like(by_won) if rule.accumulate else None
    for step in reversed(range(first, steps)):
        compare(x, w, by_won, couplings, by_logits, step, step - first)
        if step > 0:
            gather(x, w, by_logits, step - first, parts)
            tuning = float(rule.rate), float(rule.sharpness), step - 1, steps, gather.grid[1], rows
            p.launch("rows", "move_back", rule.norm)(parts, numbers, trail, later, by_won, *tuning)
    pairs = couplings, by_won, by_logits, None if by_logits is None else trail
    return [*_factors(p, needs, x, w, pairs, steps, first), None, None, None, None]


@_forward
def compete(x: Tensor, w: Tensor, c: Tensor, thetas: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    weights, shared, _, winners, use_similarity, _ = others
    launch = plan(x, w).launch("compete", len(c), shared, len(thetas), winners, use_similarity)
    launch(x, w, c, thetas, weights, out := w.new_empty(math.prod(launch.grid), c.numel() + 3 * len(c)))
    won, tallies = out.sum(0).split([c.numel(), 3 * len(c)])
    return won.view(c.shape), tallies.view(3, -1)


@lru_cache(256)
def _rows(kernel: str, count: int, dim: int, norm: str, device: torch.device, dtype: torch.dtype) -> Launch:
    return plans.rows(kernel, count, dim, 1024, NORM=None if norm == "length" else norm)


@_forward
def resize(x: Tensor, norm: str) -> tuple[Tensor]:
    count, out = x.numel() // x.shape[-1], x.new_empty(x.shape[:-1] if norm == "length" else x.shape)
    outputs = (None, out) if norm == "length" else (out, None)
    _rows("finish", count, x.shape[-1], norm, x.device, x.dtype)(x, None, *outputs, 0, 1, count)
    return (out,)


@_backward
def resize_backward(grads: Grads, needs: Needs, kept: Any, x: Tensor, norm: str) -> list[Tensor]:
    count, given = x.numel() // x.shape[-1], (None, grads[0]) if norm == "length" else (grads[0], None)
    launch = _rows("finish_back", count, x.shape[-1], norm, x.device, x.dtype)
    launch(x, *given, out := torch.empty_like(x), 0, 0, count)
    return [out]


@lru_cache(256)
def _update(shape: torch.Size, device: torch.device, signed: bool, *options: Any) -> Launch:
    named = dict(zip(("RADICAL", "USE_SIMILARITY", "USE_WIN_RATIO", "NORM"), options, strict=True))
    sizes = {"J": shape[0], "D": shape[1], "JT": padded(shape[0]), "DT": padded(shape[1])}
    return Launch("maps:update", (1, 1), SIGNED=signed, **sizes, **named)


def step_once(start: Tensor, won: Tensor, tallies: Tensor, *others: Any) -> tuple[Tensor]:
    count, sizes, *state, limits, signed, update = others
    launch = _update(start.shape, start.device, signed, *update[2:])
    with on_device_of(start):
        given = dense(start), won.contiguous(), tallies.contiguous(), dense(count), dense(sizes)
        launch(*given, *state, out := torch.empty_like(given[0]), float(update.lr), *limits, sizes.numel())
    torch.autograd.graph.increment_version(state)
    return (out,)
