"""torch.compile, with backends that trace and generate no code."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from somcaps import CapsuleLayer, ReducedVotes, SOMRouting
from tests.contract.support import (
    EXHAUSTIVE,
    assert_near,
    each,
    moves,
    outputs,
    ragged_mask,
    selected,
    shortened,
    step,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@each(
    selected,
    quick=lambda case: case.name in ("SOMRouting-reduced-fused", "PerSampleSOMRouting-reduced-fused"),
)
def test_compiles_whole_and_once_for_each_mode(case, device):
    layer = shortened(case.build(device))
    # Tracing the backward pass as well doubles the time, and matters most where a buffer is written.
    counter = CompileCounterWithBackend("aot_eager" if EXHAUSTIVE or moves(case) else "eager")
    eager, compiled = copy.deepcopy(layer), torch.compile(layer, backend=counter, fullgraph=True)
    for _ in range(3):
        inputs = case.inputs(device)
        keywords = {"mask": ragged_mask(inputs[0])} if case.masked else {}
        found = step(layer.train(), inputs, compiled, **keywords)
        assert_near(found, step(eager.train(), inputs, **keywords), 1e-4)
        layer.eval(), eager.eval()
        with torch.no_grad():
            assert_near(outputs(compiled(*inputs)), outputs(eager(*inputs)), 1e-4)
    assert counter.frame_count == 2


@pytest.mark.slow
def test_batch_sizes_and_a_schedule_for_the_map_stop_recompiling_under_autocast(device):
    layer = CapsuleLayer(ReducedVotes(5, 3, 4, 6), SOMRouting(4, 6), device=device)
    counter = CompileCounterWithBackend("aot_eager")
    eager, compiled = copy.deepcopy(layer), torch.compile(layer, backend=counter, fullgraph=True)
    for batch in range(7, 12):
        x = torch.randn(batch, 5, 3, device=device, dtype=torch.bfloat16)
        layer.routing.lr = eager.routing.lr = 1 / batch
        with torch.autocast(device.type, torch.bfloat16):
            assert_near(outputs(compiled(x)), outputs(eager(x)), 1e-5)
    assert counter.frame_count <= 2


def test_stacking_on_a_shared_map_is_refused_when_compiled_too():
    net = torch.nn.Sequential(SOMRouting(4, 6, capsules="map"), ReducedVotes(4, 6, 2, 3))
    with pytest.raises(ValueError, match="capsules='pose'"):
        torch.compile(net, backend="eager")(torch.randn(2, 5, 4, 6))
