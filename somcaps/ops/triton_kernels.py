# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Triton kernels for `reference.soft_step`; `triton_step` launches them.

The unit of work is a tile of votes ``(BT, JT, DT)``: one child's, for BT samples and a block of JT parents,
with D padded to DT. It is formed on the chip, KT input dims at a time, and never stored. Every address has
one writing program, so there are no atomics.

All tensors are contiguous, and an absent one is None. Indices are int64 from where they are made. Grids have
one axis, since CUDA ends the others at 65,535.
"""

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))
# float32's smallest normal number and its epsilon squared, as in `norms`.
_TINY = tl.constexpr(2.0**-126)
_FLOOR = tl.constexpr(2.0**-46)

# These change with the batch, which should not cost another compilation.
_kernel = triton.jit(do_not_specialize=["samples", "count", "span"])


@triton.jit
def _indices(start, SIZE: tl.constexpr):
    return tl.arange(0, SIZE).to(tl.int64) + start


@triton.jit
def _matrix(rows, columns, height, width):
    """Return the offsets and the mask of some entries of a matrix."""
    return rows[:, None] * width + columns[None, :], (rows[:, None] < height) & (columns[None, :] < width)


@triton.jit
def _parent_tile(b, j, samples, stride, J: tl.constexpr, D: tl.constexpr, DT: tl.constexpr):
    """Return the offsets and the mask of a tile of ``(B, J, D)``, whose samples lie ``stride`` apart."""
    b, j, d = b[:, None, None], j[None, :, None], tl.arange(0, DT)[None, None, :]
    return b * stride + j * D + d, (b < samples) & (j < J) & (d < D)


@triton.jit
def _child_tile(b, i, k, samples, count, DI: tl.constexpr):
    """Return the offsets and the mask of ``children[b, i, k]``."""
    return (b[:, None] * count + i) * DI + k[None, :], (b[:, None] < samples) & (k[None, :] < DI)


@triton.jit
def _weight_tile(
    first, i, k, count, J: tl.constexpr, D: tl.constexpr, DI: tl.constexpr, JT: tl.constexpr, DT: tl.constexpr
):
    """Return the offsets and the mask, ``(JT * DT, KT)``, of child i's matrices from parent ``first`` on."""
    n = _indices(0, JT * DT)[:, None]
    j, d = first + n // DT, n % DT
    return ((j * D + d) * count + i) * DI + k[None, :], (j < J) & (d < D) & (k[None, :] < DI)


@triton.jit
def _load_parents(tensor, b, j, samples, stride, J: tl.constexpr, D: tl.constexpr, DT: tl.constexpr):
    """Load a tile of ``(B, J, D)``, or 0 in place of an absent tensor."""
    tile = 0.0
    if tensor is not None:
        at, inside = _parent_tile(b, j, samples, stride, J, D, DT)
        tile = tl.load(tensor + at, inside, 0.0)
    return tile


@triton.jit
def _load_scalars(tensor, b, j, samples, J: tl.constexpr):
    """Load a tile of ``(B, J)``, or 0 in place of an absent tensor."""
    tile = 0.0
    if tensor is not None:
        at, inside = _matrix(b, j, samples, J)
        tile = tl.load(tensor + at, inside, 0.0)
    return tile


@triton.jit
def _load_weights(weights, b, i, samples, count):
    """Load child i's weights ``(BT, 1)``, or 1 if there are none."""
    each = 1.0
    if weights is not None:
        each = tl.load(weights + b * count + i, b < samples, 0.0)[:, None]
    return each


@triton.jit
def _votes(
    children, weight, b, i, first, samples, count,
    J: tl.constexpr, D: tl.constexpr, DI: tl.constexpr,
    BT: tl.constexpr, JT: tl.constexpr, DT: tl.constexpr, KT: tl.constexpr,
):  # fmt: skip
    votes = tl.zeros((BT, JT * DT), tl.float32)
    for start in range(0, DI, KT):
        k = _indices(start, KT)
        x_at, x_inside = _child_tile(b, i, k, samples, count, DI)
        w_at, w_inside = _weight_tile(first, i, k, count, J, D, DI, JT, DT)
        x, w = tl.load(children + x_at, x_inside, 0.0), tl.load(weight + w_at, w_inside, 0.0)
        votes = tl.dot(x, tl.trans(w), votes, input_precision="ieee")
    return tl.reshape(votes, (BT, JT, DT))


