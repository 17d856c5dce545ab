"""Options that change at every step do not make a compiled module compile again."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import somcaps
from somcaps import CapsuleLayer, PerSampleSOMRouting, ReducedVotes, SOMRouting, SpreadLoss
from tests.contract.support import assert_near, outputs


def follow(module, scheduled, names, inputs):
    """Run ``module`` compiled and not, through a schedule of the options of its part ``scheduled``."""
    # "eager" would miss a number that the later passes of the compiler fix at its first value.
    counter, twin = CompileCounterWithBackend("aot_eager"), copy.deepcopy(module)
    compiled = torch.compile(module, backend=counter, fullgraph=True)
    try:
        for value in (1.0, 0.9, 0.7, 1.0, 0.2):
            for part in (module.get_submodule(scheduled), twin.get_submodule(scheduled)):
                for name in names:
                    setattr(part, name, (value, value / 2) if name == "thetas" else value)
            assert_near(outputs(compiled(*inputs)), outputs(twin(*inputs)), 1e-5)
    finally:
        torch.compiler.reset()
    assert counter.frame_count <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "names"),
    [
        (SOMRouting, {}, ["lr", "thetas", "total_weight"]),
        (SOMRouting, {"winners": "softmax", "parent_norm": "unit", "radical": True}, ["lr", "thetas"]),
        (PerSampleSOMRouting, {}, ["lr", "thetas", "sharpness"]),
        (PerSampleSOMRouting, {"rule": "literal"}, ["lr", "thetas"]),
        (somcaps.VMFRouting, {"iterations": 2}, ["kappa"]),
        (somcaps.EMRouting, {"iterations": 1}, ["inverse_temperature", "min_variance"]),
    ],
)
def test_routers(kind, options, names):
    layer = CapsuleLayer(ReducedVotes(5, 3, 4, 6), kind(4, 6, **options)).requires_grad_(False)
    follow(layer, "routing", names, (torch.randn(3, 5, 3),))


def test_the_spread_loss():
    follow(SpreadLoss(), "", ["margin"], (torch.rand(3, 4), torch.tensor([0, 1, 3])))
