"""How the compiled operations meet autograd and torch's tracers."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from somcaps import CapsuleLayer, DynamicRouting, ReducedVotes, SOMRouting
from somcaps.ops import dispatch, operators
from somcaps.ops.rule import SoftRule
from tests.conftest import needs_cpp
from tests.contract.support import assert_near, loss_of
from tests.ops.draws import factors

pytestmark = needs_cpp


@pytest.mark.slow
def test_the_operators_pass_opcheck():
    x, w = (each.requires_grad_() for each in factors(3, 5, 4, 2, 6))
    c = torch.randn(3, 2, 6, requires_grad=True)
    calls = {
        operators.ITERATE: ("cpp", x, w, c, None, None, None, "squash", *SoftRule(2, "unit")),
        operators.COMPETE: (
            "cpp",
            x.data,
            w.data,
            c.data[0],
            torch.ones(1),
            None,
            False,
            None,
            "hard",
            False,
            False,
        ),
        operators.PRODUCTS["similarity"]: ("torch", x, w, c),
    }
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator.forward, arguments).values()) == {"SUCCESS"}


def twice(layer, x):
    loss, weight = loss_of(layer(x)), layer.votes.weight
    return [torch.autograd.grad(loss, [x, weight], retain_graph=True) for _ in range(2)]


def accumulated(layer, x):
    for _ in range(2):
        loss_of(layer(x)).backward()
    return x.grad, layer.votes.weight.grad


def hooked(layer, x):
    seen = []
    layer.votes.weight.register_hook(lambda grad: seen.append(grad.clone()))
    loss_of(layer(x)).backward()
    return seen


def children_alone(layer, x):
    return torch.autograd.grad(loss_of(layer(x)), x)


def frozen_matrices(layer, x):
    return children_alone(layer.requires_grad_(False), x)


def constant_children(layer, x):
    return torch.autograd.grad(loss_of(layer(x.detach())), layer.votes.weight)


def an_early_step_alone(layer, x):
    votes = layer.votes.lazy_votes(x)
    votes.backend = layer.backend
    first, second = votes.sum(), votes.soft_step(torch.ones(3, 6))
    votes.soft_step(second)
    return [
        torch.autograd.grad(loss_of(won), layer.votes.weight, retain_graph=True) for won in (first, second)
    ]


def penalty(layer, x):
    (grad,) = torch.autograd.grad(loss_of(layer(x)), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, layer.votes.weight])


def penalty_beside_the_loss(layer, x):
    loss = loss_of(layer(x))
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    return torch.autograd.grad(loss + grad.square().sum(), [x, layer.votes.weight])


def a_late_step_alone(layer, x):
    votes = layer.votes.lazy_votes(x)
    votes.backend = layer.backend
    votes.sum()
    return torch.autograd.grad(loss_of(votes.soft_step(torch.ones(3, 6))), [x, layer.votes.weight])


def under_anomaly_detection(layer, x):
    with torch.autograd.set_detect_anomaly(True):
        return accumulated(layer, x)


def jacobian(layer, x):
    return torch.autograd.functional.jacobian(lambda x: layer(x).scores, x, vectorize=True)


def mapped_backward(layer, x):
    scores = layer(x).scores
    seeds = torch.arange(2.0 * scores.numel()).cos().view(2, *scores.shape)
    return torch.vmap(lambda seed: torch.autograd.grad(scores, x, seed, retain_graph=True))(seeds)


def checkpointed(layer, x):
    return torch.autograd.grad(loss_of(checkpoint(layer, x, use_reentrant=False)), [x, layer.votes.weight])


def traced(layer, x):
    with torch.no_grad():
        return make_fx(lambda x: layer(x).scores)(torch.zeros_like(x))(x)


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize(
    "use",
    [
        *(twice, accumulated, hooked, children_alone, an_early_step_alone),
        *(penalty_beside_the_loss, a_late_step_alone, under_anomaly_detection),
        *(frozen_matrices, constant_children, penalty, jacobian, mapped_backward, checkpointed, traced),
    ],
)
def test_each_use_of_autograd_gives_what_formed_votes_give(use, backend, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 50)
    layer = CapsuleLayer(ReducedVotes(19, 8, 3, 6), DynamicRouting(3, 6, iterations=6), backend=backend)
    formed, x = copy.deepcopy(layer), torch.randn(2, 19, 8)
    formed.backend = "reference"
    assert_near(use(layer, x.clone().requires_grad_()), use(formed, x.clone().requires_grad_()), 1e-4)


def test_an_input_changed_before_the_backward_pass_is_an_error():
    layer = CapsuleLayer(ReducedVotes(5, 4, 3, 6), DynamicRouting(3, 6), backend="cpp")
    loss = loss_of(layer(torch.randn(2, 5, 4)))
    with torch.no_grad():
        layer.votes.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@pytest.mark.parametrize(("router", "operator"), [(DynamicRouting, "iterate"), (SOMRouting, "compete")])
def test_the_compiler_keeps_the_kernel_and_export_does_not(router, operator):
    layer, x, graphs = CapsuleLayer(ReducedVotes(5, 4, 3, 6), router(3, 6)), torch.randn(2, 5, 4), []
    torch.compile(layer, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)(x)
    torch.compiler.reset()
    assert f"somcaps.{operator}" in graphs[0]
    assert "ops.somcaps" not in torch.export.export(layer.eval(), (x,), strict=False).graph_module.code
