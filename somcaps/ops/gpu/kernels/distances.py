"""The fifth product, each vote's squared distance from its parent, and its gradients.

A program forms one child's votes on the chip, since the quadratic form would square their rounding errors.
The letters are those of `products`. Without `c`, the distances are from 0.
"""

import triton
import triton.language as tl

from somcaps.ops.gpu.kernels.tiles import load, store, wide


@triton.jit
def _offsets(children, matrix, c, b, j, d, B, J, D: tl.constexpr, PRECISION: tl.constexpr):
    votes = tl.dot(children, tl.trans(matrix), tl.zeros((b.shape[0], d.shape[0]), tl.float32), PRECISION)
    if c is not None:
        votes -= load(c + j * D, b, J * D, d, b < B, d < D)
    return votes


@triton.jit(do_not_specialize=["B", "I", "J", "T"])
def by_child(
    x, w, c, grad, out, B, I, J, T,
    K: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, KT: tl.constexpr, DT: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Write the distances (I, J, B) or, given their `grad`, the gradient of the children."""
    B, I, J, T, program = wide(B), wide(I), wide(J), wide(T), wide(tl.program_id(0))
    i, b, k = program % I, program // I * BT + tl.arange(0, BT), tl.arange(0, KT)
    children, by_children = load(x + i * K, b, I * K, k, b < B, k < K), tl.zeros((BT, KT), tl.float32)
    for j in range(J):
        total = tl.zeros((BT,), tl.float32)
        for part in range(0, D, DT):
            d = part + tl.arange(0, DT)
            matrix = load(w + (j * D * T + i % T) * K, d, T * K, k, d < D, k < K)
            offsets = _offsets(children, matrix, c, b, j, d, B, J, D, PRECISION)
            if grad is None:
                total += tl.sum(offsets * offsets, 1)
            else:
                twice = 2 * tl.load(grad + (i * J + j) * B + b, b < B, 0.0)
                by_children = tl.dot(offsets * twice[:, None], matrix, by_children, PRECISION)
        if grad is None:
            tl.store(out + (i * J + j) * B + b, total, b < B)
    if grad is not None:
        store(out + i * K, b, I * K, k, b < B, k < K, by_children)


@triton.jit(do_not_specialize=["B", "I", "J", "T", "span"])
def by_matrix(
    x, w, c, grad, out, B, I, J, T, span,
    K: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, KT: tl.constexpr, DT: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Write the gradient of the matrices, (parts, J, D, T, K), with a part for every `span` tiles."""
    B, I, J, T, program = wide(B), wide(I), wide(J), wide(T), wide(tl.program_id(0))
    j, t, d = program % J, program // J % T, program // J // T * DT + tl.arange(0, DT)
    k, part, tiles = tl.arange(0, KT), wide(tl.program_id(1)), tl.cdiv(B, BT)
    matrix, total = load(w + (j * D * T + t) * K, d, T * K, k, d < D, k < K), tl.zeros((DT, KT), tl.float32)
    for tile in range(part * span, tl.minimum(part * span + span, tiles * (I // T))):
        i, b = tile // tiles * T + t, tile % tiles * BT + tl.arange(0, BT)
        children = load(x + i * K, b, I * K, k, b < B, k < K)
        twice = 2 * tl.load(grad + (i * J + j) * B + b, b < B, 0.0)
        by_votes = _offsets(children, matrix, c, b, j, d, B, J, D, PRECISION) * twice[:, None]
        total = tl.dot(tl.trans(by_votes), children, total, PRECISION)
    store(out + ((part * J + j) * D * T + t) * K, d, T * K, k, d < D, k < K, total)
