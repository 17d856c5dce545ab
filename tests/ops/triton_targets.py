"""Compile the Triton kernels for a GPU that is not there, with the very arguments that the launchers pass."""

import re
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from somcaps.ops import triton_step
from tests.ops import triton_checks


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    threads: int
    ptx: str
    #: Lines of Triton's intermediate code that multiply, or step a pointer, in 32 bits.
    narrow: list[str]


def kernel_names():
    from somcaps.ops import triton_kernels

    return {name for name in vars(triton_kernels) if re.fullmatch(r"[a-z]\w+_kernel", name)}


def compile_step(capability, size, **options):
    """Return each kernel that `triton_checks.step` would run."""
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps a cache for each device, so every target poses as another one.
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, kernels = triton.JITFunction.run, []

    def compile_only(kernel, *given, **named):
        kernels.append(run(kernel, *given, **named | {"warmup": True}))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(triton_step, "_INTERPRETED", True),  # lets CPU tensors in
        mock.patch.object(triton_checks, "assert_agree"),  # nothing runs
    ):
        triton_checks.step("cpu", size, **options)
    return [
        Compiled(
            kernel.name,
            kernel.metadata.shared,
            32 * kernel.metadata.num_warps,
            kernel.asm["ptx"],
            re.findall(r"(?:arith\.muli|tt\.addptr) .*[ x]i32>? loc", kernel.asm["ttir"]),
        )
        for kernel in kernels
    ]
