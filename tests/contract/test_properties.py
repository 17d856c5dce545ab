"""Symmetries and identities, on random sizes and seeds."""

import copy
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.autograd.functional import jacobian

from somcaps.ops import dispatch
from tests.conftest import reseed
from tests.contract.cases import CHILD_DIM
from tests.contract.registry import CASES
from tests.contract.support import assert_near, each, freeze, leaves, outputs, ragged_mask, step

F64 = torch.float64
seeds = st.integers(0, 2**16)
sizes = st.tuples(seeds, st.integers(1, 5), st.integers(1, 7), st.integers(2, 5), st.integers(3, 6))
few = settings(max_examples=5)


def drawn(case, device, seed, batch, children, parents, dim):
    reseed(seed)
    # The compiled kernels take float32 alone.
    dtype = torch.float32 if case.backend == "auto" else F64
    layer = case.build(device, dtype, children=children, parents=parents, dim=dim)
    # Larger than at the start of training, so that the rule is far from linear.
    return layer, 2 * torch.randn(batch, children, CHILD_DIM, dtype=dtype).to(device)


def assert_agree(found, expected):
    """Compare to nine digits in float64, and to three of each tensor's largest entry in float32."""
    for one, other in zip(outputs(found), outputs(expected), strict=True):
        tolerance = 1e-3 if one.dtype == torch.float32 else 1e-9
        scale = max(1.0, float(other.detach().abs().max())) if one.is_floating_point() else 1
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * scale)


def scored(layer, *inputs):
    """Return the outputs of one training pass, and the buffers that it leaves."""
    return outputs(layer(*inputs)), dict(layer.named_buffers())


@each()
def test_permuting_the_batch_permutes_the_outputs(case, device):
    layer, inputs = case.build(device, F64), case.inputs(device, F64)
    order = torch.tensor([3, 6, 0, 5, 1, 4, 2])
    found = scored(copy.deepcopy(layer), *[x[order] for x in inputs])
    expected, buffers = scored(layer, *inputs)
    assert_near(found, ([out[order] if out.dim() else out for out in expected], buffers))


@each(lambda case: case.votes)
@few
@given(size=sizes)
def test_the_order_of_children_does_not_matter(case, device, size):
    layer, x = drawn(case, device, *size)
    twin, order = copy.deepcopy(layer), torch.randperm(x.shape[1])
    twin.votes.weight.data = layer.votes.weight.data[:, :, order]
    assert_agree(scored(twin, x[:, order]), scored(layer, x))


@each(lambda case: case.votes)
@few
@given(size=sizes)
def test_permuting_the_parents_permutes_the_outputs(case, device, size):
    layer, x = drawn(case, device, *size)
    twin, order = copy.deepcopy(layer), torch.randperm(layer.routing.num_parents)
    by_parent = [t for t in twin.routing.state_dict().values() if t.shape[:1] == order.shape]
    for tensor in by_parent + ([twin.votes.weight.data] if case.votes == "reduced" else []):
        tensor.copy_(tensor[order])
    assert_agree(outputs(twin(x)), [out[:, order] for out in outputs(layer(x))])


@each(lambda case: case.votes)
@few
@given(size=sizes)
def test_a_masked_child_equals_a_removed_one(case, device, size):
    layer, x = drawn(case, device, *size)
    keep = torch.rand(x.shape[1]) < 0.5
    keep[-1] = True
    smaller = case.build(device, x.dtype, children=int(keep.sum()), parents=size[3], dim=size[4])
    smaller.routing = copy.deepcopy(layer.routing)
    smaller.votes.weight.data = layer.votes.weight.data[:, :, keep]
    x[:, ~keep] = torch.nan
    found = step(layer, (x,), mask=keep.expand(len(x), -1).to(device))
    by_children, by_weight = found["gradients"][:2]
    found["gradients"][:2] = by_children[:, keep], by_weight[:, :, keep]
    found["state"]["votes.weight"] = found["state"]["votes.weight"][:, :, keep]
    assert not by_weight[:, :, ~keep].any()
    assert_agree(found, step(smaller, (x[:, keep],)))


@each(lambda case: case.votes and case.fused)
@settings(max_examples=10)
@given(size=sizes, masked=st.booleans(), training=st.booleans(), block=st.sampled_from([50, 2**30]))
def test_the_fast_path_equals_routing_the_votes(case, device, size, masked, training, block):
    layer, x = drawn(case, device, *size)
    literal = copy.deepcopy(layer.train(training))
    literal.fused, literal.backend = False, "reference"
    mask = ragged_mask(x).flip(0) if masked else None
    with patch.multiple(dispatch, CPU_BLOCK=block, ACCELERATOR_BLOCK=block):
        assert_agree(step(layer, (x,), mask=mask), step(literal, (x,), mask=mask))


@pytest.mark.parametrize(
    ("case", "masked"),
    # Without a mask, one case of each line will do: the test above holds the other paths to it.
    # In float64 "auto" is "torch", so a router has no need of both.
    [(case, True) for case in CASES if case.masked and not (case.votes and case.backend == "auto")]
    + [(case, False) for case in CASES if case.first],
    ids=lambda value: getattr(value, "name", value),
)
def test_first_and_second_derivatives_when_frozen(case, device, masked):
    layer, inputs = freeze(case.build(device, F64)), leaves(case.inputs(device, F64, batch=3))
    keywords = {"mask": ragged_mask(inputs[0])} if masked else {}
    parameters = dict(layer.named_parameters())

    def function(*tensors):
        given = dict(zip(parameters, tensors[len(inputs) :], strict=True))
        result = torch.func.functional_call(layer, given, tensors[: len(inputs)], keywords)
        if hasattr(layer, "num_codes"):  # a straight-through gradient is no derivative
            return result.loss
        return torch.cat([out.flatten() for out in outputs(result)])

    tensors = (*inputs, *parameters.values())
    assert gradcheck(function, tensors, fast_mode=True, nondet_tol=1e-10)
    assert gradgradcheck(function, tensors, fast_mode=True, nondet_tol=1e-10)


@each(lambda case: case.first)
def test_forward_mode_and_vectorised_jacobians_agree_with_the_backward_pass(case, device):
    # In float32, so that the compiled kernels have to step aside.
    layer, (x, *rest) = freeze(case.build(device)), case.inputs(device, batch=2)

    def function(x):
        flat = torch.cat([out.flatten() for out in outputs(layer(x, *rest))])
        return torch.arange(2 * len(flat), device=device).cos().view(2, -1) @ flat

    expected, direction = jacobian(function, x), torch.randn_like(x)
    assert_near(jacobian(function, x, vectorize=True), expected, 1e-3)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent
    assert_near(found, expected.flatten(1) @ direction.flatten(), 1e-3)
