"""Launch a kernel at little cost to the host, which sets the pace for all but large layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from somcaps._precision import takes_tf32


def precision() -> str:
    """Return how the tensor cores multiply. By default, three TF32 products are as good as float32."""
    return "tf32" if takes_tf32() else "tf32x3"


def shared_memory(device: torch.device) -> int:
    """Return the bytes of shared memory that a program may take. The interpreter poses as sm_86."""
    if device.type != "cuda":
        return 99 * 1024
    driver = resolve_name("triton.runtime:driver").active
    return driver.utils.get_device_properties(device.index)["max_shared_mem"]


def dense(x: Any) -> Any:
    """Return a tensor contiguous and aligned, as every kernel takes it to be, and anything else as it is."""
    if not isinstance(x, Tensor) or (x.is_contiguous() and x.data_ptr() % 16 == 0 and not x.is_neg()):
        return x
    return x.resolve_neg().clone(memory_format=torch.contiguous_format)


def on_device_of(x: Tensor) -> AbstractContextManager[object]:
    """Return a context in which kernels run where ``x`` is."""
    elsewhere = x.is_cuda and x.get_device() != torch.cuda.current_device()
    return torch.cuda.device(x.device) if elsewhere else nullcontext()


def blocks(count: int, size: int) -> int:
    """Return how many blocks of this size hold ``count`` things."""
    return -(-count // size)


def padded(size: int, least: int = 1) -> int:
    """Return the power of two that holds ``size``."""
    return max(1 << (size - 1).bit_length(), least)


class Launch:
    """A kernel for one shape, type and device. Calling it passes the tensors, and any numbers that vary.

    Args:
        kernel: Such as "products:gather".
        grid: Its programs.
        fixed: Its remaining arguments, and Triton's options.
    """

    def __init__(self, kernel: str, grid: tuple[int, int], **fixed: Any) -> None:
        self.kernel, self.grid, self.fixed = kernel, (*grid, 1), fixed
        self._runners: dict[tuple[bool, ...], tuple[Callable[..., None], list[Any]]] = {}

    def __call__(self, *arguments: Any) -> None:
        given = tuple([x is None for x in arguments])
        if (known := self._runners.get(given)) is not None:
            return known[0](*arguments, *known[1])
        kernel = resolve_name(f"somcaps.ops.gpu.kernels.{self.kernel}")
        compiled = kernel[self.grid](*arguments, **self.fixed)
        if compiled is not None:  # the interpreter gives none
            # From now on, skip Triton's search for the code that suits the arguments.
            rest = [self.fixed[name] for name in kernel.arg_names[len(arguments) :]]
            self._runners[given] = compiled[self.grid], rest
