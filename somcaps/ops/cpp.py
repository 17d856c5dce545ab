"""The C++ form of each operation, forward and backward. `somcaps.ops.reference` says what they compute."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from somcaps.ops import dispatch, library
from somcaps.ops.library import Array, Call
from somcaps.ops.rule import SoftRule, State, Update

# The enums of csrc/call.h.
_NORMS = {None: 0, "squash": 1, "tanh": 2, "unit": 3, "length": 4}
_WINNERS = {"hard": 0, "softmax": 1, "tanh": 2}

Arguments = tuple[dict[str, Array], dict[str, float]]


def _run(kernel: str, arrays: dict[str, Array], numbers: dict[str, float]) -> Call:
    if library.current is None:
        raise RuntimeError(library.missing)
    return library.current.run(kernel, arrays, **numbers)


def _factors(children: Tensor, weight: Tensor, weights: Tensor | None, norm: str | None) -> Arguments:
    """Return the arrays and the numbers that every kernel on votes takes."""
    (batch, count, child_dim), (columns, dim, _, _) = children.shape, weight.shape
    arrays: dict[str, Array] = {
        "x": (children, (batch, count, child_dim)),
        "w": (weight, (columns, dim, count, child_dim)),
        "weights": (weights, (batch, count)),
    }
    sizes = {"batch": batch, "children": count, "child_dim": child_dim, "columns": columns, "dim": dim}
    return arrays, {**sizes, "norm": _NORMS[norm]}


def _rule(
    children: Tensor,
    weight: Tensor,
    start: Tensor | None,
    weights: Tensor | None,
    bias: Tensor | None,
    tuned: Tensor | None,
    vote_norm: str | None,
    rule: SoftRule,
) -> Arguments:
    """Return the arrays and the numbers of both passes."""
    arrays, numbers = _factors(children, weight, weights, "unit" if rule.cosine else vote_norm)
    shape = children.shape[0], weight.shape[0], weight.shape[1]
    own = start is not None and start.dim() == 3
    arrays.update(c=(start, shape if own else shape[1:]), bias=(bias, shape[:2]))
    rate, sharpness = (rule.rate, rule.sharpness) if tuned is None else tuned.tolist()
    numbers.update(parents=shape[1], own_parents=own, steps=rule.steps, rate=rate, sharpness=sharpness)
    numbers.update(move_norm=_NORMS[rule.norm], capsule_norm=_NORMS[rule.capsule_norm])
    numbers.update(accumulate=rule.accumulate, summed=rule.summed, cosine=rule.cosine, detach=rule.detach)
    numbers["euclidean"] = rule.metric == "euclidean"
    return arrays, numbers


def iterate_kept(children: Tensor, weight: Tensor, *others: Any) -> list[tuple[int, ...]]:
    """Return the shapes of the trail and of what is held: few votes, with their couplings, or nothing."""
    (batch, count, child_dim), (parents, dim, _, _), steps = children.shape, weight.shape, others[-1].steps
    held = (dim + steps) * batch * parents * ((count + 15) // 16 * 16)
    holds = steps > 1 and (held <= dispatch.MOST_HELD or 2 * batch <= min(child_dim, 16))
    return [(2, steps, batch, parents, dim), (held if holds else 0,)]


def iterate(*arguments: Any) -> list[Tensor]:
    (arrays, numbers), (steps, size) = _rule(*arguments), iterate_kept(*arguments)
    shapes = {"out": steps[2:], "mass": steps[2:4], "trail": steps, "held": size}
    found = []
    for name, shape in shapes.items():
        found.append(library.empty(shape))
        arrays[name] = found[-1] if shape != (0,) else None, shape
    _run("rule_forward", arrays, numbers)
    return found


def iterate_backward(
    grads: Sequence[Tensor | None], needs: Sequence[bool], kept: Sequence[Tensor], *arguments: Any
) -> list[Tensor | None]:
    (arrays, numbers), (steps, size), (trail, held) = _rule(*arguments), iterate_kept(*arguments), kept
    usable = held.numel() > 0 and held.data_ptr() % 64 == 0  # a hook on saved tensors may have moved it
    arrays.update(trail=(trail, steps), held=(held if usable else None, size))
    arrays.update(grad_out=(grads[0], steps[2:]), grad_mass=(grads[1], steps[2:4]))
    found: list[Tensor | None] = []
    for name, needed in zip(("x", "w", "c", "weights"), needs, strict=False):
        shape = steps[2:] if name == "c" else arrays[name][1]
        found.append(library.empty(shape) if needed else None)
        arrays[f"grad_{name}"] = found[-1], shape
    _run("rule_backward", arrays, numbers)
    start, norm = arguments[2], arguments[-1].norm
    if found[2] is not None:
        by_start = found[2].sum_to_size(start.shape)
        found[2] = by_start if norm is None else resize_backward([by_start], [True], (), start, norm)[0]
    return [*found, None, None]


def _contest(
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
) -> Arguments:
    if euclidean and shared:
        raise ValueError("shared votes cannot compete by distance in this kernel")
    arrays, numbers = _factors(children, weight, weights, norm)
    shape, ranks = ((parents if shared else weight).shape[0], weight.shape[1]), thetas.numel()
    arrays.update(c=(parents, shape), thetas=(thetas, (ranks,)), out=(library.empty(shape), shape))
    numbers.update(parents=shape[0], shared=shared, winners=_WINNERS[winners], ranks=ranks)
    numbers.update(use_similarity=use_similarity, euclidean=euclidean)
    return arrays, numbers


def compete(*arguments: Any) -> tuple[Any, Tensor]:
    arrays, numbers = _contest(*arguments)
    won, (count, _) = arrays["out"]
    tallies = library.empty(3, count)
    _run("compete", arrays | {"mass": (tallies, (3, count))}, numbers)
    return won, tallies


def step_map(arguments: Sequence[Any], state: State, update: Update, reach: float) -> Tensor | None:
    """Compete on `compete`'s arguments, move the map and store it. Return a copy of it.

    If no vote counts, or an entry would be beyond ``reach``, nothing is stored and None is returned.
    """
    arrays, numbers = _contest(*arguments)
    moved, shape = arrays["out"]
    arrays.update(map=arrays.pop("c"), win_counts=(state.win_counts, shape[:1]), updates=(state.updates, ()))
    numbers.update(steps=update.iterations, rate=update.lr, move_norm=_NORMS[update.parent_norm])
    numbers.update(radical=update.radical, use_win_ratio=update.use_win_ratio, reach=reach)
    if _run("map_step", arrays, numbers).skipped:
        return None
    torch.autograd.graph.increment_version(state)
    return moved


def _rows(x: Tensor, norm: str) -> tuple[tuple[int, ...], dict[str, float]]:
    """Return the shape of the result, and the numbers of a kernel that takes ``x`` as rows."""
    *rows, dim = shape = tuple(x.shape)
    return shape[:-1] if norm == "length" else shape, {
        "batch": math.prod(rows),
        "dim": dim,
        "norm": _NORMS[norm],
    }


def resize(x: Tensor, norm: str) -> tuple[Tensor]:
    shape, numbers = _rows(x, norm)
    out = library.empty(shape)
    _run("norm_forward", {"x": (x, x.shape), "out": (out, shape)}, numbers)
    return (out,)


def resize_backward(
    grads: Sequence[Tensor | None], needs: Sequence[bool], kept: Sequence[Tensor], x: Tensor, norm: str
) -> list[Tensor]:
    (shape, numbers), grad = _rows(x, norm), library.empty(x.shape)
    _run(
        "norm_backward",
        {"x": (x, x.shape), "grad_out": (grads[0], shape), "grad_x": (grad, x.shape)},
        numbers,
    )
    return [grad]
