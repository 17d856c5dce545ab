"""Routers learn at their defaults, on the digits that come with the package."""

from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch import nn

import somcaps
from somcaps import CapsuleLayer, EMRouting, MarginLoss, PerSampleSOMRouting, ReducedVotes, squash
from somcaps.datasets import load


@cache
def digits():
    images, labels = load("mnist", Path(somcaps.__file__).parent / "datasets/mnist_sample").train
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return nn.functional.avg_pool2d(images[order] / 255, 2), labels[order]


def accuracy(kind, *, depth=1, classes=10, steps=50):
    """Train on 16 children, with the advised gain in a stack, and score 400 other digits."""
    images, labels = digits()
    if classes == 30:  # as they are, transposed, and moved by half their height
        forms = torch.arange(len(labels)) % 3
        images = torch.stack([images, images.mT, images.roll(7, 2)])[forms, torch.arange(len(labels))]
        labels = labels + 10 * forms
    net = nn.Sequential(nn.Conv2d(1, 16, 3, 2), nn.ReLU(), somcaps.PrimaryCaps(16, 4, 8, 3, 2))
    for sizes in [(16, 8)] + [(classes, 16)] * (depth - 1):
        routing = kind(classes, 16)
        gain = routing.stack_gain if depth > 1 else 1.0
        net.append(CapsuleLayer(ReducedVotes(*sizes, classes, 16, gain=gain), routing))
    adam = torch.optim.Adam(net.parameters(), 4e-3)
    for batch in torch.randint(400, len(labels), (steps, 32)):
        adam.zero_grad()
        MarginLoss()(net(images[batch]), labels[batch]).backward()
        adam.step()
    with torch.no_grad():
        return (net(images[:400]).scores.argmax(1) == labels[:400]).float().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "least"), [({}, 0.75), ({"depth": 2}, 0.75), ({"classes": 30}, 0.5)], ids=str
)
def test_em_learns_from_few_children_in_two_layers_and_with_many_classes(sizes, least):
    assert accuracy(EMRouting, **sizes) > least


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        somcaps.SumRouting,
        somcaps.SelfAttentionRouting,
        PerSampleSOMRouting,
        partial(PerSampleSOMRouting, capsule_norm="squash"),
    ],
)
def test_three_layers_learn_at_the_advised_gain(kind):
    assert accuracy(kind, depth=3, steps=80) > 0.4


@pytest.mark.parametrize("parents", [4, 10, 16])
@pytest.mark.parametrize(
    "kind",
    [
        PerSampleSOMRouting,
        partial(PerSampleSOMRouting, capsule_norm="squash"),
        partial(PerSampleSOMRouting, rule="literal"),
        somcaps.SumRouting,
        somcaps.KMeansRouting,
        somcaps.VMFRouting,
        somcaps.SelfAttentionRouting,
        EMRouting,
    ],
)
def test_lengths_stay_workable_through_five_layers_at_the_advised_gain(kind, parents):
    routed = squash(0.4 * torch.randn(32, parents, 8))
    for _ in range(5):
        routing = kind(parents, 8)
        routed = CapsuleLayer(ReducedVotes(parents, 8, parents, 8, gain=routing.stack_gain), routing)(routed)
    assert 0.01 < routed.capsules.norm(dim=-1).mean() < 10
