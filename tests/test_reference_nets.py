"""The reference nets. benchmarks/reference_nets.py trains them at full size."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from somcaps import MarginLoss, ReconstructionLoss, SpreadLoss
from somcaps.models import capsule_segmenter, matrix_capsnet, residual_capsnet, sabour_capsnet


def size(net):
    return sum(parameter.numel() for parameter in net.parameters())


def test_the_nets_have_the_sizes_of_their_papers():
    with torch.device("meta"):
        sabour, matrix = sabour_capsnet(), matrix_capsnet(2, 5)
    assert (size(sabour), size(sabour) - size(sabour.decoder)) == (8_215_568, 6_804_224)
    assert 300_000 < size(matrix) < 320_000


def test_sabours_net_reconstructs_from_one_capsule_and_trains_every_parameter():
    net, images, labels = sabour_capsnet((2, 17, 19), 3), torch.rand(2, 2, 17, 19), torch.tensor([2, 0])
    routed = net(images)
    drawn = net.reconstruct(routed, labels)
    assert not torch.equal(drawn, net.reconstruct(routed, labels.flip(0)))
    torch.testing.assert_close(net.reconstruct(routed), net.reconstruct(routed, routed.scores.argmax(1)))
    (MarginLoss()(routed, labels) + 0.0005 * ReconstructionLoss()(drawn, images)).backward()
    assert all(parameter.grad.any() for parameter in net.parameters())


@pytest.mark.parametrize("build", [partial(sabour_capsnet, (1, 17, 17)), capsule_segmenter])
def test_the_nets_for_the_margin_loss_score_by_length_under_som_routing_too(build):
    scores, capsules = build(routing="som")(torch.rand(2, 1, 17, 17))
    torch.testing.assert_close(scores, capsules.norm(dim=-1))


def stripes(count, height, width):
    """Return noisy images whose stripes run across (label 0) or down (label 1)."""
    labels, phase = torch.arange(count) % 2, 6.3 * torch.rand(count, 1, 1)
    along = torch.where(labels[:, None, None] == 0, torch.arange(height)[:, None], torch.arange(width))
    return ((1.5 * along + phase).sin() / 2 + 0.5 + 0.1 * torch.randn(along.shape))[:, None], labels


def patchwork(count, height, width):
    """Return images whose left and right differ in their stripes, and each pixel's label."""
    (images, labels), left = stripes(count, height, width), torch.arange(width) < width // 2
    other = images.roll(1, 0)
    return torch.where(left, images, other), (labels[:, None, None] ^ ~left).expand(-1, height, -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "loss", "data", "sizes"),
    [
        (lambda: matrix_capsnet(1, 2, widths=(8, 2, 3, 2)), SpreadLoss(0.5), stripes, [(17, 17), (18, 20)]),
        (
            lambda: residual_capsnet((1, 13, 18), 2, depth=2),
            lambda routed, labels: F.cross_entropy(routed.scores, labels),
            stripes,
            [(13, 18)] * 2,
        ),
        (lambda: capsule_segmenter(types=(1, 2, 2)), MarginLoss(), patchwork, [(6, 8), (13, 22)]),
    ],
    ids=["matrix", "residual", "segmenter"],
)
def test_a_small_net_learns_stripes(build, loss, data, sizes):
    net = build()
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(80):
        images, labels = data(8, *sizes[0])
        optimizer.zero_grad()
        loss(net(images), labels).backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in net.parameters())
    images, labels = data(20, *sizes[1])
    assert (net.eval()(images).scores.argmax(-1) == labels).float().mean() > 0.8


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (9, 4)])
def test_the_segmenter_scores_every_pixel_of_any_size(shape):
    assert capsule_segmenter(3, 5).eval()(torch.rand(1, 3, *shape)).scores.shape == (1, *shape, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sabour_capsnet((1, 16, 28)), r"at least 17 high and wide for this net, got \(1, 16, 28\)"),
        (lambda: sabour_capsnet((28, 28)), r"image_shape must be \(channels, height, width\)"),
        (lambda: residual_capsnet(routing="soms"), "routing must be one of 'som'.*got 'soms'"),
        (lambda: residual_capsnet(depth=-1), "depth must be at least 0"),
        (lambda: matrix_capsnet(widths=(8, 8)), "widths must be four integers"),
        (
            lambda: matrix_capsnet(widths=(2, 2, 2, 2))(torch.rand(1, 1, 16, 20)),
            r"at least 17.*\(1, 1, 16, 20\)",
        ),
        (lambda: capsule_segmenter(types=(2,)), "types must be at least two integers"),
        (
            lambda: capsule_segmenter()(torch.rand(1, 3, 4, 4)),
            r"\(batch, 1, height, width\), got \(1, 3, 4, 4\)",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
