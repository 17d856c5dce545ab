"""Growing seeds into candidates: the other parts take their nearest points, and the pose is refitted."""

from typing import NamedTuple

import numpy as np

from somcaps.generative.constellation.neighbours import Field
from somcaps.generative.constellation.proposals import refit
from somcaps.generative.constellation.screening import Seeds
from somcaps.generative.constellation.shapes import Query
from somcaps.generative.constellation.surprise import log_chance
from somcaps.generative.constellation.templates import abs2


class Matches(NamedTuple):
    """H placements of one shape."""

    points: np.ndarray  # (H, parts), the point at each part, or -1
    chance: np.ndarray  # (H,), a quick estimate, from the density about one point

    def take(self, index: np.ndarray) -> "Matches":
        """Keep the rows at ``index``."""
        return Matches(*(field[index] for field in self))

    def distinct(self, keys: np.ndarray, as_sets: bool) -> "Matches":
        """Keep the best of those with the same points, in the same order unless ``as_sets``."""
        weights = 1 if as_sets else 2 * np.arange(self.points.shape[1]) + 1
        order = np.argsort(self.chance)
        return self.take(order[np.unique((keys[self.points[order]] * weights).sum(1), return_index=True)[1]])


def grow(field: Field, query: Query, index: int, seeds: Seeds, fullest: bool = False) -> Matches:
    """Return each seed's most surprising matches, and with ``fullest`` all within the tolerance as well."""
    parts = query.shapes[index].parts
    ends, own = field.points[seeds.points], parts[seeds.parts]
    turn = (ends[:, 1] - ends[:, 0]) / (own[:, 1] - own[:, 0])
    predicted = ends[:, :1] + turn[:, None] * (parts - own[:, :1])
    rows = np.arange(len(turn))[:, None]
    gaps, nearest = np.zeros(predicted.shape), np.zeros(predicted.shape, int)
    gaps[rows, seeds.parts], nearest[rows, seeds.parts] = -1, seeds.points
    free = gaps == 0
    gaps[free], nearest[free] = (column[:, 0] for column in field.nearest(predicted[free]))
    return _choose(field, query, index, predicted, turn, gaps, nearest, fullest)


def regrow(field: Field, query: Query, index: int, shift: np.ndarray, turn: np.ndarray) -> Matches:
    """Match again from refitted poses. A part whose nearest point suits another better takes its second."""
    predicted = shift[:, None] + turn[:, None] * query.shapes[index].parts
    gaps, nearest = (x.reshape(*predicted.shape, 2) for x in field.nearest(predicted.ravel(), 2))
    order, rows = gaps[..., 0].argsort(1), np.arange(len(turn))[:, None]
    second = np.empty(predicted.shape, bool)
    second[rows, order] = _repeated(nearest[rows, order, 0])
    gaps, nearest = (np.where(second, x[..., 1], x[..., 0]) for x in (gaps, nearest))
    return _choose(field, query, index, predicted, turn, gaps, nearest, False)


def _repeated(values: np.ndarray) -> np.ndarray:
    """Return which entries equal an earlier one of their row."""
    repeated = np.zeros(values.shape, bool)
    for lag in range(1, values.shape[1]):
        repeated[:, lag:] |= values[:, lag:] == values[:, :-lag]
    return repeated


def _choose(
    field: Field,
    query: Query,
    index: int,
    predicted: np.ndarray,
    turn: np.ndarray,
    gaps: np.ndarray,
    nearest: np.ndarray,
    fullest: bool,
) -> Matches:
    """With the closest matches first, each prefix is a candidate that calls the remaining parts missing."""
    shape = query.shapes[index]
    size, fewest = len(shape.parts), query.fewest(shape)
    order, rows = gaps.argsort(1), np.arange(len(turn))[:, None]
    nearest = nearest[rows, order]
    seen = (gaps[rows, order] <= query.tolerance * np.abs(turn)[:, None]) & ~_repeated(nearest)
    with np.errstate(all="ignore"):
        offsets = (field.points[nearest] - predicted[rows, order]) * (1 / turn)[:, None]
        number, scatter, _, error = refit(shape.parts[order], offsets, seen, fewest - 1)
        number = number.astype(int)
        density = np.minimum(*field.density[nearest[:, :2]].T)
        crowding = np.log(np.maximum(density * abs2(turn), size / 12))[:, None]
        chance = log_chance(query, shape, len(field), number, scatter, crowding, error, np.zeros(1))
    chance = np.where((number >= fewest) & np.isfinite(chance), chance, np.inf)

    row, last = rows[:, 0], chance.argmin(1)
    if fullest:
        more = np.flatnonzero(number[:, -1] > number[row, last])
        row, last = np.concatenate([row, more]), np.concatenate([last, np.full(len(more), size - fewest)])
    valid = np.isfinite(chance[row, last])
    row, last = row[valid], last[valid]
    points = np.empty((len(row), size), int)
    kept = seen[row] & (np.arange(size) < last[:, None] + fewest)
    points[np.arange(len(row))[:, None], order[row]] = np.where(kept, nearest[row], -1)
    return Matches(points, chance[row, last])
