"""The default compiler, really run. A graph takes many seconds, so one network holds both SOM routers."""

import copy
import shutil
import sys

import pytest
import torch

from somcaps import CapsuleLayer, PerSampleSOMRouting, ReducedVotes, SOMRouting
from tests.contract.support import EXHAUSTIVE, assert_near, each, leaves, outputs, state, step

# The compilers that torch calls.
COMPILERS = ("cl",) if sys.platform == "win32" else ("g++", "clang++")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not any(map(shutil.which, COMPILERS)), reason="needs a C++ compiler"),
]


@pytest.fixture(autouse=True)
def _quick_start():
    from torch._inductor import config

    # Otherwise it starts a pool of workers, and one more Python for each instruction set that it probes.
    with config.patch({"compile_threads": 1, "cpp.vec_isa_ok": True}):
        yield
    torch.compiler.reset()


def two_passes(layer, call, first, second):
    """Run both forward passes before any backward: the second must spare what the first has saved."""
    return step(layer, first, lambda *inputs: (call(*inputs), call(*leaves(second)))), state(layer)


def check(layer, draw):
    eager, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True)
    for _ in range(2):
        first, second = draw(), draw()
        assert_near(two_passes(layer, compiled, first, second), two_passes(eager, eager, first, second), 1e-3)
    layer.eval(), eager.eval()
    with torch.no_grad():
        assert_near(outputs(compiled(*first)), outputs(eager(*first)), 1e-3)


def test_a_stack_of_both_som_routers_trains_and_evaluates(device):
    net = torch.nn.Sequential(
        CapsuleLayer(ReducedVotes(5, 3, 4, 6), PerSampleSOMRouting(4, 6)),
        CapsuleLayer(ReducedVotes(4, 6, 3, 2), SOMRouting(3, 2, thetas=(1.0, 0.2))),
    )
    check(net.to(device), lambda: (torch.randn(16, 5, 3, device=device),))


if EXHAUSTIVE:

    @each(lambda case: case.first)
    def test_every_line_of_the_registry(case, device):
        check(case.build(device), lambda: case.inputs(device))
