"""Whole networks built from the layers."""

from somcaps.layers.scale import ScoreScale
from somcaps.models.classifiers import ROUTERS, CapsNet, conv_backbone, conv_capsnet, thesis_net

__all__ = ["ROUTERS", "CapsNet", "ScoreScale", "conv_backbone", "conv_capsnet", "thesis_net"]
