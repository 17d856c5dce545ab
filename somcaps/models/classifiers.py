"""Small image classifiers built from the layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import somcaps
from somcaps import CapsuleLayer, PrimaryCaps, ReducedVotes, Routed, ScoreScale, SOMRouting
from somcaps._checks import check_choice, check_floats, check_int
from somcaps._released import keep_thesis_net_scores

ROUTERS: dict[str, Callable[..., nn.Module]] = {
    # These are its defaults. Being named, they also hold for the state dicts of version 0.3 and before.
    "som": partial(SOMRouting, parent_norm="unit", reduction="sum"),
    "per-sample-som": partial(somcaps.PerSampleSOMRouting, capsule_norm="squash"),
    "dynamic": somcaps.DynamicRouting,
    "sum": somcaps.SumRouting,
    "kmeans": somcaps.KMeansRouting,
    "em": somcaps.EMRouting,
    "self-attention": somcaps.SelfAttentionRouting,
    "vmf": somcaps.VMFRouting,
    "inverted-dot": somcaps.InvertedDotRouting,
}
"""The routers of ``somcaps train --routing``, each built as ``ROUTERS[name](num_parents, dim)``.

The names are "som", "per-sample-som", "dynamic", "sum", "kmeans", "em", "self-attention", "vmf" and
"inverted-dot". "per-sample-som" has ``capsule_norm="squash"``, and the others have their defaults.
"""


class CapsNet(nn.Module):
    """Images to feature maps, to primary capsules, to one capsule a class.

    Args:
        backbone: Takes images to feature maps.
        primary: Takes those to children.
        head: Takes children to a `Routed`.
        scale: Takes the head's scores to logits.
        image_shape: The channels, height and width that the head was sized for; others are then refused.

    Shape:
        - images: ``(B, C, H, W)``, from 0 to 1.
        - output: `Routed` logits ``(B, classes)`` and capsules ``(B, classes, D)``.
    """

    def __init__(
        self,
        backbone: nn.Module,
        primary: PrimaryCaps,
        head: nn.Module,
        scale: nn.Module,
        *,
        image_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.image_shape = None if image_shape is None else tuple(image_shape)
        self.backbone = backbone
        self.primary = primary
        self.head = head
        self.scale = scale

    def primary_capsules(self, images: Tensor) -> Tensor:
        """Return the children that the head routes, ``(B, I, Di)``."""
        check_floats("images", images, ("batch", *(self.image_shape or ("channels", "height", "width"))))
        return self.primary(self.backbone(images))

    def class_capsules(self, children: Tensor) -> Routed:
        """Return the net's output, given its primary capsules."""
        routed = self.head(children)
        return type(routed)(self.scale(routed.scores), routed.capsules)

    def forward(self, images: Tensor) -> Routed:
        return self.class_capsules(self.primary_capsules(images))


def conv_backbone(in_channels: int, stages: Sequence[Sequence[int]], *, pool: bool = False) -> nn.Sequential:
    """Return convolutions with BatchNorm and ReLU: the first 5 x 5, the others 3 x 3.

    Args:
        in_channels: Channels of the images.
        stages: The widths of the convolutions, in groups. Each group starts by halving the height and
            the width, rounding up.
        pool: Halve by max pooling, which is slower and more accurate than by stride.

    Examples:
        >>> conv_backbone(1, ((16, 16), (32, 32)))(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 32, 7, 7])
    """
    layers: list[nn.Module] = []
    channels = check_int("in_channels", in_channels)
    for stage in stages:
        for index, width in enumerate(stage):
            size, stride = 3 if layers else 5, 2 if index == 0 and not pool else 1
            layers.append(
                nn.Conv2d(channels, check_int("each width", width), size, stride, size // 2, bias=False)
            )
            if index == 0 and pool:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            channels = width
    if not (stages and all(stages)):
        raise ValueError(f"stages must hold at least one width in each group, got {stages!r}")
    return nn.Sequential(*layers)


def _assemble(backbone: nn.Module, primary: PrimaryCaps, image_shape: Sequence[int], router: Any) -> CapsNet:
    try:
        with torch.no_grad():
            children = primary(backbone.eval()(torch.zeros(1, *image_shape))).shape[1]
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"image_shape {tuple(image_shape)} does not fit this model: {error}") from error
    head = CapsuleLayer(ReducedVotes(children, primary.dim, router.num_parents, router.dim), router)
    return CapsNet(backbone, primary, head, ScoreScale(), image_shape=image_shape).train()


def conv_capsnet(
    image_shape: Sequence[int] = (1, 28, 28),
    num_classes: int = 10,
    *,
    routing: str = "som",
    stages: Sequence[Sequence[int]] = ((24, 24), (48, 48)),
    pool: bool = False,
    num_types: int = 6,
    dim: int = 16,
) -> CapsNet:
    """Return the net of most recipes: a `conv_backbone`, 3 x 3 primary capsules of size 8, and a head.

    Args:
        image_shape: Channels, height and width.
        num_classes: The number of parents.
        routing: A key of `ROUTERS`.
        stages: See `conv_backbone`.
        pool: Likewise.
        num_types: Primary capsules at each position.
        dim: The size of a class capsule.

    Examples:
        >>> conv_capsnet()(torch.rand(2, 1, 28, 28)).scores.shape
        torch.Size([2, 10])
    """
    backbone = conv_backbone(image_shape[0], stages, pool=pool)
    primary = PrimaryCaps(stages[-1][-1], num_types, 8, kernel_size=3, stride=2)
    router = ROUTERS[check_choice("routing", routing, ROUTERS)](num_classes, dim)
    return _assemble(backbone, primary, image_shape, router)


def thesis_net(
    image_shape: Sequence[int] = (1, 28, 28), num_classes: int = 10, *, routing: str = "som"
) -> CapsNet:
    """Return the net of Barmperis's thesis, with our score scale on top.

    Two convolutions (256 of 9 x 9, 32 of 6 x 6), 4 types of primary capsule of size 8 (9 x 9, stride 2;
    64 children on MNIST), reduced votes, and class capsules of size 8. "som" is `SOMRouting.thesis` here.

    The 670,500 parameters that the thesis reports are those for smallNORB.

    Examples:
        >>> sum(parameter.numel() for parameter in thesis_net().parameters())
        439874
        >>> sum(parameter.numel() for parameter in thesis_net((2, 48, 48), 5).parameters())
        670530
    """
    backbone = nn.Sequential(nn.Conv2d(image_shape[0], 256, 9), nn.ReLU(), nn.Conv2d(256, 32, 6), nn.ReLU())
    primary = PrimaryCaps(32, 4, 8, kernel_size=9, stride=2)
    if check_choice("routing", routing, ROUTERS) != "som":
        return _assemble(backbone, primary, image_shape, ROUTERS[routing](num_classes, 8))
    router = SOMRouting.thesis(num_classes, 8)
    router.register_load_state_dict_pre_hook(keep_thesis_net_scores)
    return _assemble(backbone, primary, image_shape, router)
