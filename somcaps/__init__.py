"""Capsule layers for PyTorch, built around self-organising-map routing."""

from somcaps import functional
from somcaps.functional import squash
from somcaps.layers.capsule import CapsuleLayer
from somcaps.layers.conv import ConvCapsuleLayer
from somcaps.layers.decoders import ConvDecoder, DenseDecoder
from somcaps.layers.explain import explain
from somcaps.layers.losses import MarginLoss, ReconstructionLoss
from somcaps.layers.primary import PrimaryCaps
from somcaps.layers.scale import ScoreScale
from somcaps.layers.voting import ReducedVotes, SharedVotes
from somcaps.routed import Routed
from somcaps.routing.attention import SelfAttentionRouting
from somcaps.routing.base import Router
from somcaps.routing.dynamic import DynamicRouting
from somcaps.routing.em import EMRouting
from somcaps.routing.kmeans import KMeansRouting
from somcaps.routing.per_sample import PerSampleSOMRouting
from somcaps.routing.som import SOMRouting
from somcaps.routing.sum import SumRouting
from somcaps.routing.vmf import VMFRouting
from somcaps.votes import Votes

__version__ = "0.1.0"

__all__ = [
    "CapsuleLayer",
    "ConvCapsuleLayer",
    "ConvDecoder",
    "DenseDecoder",
    "DynamicRouting",
    "EMRouting",
    "KMeansRouting",
    "MarginLoss",
    "PerSampleSOMRouting",
    "PrimaryCaps",
    "ReconstructionLoss",
    "ReducedVotes",
    "Routed",
    "Router",
    "SOMRouting",
    "ScoreScale",
    "SelfAttentionRouting",
    "SharedVotes",
    "SumRouting",
    "VMFRouting",
    "Votes",
    "explain",
    "functional",
    "squash",
]
