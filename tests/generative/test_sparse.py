import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize, one_hot
from torch.testing import assert_close

from somcaps import (
    CapsuleLayer,
    DynamicRouting,
    PerSampleSOMRouting,
    PrimaryCaps,
    ReducedVotes,
    SOMRouting,
    SumRouting,
    VMFRouting,
    squash,
)
from somcaps.generative import sparse_inference
from somcaps.models import conv_capsnet

TOPS = [SumRouting, DynamicRouting, VMFRouting, PerSampleSOMRouting, SOMRouting, SOMRouting.thesis]
LABELS = torch.tensor([0, 3, 1])


def layer(num_children, child_dim, router, num_parents, dim):
    votes = ReducedVotes(num_children, child_dim, num_parents, dim)
    votes.weight.data.mul_(4)  # an untrained stack's capsules are otherwise all but zero
    return CapsuleLayer(votes, router(num_parents, dim))


def stack(top=SumRouting, hidden=PerSampleSOMRouting):
    return nn.Sequential(
        nn.Conv2d(1, 3, 3),
        nn.BatchNorm2d(3),
        nn.Dropout(0.5),
        PrimaryCaps(3, 2, 4, 3),
        layer(8, 4, hidden, 5, 3),
        layer(5, 3, top, 4, 3),
    )


def images(dtype=torch.float32):
    return 4 * torch.randn(3, 1, 6, 6, dtype=dtype)


def literal_energy(net, x, activities, wanted, penalty):
    first, second, top = activities
    predictions = [net.eval()[:4](x), net[4](first).capsules, net[5](second).capsules]
    if getattr(net[5].routing, "capsules", None) == "map":
        predictions[2] = net[5](second).scores.relu()[..., None] * normalize(predictions[2], dim=-1)
    energy = sum((z - f).square().sum((1, 2)) for z, f in zip(activities, predictions, strict=True))
    energy = energy + penalty * top.norm(dim=-1).sum(-1)
    return energy if wanted is None else energy + (top.norm(dim=-1) - wanted).square().sum(-1)


@pytest.mark.parametrize("target", [torch.tensor([0]), torch.eye(6)[:1], torch.eye(6)[:1].bool()])
def test_one_layer_settles_at_the_known_lengths(target):
    directions = normalize(torch.randn(1, 6, 4), dim=-1)
    predicted = torch.tensor([1, 1, 0.9, 0.6, 0.3, 0.05])[:, None] * directions
    result = sparse_inference(nn.Identity(), predicted, target)
    expected = torch.tensor([[0.75, 0.25, 0.2, 0.05, 0, 0]])
    assert_close(result.lengths, expected)
    assert_close(result.activities, (expected[..., None] * directions,))
    assert (result.activities[0][0, 4:] == 0).all()
    assert_close(result.energy, torch.tensor([[6.1125], [2.9275]]))


@pytest.mark.parametrize("top", TOPS)
def test_without_target_or_penalty_it_is_the_forward_pass(top):
    net, x = stack(top).eval(), images()
    result = sparse_inference(net, x, penalty=0)
    assert_close(result.activities[:2], (net[:4](x), net[:5](x).capsules))
    if top == SOMRouting.thesis:
        assert_close(result.lengths, net(x).scores.relu())
    else:
        assert_close(result.activities[2], net(x).capsules)
    assert_close(result.energy, torch.zeros(2, 3))
    assert result.converged.all()


@pytest.mark.parametrize("top", TOPS)
def test_the_trace_is_the_literal_energy_and_falls(top):
    net, x, wanted = stack(top).double(), images(torch.float64), torch.rand(3, 4).double()
    result = sparse_inference(net, x, wanted, penalty=0.5, max_steps=20)
    forward = sparse_inference(net, x, penalty=0).activities
    assert_close(result.energy[0], literal_energy(net, x, forward, wanted, 0.5))
    assert_close(result.energy[-1], literal_energy(net, x, result.activities, wanted, 0.5))
    assert (result.energy.diff(dim=0) <= 0).all()
    assert result.energy[-1].sum() < result.energy[1].sum()  # a sample may settle in one step


