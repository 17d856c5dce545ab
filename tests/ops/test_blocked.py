"""The blocked kernels, with blocks so small that there are several and the last is short."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from somcaps.ops import dispatch, operators
from somcaps.ops.registration import Form
from tests.contract.support import assert_near, loss_of

SIZES = {"b": 2, "i": 7, "e": 3, "j": 4, "d": 5}
# name: its arguments' axes, and what it computes.
KERNELS = {
    "similarity": ("bie jdie bjd", lambda x, w, c: torch.einsum("bie,jdie,bjd->ijb", x, w, c)),
    "weighted_sum": ("bie jdie ijb", lambda x, w, a: torch.einsum("bie,jdie,ijb->bjd", x, w, a)),
    "distances": (
        "bie jdie bjd",
        lambda x, w, c: (torch.einsum("bie,jdie->ibjd", x, w) - c).square().sum(3).mT,
    ),
}
pytestmark = pytest.mark.parametrize("name", KERNELS)


@pytest.fixture(autouse=True, params=[1, 60], ids=["one-child", "several-children"])
def _small_blocks(request, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", request.param)


@pytest.fixture
def ran(name, monkeypatch):
    """The passes that went through the blocked kernels."""
    calls, forms = [], operators.PRODUCTS[name].forms

    def noted(label, kernel):
        return lambda *arguments: calls.append(label) or kernel(*arguments)

    forward, backward = forms["torch"][:2]
    monkeypatch.setitem(forms, "torch", Form(noted("forward", forward), noted("backward", backward)))
    return calls


def arguments(name, dtype=torch.float64):
    terms = KERNELS[name][0].split()
    return [torch.randn([SIZES[axis] for axis in term], dtype=dtype, requires_grad=True) for term in terms]


def plain(name, *tensors):
    return KERNELS[name][1](*tensors)


def blocked(name):
    return partial(operators.product, name, "torch")


def with_gradients(result, tensors):
    return result, torch.autograd.grad(loss_of(result), [x for x in tensors if x.requires_grad])


def test_values_and_each_gradient_alone_and_together(name, ran):
    for only in (None, *range(len(arguments(name)))):
        tensors = [x.requires_grad_(only in (None, index)) for index, x in enumerate(arguments(name))]
        found = blocked(name)(*tensors)
        assert_near(with_gradients(found, tensors), with_gradients(plain(name, *tensors), tensors))
        assert ran == ["forward", "backward"]
        ran.clear()


def test_the_backward_pass_keeps_only_the_inputs(name, ran):
    tensors, saved = arguments(name), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        blocked(name)(*tensors)
    assert saved == [x.shape for x in tensors]
    assert ran == ["forward"]


def test_first_and_second_derivatives(name, ran):
    assert gradcheck(blocked(name), arguments(name), fast_mode=True)
    assert gradgradcheck(blocked(name), arguments(name), fast_mode=True)
    assert set(ran) == {"forward", "backward"}


def test_forward_mode_derivatives_take_the_plain_code(name, ran):
    tensors, tangents = tuple(arguments(name)), tuple(arguments(name))
    expected = torch.func.jvp(lambda *xs: plain(name, *xs), tensors, tangents)
    assert_near(torch.func.jvp(blocked(name), tensors, tangents), expected)
    assert ran == []


def test_vmap_of_grad_over_each_argument_takes_the_plain_code(name, ran):
    tensors = arguments(name)
    every = tuple(range(len(tensors)))
    for index in every:
        stacked = [
            torch.randn(3, *x.shape, dtype=x.dtype) if k == index else x for k, x in enumerate(tensors)
        ]
        axes = tuple(0 if k == index else None for k in every)
        found, expected = (
            torch.vmap(torch.func.grad(lambda *xs, f=f: loss_of(f(*xs).square()), every), axes)(*stacked)
            for f in (blocked(name), lambda *xs: plain(name, *xs))
        )
        assert_near(found, expected)
    assert ran == []


def test_a_backward_pass_under_autocast_stays_in_float32(name, ran):
    tensors = arguments(name, torch.float32)
    result = blocked(name)(*tensors)
    with torch.autocast("cpu", torch.bfloat16):
        found = with_gradients(result, tensors)
    assert_near(found, with_gradients(plain(name, *tensors), tensors), 1e-4)
    assert ran == ["forward", "backward"]
