"""Geometric hashing: which pairs of points are worth growing into objects.

A pair of points ``x, y`` on an anchor, a pair of parts, puts another part at ``(1 - c) x + c y``, where
``c`` depends on the template alone. On a grid, that place's cell is one sum of two integers, and one look
into a table of the occupied cells says whether a point is near. A pair passes if enough parts find one.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from somcaps.generative.constellation.neighbours import Field
from somcaps.generative.constellation.shapes import Query, anchors

# Objects with ever fewer parts seen are looked for while a template takes no more look-ups than this.
LOOKUPS = 6e6
# The grid is as coarse as it can be while clutter passes this rarely, or this many times in all.
PASS_RATE, PASSES = 1e-3, 2000
# The share of places that count as near a point. Beyond the first the table outgrows the caches.
COVERAGES = (0.015, 0.03, 0.06, 0.12, 0.24, 0.4)
# Points whose pairs are handled at once.
TILE = 192
# Their lengths are sorted into this many bins, so that each anchor takes a slice of them.
BINS = 255
MAX_THREADS = 4
# Noise may stretch or shrink an anchor by this factor beyond the range of radii.
STRETCH = 1.15


class Seeds(NamedTuple):
    """H pairs of points, each on a pair of parts of one shape."""

    points: np.ndarray  # (H, 2)
    parts: np.ndarray  # (H, 2)


class _Probe(NamedTuple):
    shape: int
    anchor: np.ndarray  # (2,)
    weights: np.ndarray  # (parts - 2,), the c of each other part
    needed: int
    lengths: tuple[float, float]


def reach(query: Query) -> float:
    """Return the largest distance between two points of an object."""
    if query.radius is None:
        return math.inf
    return STRETCH * query.radius[1] * max(np.abs(s.parts[:, None] - s.parts).max() for s in query.shapes)


def seeds_between(field: Field, query: Query, index: int, pairs: np.ndarray, parts: np.ndarray) -> Seeds:
    """Put each of ``pairs`` ``(P, 2)`` on each anchor of ``parts`` ``(A, 2)``, if its length suits."""
    seeds = Seeds(np.tile(pairs, (len(parts), 1)), np.repeat(parts, len(pairs), 0))
    if query.radius is None:
        return seeds
    ends, own = field.points[seeds.points], query.shapes[index].parts[seeds.parts]
    radius = np.abs((ends[:, 1] - ends[:, 0]) / (own[:, 1] - own[:, 0]))
    fits = (radius * STRETCH >= query.radius[0]) & (radius <= STRETCH * query.radius[1])
    return Seeds(seeds.points[fits], seeds.parts[fits])


def screen(field: Field, query: Query) -> Iterator[tuple[int, Seeds]]:
    """Yield the seeds of each shape, in batches, with the shape's index."""
    farthest = reach(query)
    pairs = max(field.pairs_within(farthest), 1.0)
    probes: dict[float, list[_Probe]] = {}
    for index, shape in enumerate(query.shapes):
        for seen, coverage in _plan(len(shape.parts), query.min_parts, pairs, len(field)):
            if coverage is None:
                everything = np.argwhere(~np.eye(len(field), dtype=bool))
                yield index, seeds_between(field, query, index, everything, anchors(shape, seen))
                continue
            low, high = query.radius or (0, math.inf)
            for anchor in anchors(shape, seen):
                first, second = shape.parts[anchor]
                weights = (np.delete(shape.parts, anchor) - first) / (second - first)
                lengths = abs(second - first) * low / STRETCH, abs(second - first) * high * STRETCH
                probes.setdefault(coverage, []).append(_Probe(index, anchor, weights, seen - 2, lengths))
    if not probes:
        return

    waiting: dict[int, list[Seeds]] = {}
    for batch in _Sweep(field, probes, farthest).run():
        for index, seeds in batch.items():
            waiting.setdefault(index, []).append(seeds)
            if len(waiting[index]) > 32 or sum(len(each.points) for each in waiting[index]) > 2**12:
                yield index, _join(waiting.pop(index))
    yield from ((index, _join(rest)) for index, rest in waiting.items())


