"""Four ways to part weighted points into ``count`` groups. Each returns a group for every point."""

import numpy as np
import torch
from scipy.linalg import eigh
from scipy.special import softmax

from somcaps.functional.placing import principal_axes

# A mixture sees this many principal axes, and adds this share of the usual variance along each.
_AXES, _RIDGE = 16, 0.05


def squares(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the squared distances from points ``(..., M, D)`` to points ``(N, D)``, near the origin."""
    return (np.square(a).sum(-1)[..., None] + np.square(b).sum(1) - 2 * a @ b.T).clip(0)


def k_means(points: np.ndarray, weights: np.ndarray, count: int, starts: int = 10) -> np.ndarray:
    """Run Lloyd's algorithm from several k-means++ starts at once, and return the best."""
    random, runs = np.random.default_rng(0), np.arange(starts)
    least, groups = np.full((starts, len(points)), 1e200), np.zeros((starts, len(points)), int)
    for group in range(count):
        odds = (least * weights).cumsum(1)[:, None]
        tried = squares(points[(odds < random.random((starts, 3, 1)) * odds[..., -1:]).sum(2)], points)
        new = tried[runs, (np.minimum(tried, least[:, None]) @ weights).argmin(1)]
        least, groups = np.minimum(least, new), np.where(new < least, group, groups)
    for _ in range(30):
        members = (groups[:, None] == np.arange(count)[:, None]) * weights
        apart = squares(members @ points / members.sum(2, keepdims=True).clip(1e-300), points)
        groups, before = apart.argmin(1), groups
        if (groups == before).all():
            break
    return groups[(apart.min(1) @ weights).argmin()]


def mixture(points: np.ndarray, weights: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Fit Gaussians by EM. Each one's covariance is half its own and half that of all."""
    points = points - weights @ points / weights.sum()
    if points.shape[1] > _AXES:
        weighted = torch.from_numpy(points * np.sqrt(weights)[:, None])
        points = points @ principal_axes(weighted, _AXES, torch.Generator().manual_seed(0)).numpy()
    shares, unit = np.eye(start.max() + 1)[:, start], np.eye(points.shape[1])
    for _ in range(20):
        members = shares * weights
        sizes = members.sum(1)[:, None, None].clip(1e-300)
        offsets = points - members[:, None] @ points / sizes
        own = (offsets * members[..., None]).swapaxes(1, 2) @ offsets
        common = own.sum(0) / sizes.sum()
        covariances = (own / sizes + common) / 2 + (_RIDGE * common.diagonal().mean() + 1e-60) * unit
        costs = (offsets @ np.linalg.inv(covariances) * offsets).sum(2) - 2 * np.log(sizes[:, 0])
        costs += np.linalg.slogdet(covariances)[1][:, None]
        shares, before = softmax(-costs / 2, 0), shares
        if np.abs(shares - before).max() < 0.01:
            break
    return shares.argmax(0)


def spectral(ties: np.ndarray, count: int) -> np.ndarray:
    """Cut a graph as Ng, Jordan and Weiss (2001) do, with each point weighted by its ties."""
    roots, size = np.sqrt(ties.sum(1)), len(ties)
    walk = (ties / roots / roots[:, None] + 1e-12).astype("f4")  # tinier numbers would be slow
    axes = eigh(walk, subset_by_index=(size - count, size - 1), check_finite=False)[1].astype("f8")
    return k_means(axes / np.linalg.norm(axes, axis=1, keepdims=True).clip(1e-300), roots**2, count)


def linked(apart: np.ndarray, weights: np.ndarray, count: int, least: float) -> np.ndarray:
    """Join the groups with the largest mean of ``distance ** -3``, while ``count`` of ``least`` weight last.

    Near pairs outweigh far ones, so a long dense group holds together, and a thin bridge does not join two.
    Lighter groups then go with their nearest point in one of those. If there are never so many, all is one.
    """
    near, sizes, roots = 1 / apart.clip(1e-30), weights.copy(), np.arange(len(apart))
    joins: list[tuple[float, int, int]] = []
    pull = near * near * near
    while len(roots) > 1:  # groups that choose each other are joined in any case, so all are at once
        partners, places = pull.argmax(1), np.arange(len(roots))
        kept = np.flatnonzero((partners[partners] == places) & (places < partners))
        gone, left = partners[kept], np.delete(places, partners[kept])
        joins += zip(-pull[kept, gone], roots[kept], roots[gone], strict=True)
        sizes[kept] += sizes[gone]
        for _ in range(2):  # the rows, and then the columns
            pull[kept] += (sizes[gone] / sizes[kept])[:, None] * (pull[gone] - pull[kept])
            pull = pull[left].T
        pull, sizes, roots = (
            np.maximum(pull, pull.T) * ~np.eye(len(left), dtype=bool),
            sizes[left],
            roots[left],
        )
    roots, found, large = np.arange(len(apart)), np.zeros(len(apart), int), weights > 0
    for _, one, other in sorted(joins):
        if np.count_nonzero((sizes := np.bincount(roots, weights)) >= least) == count:
            found, large = roots, sizes[roots] >= least
        roots = np.where(roots == roots[other], roots[one], roots)
    return np.where(large, found, found[large][apart[:, large].argmin(1)])
