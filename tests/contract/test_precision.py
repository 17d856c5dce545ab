"""Narrow types, autocast, and inputs at the ends of the range."""

import copy

import pytest
import torch

from tests.contract.support import assert_near, assert_same, each, moves, outputs, step

NARROW = [torch.float16, torch.bfloat16]


def all_finite(found):
    return all(x.isfinite().all() for x in (*found["outputs"], *found["gradients"], *found["state"].values()))


def maps(layer):
    return [x for name, x in layer.named_buffers() if name.endswith(("parents", "codebook"))]


def has_map(case):
    return bool(maps(case.build("cpu")))


def narrowed_by_method(case, device, dtype):
    return case.build(device).to(dtype)


def narrowed_by_argument(case, device, dtype):
    return case.build(device, dtype)


def narrowed_by_loading(case, device, dtype):
    layer = case.build(device)
    stored = {name: x.to(dtype) if x.is_floating_point() else x for name, x in layer.state_dict().items()}
    layer.load_state_dict(stored, assign=True)
    return layer


@each()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zero_input_is_finite(case, device, dtype):
    inputs = case.inputs(device, dtype)
    inputs[0].zero_()
    assert all_finite(step(case.build(device, dtype), inputs))


@each()
@pytest.mark.parametrize("dtype", NARROW)
def test_autocast_trains_and_keeps_its_state_wide(case, device, dtype):
    layer, inputs = case.build(device), case.inputs(device)

    def call(*inputs):
        with torch.autocast(device.type, dtype):
            return layer(inputs[0].to(dtype), *inputs[1:])

    types = [x.dtype for x in layer.state_dict().values()]
    assert all_finite(step(layer, inputs, call))
    assert [x.dtype for x in layer.state_dict().values()] == types


@each(lambda case: case.votes)
@pytest.mark.parametrize("dtype", NARROW)
def test_autocast_does_not_reach_into_routing(case, device, dtype):
    layer, (x,) = case.build(device), case.inputs(device)
    module, x = (layer, x) if case.fused else (layer.routing, layer.votes(x).detach())
    twin, x = copy.deepcopy(module), x.to(dtype)
    with torch.autocast(device.type, dtype):
        found = module(x)
    assert_near(found, twin(x.float()), 1e-6)
    assert_near(module.state_dict(), twin.state_dict(), 1e-6)


@each(lambda case: case.fused)
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("narrowed", [narrowed_by_method, narrowed_by_argument, narrowed_by_loading])
def test_a_narrow_layer_answers_in_its_type_and_keeps_its_map_wide(case, device, dtype, narrowed):
    layer = narrowed(case, device, dtype)
    found = step(layer, case.inputs(device, dtype))
    assert all_finite(found)
    assert {x.dtype for x in (*found["outputs"], *layer.parameters()) if x.is_floating_point()} == {dtype}
    assert all(parents.dtype == torch.float32 for parents in maps(layer))


@each(lambda case: case.first and has_map(case))
def test_casts_never_round_the_map(case, device):
    layer = case.build(device)
    before = copy.deepcopy(maps(layer))
    assert_same(maps(layer.half()), before)
    assert_same(maps(layer.bfloat16()), before)
    assert_same(maps(layer.double()), [parents.double() for parents in before])
    assert_same(maps(layer.half()), before)


@each(lambda case: case.votes and case.fused and moves(case))
def test_a_narrow_layer_updates_its_map_as_a_wide_one_does(case, device):
    narrow, (x,) = case.build(device, torch.bfloat16), case.inputs(device, torch.bfloat16)
    wide = copy.deepcopy(narrow).float()
    narrow(x), wide(x.float())
    assert_near(maps(narrow), maps(wide), 1e-6)


@each()
def test_float32_agrees_with_float64(case, device):
    layer, inputs = case.build(device), case.inputs(device)
    wide = copy.deepcopy(layer).double()(*[x.double() if x.is_floating_point() else x for x in inputs])
    for found, expected in zip(outputs(layer(*inputs)), outputs(wide), strict=True):
        assert_near(found, expected.to(found.dtype), 2e-3 if device.type == "cuda" else 2e-4)  # TF32
