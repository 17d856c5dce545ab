"""Choosing among candidates. Only those that share a point meet, so separate groups are independent."""

import math
from collections import Counter

import numpy as np

from somcaps.generative.constellation.neighbours import Field
from somcaps.generative.constellation.scoring import MISSING_COST, NOISE_FLOOR
from somcaps.generative.constellation.shapes import Query
from somcaps.generative.constellation.surprise import Found

# The false-alarm rate for scenes that are not tidy, unless the user gives one.
FALSE_ALARM = 0.05
# A point this close to an object's, in its radii, may be a repeated detection of it.
REPEAT = 0.05

# What a point of a tidy scene is worth once it is explained, in nats; chosen on generated scenes.
POINT_VALUE = 4.0
# Estimates of the noise, and steps of belief propagation after each.
ROUNDS, SWEEPS = 2, 30
# In a tidy scene, doubtful objects have at most this many times the variance of the others, and are at most
# this many times smaller.
ROUGHER, SMALLER = 50.0, 15.0


def take_in_order(found: Found, field: Field, query: Query) -> tuple[np.ndarray, np.ndarray]:
    """Go through candidates, and take each whose points are free and that is no echo of an earlier one.

    Returns:
        The rows taken, and their points as indices into those that ``field`` was given. A point that was
        given twice serves twice, its first copy first.
    """
    copies = np.argsort(field.index, kind="stable")
    stock = np.bincount(field.index)
    ends, left = stock.cumsum().tolist(), stock.tolist()
    supply, kinds = list(query.supply), [shape.kind for shape in query.shapes]
    shadows: dict[int, list[tuple[int, float]]] = {}
    taken, handed = [], []
    repeats = (REPEAT * np.abs(found.turn)).tolist()
    for row, (shape, points) in enumerate(zip(found.shape.tolist(), found.points.tolist(), strict=True)):
        own = [point for point in points if point >= 0]
        if not supply[kinds[shape]] or any(left[point] < own.count(point) for point in own):
            continue
        echoes = Counter(
            other
            for point in own
            for other in {o for o, gap in shadows.get(point, ()) if gap <= repeats[row]}
        )
        if echoes and max(echoes.values()) >= max(3, len(own) // 2 + 1):
            continue
        supply[kinds[shape]] -= 1
        for part, point in enumerate(points):
            if point >= 0:
                points[part], left[point] = copies[ends[point] - left[point]], left[point] - 1
                shadows.setdefault(point, []).append((row, 0.0))
                for place in range(field.gaps[point].searchsorted(repeats[row])):
                    shadows.setdefault(field.neighbours[point, place], []).append(
                        (row, field.gaps[point, place])
                    )
        taken.append(row)
        handed.append(points)
    return np.array(taken, int), np.array(handed, int).reshape(-1, query.width)


def doubt(found: Found) -> np.ndarray:
    """Return ``chance`` with appearance, which may count against an object but never for it."""
    return found.chance - np.minimum(found.looks, 0)


def ranking(found: Found) -> np.ndarray:
    """Return a score that is lowest for the best candidate."""
    return found.chance - found.looks


def significant(found: Found, field: Field, query: Query, false_alarm: float) -> Found:
    """Keep the k most surprising objects, for the largest k at which clutter would give ``false_alarm * k``.

    This is the rule of Benjamini and Hochberg (1995).
    """
    most = min(sum(query.supply), len(field.index) // 3)
    found = found.take(doubt(found) <= math.log(false_alarm * max(most, 1)))
    if len(found.scene) == 0:
        return found
    found = found.take(np.argsort(ranking(found)))
    found = found.take(take_in_order(found, field, query)[0])
    order = np.argsort(doubt(found))
    passing = np.flatnonzero(doubt(found)[order] <= np.log(false_alarm * np.arange(1, len(order) + 1)))
    return found.take(np.sort(order[: passing.max(initial=-1) + 1]))


def cover(found: Found, field: Field, query: Query) -> Found:
    """Explain as many points as can be by equally noisy objects, whether or not each is surprising."""
    if len(found.scene) == 0:
        return found
    number = found.number
    spare, error = number - 2, found.error + 2 * NOISE_FLOOR**2 * np.maximum(number - 2, 1)
    sizes = np.array([len(shape.parts) for shape in query.shapes])[found.shape]
    factorials = np.array([math.lgamma(max(count, 1)) for count in range(query.width + 1)])
    # Taking the fit out of ``chance`` leaves the volume of the poses from which these points could come.
    volume = found.chance - spare * np.log(np.pi * (found.error + 1e-10)) + factorials[spare + 1]
    gain = (
        math.log(len(field)) - volume + POINT_VALUE * number - MISSING_COST * (sizes - number) + found.looks
    )

    odds = gain + factorials[spare] - spare * np.log(np.pi * error)
    for step in range(ROUNDS + 1):
        order = np.argsort(-odds)[: np.count_nonzero(odds > -8)]
        chosen = order[take_in_order(found.take(order), field, query)[0]]
        if step == ROUNDS or not spare[chosen].any():
            break
        variance = np.quantile(error[chosen] / np.maximum(spare[chosen], 1), 0.7)
        weights = gain - spare * math.log(math.pi * variance) - error / variance
        odds = np.full(len(gain), -np.inf)
        odds[weights > 0] = beliefs(found.points[weights > 0], weights[weights > 0])
    return found.take(chosen)


def beliefs(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each candidate's log odds among sets that share no point, by belief propagation.

    A set's probability is in proportion to the exponential of its summed ``weights``. Where the candidates
    and points form no loop, the answer is exact.
    """
    rows, point = np.nonzero(points >= 0)[0], points[points >= 0]
    # What each point would be worth to the other candidates that want it.
    prices = np.zeros(len(rows))
    for _ in range(SWEEPS):
        odds = weights - np.bincount(rows, prices, len(weights))
        bids = np.exp(np.minimum(odds[rows] + prices, 30))
        prices += (np.log1p(np.maximum(np.bincount(point, bids)[point] - bids, 0)) - prices) / 2
    return weights - np.bincount(rows, prices, len(weights))


def tidy(found: Found, counts: np.ndarray) -> np.ndarray:
    """Return whether each scene, of ``counts`` points, is explained so well that all its objects count.

    The objects must hold half of the points. Those that are not surprising by themselves must together be
    better than clutter's usual best, and if they are few, not much rougher or smaller than the others.
    """

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(found.scene, values, len(counts))

    number = found.number
    strays, spare = counts - total(number), number - 2
    doubtful = (found.chance > math.log(FALSE_ALARM)) & (spare > 0)
    objects = total(doubtful)
    # The log of how many sets of equally good objects clutter would hold.
    together = total(np.where(doubtful, found.chance, 0)) - [math.lgamma(k + 1) for k in objects.tolist()]
    # Appearance may vouch for a few objects. Clutter that all looks alike must not pass as a crowd.
    together -= total(np.where(doubtful, np.maximum(found.looks, 0), 0)) * (objects <= 3)
    # This admits the paper's noisiest scenes, and fades as strays show that the scene is not one of them.
    slack = np.minimum(1 + 4.5 * objects, 8 + 2 * objects) * np.maximum(
        1 - strays / np.maximum(6, counts / 5), 0
    )

    error = found.error + 2 * NOISE_FLOOR**2 * spare
    sure = total(spare * ~doubtful)
    rough = total(error * doubtful) * sure > ROUGHER * total(error * ~doubtful) * total(spare * doubtful)
    radius = np.abs(found.turn)
    tiny = SMALLER * total(radius * doubtful) * total(~doubtful) < total(radius * ~doubtful) * objects
    uneven = (rough | tiny) & (sure >= 2) & (objects <= 3)
    return (2 * strays <= counts) & (together <= slack) & ~uneven & np.isfinite(total(found.chance))
