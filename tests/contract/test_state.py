"""State and gradients: what breaks a layer that changes a buffer inside ``forward``."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.contract.support import (
    assert_near,
    assert_same,
    each,
    freeze,
    gradients,
    leaves,
    loss_of,
    moves,
    outputs,
    rows,
    state,
    step,
)

F64 = torch.float64


@each()
@pytest.mark.parametrize("first_trains", [True, False])
def test_two_forwards_then_one_backward(case, device, first_trains):
    layer = case.build(device, F64)
    twin = copy.deepcopy(layer)
    a, b = case.inputs(device, F64), case.inputs(device, F64)
    apart = step(twin.train(first_trains), a)["gradients"], step(twin.train(), b)["gradients"]
    a, b = leaves(a), leaves(b)
    first = layer.train(first_trains)(*a)
    (loss_of(first) + loss_of(layer.train()(*b))).backward()
    count = sum(x.requires_grad for x in a)
    assert_near([x.grad for x in (*a, *b) if x.requires_grad], apart[0][:count] + apart[1][:count])
    for parameter, one, two in zip(layer.parameters(), apart[0][count:], apart[1][count:], strict=True):
        assert_near(parameter.grad, one + two)


@each()
def test_outputs_survive_later_steps(case, device):
    layer = case.build(device)
    kept = [outputs(layer.train(mode)(*case.inputs(device))) for mode in (False, True)]
    copies = [[out.clone() for out in result] for result in kept]
    layer(*case.inputs(device))
    assert_same(kept, copies)


@each()
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_right_or_refused(case, device, reentrant):
    layer, inputs = case.build(device, F64), case.inputs(device, F64)

    def run(layer):
        xs = leaves(inputs)
        layer.zero_grad()
        loss_of(checkpoint(layer, *xs, use_reentrant=reentrant)).backward()
        return [x.grad for x in (*xs, *layer.parameters()) if x.requires_grad]

    if moves(case):
        with pytest.raises(RuntimeError, match="outside the checkpoint"):
            run(copy.deepcopy(layer))
    assert_near(run(freeze(layer)), step(layer, inputs)["gradients"])


@each()
@pytest.mark.parametrize("stop", [torch.nn.Module.eval, freeze])
def test_eval_and_frozen_keep_buffers_and_pass_gradients(case, device, stop):
    layer = stop(case.build(device))
    before = state(layer)
    found = step(layer, case.inputs(device))["gradients"]
    assert_same(state(layer), before)
    assert found[0].abs().sum() > 0


@each(moves)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_only_eval_and_frozen_stop_the_map(case, device, context):
    layer, inputs = case.build(device).requires_grad_(False), case.inputs(device)
    twin, before = copy.deepcopy(layer), state(layer)
    with context():
        layer(*inputs)
    step(twin, inputs)
    assert_near(state(layer), state(twin), 1e-5)
    assert not all(
        torch.equal(value, before[name]) for name, value in layer.state_dict().items() if name in before
    )
    step(layer, inputs)  # nothing of inference mode stays behind


@each()
def test_per_sample_gradients_by_vmap(case, device):
    layer, inputs = freeze(case.build(device, F64)), case.inputs(device, F64, batch=3)
    parameters = dict(layer.named_parameters())

    def loss(parameters, *sample):
        return loss_of(torch.func.functional_call(layer, parameters, tuple(x[None] for x in sample)))

    found = torch.vmap(torch.func.grad(loss, (0, 1)), (None, *[0] * len(inputs)))(parameters, *inputs)
    for index in range(3):
        sample = leaves(x[index] for x in inputs)
        expected = gradients(loss(parameters, *sample), layer, sample[:1])
        assert_near([found[1][index], *[found[0][name][index] for name in parameters]], expected)


@each()
def test_no_graph_or_tensor_is_kept(case, device):
    def held():
        attributes = [value for part in layer.modules() for value in vars(part).values()]
        return [x for x in (*attributes, *layer.buffers()) if isinstance(x, torch.Tensor)]

    layer = case.build(device)
    before = [x.shape for x in held()]
    layer(*leaves(case.inputs(device)))
    assert [x.shape for x in held()] == before
    assert not any(x.requires_grad for x in held())


def by_state_dict(layer, fresh):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


def by_safetensors(layer, fresh):
    safetensors = pytest.importorskip("safetensors.torch")
    fresh.load_state_dict(safetensors.load(safetensors.save(layer.state_dict())))
    return fresh


def by_pickle(layer, fresh):
    return pickle.loads(pickle.dumps(layer))


def by_deepcopy(layer, fresh):
    return copy.deepcopy(layer)


@each(lambda case: case.fused)
@pytest.mark.parametrize("restore", [by_state_dict, by_safetensors, by_pickle, by_deepcopy])
def test_training_resumes_bit_for_bit(case, device, restore):
    layer = case.build(device)
    step(layer, case.inputs(device))
    resumed, inputs = restore(layer, case.build(device)), case.inputs(device)
    assert_same(step(resumed, inputs), step(layer, inputs))


@each(lambda case: case.first)
def test_outputs_load_with_weights_only(case, device):
    result, file = case.build(device)(*case.inputs(device)), io.BytesIO()
    torch.save(result, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert type(loaded) is type(result)
    assert_same(loaded, result)


@each()
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_shows_in_its_own_sample_and_spares_the_state(case, device, bad):
    layer, inputs = case.build(device), case.inputs(device)
    before = copy.deepcopy(layer.state_dict())
    inputs[0][0] = bad
    found = outputs(layer(*inputs))
    assert not found[0][0].isfinite().all()
    assert all(out.isfinite().all() for out in rows(found, slice(1, None)))
    assert_same(layer.state_dict(), before)
    for part in layer.modules():
        assert getattr(part, "skipped_updates", 1) == 1


@each()
def test_empty_batch(case, device):
    layer = case.build(device)
    shapes = [out.shape and (0, *out.shape[1:]) for out in outputs(layer(*case.inputs(device)))]
    before = copy.deepcopy(layer.state_dict())
    found = step(layer, case.inputs(device, batch=0))
    assert [out.shape for out in found["outputs"]] == shapes
    assert not any(gradient.any() for gradient in found["gradients"])
    assert_same(found["state"], before)


@each(moves)
def test_a_transform_of_a_moving_map_is_refused_and_leaves_it_alone(case, device):
    layer, (x, *rest) = case.build(device), case.inputs(device)
    before = state(layer)
    with pytest.raises(RuntimeError, match="in-place"):
        torch.func.grad(lambda x: loss_of(layer(x, *rest)))(x)
    assert_same(state(layer), before)
