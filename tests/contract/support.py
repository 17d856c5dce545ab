"""Ways to pick cases and to look at a layer, whatever it returns."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves

import somcaps
from somcaps.generative import CapsuleMixture, TopDownAttention
from tests.contract.registry import CASES

#: Compilers and exporters take seconds a case, so by default they see a selection.
EXHAUSTIVE = os.environ.get("SOMCAPS_EXHAUSTIVE") == "1"


def each(wanted=lambda case: True, quick=lambda case: True):
    """Run a test over the cases that ``wanted`` picks. Only the ``quick`` ones are in the quick tier."""
    cases = [
        pytest.param(case, marks=() if quick(case) else pytest.mark.slow) for case in CASES if wanted(case)
    ]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def layer_classes():
    """Return the modules that the contract holds for."""
    exported = [getattr(somcaps, name) for name in somcaps.__all__]
    modules = {cls for cls in exported if isinstance(cls, type) and issubclass(cls, torch.nn.Module)}
    return modules - {somcaps.Router} | {CapsuleMixture, TopDownAttention}


def classes_in(case):
    """Return the classes of a case's modules. One of the tests' own counts as the class that it adapts."""
    found = {type(part) for part in case.build("cpu").modules()}
    return found | {cls.__base__ for cls in found if cls.__module__.startswith("tests.")}


def outputs(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def rows(result, index):
    """Return these samples of each output. A mean over the batch has none."""
    return [out[index] for out in outputs(result) if out.dim() > 0]


def loss_of(result):
    """Weigh each output differently, so that gradients do not cancel by symmetry."""
    floats = [out for out in outputs(result) if out.is_floating_point()]
    return sum(
        (out * torch.arange(out.numel(), device=out.device).cos().view(out.shape)).sum() for out in floats
    )


def leaves(inputs):
    return tuple(x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs)


def gradients(loss, layer, inputs):
    wanted = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
    return list(torch.autograd.grad(loss, wanted, materialize_grads=True))


def state(layer):
    return {name: buffer.clone() for name, buffer in layer.named_buffers()}


def step(layer, inputs, call=None, **keywords):
    """Return everything that one forward and backward pass yields."""
    inputs = leaves(inputs)
    result = (layer if call is None else call)(*inputs, **keywords)
    return {
        "outputs": [out.detach() for out in outputs(result)],
        "gradients": gradients(loss_of(result), layer, inputs),
        "state": {name: value.clone() for name, value in layer.state_dict().items()},
    }


def freeze(layer):
    """Stop every map in ``layer``, staying in training mode."""
    for part in layer.modules():
        if hasattr(part, "frozen"):
            part.frozen = True
    return layer


def shortened(layer):
    """Cut every router to two iterations at most. Tracers take seconds over a third, which repeats one."""
    for part in layer.modules():
        if not EXHAUSTIVE and getattr(part, "iterations", 0) > 2:
            part.iterations = 2
    return layer


def moves(case):
    """Return whether the case has a map that moves in training."""
    return any(hasattr(part, "frozen") for part in case.build("cpu").modules())


def ragged_mask(x):
    """Return a mask over the first two axes of ``x``, with sample 0 empty and sample 1 whole."""
    mask = torch.rand(x.shape[:2]) < 0.6
    mask[:1], mask[1:2] = False, True
    return mask.to(x.device)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def selected(case):
    """Pick one case of each line, and one that covers stored and shared votes."""
    return EXHAUSTIVE or case.first or case.name == "SOMRouting-shared-formed"
