"""The registry's lines for grids, stacks, the score scale and the generative layers."""

import torch
from torch import Tensor, nn

import somcaps
from somcaps._checks import check_shape
from somcaps.generative import CapsuleMixture, TopDownAttention
from tests.contract.cases import module
from tests.layers.loss_adapter import LossAdapter


class RunningScale(nn.Sequential):
    """A `ScoreScale` held in eval mode. In training, as in any batch norm, the samples affect each other."""

    def __init__(self, **factory):
        super().__init__(somcaps.ScoreScale(**factory).eval())

    def train(self, mode=True):
        self.training = mode
        return self

    def forward(self, scores):
        if isinstance(scores, Tensor):  # the scale itself takes any shape
            check_shape("scores", scores, ("batch", "classes"))
        return self[0](scores)

    def reset_parameters(self):
        self[0].reset_parameters()


class Normalised(nn.Module):
    """A `CapsuleNorm`, which has no state to place or reset, and then a learnt gain."""

    def __init__(self, **factory):
        super().__init__()
        self.norm, self.gain = somcaps.CapsuleNorm(), nn.Parameter(torch.ones((), **factory))

    def reset_parameters(self):
        nn.init.ones_(self.gain)

    def forward(self, children, mask=None):
        return self.gain * self.norm(children, mask)


class PixelLoss(LossAdapter):
    """A `MarginLoss` on a grid, with an ignored label."""

    def __init__(self, **factory):
        super().__init__("MarginLoss", **factory)
        self.loss.ignore_index = 4


class Volume(nn.Sequential):
    """A `PrimaryCaps3d`. As for `nn.Conv3d`, its channels-last format has another name."""

    def __init__(self, *args, **options):
        super().__init__(somcaps.PrimaryCaps3d(*args, **options))

    def reset_parameters(self):
        self[0].reset_parameters()

    def to(self, *args, memory_format=None, **options):
        return super().to(
            *args, **options, **{"memory_format": torch.channels_last_3d} if memory_format else {}
        )


class Attention(TopDownAttention):
    """Its energies have the batch last."""

    def forward(self, children, parents, mask=None):
        children, couplings, energy = super().forward(children, parents, mask)
        return children, couplings, energy.t().to(children.dtype)


class Mixture(CapsuleMixture):
    """Like a loss, its density comes back in float32 or wider."""

    def forward(self, children, parents, mask=None):
        return super().forward(children, parents, mask).to(children.dtype)


def children_and_parents(batch):
    return torch.randn(batch, 5, 3), torch.randn(batch, 4, 6)


# fmt: off
# ruff: noqa: E501
GRID_CASES = [
    *module("tests.contract.registry_grids.RunningScale", example=(4,)),
    *module("somcaps.PrimaryCaps1d", 3, 2, 4, 3, stride=2, example=(3, 7)),
    *module("tests.contract.registry_grids.Volume", 2, 2, 3, (1, 2, 3), padding=(0, 1, 0), example=(2, 2, 3, 4)),
    *module("somcaps.CapsuleConv1d", example=(5, 2, 3), masked=True, build=lambda cls, **factory: cls(2, 3, somcaps.PerSampleSOMRouting(4, 5), 2, 2, 1, 2, **factory)),
    *module("somcaps.CapsuleConv1d", label="som", example=(5, 2, 3), masked=True, build=lambda cls, **factory: cls(2, 3, somcaps.SOMRouting(4, 5), 2, 1, 1, **factory)),
    *module("somcaps.CapsuleConv2d", example=(3, 4, 2, 3), build=lambda cls, **factory: cls(2, 3, somcaps.SumRouting(4, 5), (2, 3), votes="tied", **factory)),
    *module("somcaps.CapsuleConv3d", example=(2, 3, 1, 2, 4), build=lambda cls, **factory: cls(2, 4, somcaps.SumRouting(3, 4), (1, 2, 1), votes="matrix", **factory)),
    *module("somcaps.CapsuleConvTranspose2d", example=(2, 3, 2, 3), build=lambda cls, **factory: cls(2, 3, somcaps.SumRouting(4, 5), (3, 1), (2, 1), (1, 0), **factory)),
    *module("somcaps.CapsuleConvTranspose1d", example=(3, 2, 3), build=lambda cls, **factory: cls(2, 3, somcaps.SumRouting(4, 5), 3, 2, **factory)),
    *module("somcaps.CapsuleConvTranspose3d", example=(1, 2, 1, 2, 3), build=lambda cls, **factory: cls(2, 3, somcaps.SumRouting(4, 5), (1, 2, 1), (1, 2, 1), **factory)),
    *module("somcaps.ResidualCapsules", example=(5, 3), masked=True, build=lambda cls, **factory: cls(somcaps.CapsuleLayer(somcaps.ReducedVotes(5, 3, 5, 3), somcaps.DynamicRouting(5, 3, iterations=2)), **factory)),
    *module("tests.contract.registry_grids.Normalised", example=(5, 3), masked=True),
    *module("tests.contract.registry_grids.PixelLoss", example=lambda batch: (torch.randn(batch, 2, 3, 4), torch.randint(5, (batch, 2, 3)))),
    *module("tests.contract.registry_grids.Attention", 5, 3, 4, 6, steps=2, example=children_and_parents, masked=True),
    *module("tests.contract.registry_grids.Mixture", 5, 3, 4, 6, sigma=1.0, example=children_and_parents, masked=True),
]
# fmt: on