@triton.jit
def _curve(size, NORM: tl.constexpr):
    """Return the length that a vector of length ``size`` is given, and its derivative."""
    if NORM == "squash":
        power = size * size
        length = power / (1 + power)
        slope = 2 * size / ((1 + power) * (1 + power))
    elif NORM == "tanh":
        # The interpreter has no libdevice. Near zero, 1 - decay cancels, so a series takes over.
        decay = tl.exp(-2 * size)
        p = tl.minimum(size * size, 1.0)
        series = size * (1 + p * (-1 / 3 + p * (2 / 15 + p * (-17 / 315 + p * (62 / 2835)))))
        length = tl.where(size < 0.25, series, (1 - decay) / (1 + decay))
        slope = 4 * decay / ((1 + decay) * (1 + decay))
    else:
        length = tl.zeros_like(size) + 1
        slope = tl.zeros_like(size)
    return length, slope


@triton.jit
def _polar(votes, NORM: tl.constexpr):
    """Return the votes' directions, their new lengths, and the norm's derivatives across and along them."""
    largest = tl.max(tl.abs(votes), 2)
    scale = tl.where(largest > _TINY, largest, 1.0)
    small = votes / scale[:, :, None]
    squared = tl.sum(small * small, 2)
    # Unlike `maximum` and `minimum`, these comparisons let a NaN through.
    zero = squared <= _FLOOR
    root = tl.sqrt(tl.where(zero, _FLOOR, squared))
    size = scale * root
    length, slope = _curve(tl.where(size > 1e9, 1e9, size), NORM)
    if NORM != "tanh":
        length = tl.where(zero, 0.0, length)
    across = length / root / scale
    along = tl.where(zero, across, tl.where(size > 1e9, 0.0, slope))
    return small * (1 / root)[:, :, None], length, across, along


@triton.jit
def _normalize(votes, NORM: tl.constexpr):
    if NORM is not None:
        direction, length, _, _ = _polar(votes, NORM)
        votes = direction * length[:, :, None]
    return votes


@triton.jit
def _normalize_backward(grad, votes, NORM: tl.constexpr):
    if NORM is not None:
        direction, _, across, along = _polar(votes, NORM)
        radial = direction * tl.sum(direction * grad, 2)[:, :, None]
        grad = across[:, :, None] * (grad - radial) + along[:, :, None] * radial
    return grad


@triton.jit
def _logits(compared, centres, offsets, j, J: tl.constexpr):
    return tl.where(j[None, :] < J, tl.sum(compared * centres, 2) + offsets, -_INF)


@triton.jit
def _finite(top):
    """Return what to subtract from logits whose largest is ``top``, even if all parents are absent."""
    return tl.where(top == -_INF, 0.0, top)


@triton.jit
def _divisor(total):
    return tl.where(total == 0, 1.0, total)


@triton.jit
def _summary(summaries, b, i, samples, count, FIELD: tl.constexpr):
    """Load one field ``(BT, 1)`` of what `summary_kernel` wrote."""
    return tl.load(summaries + (i + FIELD * count.to(tl.int64)) * samples + b, b < samples, 0.0)[:, None]


@triton.jit
def _is_best(summaries, b, i, j, samples, count):
    return j[None, :] == _summary(summaries, b, i, samples, count, 2).to(tl.int32, bitcast=True)


@triton.jit
def _softmax(logits, summaries, b, i, j, samples, count):
    """Return this block's part of the softmax over all parents."""
    if summaries is None:
        powers = tl.exp(logits - _finite(tl.max(logits, 1))[:, None])
        total = tl.sum(powers, 1)[:, None]
    else:
        # Two kernels may round a logit differently, and for a huge one the exponential of that difference
        # is 0 or inf. So the best parent is known by its index, and no other may pass it.
        gaps = logits - _summary(summaries, b, i, samples, count, 0)
        powers = tl.exp(tl.where((gaps > 0) | _is_best(summaries, b, i, j, samples, count), 0.0, gaps))
        total = _summary(summaries, b, i, samples, count, 1)
    return powers / _divisor(total)


