"""Finding objects in one scene of any size, however much of it is clutter."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from somcaps.generative.constellation.matching import Matches, grow, regrow
from somcaps.generative.constellation.neighbours import FEW, Field
from somcaps.generative.constellation.screening import Seeds, screen, seeds_between
from somcaps.generative.constellation.selection import (
    FALSE_ALARM,
    cover,
    doubt,
    ranking,
    significant,
    take_in_order,
    tidy,
)
from somcaps.generative.constellation.shapes import Query, Shape, anchors
from somcaps.generative.constellation.surprise import Found, Ground, measure

# An object with less chance than this is kept even if the best explanation of a tidy scene lacks it.
CERTAIN = 1e-3
# Of two versions of one object, that explanation's is kept unless the other is this many nats better.
LOYALTY = 3.0
# Candidates for a tidy scene, for each point and shape.
CANDIDATES_PER_POINT = 10
# Beyond this many points, those candidates cost enough to ask first whether the scene can be tidy.
LARGE = 1000

# Given a shape and the points ``(H, parts)`` at its parts, returns what appearance adds to the log odds.
Judge = Callable[[Shape, np.ndarray], np.ndarray]


def may_be_tidy(query: Query, counts: np.ndarray) -> np.ndarray:
    """Return whether the objects could explain scenes of so many points, and the user lets that suffice."""
    return (counts <= min(2 * query.capacity, 1.25 * (query.capacity + 2))) & (query.false_alarm is None)


def detect(
    points: np.ndarray, grain: np.ndarray, query: Query, judge: Judge | None, guess: Found | None
) -> Found:
    """Return the objects among ``points`` ``(M,)``, as of scene 0.

    Args:
        points: Complex.
        grain: The step to which each was rounded.
        query: What to look for, in the points' units.
        judge: Scores appearance, if there is any.
        guess: The best explanation of the scene as a tidy one, if that is known.
    """
    field = Field(points)
    if len(field) < 2:
        return Found.join([], query.width)
    search = _Search(field, grain, query, judge)
    candidates = search.surprising()
    found = significant(candidates, field, query, query.false_alarm or FALSE_ALARM)
    counts = np.array([len(points)])
    if guess is not None:
        if judge is not None:
            for index in np.unique(guess.shape).tolist():
                shape, ours = query.shapes[index], guess.shape == index
                guess.looks[ours] = judge(shape, guess.points[ours, : len(shape.parts)])
        guess = guess.renumber(field.index)
    elif (
        may_be_tidy(query, counts)[0]
        and len(points) - found.number.sum() >= 2
        and _promising(candidates, field, query)
    ):
        guess = cover(Found.join([found, search.compact()], query.width), field, query)
    if guess is not None and len(guess.scene):
        certain = found.take(doubt(found) < math.log(CERTAIN))
        order = np.argsort(np.concatenate([ranking(certain), ranking(guess) - LOYALTY]))
        merged = _hand_out(Found.join([certain, guess], query.width).take(order), field, query)
        if tidy(merged, counts)[0]:
            return merged
    return found.renumber(field.first) if len(field) == len(points) else _hand_out(found, field, query)


def _promising(candidates: Found, field: Field, query: Query) -> bool:
    """Return False for a large scene with no more good candidates than clutter has, which cannot be tidy."""
    if len(field) <= LARGE:
        return True
    expected = FALSE_ALARM * min(sum(query.supply), len(field) // 3)
    good = candidates.take(candidates.chance <= math.log(expected))
    return len(take_in_order(good, field, query)[0]) >= expected


def _hand_out(found: Found, field: Field, query: Query) -> Found:
    if len(found.scene) == 0:
        return found
    rows, points = take_in_order(found, field, query)
    return found.take(rows)._replace(points=points)


class _Search:
    """The two sources of candidates."""

    def __init__(self, field: Field, grain: np.ndarray, query: Query, judge: Judge | None) -> None:
        self.field, self.query, self.judge = field, query, judge
        self.ground = Ground(field.points[None], field.gaps[None], grain[None, field.first])

    def surprising(self) -> Found:
        """Return the candidates of any size that clutter would seldom give."""
        field, query = self.field, self.query
        most = max(1, min(sum(query.supply), len(field) // 3))
        limit = math.log((query.false_alarm or FALSE_ALARM) * most)
        groups: dict[int, list[Matches]] = {}
        for index, seeds in screen(field, query):
            for matches in self._grow(index, seeds, False):
                # The estimate's density may be off by a factor of e or so for each part.
                hopeful = matches.chance <= limit + (matches.points >= 0).sum(1)
                groups.setdefault(index, []).append(matches.take(hopeful))
        found = []
        for index, group in groups.items():
            candidates = self._weigh(index, group)
            # A pose from two points places the other parts roughly, and among many points may miss some.
            partial = candidates.number < len(query.shapes[index].parts)
            if len(field) > FEW and partial.any():
                again = regrow(field, query, index, candidates.shift[partial], candidates.turn[partial])
                found.append(self._weigh(index, [again]))
            found.append(candidates)
        return Found.join(found, query.width)

    def compact(self) -> Found:
        """Return the best candidates that start from neighbouring points, however ordinary."""
        field, query, found = self.field, self.query, []
        first = np.broadcast_to(np.arange(len(field))[:, None], field.neighbours.shape)
        pairs = np.stack([first.ravel(), field.neighbours.ravel()], 1)
        for index, shape in enumerate(query.shapes):
            size = len(shape.parts)
            parts, group = anchors(shape, max(2, size - 1))[:3], []
            for start in range(0, len(pairs), 2**14):
                seeds = seeds_between(field, query, index, pairs[start : start + 2**14], parts)
                group += [self._best(matches) for matches in self._grow(index, seeds, True)]
            found.append(self._weigh(index, group))
        return Found.join(found, query.width)

    def _best(self, matches: Matches) -> Matches:
        """Keep the candidates that are among the best few of their size for one of their points."""
        matches = matches.distinct(self.field.keys, self.judge is None)
        matches = matches.take(np.argsort(matches.chance))
        seen = matches.points >= 0
        rows = np.nonzero(seen)[0]
        group = 2 * matches.points[seen] + (seen.sum(1) == seen.shape[1])[rows]
        order = np.argsort(group, kind="stable")
        place = np.arange(len(order)) - np.searchsorted(group[order], group[order])
        return matches.take(np.unique(rows[order[place < CANDIDATES_PER_POINT]]))

    def _grow(self, index: int, seeds: Seeds, fullest: bool) -> Iterator[Matches]:
        step = 2**18 // len(self.query.shapes[index].parts) + 1
        for start in range(0, len(seeds.points), step):
            yield grow(
                self.field, self.query, index, Seeds(*(x[start : start + step] for x in seeds)), fullest
            )

    def _weigh(self, index: int, group: list[Matches]) -> Found:
        """Measure the distinct matches, and keep those that the query admits."""
        query = self.query
        if not any(len(matches.points) for matches in group):
            return Found.join([], query.width)
        matches = Matches(*map(np.concatenate, zip(*group, strict=True)))
        points = matches.distinct(self.field.keys, self.judge is None).points
        found = measure(self.ground, query, index, np.zeros(len(points), int), points)
        if self.judge is not None:
            found = found._replace(
                looks=self.judge(query.shapes[index], np.where(points >= 0, self.field.first[points], -1))
            )
        (low, high), radius = query.radius or (0, math.inf), np.abs(found.turn)
        fits = (found.worst <= query.tolerance) & (radius >= low) & (radius <= high)
        return found.take(fits & np.isfinite(found.chance))
