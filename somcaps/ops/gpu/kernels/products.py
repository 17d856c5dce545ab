"""The four products of factored votes, on tensor cores. No vote exists, even on the chip.

With children x (B, I, K), matrices w (J, D, T, K), parents c (B, J, D) and couplings a (I, J, B), they are
the four derivatives of the one number sum(a * x * w * c):

    similarity   by a    sum over k of x * (c @ w)
    gather       by c    (a * x) @ w'
    scatter      by x    sum over j of a * (c @ w)
    outer        by w    c' @ (a * x)

Parents and couplings come in stacks, with one for each step of a rule. A tile's columns are IT children of KT
entries each. On the chip they are ordered by entry, so that each thread holds whole children.
"""

import triton
import triton.language as tl

from somcaps.ops.gpu.kernels.tiles import load, store, wide


@triton.jit
def _columns(first, count, types, K: tl.constexpr, IT: tl.constexpr, KT: tl.constexpr):
    """Return where IT children from `first` on lie in a row, or their `types` do, and which of them exist."""
    n = wide(tl.arange(0, IT * KT))
    if types is not None:
        at = (first + n // KT) % types * K + n % KT
    elif K == KT:
        at = first * K + n
    else:
        at = (first + n // KT) * K + n % KT
    return at, (first * K + n < count * K) if K == KT else (first + n // KT < count) & (n % KT < K)


@triton.jit
def _swap(tile, OUTER: tl.constexpr, INNER: tl.constexpr):
    return tl.reshape(tl.permute(tl.reshape(tile, (tile.shape[0], OUTER, INNER)), (0, 2, 1)), tile.shape)


@triton.jit
def _tile(base, rows, has_row, first, count, types, K: tl.constexpr, IT: tl.constexpr, KT: tl.constexpr):
    """Load some children's entries from rows of x or of w."""
    n, has_n = _columns(first, count, types, K, IT, KT)
    length = count if types is None else wide(types)
    return _swap(load(base, rows, length * K, n, has_row, has_n), IT, KT)


@triton.jit
def _times(couplings, tile, IT: tl.constexpr, KT: tl.constexpr):
    return tl.reshape(tl.reshape(tile, (tile.shape[0], KT, IT)) * couplings[:, None, :], tile.shape)


@triton.jit
def _cells(b, first, B, I, J, IT: tl.constexpr):
    """Return where a tile's couplings with parent 0 lie, and which of them exist."""
    i = first + tl.arange(0, IT)
    return b[:, None] + i[None, :] * J * B, (b < B)[:, None] & (i < I)[None, :]


@triton.jit(do_not_specialize=["step", "to", "B", "I", "J", "types", "span"])
def similarity(
    x, w, c, shares, out, step, to, B, I, J, types, span,
    K: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, IT: tl.constexpr, KT: tl.constexpr, DT: tl.constexpr,
    PRECISION: tl.constexpr, SOFTMAX: tl.constexpr,
):  # fmt: skip
    """Compare with ``c[step]``, into ``out[to]``, with a program for every `span` parents.

    With SOFTMAX, go on to their softmax or, given `shares`, back through the one that gave ``shares[step]``.
    """
    B, I, J, program = wide(B), wide(I), wide(J), wide(tl.program_id(0))
    b, first = program % tl.cdiv(B, BT) * BT + tl.arange(0, BT), program // tl.cdiv(B, BT) * IT
    cells, inside = _cells(b, first, B, I, J, IT)
    c, out, length = c + step * B * J * D, out + to * I * J * B + cells, I if types is None else wide(types)
    if shares is not None:
        shares += step * I * J * B + cells
    children = _tile(x, b, b < B, first, I, None, K, IT, KT)
    top, total = tl.full((BT, IT), -float("inf"), tl.float32), tl.zeros((BT, IT), tl.float32)
    low = wide(tl.program_id(1)) * span
    for j in range(low, tl.minimum(low + span, J)):
        pulled = tl.zeros((BT, IT * KT), tl.float32)
        for part in range(0, D, DT):
            d = part + tl.arange(0, DT)
            matrices = _tile(w + j * D * length * K, d, d < D, first, I, types, K, IT, KT)
            pulled = tl.dot(load(c + j * D, b, J * D, d, b < B, d < D), matrices, pulled, PRECISION)
        found = tl.sum(tl.reshape(pulled * children, (BT, KT, IT)), 1)
        tl.store(out + j * B, found, inside)
        if shares is not None:
            total += found * tl.load(shares + j * B, inside, 0.0)
        elif SOFTMAX:
            peak = tl.maximum(top, found)
            total, top = total * tl.exp(top - peak) + tl.exp(found - peak), peak
    if SOFTMAX:
        tl.debug_barrier()  # other threads of this program have written what is read below
        for some in range(0, J, 4):
            parents = (some + tl.arange(0, 4))[:, None, None]
            has = (parents < J) & inside[None]
            logits = tl.load(out[None] + parents * B, has, 0.0)
            if shares is None:
                logits = tl.exp(logits - top[None]) * (1 / total)[None]
            else:
                logits = (logits - total[None]) * tl.load(shares[None] + parents * B, has, 0.0)
            tl.store(out[None] + parents * B, logits, has)


@triton.jit(do_not_specialize=["step", "B", "I", "J", "types", "span"])
def gather(
    x, w, a, step, out, B, I, J, types, span,
    K: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, IT: tl.constexpr, KT: tl.constexpr, DT: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Weigh by ``a[step]``. `out` is (parts, B, J, D), with a part for every `span` tiles of children."""
    B, I, J, program, part = wide(B), wide(I), wide(J), wide(tl.program_id(0)), wide(tl.program_id(1))
    j, d = program % J, program // J % tl.cdiv(D, DT) * DT + tl.arange(0, DT)
    b, length = program // J // tl.cdiv(D, DT) * BT + tl.arange(0, BT), I if types is None else wide(types)
    total = tl.zeros((BT, DT), tl.float32)
    for tile in range(part * span, tl.minimum(part * span + span, tl.cdiv(I, IT))):
        cells, inside = _cells(b, tile * IT, B, I, J, IT)
        couplings = tl.load(a + (step * I * J + j) * B + cells, inside, 0.0)
        children = _tile(x, b, b < B, tile * IT, I, None, K, IT, KT)
        matrices = _tile(w + j * D * length * K, d, d < D, tile * IT, I, types, K, IT, KT)
        total = tl.dot(_times(couplings, children, IT, KT), tl.trans(matrices), total, PRECISION)
    store(out + (part * B * J + j) * D, b, J * D, d, b < B, d < D, total)


@triton.jit
def _pair(a, g, ds, c, index, steps, skipped, cells, rows):
    """Return where a pair starts: ``(a[t], g[t])`` for each step, then ``(ds[t - skipped], c[t])``."""
    if ds is None:  # decided as it compiles, unlike the next
        couplings, parents = a + index * cells, g + index * rows
    elif index < steps:
        couplings, parents = a + index * cells, g + index * rows
    else:
        couplings, parents = ds + (index - steps) * cells, c + (index - steps + skipped) * rows
    return couplings, parents


@triton.jit(do_not_specialize=["B", "I", "J", "types", "span"])
def scatter(
    w, a, g, ds, c, out, B, I, J, types, span,
    K: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, IT: tl.constexpr, KT: tl.constexpr, DT: tl.constexpr,
    PRECISION: tl.constexpr, STEPS: tl.constexpr, FIRST: tl.constexpr,
):  # fmt: skip
    """Add up every `_pair`. `out` is (parts, B, I, K), with a part for every `span` parents."""
    B, I, J, program, part = wide(B), wide(I), wide(J), wide(tl.program_id(0)), wide(tl.program_id(1))
    b, first = program % tl.cdiv(B, BT) * BT + tl.arange(0, BT), program // tl.cdiv(B, BT) * IT
    cells, inside = _cells(b, first, B, I, J, IT)
    pieces: tl.constexpr = (D + DT - 1) // DT
    total, length = tl.zeros((BT, IT * KT), tl.float32), I if types is None else wide(types)
    for piece in range(part * span * pieces, tl.minimum(part * span + span, J) * pieces):
        j, d = piece // pieces, piece % pieces * DT + tl.arange(0, DT)
        matrices = _tile(w + j * D * length * K, d, d < D, first, I, types, K, IT, KT)
        for index in range(2 * STEPS - FIRST):
            couplings, parents = _pair(a, g, ds, c, index, STEPS, FIRST, I * J * B, B * J * D)
            rows = load(parents + j * D, b, J * D, d, b < B, d < D)
            pulled = tl.dot(rows, matrices, tl.zeros((BT, IT * KT), tl.float32), PRECISION)
            total += _times(tl.load(couplings + j * B + cells, inside, 0.0), pulled, IT, KT)
    n, has_n = _columns(first, I, None, K, IT, KT)
    store(out + part * B * I * K, b, I * K, n, b < B, has_n, _swap(total, KT, IT))


@triton.jit(do_not_specialize=["B", "I", "J", "period", "span"])
def outer(
    x, a, g, ds, c, out, B, I, J, period, span,
    K: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, IT: tl.constexpr, KT: tl.constexpr, DT: tl.constexpr,
    PRECISION: tl.constexpr, STEPS: tl.constexpr, FIRST: tl.constexpr,
):  # fmt: skip
    """Add up every `_pair`, and the children that are a `period` apart, if there is one.

    `out` is (parts, J, D, period or I, K), with a part for every `span` tiles.
    """
    B, I, J, program, part = wide(B), wide(I), wide(J), wide(tl.program_id(0)), wide(tl.program_id(1))
    j, d = program % J, program // J % tl.cdiv(D, DT) * DT + tl.arange(0, DT)
    own, length = program // J // tl.cdiv(D, DT) * IT, I if period is None else wide(period)
    total, tiles = tl.zeros((IT * KT, DT), tl.float32), tl.cdiv(B, BT)
    for tile in range(part * span, tl.minimum(part * span + span, tiles * tl.cdiv(I, length))):
        if period is None:
            b, first = tile * BT + tl.arange(0, BT), own
        else:
            b, first = tile % tiles * BT + tl.arange(0, BT), own + tile // tiles * length
        cells, inside = _cells(b, first, B, I, J, IT)
        children = _tile(x, b, b < B, first, I, None, K, IT, KT)
        for index in range(2 * STEPS - FIRST):
            couplings, parents = _pair(a, g, ds, c, index, STEPS, FIRST, I * J * B, B * J * D)
            spread = _times(tl.load(couplings + j * B + cells, inside, 0.0), children, IT, KT)
            total = tl.dot(
                tl.trans(spread), load(parents + j * D, b, J * D, d, b < B, d < D), total, PRECISION
            )
    n, has_n = _columns(own, length, None, K, IT, KT)
    out += (part * J + j) * D * length * K
    store(out, d, length * K, n, d < D, has_n, _swap(tl.trans(total), KT, IT))