def _join(batches: list[Seeds]) -> Seeds:
    return Seeds(*map(np.concatenate, zip(*batches, strict=True)))


def effort(size: int, min_parts: int | None, pairs: float, count: int) -> float:
    """Return about how much work a template takes, in look-ups. Growing a seed takes 400 for each part."""
    return sum(
        pairs * _count_anchors(size, seen) * size * (1 + 400 * _passing(size - 2, seen - 2, coverage or 0.99))
        for seen, coverage in _plan(size, min_parts, pairs, count)
    )


def _count_anchors(size: int, seen: int) -> int:
    return sum(math.comb(len(range(group, size, seen - 1)), 2) for group in range(seen - 1))


@lru_cache(maxsize=4096)
def _plan(size: int, min_parts: int | None, pairs: float, count: int) -> list[tuple[int, float | None]]:
    """Return the passes for a template: parts that must be seen, and the coverage, or None to let all by.

    One pass on a coarse grid is for noisy objects, and one on a finer grid for those with few parts left.
    """
    if size < 3:
        return []
    most = size - (size - 1) // 3
    cheap = [seen for seen in range(3, most) if pairs * _count_anchors(size, seen) * (size - 2) <= LOOKUPS]
    fewest = min([*cheap, most]) if min_parts is None else min(min_parts, size)
    passes: list[tuple[int, float | None]] = []
    for seen in sorted({fewest, max(fewest, min(2 * fewest, most)), max(fewest, most)}):
        allowed = max(PASS_RATE, PASSES / (pairs * _count_anchors(size, seen)))
        if allowed >= 1 and count**2 <= 4 * PASSES:
            return [*passes, (seen, None)]
        fitting = [share for share in COVERAGES if _passing(size - 2, seen - 2, share) <= 2 * allowed]
        coverage = max(fitting, default=COVERAGES[0])
        if not passes or passes[-1][1] != coverage:
            passes.append((seen, coverage))
    return passes


def _passing(parts: int, needed: int, coverage: float) -> float:
    """Return the probability that at least ``needed`` of ``parts`` random places are near a point."""
    logs = (
        math.log(math.comb(parts, hits)) + hits * math.log(coverage) + (parts - hits) * math.log1p(-coverage)
        for hits in range(needed, parts + 1)
    )
    return sum(map(math.exp, logs))


