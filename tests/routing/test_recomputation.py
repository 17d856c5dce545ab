"""Activation checkpointing around a map that moves: right or refused, never silently wrong."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from somcaps import CapsuleLayer, ReducedVotes, SOMRouting
from tests.contract.support import assert_near, step


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def checkpointed(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


def assert_right_or_refused(run, expected, message="outside the checkpoint"):
    """Which of the two it is depends on what this version of torch chooses to recompute."""
    try:
        assert_near(run(), expected)
    except RuntimeError as error:
        if not re.search(message, str(error)):
            raise


@pytest.fixture
def layer():
    yield CapsuleLayer(ReducedVotes(5, 3, 4, 6), SOMRouting(4, 6)).double()
    torch.compiler.reset()


@pytest.fixture
def x():
    return torch.randn(7, 5, 3, dtype=torch.float64)


@pytest.mark.slow
def test_a_checkpoint_around_a_compiled_layer_is_refused_before_a_second_update(layer, x):
    twin = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match="outside the checkpoint"):
        step(layer, (x,), checkpointed(compiled(layer)))
    twin(x)
    assert_near(layer.routing.parents, twin.routing.parents)


@pytest.mark.slow
def test_a_compiled_checkpoint_is_right_or_refused(layer, x):
    twin = copy.deepcopy(layer)
    call = compiled(checkpointed(lambda x: layer(x).scores))
    assert_right_or_refused(lambda: step(layer, (x,), call), step(twin, (x,), lambda x: twin(x).scores))


@pytest.mark.parametrize(
    "wrap", [checkpointed, lambda f: checkpointed(compiled(f))], ids=["eager", "compiled"]
)
def test_freezing_is_no_way_around_an_update_before_the_backward_pass(layer, x, wrap):
    layer.routing.frozen = True
    scores = wrap(layer)(x).scores
    layer.routing.frozen = False
    layer(x)
    layer.routing.frozen = True
    with pytest.raises(RuntimeError, match="outside the checkpoint"):
        scores.sum().backward()


def test_a_trained_map_may_be_checkpointed_once_frozen(layer, x):
    layer(x)
    layer.routing.frozen = True
    with pytest.raises(RuntimeError, match="outside the checkpoint"):
        step(layer, (x,), checkpointed(layer))
    layer.load_state_dict(layer.state_dict())
    assert_near(step(layer, (x,), checkpointed(layer)), step(layer, (x,)))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_remedy_of_checkpointing_the_layers_before(layer, x, wrap):
    net = nn.Sequential(nn.Linear(3, 3).double(), layer.votes, layer.routing)
    twin, front = copy.deepcopy(net), checkpointed(net[:2])
    assert_near(step(net, (x,), wrap(lambda x: net[2](front(x)))), step(twin, (x,)))


@pytest.mark.slow
def test_a_compiler_told_to_save_memory_never_recomputes_from_the_moved_map(layer, x):
    twin = copy.deepcopy(layer)
    call = torch.compile(layer, backend="aot_eager_decomp_partition", fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_right_or_refused(
            lambda: step(layer, (x,), call), step(twin, (x,)), "outside the checkpoint|inplace operation"
        )
