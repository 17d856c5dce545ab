"""Stacks are tested by training them. benchmarks/stacks.py does so for every router, on the full MNIST."""

import functools
from pathlib import Path

import pytest
import torch
from torch import nn

import somcaps
from benchmarks import stacks
from benchmarks._training import accuracy
from somcaps import CapsuleConv2d, ReducedVotes, SharedVotes, squash
from somcaps.datasets import load
from somcaps.models import ROUTERS
from tests.contract.support import EXHAUSTIVE


@pytest.mark.parametrize("kind", [ReducedVotes, SharedVotes])
def test_gain_scales_the_starting_matrices(kind):
    plain, loud = kind(5, 3, 2, 4), kind(5, 3, 2, 4, gain=7)
    for layer in (plain, loud):
        torch.manual_seed(1)
        layer.reset_parameters()
    torch.testing.assert_close(loud.weight, 7 * plain.weight)
    with pytest.raises(ValueError, match="gain must be above 0, got 0"):
        kind(5, 3, 2, 4, gain=0)


@functools.cache
def digits():
    """Return the bundled sample's digits from 0 to 3, on which a net is nearly trained in a second."""
    data = load("mnist", Path(somcaps.__file__).parent / "datasets" / "mnist_sample")
    return [(images[labels < 4], labels[labels < 4]) for images, labels in (data.train, data.test)]


def trained(kind, router, stack):
    """Return the accuracy, in percent, on the test digits."""
    torch.manual_seed(0)
    net = stacks.build(kind, stacks.ROUTERS[router], stack)
    train, (images, labels) = digits()
    steps, batch = (80, 64) if kind == "dense" else (60, 32)
    stacks.train(net, *train, steps, batch, seed=0)
    return accuracy(net, images / 255, labels)


def test_every_router_is_stacked():
    assert set(stacks.ROUTERS) == set(ROUTERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "router"),
    [(kind, router) for kind in ("dense", "conv") for router in stacks.ROUTERS]
    if EXHAUSTIVE
    else [("dense", "dynamic"), ("conv", "per-sample-som")],
)
def test_eight_residual_layers_come_within_two_points_of_one(kind, router):
    alone = trained(kind, router, "head alone")
    assert alone > 90
    assert trained(kind, router, "residual") > alone - 2


@pytest.mark.parametrize("router", stacks.ROUTERS)
def test_every_one_of_eight_residual_layers_starts_with_a_gradient_of_the_same_order(router):
    net, (images, labels) = stacks.build("dense", stacks.ROUTERS[router], "residual"), digits()[0]
    nn.functional.cross_entropy(net(images[:32] / 255).scores, labels[:32]).backward()
    matrices = [block.layer.votes.weight for block in net if isinstance(block, somcaps.ResidualCapsules)]
    sizes = torch.stack([weight.grad.norm() * weight.detach().norm() for weight in matrices])
    assert len(sizes) == 8
    assert 1e-2 < sizes.min() <= sizes.max() < 5 * sizes.min()


@pytest.mark.slow
def test_eight_plain_layers_do_not_learn():
    assert trained("dense", "dynamic", "plain") < 50


@pytest.mark.parametrize("router", stacks.ROUTERS)
@pytest.mark.parametrize("types", [4, 10])
def test_lengths_neither_fade_nor_grow_through_five_plain_convolutions(router, types):
    layers = [CapsuleConv2d(types, 8, stacks.ROUTERS[router](types, 8), 3, padding=1) for _ in range(5)]
    capsules = nn.Sequential(*layers)(squash(0.4 * torch.randn(1, 5, 5, types, 8))).capsules
    assert 0.01 < capsules.norm(dim=-1).mean() < 10
