"""Compile the kernels for GPUs that are not there, with the very arguments that a training step passes."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import somcaps as sc
from benchmarks.gpu import without_launches
from somcaps.ops.gpu import plans, trust
from tests.contract.support import step
from tests.gpu.conftest import at_least, needs_triton, process
from tests.gpu.rounding import precision

pytestmark = [needs_triton, pytest.mark.slow]
PRODUCTS = {"similarity", "gather", "scatter", "outer", "compete"}
OTHERS = {"move", "move_back", "finish", "finish_back", "update"}
#: The KB that a program may take, by compute capability.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}


class Kernel(NamedTuple):
    name: str
    spilled: int
    shared_kb: float
    on_tensor_cores: bool
    narrow_products: list[str]


@contextmanager
def posing_as(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps a cache for each device, so every target poses as another one.
    target = {
        "device": lambda: capability,
        "stream": lambda _: 0,
        "target": lambda: GPUTarget("cuda", capability, 32),
    }
    triton.runtime.driver.set_active(SimpleNamespace(**{f"get_current_{k}": v for k, v in target.items()}))
    plans._plan.cache_clear()
    with mock.patch.object(plans, "shared_memory", return_value=1024 * SHARED_MEMORY[capability]):
        yield triton


def described(kernel, triton):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        tool = next(Path(triton.__file__).parent.rglob("cuobjdump"))
        usage = subprocess.check_output([tool, "-res-usage", file.name], encoding="utf-8")
    return Kernel(
        kernel.name,
        int(re.search(r"STACK:(\d+)", usage)[1]),
        kernel.metadata.shared / 1024,
        bool(re.search(r"wgmma\.mma|mma\.sync", kernel.asm["ptx"])),
        re.findall(r"arith\.muli .*[ x]i32>? loc", kernel.asm["ttir"]),
    )


def compiled(capability, work, *arguments):
    """Return the kernels that some work launches."""
    with posing_as(capability) as triton:
        run, kernels = triton.JITFunction.run, {}

        def compile_only(kernel, *given, **named):
            found = run(kernel, *given, **named | {"warmup": True})
            kernels[found.hash] = found

        with without_launches(stub=False), mock.patch.object(triton.JITFunction, "run", compile_only):
            work(*arguments)
    return [described(kernel, triton) for kernel in kernels.values()]


def usual_layers(routers, dim):
    for router in routers:
        layer = sc.CapsuleLayer(sc.ReducedVotes(144, 8, 10, dim), router(10, dim), backend="triton")
        step(layer, (torch.zeros(128, 144, 8),))


def largest_tiles():
    """Launch the kernels that take the most shared memory."""
    for child_dim, parents in ((64, 128), (128, 128)):
        votes = sc.ReducedVotes(16, child_dim, parents, 16)
        sc.CapsuleLayer(votes, sc.SOMRouting(parents, 16), backend="triton")(torch.zeros(128, 16, child_dim))


def unchecked_variants():
    """Return how many variants of the kernels some calls launch, and those that no check had launched."""
    checked, launched, unchecked, error = set(), set(), set(), trust._error

    def check(*arguments):
        with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note_checked):
            error(*arguments)
        return 0.0

    def note_checked(*, fn, key, **_):
        checked.add((fn.name, key))
        return True  # which skips the compiler

    def note_launched(*, fn, key, **_):
        (launched if (fn.name, key) in checked else unchecked).add((fn.name, key))
        return True

    with (
        posing_as(90) as triton,
        without_launches(stub=False),
        mock.patch.object(trust, "_error", check),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note_launched),
    ):
        for sizes in [(1, 1, 1, 2), (16, 32, 16, 40), (300, 48, 3, 2), (37, 48, 48, 10)]:
            varied_calls(*sizes)
    return len(launched), unchecked


def varied_calls(batch, count, types, parents):
    for router in (sc.SOMRouting, sc.PerSampleSOMRouting, sc.DynamicRouting, sc.KMeansRouting):
        tied, untied = sc.TiedVotes(8, parents, 16, num_types=types), sc.ReducedVotes(count, 8, parents, 16)
        for votes, dtype in ((tied, torch.float32), (untied, torch.float32), (untied, torch.bfloat16)):
            layer = sc.CapsuleLayer(votes, router(parents, 16), backend="triton")
            x = torch.zeros(batch, count, 8, dtype=dtype, requires_grad=True)
            for used in (slice(0, 1), slice(1, 2), slice(0, 2)):
                with torch.autocast("cpu", enabled=dtype != torch.float32):
                    outputs = layer(x)[used]
                with precision("high" if used.start else "highest"):
                    sum(out.sum() for out in outputs).backward()


@pytest.fixture(scope="module")
def call():
    with process(int, TRITON_INTERPRET="0") as function:
        yield function


@pytest.mark.parametrize(("capability", "dim"), [(80, 16), (90, 32)])
def test_every_product_uses_tensor_cores_and_nothing_spills_or_can_overflow(call, capability, dim):
    routers = [sc.PerSampleSOMRouting, sc.SOMRouting]
    routers += [sc.DynamicRouting, sc.KMeansRouting] if dim == 16 else []
    kernels = call(compiled, capability, usual_layers, routers, dim)
    assert {kernel.name for kernel in kernels} == PRODUCTS | OTHERS or dim != 16
    assert [kernel for kernel in kernels if kernel.spilled or kernel.narrow_products] == []
    assert all(kernel.on_tensor_cores for kernel in kernels if kernel.name in PRODUCTS)


@pytest.mark.parametrize("capability", [75, 86, 89])
def test_the_largest_tiles_fit_in_the_shared_memory_of_smaller_devices(call, capability):
    kernels = call(compiled, capability, largest_tiles)
    assert "compete" in {kernel.name for kernel in kernels}
    assert [kernel for kernel in kernels if kernel.shared_kb > SHARED_MEMORY[capability]] == []


def test_the_self_check_has_run_every_variant_that_a_call_launches():
    if not at_least("triton", "3.4"):
        pytest.skip("needs the hooks of triton 3.4")
    with process(int, TRITON_INTERPRET="0") as call:  # which has compiled nothing
        launched, unchecked = call(unchecked_variants)
    assert launched > 30
    assert unchecked == set()
