"""Cut a map's nodes into clusters, and say which class each node stands for."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from threadpoolctl import ThreadpoolController
from torch import Tensor

from somcaps.functional.lattice import spread
from somcaps.maps._partitions import k_means, linked, mixture, spectral, squares
from somcaps.maps._points import Points
from somcaps.maps._search import Search
from somcaps.maps._training import Fit
from somcaps.maps.adapter import Map
from somcaps.ops.norms import rescale

# The nodes of a larger map are first gathered into so many points.
_MOST_POINTS = 400
# A cluster needs the lesser of these shares: of all the rows, and of those of an average cluster.
_OF_ALL, _OF_AVERAGE = 0.008, 0.05
# A point's tie to the others falls by a factor of e over so many places in their order of nearness.
_REACH = 1.5
# Two points that are so many times as far apart as either is from its fourth nearest count only so much.
_GAP, _ACROSS = 2.5, 0.1
# A cut replaces another if it parts less than these shares of what that does, of both graphs or of links.
_CLEARLY, _ISLANDS = 0.6, 0.45
# A cut that may be led astray needs clusters of this share of the usual size.
_SIZEABLE = 0.3
# A stream's map is cut again once this share of its rows is more than a growth of each node by this factor.
_NEWS, _GROWTH = 0.003, 1.25
# A node hears its neighbours as this share of the rows of an average node.
_HEARSAY = 0.05
# The matrices are small, and NumPy's threads would fight torch's for the cores.
_one_thread = ThreadpoolController().wrap(limits=1, user_api="blas")


class Cutter:
    """The means of the nodes' rows as weighted points, and two graphs of which are neighbours.

    In ``links``, each row joins its two nearest points. In ``ties``, each point is joined to its nearest few.
    The nodes themselves would not do, since they are drawn into gaps and toward far rows.
    """

    @_one_thread
    def __init__(self, fit: Fit) -> None:
        seen, self.hits = fit.means().seen_nodes(), fit.counts.sum(1).numpy()
        busy = self.hits > 0
        means = rescale(seen - seen[torch.from_numpy(busy)].median(0).values, (0, 1))[0].numpy()
        points, weights = means[busy], self.hits[busy]
        if len(points) > _MOST_POINTS:
            members = np.eye(_MOST_POINTS)[:, k_means(points, weights, _MOST_POINTS, 1)] * weights
            points = members @ points / members.sum(1, keepdims=True).clip(1e-300)
        points = points[np.unique(squares(means[busy], points).argmin(1))]  # equal ones count once
        self.points, self.owners = points, squares(means, points).argmin(1)
        self.weights = np.bincount(self.owners, self.hits, len(points)).clip(weights.min())

        manhattan = fit.map.metric == "manhattan"
        self.apart = cdist(points, points, "cityblock") if manhattan else np.sqrt(squares(points, points))
        np.fill_diagonal(self.apart, np.inf)
        places = np.arange(len(points))
        order, ties = (self.apart * (1 + 1e-12 * places)).argsort(1), np.empty_like(self.apart)  # none equal
        ties[places[:, None], order] = np.outer(self.weights, np.exp(-places / _REACH))
        self.ties = self.links = (ties + ties.T) / (2 * ties.sum())
        if fit.links is not None and fit.links[1].any():
            links, pairs = np.zeros_like(ties), np.divmod(fit.links[0].long().numpy(), len(means))
            np.add.at(links, tuple(self.owners[each] for each in pairs), fit.links[1].numpy())
            self.links = (links + links.T) / (2 * links.sum()) + 0.01 * self.ties
        reach = _GAP * self.apart[places, order[:, min(3, len(points) - 2)]]
        self.close = np.where(self.apart < np.minimum.outer(reach, reach), 1, _ACROSS)

    def cut(self, count: int) -> Tensor:
        """Return each node's cluster, the largest first. If there are fewer points, each is a cluster."""
        found = self._groups(count)[self.owners]
        first_nodes = np.unique(found, return_index=True)[1]
        by_size = np.lexsort([first_nodes, -np.bincount(found, self.hits)])
        return torch.from_numpy(by_size.argsort()[found])

    def scores(self, counts: list[int]) -> dict[int, float]:
        """Return for each count how far its normalised cut is below those of the next two, from 0 to 1."""
        costs = {}
        for count in {count + more for count in counts for more in range(3)}:
            shares = _shares(self.links, self._groups(count))
            costs[count] = float((1 - shares.diagonal() / shares.sum(1)).sum()) + 0.01
        return {k: max(1 - costs[k] / min(costs[k + 1], costs[k + 2]), 0.0) for k in counts}

    @_one_thread
    def _groups(self, count: int) -> np.ndarray:
        """Take the mixture, unless a cut that follows the density parts clearly fewer neighbours."""
        points, weights = self.points, self.weights
        near, links = (self.ties + self.links) * self.close, self.links * self.close
        if count == 1 or count >= len(points):
            return np.arange(len(points)) % count
        least, usual = weights.sum() * min(_OF_ALL, _OF_AVERAGE / count), weights
        for _ in range(10):  # far rows are left out, until no cluster is too small
            compact = _numbered(k_means(points, usual, count))
            tiny = np.bincount(compact, usual)[compact] < least
            if not tiny.any() or np.count_nonzero(usual * ~tiny) < count:
                break
            usual = usual * ~tiny

        def sound(groups: np.ndarray, size: float) -> bool:
            return groups.max() + 1 == count and np.bincount(groups, weights).min() >= size

        best = _numbered(mixture(points, usual, compact))
        if not sound(best, _SIZEABLE * np.bincount(compact, weights).min()):  # far rows took a wide Gaussian
            best = compact
        # On a small map, a few neighbours more or less are chance.
        chance, sizeable, smooth = 1 / len(points), _SIZEABLE * weights.sum() / count, not self._stepped()
        bar = _CLEARLY * (min(_parted(near, best), _parted(near, compact)) + chance)
        dense = [linked(self.apart, weights, count, 0.6 * least)] if smooth else []
        for groups in map(_numbered, [*dense, spectral(self.ties, count)]):
            cost = _parted(near, groups) + chance
            if sound(groups, 5 * min(weights.min(), 1) if smooth else sizeable) and cost < bar:
                best, bar = groups, _CLEARLY * cost
        # Only the rows' own links can tell rings and spirals apart.
        bar = _ISLANDS * min(_parted(links, best), _parted(links, compact)) - chance / 3
        if smooth and bar > 0:
            groups = _numbered(spectral(self.links, count))
            if sound(groups, sizeable) and _parted(self.links, groups) < bar:
                return groups
        return best

    def _stepped(self) -> bool:
        """Return whether a column takes a few values, as a flag does. The gaps between them mean little."""
        offsets = np.abs(self.points - np.quantile(self.points, 0.5, 0, method="lower"))
        same = offsets <= 1e-9 * offsets.mean(0)
        return ((self.weights @ same > 0.2 * self.weights.sum()) & (same.sum(0) > 2) & ~same.all(0)).any()


