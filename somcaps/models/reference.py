"""Nets of the capsule literature, and a residual one, to train as they are or to copy and change."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

import somcaps
from somcaps import CapsuleConv2d, CapsuleConvTranspose2d, CapsuleLayer, PrimaryCaps, ReducedVotes, Routed
from somcaps._checks import check_choice, check_floats, check_int
from somcaps.functional import length, mask_capsules
from somcaps.models.classifiers import ROUTERS, CapsNet, conv_backbone


def _shape(image_shape: Sequence[int], smallest: int) -> tuple[int, ...]:
    """Return ``image_shape`` if its images are large enough for the net."""
    if not (isinstance(image_shape, Sequence) and len(image_shape) == 3):
        raise ValueError(f"image_shape must be (channels, height, width), got {image_shape!r}")
    shape = tuple(check_int("each of image_shape", size) for size in image_shape)
    if min(shape[1:]) < smallest:
        raise ValueError(f"image_shape must be at least {smallest} high and wide for this net, got {shape}")
    return shape


def _router(routing: str, num_parents: int, dim: int) -> somcaps.Router:
    return cast(somcaps.Router, ROUTERS[check_choice("routing", routing, ROUTERS)](num_parents, dim))


def _by_length(routed: Routed, head: nn.Module) -> Routed:
    """Score the poses of `SOMRouting` by their lengths, since its own scores have no bound."""
    poses = any(isinstance(part, somcaps.SOMRouting) and part.capsules == "pose" for part in head.modules())
    return Routed(length(routed.capsules), routed.capsules) if poses else routed


class DecodingCapsNet(CapsNet):
    """A `CapsNet` with a ``decoder``, which draws the image from one class's capsule."""

    decoder: nn.Module

    def class_capsules(self, children: Tensor) -> Routed:
        return _by_length(super().class_capsules(children), self.head)

    def reconstruct(self, routed: Routed, target: Tensor | None = None) -> Tensor:
        """Return the images drawn from the capsules of ``target``, or else of the best class."""
        return self.decoder(mask_capsules(routed, target))


def sabour_capsnet(
    image_shape: Sequence[int] = (1, 28, 28), num_classes: int = 10, *, routing: str = "dynamic"
) -> DecodingCapsNet:
    """Return the CapsNet of Sabour, Frosst and Hinton (2017), with its decoder.

    Train it with `MarginLoss`. ``routing`` is any key of `ROUTERS`.

    Examples:
        >>> sum(parameter.numel() for parameter in sabour_capsnet().parameters())
        8215568
    """
    channels, height, width = _shape(image_shape, 17)
    router = _router(routing, check_int("num_classes", num_classes), 16)
    backbone = nn.Sequential(nn.Conv2d(channels, 256, 9), nn.ReLU())
    primary = PrimaryCaps(256, num_types=32, dim=8, kernel_size=9, stride=2)
    gain = 1 if routing == "som" else 10  # larger votes slow the start of SOM routing
    votes = ReducedVotes(primary.num_children(height - 8, width - 8), 8, num_classes, 16, gain=gain)
    net = DecodingCapsNet(
        backbone, primary, CapsuleLayer(votes, router), nn.Identity(), image_shape=image_shape
    )
    net.decoder = somcaps.DenseDecoder(num_classes, 16, image_shape)
    return net


class MatrixCapsNet(nn.Module):
    """The net of `matrix_capsnet`. Each layer's scores are the next one's input activations."""

    def __init__(
        self, backbone: nn.Module, num_types: int, layers: Sequence[nn.Module], channels: int
    ) -> None:
        super().__init__()
        self.channels = channels
        self.num_types = num_types
        self.backbone = backbone
        self.layers = nn.ModuleList(layers)

    def forward(self, images: Tensor) -> Routed:
        check_floats("images", images, ("batch", self.channels, "height", "width"))
        if images.shape[2] < 17 or images.shape[3] < 17:
            raise ValueError(f"images must be at least 17 high and wide, got {tuple(images.shape)}")
        primary = self.backbone(images).movedim(1, -1).unflatten(-1, (self.num_types, 17))
        routed = Routed(primary[..., 16].sigmoid(), primary[..., :16])
        for layer in self.layers:
            routed = layer(routed.capsules, weights=routed.scores)
        return routed


def matrix_capsnet(
    in_channels: int = 1,
    num_classes: int = 5,
    *,
    widths: Sequence[int] = (32, 32, 32, 32),
    iterations: int = 3,
) -> MatrixCapsNet:
    """Return the matrix capsules of Hinton, Sabour and Frosst (2018), for images of at least 17 x 17.

    A convolution, primary poses and activations, two 3 x 3 capsule convolutions, and class capsules with
    coordinate addition, all routed by `EMRouting`. Its scores are activations, for `SpreadLoss`.

    Args:
        in_channels: Channels of the images.
        num_classes: The number of classes; smallNORB has 5.
        widths: The paper's A, B, C and D: the first convolution's channels, and the types of each layer.
        iterations: Those of EM routing.

    Examples:
        >>> sum(parameter.numel() for parameter in matrix_capsnet().parameters())
        316394
    """
    if not (isinstance(widths, Sequence) and len(widths) == 4):
        raise ValueError(f"widths must be four integers, got {widths!r}")
    a, b, c, d = (check_int("each of widths", width) for width in widths)
    em = partial(somcaps.EMRouting, dim=16, iterations=iterations, poses=True)
    first = nn.Conv2d(check_int("in_channels", in_channels), a, 5, stride=2)
    layers = [
        CapsuleConv2d(b, 16, em(c), 3, stride=2, votes="matrix"),
        CapsuleConv2d(c, 16, em(d), 3, votes="matrix"),
        CapsuleLayer(
            somcaps.MatrixVotes(d, check_int("num_classes", num_classes), coordinates=True), em(num_classes)
        ),
    ]
    return MatrixCapsNet(nn.Sequential(first, nn.ReLU(), nn.Conv2d(a, b * 17, 1)), b, layers, in_channels)


