"""Reading and writing tiles."""

import triton
import triton.language as tl


@triton.jit
def wide(number):
    return tl.cast(number, tl.int64)


@triton.jit
def load(base, rows, stride, columns, has_row, has_column):
    at = base + wide(rows)[:, None] * stride + columns[None, :]
    return tl.load(at, has_row[:, None] & has_column[None, :], 0.0).to(tl.float32)


@triton.jit
def store(base, rows, stride, columns, has_row, has_column, value):
    at = base + wide(rows)[:, None] * stride + columns[None, :]
    tl.store(at, value, has_row[:, None] & has_column[None, :])
