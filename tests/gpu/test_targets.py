"""Compile the kernels for GPUs that are not there, with the very arguments that a training step passes."""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import somcaps as sc
from benchmarks.gpu import without_launches
from somcaps.ops.nearest import nearest
from tests.contract.support import step
from tests.gpu.conftest import needs_triton, process

pytestmark = [needs_triton, pytest.mark.slow]
PRODUCTS = {"similarity", "gather", "scatter", "outer", "by_child", "by_matrix", "compete", "nearest"}
OTHERS = {"move", "move_back", "finish", "finish_back", "update"}


def compiled(capability, routers, dim, batches=(128,)):
    """Return each compiled kernel's name, spilled bytes, tensor-core instructions and 32-bit products."""
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps a cache for each device, so every target poses as another one.
    target = {
        "device": lambda: capability,
        "stream": lambda _: 0,
        "target": lambda: GPUTarget("cuda", capability, 32),
    }
    triton.runtime.driver.set_active(SimpleNamespace(**{f"get_current_{k}": v for k, v in target.items()}))
    run, kernels = triton.JITFunction.run, {}

    def compile_only(kernel, *given, **named):
        found = run(kernel, *given, **named | {"warmup": True})
        kernels[found.hash] = found

    with without_launches(stub=False), mock.patch.object(triton.JITFunction, "run", compile_only):
        for batch in batches:
            for router in routers:
                layer = sc.CapsuleLayer(sc.ReducedVotes(144, 8, 10, dim), router(10, dim), backend="triton")
                step(layer, (torch.zeros(batch, 144, 8),))
            nearest(torch.zeros(batch, dim), torch.zeros(100, dim), backend="triton")

    def spilled(kernel):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(kernel.asm["cubin"])
            tool = next(Path(triton.__file__).parent.rglob("cuobjdump"))
            return int(
                re.search(
                    r"STACK:(\d+)", subprocess.check_output([tool, "-res-usage", file.name], encoding="utf-8")
                )[1]
            )

    return [
        (
            k.name,
            spilled(k),
            len(re.findall(r"wgmma\.mma|mma\.sync", k.asm["ptx"])),
            re.findall(r"arith\.muli .*[ x]i32>? loc", k.asm["ttir"]),
        )
        for k in kernels.values()
    ]


@pytest.fixture(scope="module")
def call():
    with process(int, TRITON_INTERPRET="0") as function:
        yield function


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dim", [16, 32])
def test_every_product_uses_tensor_cores_and_nothing_spills_or_can_overflow(call, capability, dim):
    routers = [
        sc.PerSampleSOMRouting,
        sc.SOMRouting,
        *([sc.DynamicRouting, sc.KMeansRouting] if dim == 16 else []),
    ]
    kernels = call(compiled, capability, routers, dim)
    assert {name for name, *_ in kernels} == PRODUCTS | OTHERS or dim != 16
    assert [(name, spilled) for name, spilled, *_ in kernels if spilled] == []
    assert [name for name, _, products, _ in kernels if name in PRODUCTS and not products] == []
    assert [(name, narrow) for name, *_, narrow in kernels if narrow] == []


def test_a_new_batch_size_compiles_nothing(call):
    routers = [sc.PerSampleSOMRouting, sc.SOMRouting]
    assert len(call(compiled, 90, routers, 16, (1, 16, 37, 128, 1000))) == len(
        call(compiled, 90, routers, 16)
    )
