"""The four quantisers behind one interface, and the eight settings that each is tuned over."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from vector_quantize_pytorch import FSQ, VectorQuantize

from benchmarks.codebook.training import DIM
from somcaps import SOMQuantizer


class Map(nn.Module):
    def __init__(self, codes: int, weight: float, **options: Any) -> None:
        super().__init__()
        self.layer, self.weight = SOMQuantizer(DIM, (math.isqrt(codes),) * 2, **options), weight
        self.decode = self.layer.decode

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        vectors, indices, loss = self.layer(features)
        return vectors, indices, self.weight * loss


class NoLattice(Map):
    """Ours at radius 0. No neighbourhood places its codes, so they start at features of the first batch."""

    def __init__(self, codes: int, weight: float, **options: Any) -> None:
        super().__init__(codes, weight, radius=0.0, anneal_steps=0, **options)
        self.started = False

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.started:
            points, codebook = features.detach().flatten(0, -2), self.layer.codebook
            drawn = points[torch.randperm(len(codebook)) % len(points)]
            drawn = drawn + 0.1 * points.std(0) * torch.randn_like(drawn)  # or the copies would never win
            codebook.copy_(nn.functional.normalize(drawn) if self.layer.metric == "cosine" else drawn)
            self.started = True
        return super().forward(features)


class Vector(nn.Module):
    def __init__(self, codes: int, weight: float, revive: float = 0.0, **options: Any) -> None:
        super().__init__()
        if revive:
            options = {"rotation_trick": False, "kmeans_init": True} | options
        self.layer = VectorQuantize(
            DIM, codes, commitment_weight=weight, dead_code_threshold_ratio=revive, **options
        )
        self.decode = self.layer.get_output_from_indices

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.layer(features)


class Scalar(nn.Module):
    """FSQ between two projections. In short training it needs help to fill its range: a gain or a norm."""

    def __init__(
        self, codes: int, levels: int, gain: float = 1.0, norm: bool = False, **options: Any
    ) -> None:
        super().__init__()
        sizes = [4] * round(math.log(codes, 4))
        if levels == 8:
            sizes = {256: [8, 8, 4], 1024: [8, 8, 4, 4], 4096: [8, 8, 8, 8]}[codes]
        self.down, self.up, self.gain = nn.Linear(DIM, len(sizes)), nn.Linear(len(sizes), DIM), gain
        self.norm = nn.BatchNorm1d(len(sizes)) if norm else nn.Identity()
        self.layer = FSQ(sizes, **options)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, indices = self.layer(self.gain * self.norm(self.down(features).mT).mT)
        return self.up(codes), indices, features.new_zeros(())

    def decode(self, indices: Tensor) -> Tensor:
        return self.up(self.layer.indices_to_codes(indices))


OURS = "SOMQuantizer"
KINDS = {OURS: Map, "VectorQuantize": Vector, "FSQ": Scalar, "no lattice": NoLattice}
_REVIVED = {"weight": 0.25, "revive": 0.1}
#: Our first setting is the layer's defaults.
SETTINGS: dict[str, list[dict[str, Any]]] = {
    OURS: [
        {"weight": 0.25} | change
        for change in (
            {},
            {"weight": 1.0},
            {"weight": 0.1},
            {"radius": 0.2},
            {"radius": 0.5},
            {"anneal_steps": 300},
            {"decay": 0.95},
            {"metric": "cosine"},
        )
    ],
    "VectorQuantize": [
        {"weight": 1.0},
        *[
            _REVIVED | change
            for change in (
                {},
                {"weight": 1.0},
                {"revive": 0.02},
                {"rotation_trick": True},
                {"codebook_dim": 8},
                {"decay": 0.95},
                {"use_cosine_sim": True},
            )
        ],
    ],
    "FSQ": [
        {"levels": levels} | change
        for levels in (4, 8)
        for change in ({}, {"gain": 4.0}, {"norm": True}, {"norm": True, "preserve_symmetry": True})
    ],
    "no lattice": [
        {"weight": weight, "decay": decay, "metric": metric}
        for weight in (0.25, 1.0)
        for decay in (0.8, 0.95)
        for metric in ("euclidean", "cosine")
    ],
}
