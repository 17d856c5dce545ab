"""What a rule does between two products, on `rows` parents of size D: sums, moves and norms.

A `trail` is (2, steps, rows, D): each step's parents times the sharpness, and then the vectors whose norm the
next parents, or the capsules, are.
"""

import triton
import triton.language as tl

from somcaps.ops.gpu.kernels.tiles import wide


@triton.jit
def polar(v):
    """Return the rows' directions and lengths. Scaled by its largest entry, a square cannot overflow."""
    largest = tl.max(tl.abs(v), 1)
    scale = tl.where(largest > 1.1754944e-38, largest, 1.0)
    small = v / scale[:, None]
    root = tl.sqrt(tl.sum(small * small, 1))
    zero = root <= 1.1920929e-07
    inverse = tl.where(zero, 0.0, 1 / tl.where(zero, 1.0, root))
    return small * inverse[:, None], tl.where(zero, 0.0, scale * root)


@triton.jit
def curve(size, NORM: tl.constexpr):
    """Return the new length f that a norm gives, f / size, and the slope of f."""
    inverse = tl.where(size > 0, 1 / tl.where(size > 0, size, 1.0), 0.0)
    capped = tl.where(size > 1e9, 1e9, size)  # NaN stays
    power = capped * capped
    if NORM == "unit":
        new, gain, slope = tl.where(size > 0, 1.0, size), inverse, tl.zeros_like(size)
    elif NORM == "squash":
        new = power / (1 + power)
        gain = tl.where(size > 1, new * inverse, capped / (1 + power))
        slope = 2 * gain / (1 + power)
    elif NORM == "tanh":
        # Near zero, tanh(n) / n comes from its series, since 1 - exp(-2n) cancels.
        near = tl.where(size < 0.3, power, 0.0)
        series = 1 + near * (-1 / 3 + near * (2 / 15 + near * (-17 / 315 + near * (62 / 2835))))
        faded = tl.exp(-2 * capped)
        new = tl.where(size < 0.3, size * series, (1 - faded) / (1 + faded))
        gain, slope = tl.where(size < 0.3, series, new * inverse), 4 * faded / ((1 + faded) * (1 + faded))
    else:
        new, gain, slope = size, tl.full(size.shape, 1, tl.float32), tl.full(size.shape, 1, tl.float32)
    return new, gain, slope


@triton.jit
def normalize(v, NORM: tl.constexpr):
    if NORM is not None:
        direction, size = polar(v)
        new, _gain, _slope = curve(size, NORM)
        v = direction * new[:, None]
    return v


@triton.jit
def _through(v, grad, by_length, NORM: tl.constexpr):
    """Return the gradient of the rows, given that of the normalised ones and that of their lengths."""
    direction, size = polar(v)
    _, gain, slope = curve(size, NORM)
    along = (slope - gain) * tl.sum(direction * grad, 1) + slope * by_length
    return gain[:, None] * grad + along[:, None] * direction


@triton.jit
def _own(rows, D: tl.constexpr, RT: tl.constexpr, DT: tl.constexpr):
    """Return this program's rows, where their entries lie, and which of those exist."""
    r, d = wide(tl.program_id(0)) * RT + tl.arange(0, RT), tl.arange(0, DT)
    return r, r[:, None] * D + d[None, :], (r < rows)[:, None] & (d < D)[None, :]


@triton.jit
def _added(parts, count, plane, at, inside):
    total = tl.zeros(at.shape, tl.float32)
    for first in range(0, count, 8):
        part = wide(first + tl.arange(0, 8))[:, None, None]
        total += tl.sum(tl.load(parts + part * plane + at[None], (part < count) & inside[None], 0.0), 0)
    return total


@triton.jit(do_not_specialize=["step", "steps", "count", "rows", "starts"])
def move(
    parts, start, numbers, trail, rate, sharpness, step, steps, count, rows, starts,
    D: tl.constexpr, RT: tl.constexpr, DT: tl.constexpr, NORM: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    """Write the parents of the step after `step`, which is -1 at first. `start` has `starts` rows."""
    _, at, inside = _own(rows, D, RT, DT)
    plane, moved = wide(rows) * D, tl.zeros((RT, DT), tl.float32)
    if numbers is not None:
        rate, sharpness = tl.load(numbers), tl.load(numbers + 1)
    if start is not None:
        moved = normalize(tl.load(start + at % (wide(starts) * D), inside, 0.0), NORM)
    if step >= 0:
        moved += rate * _added(parts, count, plane, at, inside)
        tl.store(trail + (steps + step) * plane + at, moved, inside)
        moved = normalize(moved, NORM)
    moved *= sharpness
    if ACCUMULATE:
        if step >= (1 if start is None else 0):
            moved += tl.load(trail + step * plane + at, inside, 0.0)
    tl.store(trail + (step + 1) * plane + at, moved, inside)


@triton.jit(do_not_specialize=["step", "steps", "count", "rows"])
def move_back(
    parts, numbers, trail, later, out, rate, sharpness, step, steps, count, rows,
    D: tl.constexpr, RT: tl.constexpr, DT: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    """Write the gradient of what `step` has won. Parents that accumulate add theirs up in `later`."""
    _, at, inside = _own(rows, D, RT, DT)
    plane = wide(rows) * D
    if numbers is not None:
        rate, sharpness = tl.load(numbers), tl.load(numbers + 1)
    grad = sharpness * _added(parts, count, plane, at, inside)
    if later is not None:
        if step + 2 < steps:
            grad += tl.load(later + (step + 1) * plane + at, inside, 0.0)
        tl.store(later + step * plane + at, grad, inside)
    moved = tl.load(trail + (steps + step) * plane + at, inside, 0.0)
    tl.store(out + step * plane + at, rate * _through(moved, grad, 0.0, NORM), inside)


@triton.jit(do_not_specialize=["last", "count", "rows"])
def finish(
    parts, trail, capsules, lengths, last, count, rows,
    D: tl.constexpr, RT: tl.constexpr, DT: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    """Write the sum of the parts to plane `last` of the trail, its norm, and that one's lengths."""
    r, at, inside = _own(rows, D, RT, DT)
    if trail is None:
        won = tl.load(parts + at, inside, 0.0)
    else:
        won = _added(parts, count, wide(rows) * D, at, inside)
        tl.store(trail + last * wide(rows) * D + at, won, inside)
    direction, size = polar(won)
    new, _gain, _slope = curve(size, NORM)
    if capsules is not None:
        tl.store(capsules + at, won if NORM is None else direction * new[:, None], inside)
    if lengths is not None:
        tl.store(lengths + r, new, r < rows)


@triton.jit(do_not_specialize=["last", "to", "rows"])
def finish_back(
    trail, by_capsules, by_lengths, out, last, to, rows,
    D: tl.constexpr, RT: tl.constexpr, DT: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    """Write the gradient of plane `last` of the trail to plane `to`."""
    r, at, inside = _own(rows, D, RT, DT)
    plane, grad, by_length = wide(rows) * D, tl.zeros((RT, DT), tl.float32), tl.zeros((RT,), tl.float32)
    if by_capsules is not None:
        grad = tl.load(by_capsules + at, inside, 0.0)
    if by_lengths is not None:
        by_length = tl.load(by_lengths + r, r < rows, 0.0)
    won = tl.load(trail + last * plane + at, inside, 0.0)
    tl.store(out + to * plane + at, _through(won, grad, by_length, NORM), inside)