@triton.jit
def _step_backward(
    votes, centres, offsets, each, g_won, g_mass, summaries, b, i, j, samples, count, J: tl.constexpr,
    COMPETE: tl.constexpr, NORM: tl.constexpr, RAW_SUM: tl.constexpr, DETACH: tl.constexpr,
):  # fmt: skip
    """Return the gradients of a tile's votes, logits and weights, and the votes as they were compared."""
    compared = _normalize(votes, NORM)
    g_couplings = tl.sum((votes if RAW_SUM else compared) * g_won, 2) + g_mass
    if COMPETE:
        shares = _softmax(_logits(compared, centres, offsets, j, J), summaries, b, i, j, samples, count)
    else:
        shares = tl.zeros_like(g_couplings) + 1
    g_each = tl.sum(shares * g_couplings, 1)
    couplings = shares * each
    g_votes = couplings[:, :, None] * g_won
    g_logits = tl.zeros_like(couplings)
    if COMPETE and not DETACH:
        if summaries is None:
            centred = g_couplings - g_each[:, None]
        else:
            centred = tl.where(
                _is_best(summaries, b, i, j, samples, count),
                _summary(summaries, b, i, samples, count, 4),
                g_couplings - _summary(summaries, b, i, samples, count, 3),
            )
        g_logits = couplings * centred
        g_compared = g_logits[:, :, None] * centres
        if RAW_SUM:
            g_votes += _normalize_backward(g_compared, votes, NORM)
        else:
            g_votes = _normalize_backward(g_votes + g_compared, votes, NORM)
    elif not RAW_SUM:
        g_votes = _normalize_backward(g_votes, votes, NORM)
    return g_votes, g_logits, g_each, compared


@_kernel
def summary_kernel(
    children, weight, parents, bias, grad_won, grad_mass, summaries, samples, count, span,
    J: tl.constexpr, D: tl.constexpr, DI: tl.constexpr, PARENT_STRIDE: tl.constexpr,
    BT: tl.constexpr, JT: tl.constexpr, DT: tl.constexpr, KT: tl.constexpr,
    NORM: tl.constexpr, RAW_SUM: tl.constexpr,
):  # fmt: skip
    """Summarise each softmax whose parents fill several blocks, for a tile of samples and ``span`` children.

    The fields of ``summaries`` ``(3 or 5, I, B)`` are the largest logit, the sum of exponentials, and the
    bits of the best parent's index (-1 if there is none). Given ``grad_won``, there follow the mean of the
    couplings' gradients under the softmax, and the best parent's lead over that mean.
    """
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(samples, BT)
    b, part = _indices(program % tiles * BT, BT), program // tiles
    for i in range(part * span, tl.minimum(part * span + span, count)):
        top = tl.full((BT,), -_INF, tl.float32)
        best = tl.full((BT,), -1, tl.int32)
        total = tl.zeros((BT,), tl.float32)
        g_total = tl.zeros((BT,), tl.float32)
        g_best = tl.zeros((BT,), tl.float32)
        for first in range(0, J, JT):
            j = _indices(first, JT)
            votes = _votes(children, weight, b, i, first, samples, count, J, D, DI, BT, JT, DT, KT)
            compared = _normalize(votes, NORM)
            centres = _load_parents(parents, b, j, samples, PARENT_STRIDE, J, D, DT)
            logits = _logits(compared, centres, _load_scalars(bias, b, j, samples, J), j, J)
            peak = tl.max(logits, 1)
            leader = tl.max(tl.where(logits == peak[:, None], j[None, :].to(tl.int32), -1), 1)
            ahead = peak > top
            shift = _finite(tl.where(ahead, peak, top))
            decay, powers = tl.exp(top - shift), tl.exp(logits - shift[:, None])
            total = total * decay + tl.sum(powers, 1)
            top, best = tl.where(ahead, peak, top), tl.where(ahead, leader, best)
            if grad_won is not None:
                g_won = _load_parents(grad_won, b, j, samples, J * D, J, D, DT)
                g_couplings = tl.sum((votes if RAW_SUM else compared) * g_won, 2)
                g_couplings += _load_scalars(grad_mass, b, j, samples, J)
                g_total = g_total * decay + tl.sum(powers * g_couplings, 1)
                g_leader = tl.sum(tl.where(j[None, :] == leader[:, None], g_couplings, 0.0), 1)
                g_best = tl.where(ahead, g_leader, g_best)
        out, field = summaries + b + i * samples.to(tl.int64), count.to(tl.int64) * samples
        tl.store(out, _finite(top), b < samples)
        tl.store(out + field, total, b < samples)
        tl.store(out + 2 * field, best.to(tl.float32, bitcast=True), b < samples)
        if grad_won is not None:
            mean = g_total / _divisor(total)
            tl.store(out + 3 * field, mean, b < samples)
            tl.store(out + 4 * field, g_best - mean, b < samples)


