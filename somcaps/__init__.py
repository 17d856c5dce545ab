"""Capsule layers for PyTorch, built around self-organising-map routing."""

from somcaps import _released, functional  # noqa: F401 (it registers what old files need)
from somcaps.functional import squash
from somcaps.layers.capsule import CapsuleLayer
from somcaps.layers.conv import CapsuleConv1d, CapsuleConv2d, CapsuleConv3d
from somcaps.layers.conv_transpose import (
    CapsuleConvTranspose1d,
    CapsuleConvTranspose2d,
    CapsuleConvTranspose3d,
)
from somcaps.layers.decoders import ConvDecoder, DenseDecoder
from somcaps.layers.explain import explain
from somcaps.layers.losses import MarginLoss, ReconstructionLoss
from somcaps.layers.primary import PrimaryCaps, PrimaryCaps1d, PrimaryCaps3d
from somcaps.layers.quantizer import SOMQuantizer
from somcaps.layers.residual import CapsuleNorm, ResidualCapsules
from somcaps.layers.residual_quantizer import ResidualSOMQuantizer
from somcaps.layers.scale import ScoreScale
from somcaps.layers.spread import SpreadLoss
from somcaps.layers.tied import MatrixVotes, TiedVotes
from somcaps.layers.voting import ReducedVotes, SharedVotes
from somcaps.porting import port_capsules
from somcaps.routed import Routed
from somcaps.routing.attention import SelfAttentionRouting
from somcaps.routing.base import Router
from somcaps.routing.dynamic import DynamicRouting
from somcaps.routing.em import EMRouting
from somcaps.routing.inverted_dot import InvertedDotRouting
from somcaps.routing.kmeans import KMeansRouting
from somcaps.routing.per_sample import PerSampleSOMRouting
from somcaps.routing.som import SOMRouting
from somcaps.routing.sum import SumRouting
from somcaps.routing.vmf import VMFRouting
from somcaps.votes import Votes

__version__ = "0.4.0"

__all__ = [
    "CapsuleConv1d",
    "CapsuleConv2d",
    "CapsuleConv3d",
    "CapsuleConvTranspose1d",
    "CapsuleConvTranspose2d",
    "CapsuleConvTranspose3d",
    "CapsuleLayer",
    "CapsuleNorm",
    "ConvDecoder",
    "DenseDecoder",
    "DynamicRouting",
    "EMRouting",
    "InvertedDotRouting",
    "KMeansRouting",
    "MarginLoss",
    "MatrixVotes",
    "PerSampleSOMRouting",
    "PrimaryCaps",
    "PrimaryCaps1d",
    "PrimaryCaps3d",
    "ReconstructionLoss",
    "ReducedVotes",
    "ResidualCapsules",
    "ResidualSOMQuantizer",
    "Routed",
    "Router",
    "SOMQuantizer",
    "SOMRouting",
    "ScoreScale",
    "SelfAttentionRouting",
    "SharedVotes",
    "SpreadLoss",
    "SumRouting",
    "TiedVotes",
    "VMFRouting",
    "Votes",
    "explain",
    "functional",
    "port_capsules",
    "squash",
]