@pytest.mark.parametrize("labelled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("top", [DynamicRouting, SOMRouting.thesis])
def test_stops_at_a_minimum_of_the_literal_energy(top, labelled):
    net, x = stack(top, SumRouting).double(), images(torch.float64)
    wanted = one_hot(LABELS, 4).double() if labelled else None
    result = sparse_inference(net, x, wanted, penalty=0.5, tol=1e-10)
    assert result.converged.all()
    assert len(result.energy) < 200
    activities = [z.requires_grad_() for z in result.activities]
    *hidden, by_top = torch.autograd.grad(literal_energy(net, x, activities, wanted, 0.5).sum(), activities)
    assert max(gradient.abs().max() for gradient in hidden) < 1e-4
    # At zero the gradient leaves out the penalty, which must outweigh what remains.
    assert (by_top.norm(dim=-1) <= torch.where(result.lengths > 0, 1e-8, 0.5)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_never_rises_over_a_stiff_and_discontinuous_layer(dtype):
    class Jagged(nn.Module):
        def forward(self, x):
            return (20 * x).sin() + (4 * x).round() / 4

    x = torch.rand(3, 4, 2, dtype=dtype)
    result = sparse_inference([nn.Identity(), Jagged(), nn.Tanh()], x, LABELS, max_steps=30)
    changes = result.energy.diff(dim=0)
    assert (changes <= 0).all()
    assert ((changes[:-1] == 0) & (changes[1:] < 0)).any()  # a dropped step, then a shorter one
    assert result.energy[-1].sum() < result.energy[1].sum()  # a sample may settle in one step
    assert {z.dtype for z in result.activities} == {dtype}


def test_reports_running_out_of_steps():
    result = sparse_inference(stack(), images(), LABELS, max_steps=2)
    assert result.energy.shape == (3, 3)
    assert not result.converged.any()


def test_a_sample_does_not_depend_on_its_batch():
    net, x = stack(hidden=SumRouting).double(), images(torch.float64)
    together = sparse_inference(net, x, LABELS, tol=1e-3)
    for index in range(3):
        alone = sparse_inference(net, x[index, None], LABELS[index, None], tol=1e-3)
        assert_close(alone.activities, tuple(z[index, None] for z in together.activities))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_leaves_the_model_as_it_was_in_any_grad_mode(mode):
    net, x = stack(SOMRouting), images()
    net(x).scores.sum().backward()
    net[0].bias.grad = None
    net[4].eval().requires_grad_(False)

    def state():
        parameters = [(p, p.grad, p.requires_grad) for p in net.parameters()]
        return parameters, list(net.buffers()), [module.training for module in net.modules()]

    before = copy.deepcopy(state())
    expected = sparse_inference(copy.deepcopy(net).eval(), x, LABELS, max_steps=5)
    with mode():
        result = sparse_inference(net, x.clone(), one_hot(LABELS, 4).float(), max_steps=5)
    assert_close(state(), before, atol=0, rtol=0)
    assert_close(tuple(result), tuple(expected), atol=0, rtol=0)
    assert not any(tensor.requires_grad for tensor in (*result.activities, *result[1:]))


def test_restores_the_modes_after_an_error():
    net = stack()
    with pytest.raises(ValueError, match="target"):
        sparse_inference(net, images(), LABELS + 1)
    assert all(module.training for module in net.modules())


def test_a_shared_map_on_top_gives_its_directions_and_no_negative_evidence():
    top = CapsuleLayer(ReducedVotes(6, 4, 5, 3), SOMRouting.thesis(5, 3, reduction="sum")).eval()
    children = torch.randn(8, 6, 4)
    lengths = (top(children).scores - 0.25).relu()
    result = sparse_inference(top, children, penalty=0.5)
    assert_close(result.activities[0], lengths[..., None] * normalize(top.routing.parents, dim=-1))


def test_a_wanted_capsule_grows_from_zero():
    result = sparse_inference(nn.Identity(), torch.zeros(1, 2, 3), torch.tensor([1]))
    assert_close(result.activities[0].norm(dim=-1), torch.tensor([[0, 0.25]]))


def test_layers_end_where_capsules_come_out():
    net, x = stack(), images()

    def counts(layers, x=x):
        return [z.shape[1] for z in sparse_inference(layers, x, max_steps=2).activities]

    assert counts(list(net)) == counts(nn.ModuleList(net)) == [8, 5, 4]
    assert counts([*net[:5], net[5].votes, net[5].routing]) == [8, 5, 4]
    assert counts([net[:5], net[5]]) == [5, 4]
    model, digits = conv_capsnet(stages=((4,), (4,)), num_types=1), torch.rand(2, 1, 28, 28)
    with pytest.warns(UserWarning, match="layers is read as one layer"):
        assert counts(model, digits) == [10]
    assert counts([model.backbone, model.primary, model.head], digits) == [9, 10]


def test_a_layer_may_work_in_place():
    linear, x = nn.Linear(4, 4), torch.randn(3, 5, 4)
    results = [sparse_inference([linear, nn.ReLU(inplace), linear], x) for inplace in (False, True)]
    assert_close(*map(tuple, results))


def test_a_masked_child_is_ignored():
    net, children = stack(hidden=SumRouting)[4:], squash(torch.randn(3, 8, 4))
    mask, options = torch.rand(3, 8) < 0.6, {"target": LABELS, "max_steps": 5}
    masked = sparse_inference(net, children.masked_fill(~mask[..., None], math.nan), mask=mask, **options)
    assert_close(tuple(masked), tuple(sparse_inference(net, children * mask[..., None], **options)))


def test_an_empty_batch():
    result = sparse_inference(stack(), images()[:0], LABELS[:0])
    assert (result.lengths.shape, result.energy.shape) == ((0, 4), (2, 0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": []}, ValueError, "at least one module"),
        ({"layers": [squash]}, TypeError, "layers must be a module"),
        ({"layers": nn.Flatten()}, ValueError, r"last of layers.*\(3, 36\) from Flatten"),
        ({"layers": stack(hidden=SOMRouting.thesis)}, ValueError, "capsules='pose'"),
        ({"x": images() * math.nan}, ValueError, "must be finite"),
        ({"target": torch.tensor([0, 4, 1])}, ValueError, "from 0 to 3, got 4"),
        ({"target": torch.tensor([0, 1])}, ValueError, r"target must have shape \(3\)"),
        ({"target": torch.zeros(3)}, TypeError, "integer class indices"),
        ({"target": torch.zeros(3, 5)}, ValueError, r"target must have shape \(3, 4\)"),
        ({"target": -torch.ones(3, 4)}, ValueError, "at least 0, got -1"),
        ({"target": [0, 1, 2]}, TypeError, "target must be a tensor"),
        ({"penalty": -1}, ValueError, "penalty"),
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"tol": math.nan}, ValueError, "tol"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        sparse_inference(**{"layers": stack(), "x": images(), **options})


def test_a_whole_net_read_as_one_layer_gives_a_warning():
    with pytest.warns(UserWarning, match="read as one layer"):
        sparse_inference(conv_capsnet(stages=((2,), (2,)), num_types=1), torch.rand(2, 1, 28, 28))