@_kernel
def forward_kernel(
    children, weight, parents, bias, weights, summaries, won, mass, samples, count, span,
    J: tl.constexpr, D: tl.constexpr, DI: tl.constexpr, PARENT_STRIDE: tl.constexpr,
    BT: tl.constexpr, JT: tl.constexpr, DT: tl.constexpr, KT: tl.constexpr,
    NORM: tl.constexpr, RAW_SUM: tl.constexpr,
):  # fmt: skip
    """Add up what a block of parents wins from ``span`` children, for a tile of samples.

    ``won`` ``(parts, B, J, D)`` and ``mass`` ``(parts, B, J)`` have one part for each range of children.
    """
    program, tiles, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(samples, BT), (J + JT - 1) // JT
    b, first, part = (
        _indices(program % tiles * BT, BT),
        program // tiles % blocks * JT,
        program // tiles // blocks,
    )
    j = _indices(first, JT)
    centres = _load_parents(parents, b, j, samples, PARENT_STRIDE, J, D, DT)
    offsets = _load_scalars(bias, b, j, samples, J)
    won_sum = tl.zeros((BT, JT, DT), tl.float32)
    mass_sum = tl.zeros((BT, JT), tl.float32)
    for i in range(part * span, tl.minimum(part * span + span, count)):
        votes = _votes(children, weight, b, i, first, samples, count, J, D, DI, BT, JT, DT, KT)
        compared = _normalize(votes, NORM)
        if parents is not None:
            shares = _softmax(_logits(compared, centres, offsets, j, J), summaries, b, i, j, samples, count)
        else:
            shares = tl.full((BT, JT), 1.0, tl.float32)
        couplings = shares * _load_weights(weights, b, i, samples, count)
        won_sum += couplings[:, :, None] * (votes if RAW_SUM else compared)
        mass_sum += couplings
    won_at, won_inside = _parent_tile(b, j, samples, J * D, J, D, DT)
    tl.store(won + part * samples * J * D + won_at, won_sum, won_inside)
    mass_at, mass_inside = _matrix(b, j, samples, J)
    tl.store(mass + part * samples * J + mass_at, mass_sum, mass_inside)


