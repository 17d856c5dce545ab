"""The blocked kernels, with blocks so small that there are several and the last is short."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from somcaps.ops import blocked
from tests.contract.support import assert_near, loss_of

SIZES = {"b": 2, "i": 7, "e": 3, "f": 3, "j": 4, "d": 5}
# name: the einsum that it computes; a repeated argument is the last one.
KERNELS = {
    "similarity": "ieb,jdie,jdb->ijb",
    "weighted_sum": "ijb,ieb,jdie->jdb",
    "quadratic_form": "ijef,ieb,ifb->ijb",
}
pytestmark = pytest.mark.parametrize("name", KERNELS)


@pytest.fixture(autouse=True, params=[1, 60], ids=["one-child", "several-children"])
def _small_blocks(request, monkeypatch):
    monkeypatch.setattr(blocked, "CPU_BLOCK", request.param)


def arguments(name, dtype=torch.float64):
    terms = KERNELS[name].split("->")[0].split(",")[: 2 if name == "quadratic_form" else 3]
    return [torch.randn([SIZES[axis] for axis in term], dtype=dtype, requires_grad=True) for term in terms]


def plain(name, *tensors):
    return torch.einsum(KERNELS[name], *(*tensors, tensors[-1])[:3])


def with_gradients(result, tensors):
    return result, torch.autograd.grad(loss_of(result), [x for x in tensors if x.requires_grad])


def test_values_and_each_gradient_alone_and_together(name):
    for only in (None, *range(len(arguments(name)))):
        tensors = [x.requires_grad_(only in (None, index)) for index, x in enumerate(arguments(name))]
        found = getattr(blocked, name)(*tensors)
        assert_near(with_gradients(found, tensors), with_gradients(plain(name, *tensors), tensors))


def test_the_backward_pass_keeps_only_the_inputs(name):
    tensors, saved = arguments(name), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        getattr(blocked, name)(*tensors)
    assert saved == [x.shape for x in tensors]


def test_first_and_second_derivatives(name):
    assert gradcheck(getattr(blocked, name), arguments(name), fast_mode=True)
    assert gradgradcheck(getattr(blocked, name), arguments(name), fast_mode=True)


def test_forward_mode_derivatives(name):
    tensors, tangents = tuple(arguments(name)), tuple(arguments(name))
    expected = torch.func.jvp(lambda *xs: plain(name, *xs), tensors, tangents)
    assert_near(torch.func.jvp(getattr(blocked, name), tensors, tangents), expected)


def test_vmap_of_grad_over_each_argument(name):
    tensors = arguments(name)
    every = tuple(range(len(tensors)))
    for index in every:
        stacked = [
            torch.randn(3, *x.shape, dtype=x.dtype) if k == index else x for k, x in enumerate(tensors)
        ]
        axes = tuple(0 if k == index else None for k in every)
        found, expected = (
            torch.vmap(torch.func.grad(lambda *xs, f=f: loss_of(f(*xs).square()), every), axes)(*stacked)
            for f in (getattr(blocked, name), lambda *xs: plain(name, *xs))
        )
        assert_near(found, expected)


def test_a_backward_pass_under_autocast_stays_in_float32(name):
    tensors = arguments(name, torch.float32)
    result = getattr(blocked, name)(*tensors)
    with torch.autocast("cpu", torch.bfloat16):
        found = with_gradients(result, tensors)
    assert_near(found, with_gradients(plain(name, *tensors), tensors), 1e-4)
