"""The C++ form of each operation, forward and backward. `somcaps.ops.reference` says what they compute."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from somcaps.ops import library
from somcaps.ops.library import Array

if TYPE_CHECKING:
    from somcaps.ops.rule import SoftRule

# The enums of csrc/call.h.
_NORMS = {None: 0, "squash": 1, "tanh": 2, "unit": 3, "length": 4}
_WINNERS = {"hard": 0, "softmax": 1, "tanh": 2}


def _run(kernel: str, arrays: dict[str, Array], **numbers: float) -> None:
    if library.current is None:
        raise RuntimeError(library.missing)
    library.current.run(kernel, arrays, **numbers)


def _given(tensor: Tensor | None, *shape: int) -> Array:
    if tensor is not None and (tensor.is_neg() or not tensor.is_contiguous()):
        tensor = tensor.resolve_neg().contiguous()
    return tensor, shape


def _new(*shape: int) -> tuple[Tensor, tuple[int, ...]]:
    return library.empty(shape), shape


def _factors(
    children: Tensor, weight: Tensor, weights: Tensor | None, norm: str | None
) -> tuple[dict[str, Array], dict[str, float]]:
    """Return the arrays and the numbers that every kernel on votes takes."""
    (batch, count, child_dim), (columns, dim) = children.shape, weight.shape[:2]
    arrays = {
        "x": _given(children, batch, count, child_dim),
        "w": _given(weight, columns, dim, count, child_dim),
        "weights": _given(weights, batch, count),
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
    rule: "SoftRule",
) -> tuple[dict[str, Array], dict[str, float], tuple[int, int, int]]:
    """Return the arrays and the numbers of both passes, and the shape of the capsules."""
    arrays, numbers = _factors(children, weight, weights, "unit" if rule.cosine else vote_norm)
    shape = children.shape[0], weight.shape[0], weight.shape[1]
    own = start is not None and start.dim() == 3
    arrays.update(c=_given(start, *(shape if own else shape[1:])), bias=_given(bias, *shape[:2]))
    rate, sharpness = (rule.rate, rule.sharpness) if tuned is None else tuned.tolist()
    numbers.update(parents=shape[1], own_parents=own, steps=rule.steps, rate=rate, sharpness=sharpness)
    numbers.update(move_norm=_NORMS[rule.norm], capsule_norm=_NORMS[rule.capsule_norm])
    numbers.update(accumulate=rule.accumulate, summed=rule.summed, cosine=rule.cosine, detach=rule.detach)
    numbers["euclidean"] = rule.metric == "euclidean"
    return arrays, numbers, shape


def iterate_kept(children: Tensor, weight: Tensor, *others: Any) -> list[tuple[int, ...]]:
    rule = others[-1]
    return [(1 if rule.detach else rule.steps, children.shape[0], *weight.shape[:2])] * 2


def iterate(*arguments: Any) -> list[Tensor]:
    arrays, numbers, shape = _rule(*arguments)
    rule, steps = arguments[-1], (arguments[-1].steps, *shape)
    found = {"out": _new(*shape), "mass": _new(*shape[:2]), "trail": _new(*steps), "sums": _new(*steps)}
    _run("rule_forward", arrays | found, **numbers)
    capsules, mass, *kept = (tensor for tensor, _ in found.values())
    if rule.detach:  # only the last step has a gradient
        kept = [x[-1:].clone() for x in kept]
    return [capsules, mass, *kept]


def iterate_backward(
    grads: Sequence[Tensor | None], needs: Sequence[bool], kept: Sequence[Tensor], *arguments: Any
) -> list[Tensor | None]:
    arrays, numbers, shape = _rule(*arguments)
    if numbers["detach"] and numbers["steps"] > 1:
        numbers.update(steps=1, own_parents=True)
    arrays.update(grad_out=_given(grads[0], *shape), grad_mass=_given(grads[1], *shape[:2]))
    for name, tensor, size in zip(("trail", "sums"), kept, iterate_kept(*arguments), strict=True):
        arrays[name] = _given(tensor, *size)
    for name, needed in zip(("x", "w", "c", "weights"), needs, strict=False):
        like = shape if name == "c" else arrays[name][1]
        arrays[f"grad_{name}"] = _new(*like) if needed else (None, like)
    _run("rule_backward", arrays, **numbers)
    by_x, by_w, by_start, by_weights = (arrays[f"grad_{name}"][0] for name in ("x", "w", "c", "weights"))
    start, norm = arguments[2], arguments[-1].norm
    if by_start is not None:
        by_start = by_start.sum_to_size(start.shape)
        by_start = by_start if norm is None else resize_backward([by_start], [True], (), start, norm)[0]
    return [by_x, by_w, by_start, by_weights, None, None]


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
    arrays, numbers = _factors(children, weight, weights, norm)
    count, dim = len(parents if shared else weight), weight.shape[1]
    won, tallies = _new(count, dim), _new(3, count)
    if euclidean and shared:
        raise ValueError("shared votes cannot compete by distance in this kernel")
    arrays.update(c=_given(parents, count, dim), thetas=_given(thetas, len(thetas)), out=won, mass=tallies)
    numbers.update(parents=count, shared=shared, winners=_WINNERS[winners], ranks=len(thetas))
    _run("compete", arrays, use_similarity=use_similarity, euclidean=euclidean, **numbers)
    return won[0], tallies[0]


def _rows(x: Tensor, norm: str) -> tuple[tuple[int, ...], dict[str, int]]:
    """Return the shape of the result, and the numbers of a kernel that takes ``x`` as rows."""
    *rows, dim = shape = tuple(x.shape)
    numbers = {"batch": math.prod(rows), "dim": dim, "norm": _NORMS[norm]}
    return shape[:-1] if norm == "length" else shape, numbers


def resize(x: Tensor, norm: str) -> tuple[Tensor]:
    shape, numbers = _rows(x, norm)
    out = _new(*shape)
    _run("norm_forward", {"x": _given(x, *x.shape), "out": out}, **numbers)
    return (out[0],)


def resize_backward(
    grads: Sequence[Tensor | None], needs: Sequence[bool], kept: Sequence[Tensor], x: Tensor, norm: str
) -> list[Tensor]:
    shape, numbers = _rows(x, norm)
    grad = _new(*x.shape)
    arrays = {"x": _given(x, *x.shape), "grad_out": _given(grads[0], *shape), "grad_x": grad}
    _run("norm_backward", arrays, **numbers)
    return [grad[0]]
