"""How well points fit a shape, and how often clutter would fit it as well.

``chance`` is the log of the number of equally good objects to expect in a scene of pure clutter, the "number
of false alarms" of Desolneux, Moisan and Morel (2000). The formula is in benchmarks/point_sets.md.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from somcaps.generative.constellation.shapes import Query, Shape
from somcaps.generative.constellation.templates import abs2

# No fit counts as closer than this, in object radii: templates are usually in single precision.
EXACT = 1e-5
# Density is read over at least this much of an object's radius, even about parts that coincide.
SMALLEST_DISC = 0.02


class Found(NamedTuple):
    """H objects or candidates, from any number of scenes."""

    scene: np.ndarray  # (H,)
    shape: np.ndarray  # (H,), an index into Query.shapes
    points: np.ndarray  # (H, Query.width), the point at each part, or -1
    shift: np.ndarray  # (H,), complex
    turn: np.ndarray  # (H,), complex
    error: np.ndarray  # (H,), the summed squared distance from points to parts, over the squared radius
    worst: np.ndarray  # (H,), the largest such distance, over the radius
    chance: np.ndarray  # (H,)
    looks: np.ndarray  # (H,), what appearance adds to the log odds

    @property
    def number(self) -> np.ndarray:
        """The parts seen of each."""
        return (self.points >= 0).sum(1)

    def take(self, index: np.ndarray) -> "Found":
        """Keep the rows at ``index``."""
        return Found(*(field[index] for field in self))

    def renumber(self, index: np.ndarray) -> "Found":
        """Call point ``m`` ``index[m]``."""
        return self._replace(points=np.where(self.points >= 0, index[self.points], -1))

    @classmethod
    def join(cls, groups: list["Found"], width: int) -> "Found":
        """Put groups end to end."""
        if groups:
            return groups[0] if len(groups) == 1 else cls(*map(np.concatenate, zip(*groups, strict=True)))
        index, pose, real = np.zeros(0, int), np.zeros(0, complex), np.zeros(0)
        return cls(index, index, np.zeros((0, width), int), pose, pose, real, real, real, real)


class Ground(NamedTuple):
    """B scenes with M points each."""

    points: np.ndarray  # (B, M), complex
    gaps: np.ndarray  # (B, M, any), distances to each point's nearest neighbours, in rising order
    grain: np.ndarray  # (B, M), the step to which each point was rounded


def measure(ground: Ground, query: Query, index: int, scene: np.ndarray, points: np.ndarray) -> Found:
    """Fit shape ``index`` to ``points`` ``(H, parts)`` of ``scene`` ``(H,)``, and weigh each fit."""
    shape, size = query.shapes[index], points.shape[1]
    step = max(1, 2**20 // (size * max(size, ground.gaps.shape[2])))
    if len(points) > step:
        chunks = [slice(start, start + step) for start in range(0, len(points), step)]
        return Found.join([measure(ground, query, index, scene[c], points[c]) for c in chunks], query.width)

    seen, at = points >= 0, (scene[:, None], points)
    number = seen.sum(1)
    share = seen / number[:, None]
    places = ground.points[at]
    middle, pivot = (share * places).sum(1), (share * shape.parts).sum(1)
    arms, offsets = (shape.parts - pivot[:, None]) * seen, (places - middle[:, None]) * seen
    with np.errstate(all="ignore"):
        scatter = abs2(arms).sum(1)
        turn = (arms.conj() * offsets).sum(1) / scatter
        area = abs2(turn)
        misses = abs2(offsets - turn[:, None] * arms) / area[:, None]
        density = _density(places, seen, ground.gaps[at], np.sqrt(area)) * area[:, None]
        crowding = np.where(seen, np.log(density), 0).sum(1) / number
        grain = (share * np.square(ground.grain[at])).sum(1) / area
        error = misses.sum(1)
        chance = log_chance(query, shape, ground.points.shape[1], number, scatter, crowding, error, grain)
    shift = middle - turn * pivot
    if len(shape.orders) > 1:
        # Of a symmetric template's placements, report the one that turns it least.
        orders, outer = np.array(shape.orders), np.abs(shape.parts).argmax()
        turns = turn[:, None] * (shape.parts[orders[:, outer]] / shape.parts[outer])
        least = (turns.real + 1e-6 * turns.imag).argmax(1)[:, None]
        turn = np.take_along_axis(turns, least, 1)[:, 0]
        points = np.take_along_axis(points, orders[least[:, 0]], 1)
    padded = np.full((len(points), query.width), -1)
    padded[:, :size] = points
    fit = shift, turn, error, np.sqrt(misses.max(1))
    return Found(scene, np.full(len(scene), index), padded, *fit, chance, np.zeros(len(scene)))


def measure_each(
    ground: Ground, query: Query, scene: np.ndarray, shape: np.ndarray, points: np.ndarray
) -> Found:
    """`measure` objects of any ``shape`` ``(H,)``. They come back in a stable sort by it."""
    found = []
    for index in np.unique(shape).tolist():
        size, ours = len(query.shapes[index].parts), shape == index
        found.append(measure(ground, query, index, scene[ours], points[ours, :size]))
    return Found.join(found, query.width)


def _density(places: np.ndarray, seen: np.ndarray, gaps: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Return the density of points about each of an object's, ``(H, parts)``.

    It is read out to the object's next point, which counts too. A smaller disc would take repeated detections
    for dense clutter, and a larger one would find any clump surprising, whatever its shape.
    """
    apart = np.abs(places[:, :, None] - places[:, None])
    apart = np.where(seen[:, None] & ~np.eye(seen.shape[1], dtype=bool), apart, np.inf).min(2)
    reach = np.maximum(
        np.minimum(apart, gaps[..., -1]), SMALLEST_DISC * np.minimum(radius[:, None], gaps[..., -1])
    )
    reach = np.where(reach > 0, reach, radius[:, None])
    inside = (gaps < 0.999 * reach[..., None]).sum(2)
    # At the edge of a scene or a clump, much of the disc is empty. Less of a smaller one is.
    close = (gaps < 0.5 * reach[..., None]).sum(2)
    return np.maximum(inside + 1, 3 * close) / (np.pi * np.square(reach))


