"""Capsules as generative models."""

from somcaps.generative.attention import Attended, TopDownAttention, top_down_attention
from somcaps.generative.constellation.appearance import PartAppearance
from somcaps.generative.constellation.metrics import object_metrics, segmentation_metrics
from somcaps.generative.constellation.model import ConstellationModel
from somcaps.generative.constellation.result import ConstellationResult
from somcaps.generative.constellation.scenes import ConstellationScenes, sample_constellations
from somcaps.generative.hoyer import hoyer_index
from somcaps.generative.mixture import CapsuleMixture, MixtureResult
from somcaps.generative.sparse import SparseResult, sparse_inference
from somcaps.generative.von_mises_fisher import VonMisesFisher

__all__ = [
    "Attended",
    "CapsuleMixture",
    "ConstellationModel",
    "ConstellationResult",
    "ConstellationScenes",
    "MixtureResult",
    "PartAppearance",
    "SparseResult",
    "TopDownAttention",
    "VonMisesFisher",
    "hoyer_index",
    "object_metrics",
    "sample_constellations",
    "segmentation_metrics",
    "sparse_inference",
    "top_down_attention",
]