class _Sweep:
    """Tries every pair once, from its point in the sparser surroundings, which sets the size of a cell."""

    def __init__(self, field: Field, probes: dict[float, list[_Probe]], farthest: float) -> None:
        self.field, self.probes, self.farthest = field, probes, farthest
        self.longest = max(probe.lengths[1] for group in probes.values() for probe in group)
        spacing = field.density**-0.5
        usual = np.median(spacing)
        levels = np.rint(np.log2(spacing / usual))
        self.spacing = usual * 2**levels
        self.tiles = [
            t for level in np.unique(levels) for t in _tiles(field.points, np.flatnonzero(levels == level))
        ]
        self.rank = np.argsort(np.concatenate(self.tiles))

    def run(self) -> Iterator[dict[int, Seeds]]:
        """Yield each tile's seeds by shape, in a fixed order. It takes as many threads as PyTorch may."""
        threads = min(torch.get_num_threads(), len(self.field) // TILE, MAX_THREADS)
        if threads < 2:
            yield from map(self._search, self.tiles)
            return
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(self.tiles), 64):
                yield from pool.map(self._search, self.tiles[start : start + 64])

    def _search(self, tile: np.ndarray) -> dict[int, Seeds]:
        points, rank = self.field.points, self.rank
        own = points[tile]
        centre = complex(own.real.min() + own.real.max(), own.imag.min() + own.imag.max()) / 2
        near = self.field.within(centre, 1.001 * np.abs(own - centre).max() + self.farthest)
        partners = near[rank[near] <= rank[tile].max()]
        # The origin is a point of the tile, so that a far one elsewhere in it costs no precision.
        origin = own[len(own) // 2]
        own, others = own - origin, points[partners] - origin
        rows, columns, ends = self._pairs(own, others, rank[tile][:, None] > rank[partners])

        found: dict[int, list[Seeds]] = {}
        for coverage, group in self.probes.items():
            cell = self.spacing[tile[0]] * math.sqrt(coverage / 9)
            grid = _Grid((points[near] - origin) / cell, coverage)
            for probe in group:
                fits = slice(None)
                if ends is not None:
                    shortest, longest = (int(BINS * (end / self.longest) ** 2) for end in probe.lengths)
                    fits = slice(ends[shortest], ends[longest + 1])
                # Putting the anchor the other way round swaps c and 1 - c.
                weights = np.stack([probe.weights, 1 - probe.weights])[..., None] / cell
                left, right = grid.cells(weights[::-1] * own), grid.cells(weights * others)
                for way, anchor in enumerate((probe.anchor, probe.anchor[::-1])):
                    first, second = grid.passing(
                        left[way], right[way], rows[fits], columns[fits], probe.needed
                    )
                    pairs = np.stack([tile[first], partners[second]], 1)
                    found.setdefault(probe.shape, []).append(Seeds(pairs, anchor[None].repeat(len(pairs), 0)))
        return {index: _join(batches) for index, batches in found.items()}

    def _pairs(
        self, own: np.ndarray, others: np.ndarray, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the rows and columns of ``wanted`` pairs in reach, shortest first, and each bin's start."""
        ends = None
        if self.longest == math.inf:
            flat = np.flatnonzero(wanted)
        else:
            own, others = (x * (math.sqrt(BINS) / self.longest) for x in (own, others))
            bins = np.square(own.real[:, None] - others.real.copy())
            bins += np.square(own.imag[:, None] - others.imag.copy())
            flat = np.flatnonzero(wanted & (bins <= BINS))
            bins = bins.take(flat).astype(np.uint8)
            flat = flat.take(bins.argsort(kind="stable"))
            ends = np.append(0, np.bincount(bins, minlength=BINS + 1).cumsum())
        rows = flat // len(others)
        return rows, flat - rows * len(others), ends


def _tiles(points: np.ndarray, index: np.ndarray) -> list[np.ndarray]:
    """Halve ``index`` across its longer side until every piece is small."""
    if len(index) <= TILE:
        return [index]
    own = points[index]
    order = index[np.argsort(own.real if np.ptp(own.real) > np.ptp(own.imag) else own.imag)]
    return _tiles(points, order[: len(order) // 2]) + _tiles(points, order[len(order) // 2 :])


class _Grid:
    """The unit cells that hold or adjoin one of ``points``. It wraps around, so any extent fits."""

    def __init__(self, points: np.ndarray, coverage: float) -> None:
        size = 2 ** math.ceil(math.log2(14 * len(points) / coverage))
        self._stride, self._last = math.isqrt(size) + 1, size - 1
        # Three roundings lie between a prediction and its point, so an exact one is at most a cell away.
        around = (np.arange(-1, 2)[:, None] * self._stride + np.arange(-1, 2)).reshape(9, 1)
        self._table = np.zeros(size, np.uint8)
        self._table[(self.cells(points) + around) & self._last] = 1

    def cells(self, places: np.ndarray) -> np.ndarray:
        """Return integers whose sum stands for the sum of the places."""
        xy = np.rint(places.view(np.float64).clip(-(2.0**62), 2.0**62)).astype(np.int64)
        return xy[..., ::2] * self._stride + xy[..., 1::2]

    def passing(
        self, left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray, needed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs where at least ``needed`` of ``left[:, row] + right[:, column]`` are marked."""
        if len(rows) * len(left) <= 2**14:
            cells = (left.take(rows, 1) + right.take(columns, 1)) & self._last
            enough = self._table.take(cells).sum(0) >= needed
            return rows[enough], columns[enough]
        hits: np.ndarray = np.zeros(len(rows), np.uint8 if len(left) < 256 else np.int32)
        for part in range(len(left)):
            cells = left[part].take(rows, mode="clip")
            cells += right[part].take(columns, mode="clip")
            cells &= self._last
            hits += self._table.take(cells, mode="clip")
            due = needed - (len(left) - 1 - part)
            if due > 0:
                alive = np.flatnonzero(hits >= due)
                rows, columns, hits = rows.take(alive), columns.take(alive), hits.take(alive)
        return rows, columns