def residual_capsnet(
    image_shape: Sequence[int] = (1, 28, 28),
    num_classes: int = 10,
    *,
    routing: str = "per-sample-som",
    depth: int = 8,
    num_types: int = 4,
) -> CapsNet:
    """Return two convolutions, primary capsules, ``depth`` residual 3 x 3 capsule convolutions, and a head.

    The grid is an eighth of the image each way. Its scores are logits, for cross-entropy. ``routing`` is any
    key of `ROUTERS`.

    Examples:
        >>> residual_capsnet(depth=2)(torch.rand(2, 1, 28, 28)).scores.shape
        torch.Size([2, 10])
    """
    channels, height, width = _shape(image_shape, 1)
    primary = PrimaryCaps(48, num_types, 8, kernel_size=3, stride=2, padding=1, flatten=False)
    head = nn.Sequential()
    for _ in range(check_int("depth", depth, 0)):
        layer = CapsuleConv2d(num_types, 8, _router(routing, num_types, 8), 3, padding=1)
        head.append(somcaps.ResidualCapsules(layer))
    children = primary.num_children((height + 3) // 4, (width + 3) // 4)
    router = _router(routing, check_int("num_classes", num_classes), 16)
    head.append(CapsuleLayer(ReducedVotes(children, 8, num_classes, 16), router))
    backbone = conv_backbone(channels, ((24,), (48,)))
    return CapsNet(backbone, primary, head, somcaps.ScoreScale(), image_shape=image_shape)


class CapsuleUNet(nn.Module):
    """The net of `capsule_segmenter`. On the way up, each grid is joined by the types of its twin."""

    def __init__(
        self, stem: nn.Module, down: list[nn.Module], up: list[nn.Module], head: nn.Module, channels: int
    ) -> None:
        super().__init__()
        self.channels = channels
        self.stem = stem
        self.down = nn.ModuleList(down)
        self.up = nn.ModuleList(up)
        self.head = head

    def forward(self, images: Tensor) -> Routed:
        check_floats("images", images, ("batch", self.channels, "height", "width"))
        grid, skipped = self.stem(images), []
        for layer in self.down:
            skipped.append(grid)
            grid = layer(grid).capsules
        for layer, twin in zip(self.up, skipped[::-1], strict=True):
            grid = torch.cat([layer(grid, output_size=twin.shape[1:3]).capsules, twin], -2)
        return _by_length(self.head(grid), self.head)


def capsule_segmenter(
    in_channels: int = 1, num_classes: int = 2, *, routing: str = "dynamic", types: Sequence[int] = (2, 4, 4)
) -> CapsuleUNet:
    """Return a U-shaped net of capsule convolutions for images of any size, after SegCaps.

    SegCaps is LaLonde and Bagci's (2018). This net is smaller, has a capsule for each class at each pixel,
    and draws no reconstruction. Its scores ``(B, H, W, num_classes)`` are lengths, for `MarginLoss`.

    Args:
        in_channels: Channels of the images.
        num_classes: The number of classes, with the background.
        routing: Any key of `ROUTERS`.
        types: The types of capsule at full size, and after each halving.

    Examples:
        >>> capsule_segmenter(3, 4)(torch.rand(2, 3, 9, 14)).scores.shape
        torch.Size([2, 9, 14, 4])
    """
    if not (isinstance(types, Sequence) and len(types) > 1):
        raise ValueError(f"types must be at least two integers, got {types!r}")
    first = nn.Conv2d(check_int("in_channels", in_channels), 16, 5, padding=2, bias=False)
    stem = nn.Sequential(first, nn.BatchNorm2d(16), nn.ReLU(), PrimaryCaps(16, types[0], 8, 1, flatten=False))
    down: list[nn.Module] = []
    up: list[nn.Module] = []
    for level, (fine, coarse) in enumerate(pairwise(types), 2):
        halve = CapsuleConv2d(fine, 8, _router(routing, coarse, 8), 3, stride=2, padding=1)
        down.append(nn.Sequential(halve, CapsuleConv2d(coarse, 8, _router(routing, coarse, 8), 3, padding=1)))
        joined = coarse if level == len(types) else 2 * coarse
        up.insert(0, CapsuleConvTranspose2d(joined, 8, _router(routing, fine, 8), 3, stride=2, padding=1))
    head = CapsuleConv2d(2 * types[0], 8, _router(routing, check_int("num_classes", num_classes), 8), 1)
    return CapsuleUNet(stem, down, up, head, in_channels)