def log_chance(
    query: Query,
    shape: Shape,
    count: int,
    number: np.ndarray,
    scatter: np.ndarray,
    crowding: np.ndarray,
    error: np.ndarray,
    grain: np.ndarray,
) -> np.ndarray:
    """Return ``chance`` for objects in a scene of ``count`` points.

    Args:
        query: What was looked for.
        shape: What was found.
        count: Points in the scene.
        number: Parts seen.
        scatter: Their summed squared distance from their mean, in the template.
        crowding: The log of the points to expect in a square whose side is the object's radius.
        error: The summed squared distance from points to parts, over the squared radius.
        grain: The squared step to which the points were rounded, over the squared radius.
    """
    scales = 1 + math.log(count) / 2
    if query.radius is not None and query.radius[0] > 0:
        scales = min(scales, max(math.log(query.radius[1] / query.radius[0]), 0.25))
    tries = math.log(count * scales * math.tau * len(query.shapes) / shape.symmetry)
    spare = number - 2
    error = error + np.maximum(spare, 1) * (grain / 6 + EXACT**2)
    ways = _ways(len(shape.parts))[number]
    return tries + ways + np.log(scatter) + (number - 1) * crowding + spare * np.log(np.pi * error)


@lru_cache(maxsize=256)
def _ways(size: int) -> np.ndarray:
    """Return, for each number of parts seen, the terms of ``chance`` that depend on nothing else."""
    # The false alarms are shared out over the numbers of missing parts, as 1, 1, 1/4, 1/9 and so on.
    shares = [1 / max(missing, 1) ** 2 for missing in range(size - 1)]
    ways = np.full(size + 1, np.inf)
    for number in range(2, size + 1):
        share = shares[size - number] / max(sum(shares[:-1]), 1)
        ways[number] = math.log(math.comb(size, number) * number) - math.log(share) - math.lgamma(number - 1)
    return ways
