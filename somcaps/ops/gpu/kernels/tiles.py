"""Reading, writing and multiplying tiles."""

import triton
import triton.language as tl


@triton.jit
def wide(number):
    return tl.cast(number, tl.int64)


@triton.jit
def dot(left, right, total, PRECISION: tl.constexpr):
    if PRECISION == "bf16":
        total = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), total)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def load(base, rows, stride, columns, has_row, has_column):
    at = base + wide(rows)[:, None] * stride + columns[None, :]
    return tl.load(at, has_row[:, None] & has_column[None, :], 0.0).to(tl.float32)


@triton.jit
def store(base, rows, stride, columns, has_row, has_column, value):
    at = base + wide(rows)[:, None] * stride + columns[None, :]
    tl.store(at, value, has_row[:, None] & has_column[None, :])
