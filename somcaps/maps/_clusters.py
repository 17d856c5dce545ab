"""Cut a map's nodes into clusters, and say which class each node stands for."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import Tensor

from somcaps.functional.lattice import spread
from somcaps.maps.adapter import Map
from somcaps.ops.norms import rescale

# Rows attract each other as distance ** -_POWER. benchmarks/maps.md compares this with other linkages.
_POWER = 3
# A node hears its neighbours as this share of the rows of an average node.
_HEARSAY = 0.05


def cut(som: Map, hits: Tensor, count: int) -> Tensor:
    """Return each node's cluster, the largest first. If fewer nodes win rows, each of those is a cluster.

    The two clusters whose rows attract each other most on average are joined, until ``count`` are left. Near
    pairs outweigh far ones, so a long dense cluster holds together, and a thin bridge does not join two. An
    idle node goes with the nearest that is not.
    """
    weights, seen = hits.cpu().numpy(), som.seen_nodes().cpu().double()
    nodes, busy = rescale(seen - seen[0], (0, 1))[0].numpy(), weights > 0
    apart = cdist(nodes, nodes[busy], "cityblock" if som.metric == "manhattan" else "euclidean")
    roots = _joined(np.maximum(apart[busy], 1e-30) ** -_POWER, weights[busy], count)
    found = np.unique(roots, return_inverse=True)[1][apart.argmin(1)]
    by_size = np.argsort(-np.bincount(found, weights), kind="stable")
    return torch.from_numpy(by_size.argsort()[found])


def _joined(pull: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    """Return a member of each node's cluster, the same for all of it. The arguments are overwritten."""
    np.fill_diagonal(pull, 0)
    roots = everyone = np.arange(len(pull))
    partners = pull.argmax(1)
    for _ in range(len(pull) - count):
        kept = pull[everyone, partners].argmax()
        gone = partners[kept]
        share = sizes[gone] / (sizes[kept] + sizes[gone])
        pull[kept] = pull[:, kept] = (1 - share) * pull[kept] + share * pull[gone]
        pull[gone] = pull[:, gone] = pull[kept, kept] = 0
        sizes[kept] += sizes[gone]
        roots = np.where(roots == gone, kept, roots)
        # A mean is no more than the larger of its terms, so every other cluster keeps its partner.
        stale = (roots == everyone) & ((partners == kept) | (partners == gone))
        partners[stale] = pull[stale].argmax(1)
    return roots


def numbered_like(clusters: Tensor, before: Tensor, hits: Tensor) -> Tensor:
    """Number the clusters so that as many rows as possible keep the number that they had ``before``."""
    count = int(clusters.max()) + 1
    shared = np.zeros((count, max(count, int(before.max()) + 1)))
    np.add.at(shared, (clusters.numpy(), before.cpu().numpy()), hits.cpu().numpy())
    return torch.from_numpy(linear_sum_assignment(shared[:, :count], maximize=True)[1])[clusters]


def class_shares(som: Map, counts: Tensor) -> Tensor:
    """Return each node's probabilities, given the weight of its rows in each class, ``(J, classes)``.

    Its neighbours on the lattice have a small say, and the only one where it is idle.
    """
    around, radius = torch.zeros_like(counts), 0.5
    while not (reached := around.sum(1, keepdim=True) > 0).all():
        around = torch.where(reached, around, spread(counts, som.shape, som.topology, radius, som.wrap))
        radius *= 2
    usual = counts.sum() / counts.any(1).sum()
    shares = counts + _HEARSAY * usual * around / around.sum(1, keepdim=True)
    return shares / shares.sum(1, keepdim=True)