def _numbered(groups: np.ndarray) -> np.ndarray:
    return np.unique(groups, return_inverse=True)[1]


def _shares(graph: np.ndarray, groups: np.ndarray) -> np.ndarray:
    members = np.eye(groups.max() + 1)[groups]
    return members.T @ graph @ members / graph.sum()


def _parted(graph: np.ndarray, groups: np.ndarray) -> float:
    """Return the share of the graph that crosses a border, over that by chance: 1 minus Cohen's kappa."""
    shares = _shares(graph, groups)
    return (1 - shares.trace()) / max(1 - np.square(shares.sum(1)).sum(), 1e-12)


def updated(fit: Fit, count: int | None, before: Fit | None) -> Fit:
    """Return the fit with ``count`` clusters, which carry on from those of the same map ``before``."""
    if count is None:
        return replace(fit, map=replace(fit.map, clusters=None))
    hits, old = fit.counts.sum(1), None if before is None else before.map.clusters
    if before is not None and old is not None:
        if fit.cut_on is None:  # the nodes may have changed places
            old = old.cpu()[Search(before.map, Points(fit.means().nodes)).nodes_won()]
        elif old.max() + 1 == count and (hits - _GROWTH * fit.cut_on).relu().sum() < _NEWS * hits.sum():
            return replace(fit, map=replace(fit.map, clusters=old))
    clusters = Cutter(fit).cut(count)
    if (found := int(clusters.max()) + 1) < count and fit.early is None:
        warnings.warn(f"Only {found} nodes win rows, so there are {found} clusters.", stacklevel=4)
    clusters = clusters if old is None else _numbered_like(clusters, old, hits)
    return replace(fit, map=replace(fit.map, clusters=clusters), cut_on=hits)


def _numbered_like(clusters: Tensor, before: Tensor, hits: Tensor) -> Tensor:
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
