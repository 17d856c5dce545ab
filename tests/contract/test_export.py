"""torch.export and ONNX, in eval mode and with a dynamic batch.

The exporters cost seconds a call, so many cases go through them side by side, as one module.
"""

import io

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from tests.conftest import reseed
from tests.contract.registry import CASES
from tests.contract.support import (
    EXHAUSTIVE,
    assert_near,
    classes_in,
    each,
    layer_classes,
    outputs,
    ragged_mask,
    selected,
    shortened,
)


def deployed_and_the_rest():
    """Split the selection into cases that hold every class between them, and the others."""
    deployed, rest, seen = [], [], set()
    for case in filter(selected, CASES):
        classes = classes_in(case) & layer_classes()
        (rest if classes <= seen else deployed).append(case)
        seen |= classes
    return deployed, rest


DEPLOYED, REST = deployed_and_the_rest()


class SideBySide(nn.Module):
    def __init__(self, cases, device):
        super().__init__()
        self.cases, self.device = cases, device
        self.layers = nn.ModuleList(shortened(case.build(device)) for case in cases)
        self.eval()

    def draw(self, batch):
        calls = []
        for case in self.cases:
            inputs = case.inputs(self.device, batch=batch)
            calls.append((inputs, {"mask": ragged_mask(inputs[0]).flip(0)} if case.masked else {}))
        return calls

    def forward(self, calls):
        return {
            case.name: outputs(layer(*inputs, **keywords))
            for case, layer, (inputs, keywords) in zip(self.cases, self.layers, calls, strict=True)
        }

    def export(self, strict=False):
        calls, batch = self.draw(7), torch.export.Dim("batch", min=1, max=10_000)
        shapes = tree_map(lambda _: {0: batch}, (calls,))
        return torch.export.export(self, (calls,), dynamic_shapes=shapes, strict=strict)

    def assert_matches(self, run):
        for batch in (1, 3, 20):
            calls = self.draw(batch)
            expected, structure = tree_flatten(self(calls))
            assert_near(
                tree_unflatten(outputs(run(calls)), structure), tree_unflatten(expected, structure), 1e-4
            )


@pytest.fixture(
    scope="module",
    params=[[case] for case in CASES] if EXHAUSTIVE else [DEPLOYED],
    ids=lambda cases: cases[0].name if EXHAUSTIVE else "every class",
)
def exported(request, device):
    reseed(0)
    layers = SideBySide(request.param, device)
    return layers, layers.export()


def test_every_class_is_deployed():
    assert set().union(*map(classes_in, DEPLOYED)) >= layer_classes()


@pytest.mark.slow
def test_exports_saves_and_loads(exported):
    layers, program = exported
    assert "ops.somcaps" not in program.graph_module.code, "the program needs an operator of this package"
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    layers.assert_matches(torch.export.load(file).module())


@pytest.mark.slow
def test_onnxruntime_matches(exported, device):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    layers, program = exported
    model = torch.onnx.export(program, dynamo=True, verbose=False).model_proto.SerializeToString()
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def run(calls):
        feed = zip(session.get_inputs(), outputs(calls), strict=True)
        found = session.run(None, {slot.name: x.cpu().numpy() for slot, x in feed})
        return [torch.from_numpy(x).to(device) for x in found]

    layers.assert_matches(run)


@pytest.mark.slow
def test_other_options_export_too(device):
    layers = SideBySide(REST, device)
    program = layers.export()
    assert "ops.somcaps" not in program.graph_module.code
    layers.assert_matches(program.module())


@each(lambda case: case.name == "SOMRouting-reduced-fused")
def test_strict_export(case, device):
    layer, (x,) = case.build(device).eval(), case.inputs(device)
    shapes = [{0: torch.export.Dim("batch", min=1, max=10_000)}] * 2
    program = torch.export.export(layer, (x, ragged_mask(x)), dynamic_shapes=shapes, strict=True).module()
    for batch in (1, 3):
        inputs = x[:batch], ragged_mask(x).flip(0)[:batch]
        assert_near(outputs(program(*inputs)), outputs(layer(*inputs)), 1e-4)


@each(lambda case: case.name == "SOMRouting-reduced-fused")
def test_torchscript_refuses_a_layer(case):
    layer = case.build("cpu")
    with pytest.raises((TypeError, RuntimeError, torch.jit.frontend.FrontendError)):
        torch.jit.script(layer)
