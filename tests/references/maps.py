"""Kohonen's batch rule and the measures of a map, by loops. It shares no code with the package."""

import itertools
import math

import numpy as np

from tests.references.lattice import apart, influence


def ranking(nodes, point):
    """Return the nodes from the nearest to the farthest, the first among equals first."""
    return sorted(range(len(nodes)), key=lambda j: math.dist(nodes[j], point))


def neighbours(node, lattice, topology, wrap):
    farthest = 1.01 if topology == "hexagonal" else 1.42
    return [j for j in range(math.prod(lattice)) if 0 < apart(node, j, lattice, topology, wrap) < farthest]


def distance(point, node, metric):
    """Over the entries that the point has, and scaled up to all of them."""
    has = ~np.isnan(point)
    x, c = np.asarray(point)[has], np.asarray(node)[has]
    if metric == "cosine":
        return 1 - x @ c / (math.hypot(*x) * math.hypot(*c))
    return np.abs(x - c).sum() / has.mean() if metric == "manhattan" else math.dist(x, c) / has.mean() ** 0.5


def batch_step(nodes, points, lattice, topology, radius, wrap=False, metric="euclidean", weights=1):
    reach = influence(len(nodes), lattice, topology, radius, wrap).numpy()
    moved, points = np.array(nodes), np.array(points)
    winners = [np.argmin([distance(point, node, metric) for node in nodes]) for point in points]
    has = ~np.isnan(points)
    if metric == "cosine":  # a point is as long as its winner is in the same entries
        for point, own, j in zip(points, has, winners, strict=True):
            point *= math.hypot(*moved[j, own]) / math.hypot(*point[own])
    for j, d in np.ndindex(*moved.shape):
        pulls = (reach[j, winners] * weights)[has[:, d]]
        moved[j, d] = np.average(points[has[:, d], d], 0, pulls) if pulls.any() else moved[j, d]
    return moved / np.linalg.norm(moved, axis=1, keepdims=True) if metric == "cosine" else moved


def clusters(nodes, hits, count):
    """Join the two groups whose rows have the largest mean of distance ** -3, until there are `count`."""

    def pull(pair):
        each = [(math.dist(nodes[a], nodes[b]) ** -3, hits[a] * hits[b]) for a in pair[0] for b in pair[1]]
        return np.average([value for value, _ in each], weights=[weight for _, weight in each])

    groups = [(j,) for j in range(len(nodes)) if hits[j]]
    while len(groups) > count:
        one, other = max(itertools.combinations(groups, 2), key=pull)
        groups = [group for group in groups if group not in (one, other)] + [one + other]
    return sorted(groups, key=lambda group: -sum(hits[j] for j in group))


def topographic_error(nodes, points, lattice, topology, wrap):
    near = [neighbours(j, lattice, topology, wrap) for j in range(len(nodes))]
    pairs = [ranking(nodes, point)[:2] for point in points]
    return sum(second not in near[first] for first, second in pairs) / len(points)


def u_matrix(nodes, lattice, topology, wrap):
    means = [
        np.mean([math.dist(node, nodes[k]) for k in neighbours(j, lattice, topology, wrap)])
        for j, node in enumerate(nodes)
    ]
    return np.reshape(means, lattice)