@_kernel
def backward_kernel(
    children, weight, parents, bias, weights, summaries, grad_won, grad_mass,
    grad_children, grad_parents, grad_bias, grad_weights, samples, count, span,
    J: tl.constexpr, D: tl.constexpr, DI: tl.constexpr, PARENT_STRIDE: tl.constexpr,
    BT: tl.constexpr, JT: tl.constexpr, DT: tl.constexpr, KT: tl.constexpr,
    NORM: tl.constexpr, RAW_SUM: tl.constexpr, DETACH: tl.constexpr,
):  # fmt: skip
    """Take every gradient but the matrices', for a tile of samples and ``span`` children.

    ``grad_parents`` ``(parts, B, J, D)`` and ``grad_bias`` ``(parts, B, J)`` have one part for each range.
    """
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(samples, BT)
    b, part = _indices(program % tiles * BT, BT), program // tiles
    for first in range(0, J, JT):
        j = _indices(first, JT)
        centres = _load_parents(parents, b, j, samples, PARENT_STRIDE, J, D, DT)
        offsets = _load_scalars(bias, b, j, samples, J)
        g_won = _load_parents(grad_won, b, j, samples, J * D, J, D, DT)
        g_mass = _load_scalars(grad_mass, b, j, samples, J)
        later = _indices(first, 1) > 0  # a tensor, since Triton 3.3 cannot interpret a plain bool in a mask
        g_centres = tl.zeros((BT, JT, DT), tl.float32)
        g_offsets = tl.zeros((BT, JT), tl.float32)
        for i in range(part * span, tl.minimum(part * span + span, count)):
            votes = _votes(children, weight, b, i, first, samples, count, J, D, DI, BT, JT, DT, KT)
            each = _load_weights(weights, b, i, samples, count)
            g_votes, g_logits, g_each, compared = _step_backward(
                votes, centres, offsets, each, g_won, g_mass, summaries, b, i, j, samples, count, J,
                parents is not None, NORM, RAW_SUM, DETACH,
            )  # fmt: skip
            g_centres += g_logits[:, :, None] * compared
            g_offsets += g_logits
            if grad_weights is not None:
                if J > JT:
                    g_each += tl.load(grad_weights + b * count + i, (b < samples) & later, 0.0)
                tl.store(grad_weights + b * count + i, g_each, b < samples)
            if grad_children is not None:
                for start in range(0, DI, KT):
                    k = _indices(start, KT)
                    x_at, x_inside = _child_tile(b, i, k, samples, count, DI)
                    w_at, w_inside = _weight_tile(first, i, k, count, J, D, DI, JT, DT)
                    w = tl.load(weight + w_at, w_inside, 0.0)
                    g_x = tl.dot(tl.reshape(g_votes, (BT, JT * DT)), w, input_precision="ieee")
                    if J > JT:
                        g_x += tl.load(grad_children + x_at, x_inside & later, 0.0)
                    tl.store(grad_children + x_at, g_x, x_inside)
        if grad_parents is not None:
            parents_at, parents_inside = _parent_tile(b, j, samples, J * D, J, D, DT)
            tl.store(grad_parents + part * samples * J * D + parents_at, g_centres, parents_inside)
        if grad_bias is not None:
            bias_at, bias_inside = _matrix(b, j, samples, J)
            tl.store(grad_bias + part * samples * J + bias_at, g_offsets, bias_inside)
        # The next block adds to what this one stored, perhaps from other threads.
        tl.debug_barrier()


@_kernel
def backward_weight_kernel(
    children, weight, parents, bias, weights, summaries, grad_won, grad_mass, grad_weight,
    samples, count, span,
    J: tl.constexpr, D: tl.constexpr, DI: tl.constexpr, PARENT_STRIDE: tl.constexpr,
    BT: tl.constexpr, JT: tl.constexpr, DT: tl.constexpr, KT: tl.constexpr,
    NORM: tl.constexpr, RAW_SUM: tl.constexpr, DETACH: tl.constexpr,
):  # fmt: skip
    """Add up the gradient of one tile of one child's matrices over ``span`` tiles of samples.

    ``grad_weight`` is ``(parts, J, D, I, Di)``. In `backward_kernel` it would need a part for every tile of
    samples, which comes to about the size of the votes.
    """
    program, blocks, chunks = tl.program_id(0).to(tl.int64), (J + JT - 1) // JT, (DI + KT - 1) // KT
    i, rest = program % count, program // count
    first, k, part = rest % blocks * JT, _indices(rest // blocks % chunks * KT, KT), rest // blocks // chunks
    j = _indices(first, JT)
    g_w = tl.zeros((JT * DT, KT), tl.float32)
    for tile in range(part * span, tl.minimum(part * span + span, tl.cdiv(samples, BT))):
        b = _indices(tile * BT, BT)
        votes = _votes(children, weight, b, i, first, samples, count, J, D, DI, BT, JT, DT, KT)
        centres = _load_parents(parents, b, j, samples, PARENT_STRIDE, J, D, DT)
        offsets = _load_scalars(bias, b, j, samples, J)
        g_won = _load_parents(grad_won, b, j, samples, J * D, J, D, DT)
        g_mass = _load_scalars(grad_mass, b, j, samples, J)
        each = _load_weights(weights, b, i, samples, count)
        g_votes, _, _, _ = _step_backward(
            votes, centres, offsets, each, g_won, g_mass, summaries, b, i, j, samples, count, J,
            parents is not None, NORM, RAW_SUM, DETACH,
        )  # fmt: skip
        x_at, x_inside = _child_tile(b, i, k, samples, count, DI)
        x = tl.load(children + x_at, x_inside, 0.0)
        g_w = tl.dot(tl.trans(tl.reshape(g_votes, (BT, JT * DT))), x, g_w, input_precision="ieee")
    w_at, w_inside = _weight_tile(first, i, k, count, J, D, DI, JT, DT)
    tl.store(grad_weight + part * count * J * D * DI + w_at, g_w, w_inside)
