"""Our quantisers and their peers behind one interface, and the settings that each is tuned over."""

import math
from typing import Any

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from vector_quantize_pytorch import ResidualVQ, VectorQuantize

from somcaps import ResidualSOMQuantizer, SOMQuantizer

#: The size of a feature in the autoencoders, and the levels of a stack.
DIM, LEVELS = 16, 3
Found = tuple[Tensor, Tensor, Tensor]


class Weighted(nn.Module):
    """A quantiser whose commitment loss, as a mean over its levels, has this weight."""

    def __init__(self, layer: Any, weight: float) -> None:
        super().__init__()
        self.layer, self.weight = layer, weight
        self.decode = getattr(layer, "get_output_from_indices", None) or layer.decode

    def forward(self, features: Tensor) -> Found:
        vectors, indices, loss = self.layer(features)
        return vectors, indices, self.weight * loss.mean()


def _reviving(revive: float) -> dict[str, Any]:
    """Return the options of a plain codebook that starts from the data and revives codes that are rare."""
    return (
        {"rotation_trick": False, "kmeans_init": True, "dead_code_threshold_ratio": revive} if revive else {}
    )


def ours(codes: int, weight: float = 0.25) -> Weighted:
    return Weighted(SOMQuantizer(DIM, (math.isqrt(codes),) * 2), weight)


def theirs(codes: int, weight: float, revive: float = 0.0, **options: Any) -> Weighted:
    return Weighted(VectorQuantize(DIM, codes, **_reviving(revive) | options), weight)


def our_stack(dim: int, codes: int, weight: float = 0.25, **options: Any) -> Weighted:
    return Weighted(ResidualSOMQuantizer(dim, (math.isqrt(codes),) * 2, LEVELS, **options), weight)


def their_stack(dim: int, codes: int, weight: float = 0.25, **options: Any) -> Weighted:
    layer = ResidualVQ(dim=dim, codebook_size=codes, num_quantizers=LEVELS, **_reviving(0.1), **options)
    return Weighted(layer, weight)


class ResidualKMeans(nn.Module):
    """scikit-learn's k-means, run to the end on each level. Until `fit`, it passes features through."""

    def __init__(self, dim: int, codes: int, **options: Any) -> None:
        super().__init__()
        self.codes, self.options, self.codebooks = codes, options, []

    def fit(self, rows: Tensor, seed: int) -> None:
        for _ in range(LEVELS):
            means = KMeans(self.codes, tol=0, max_iter=1000, random_state=seed, **self.options).fit(rows)
            self.codebooks.append(torch.from_numpy(means.cluster_centers_).float())
            rows = rows - self.codebooks[-1][means.labels_]

    def forward(self, features: Tensor) -> Found:
        residual, indices = features, []
        for codebook in self.codebooks:
            indices.append(torch.cdist(residual, codebook).argmin(-1))
            residual = residual - codebook[indices[-1]]
        if not indices:
            return features, features, features.new_zeros(())
        return features - residual, torch.stack(indices, -1), features.new_zeros(())

    def decode(self, indices: Tensor) -> Tensor:
        return sum(codebook[indices[..., level]] for level, codebook in enumerate(self.codebooks))


SINGLE = {"SOMQuantizer": ours, "VectorQuantize": theirs}
STACKS = {"ResidualSOMQuantizer": our_stack, "ResidualVQ": their_stack, "residual k-means": ResidualKMeans}
_REVIVED = {"weight": 0.25, "revive": 0.1}
_CHANGES = {"weight": 1.0}, {"revive": 0.02}, {"rotation_trick": True}, {"codebook_dim": 8}, {"decay": 0.95}
#: Ours are not tuned: they run with their defaults.
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "VectorQuantize": [
        {"weight": 1.0},
        *[_REVIVED | change for change in ({}, *_CHANGES, {"use_cosine_sim": True})],
    ],
    "ResidualVQ": [{"decay": decay} for decay in (0.8, 0.95, 0.99)],
    "residual k-means": [{"init": "random", "n_init": 1}, {"n_init": 1}, {"n_init": 3}],
}
