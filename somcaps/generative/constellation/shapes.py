"""What the search looks for: each distinct template once, and its mirror image if that is asked for."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from somcaps.generative.constellation.templates import Layout

# Parts this close, in object radii, are in the same place.
SAME = 3e-6

Orders = tuple[tuple[int, ...], ...]


class Shape(NamedTuple):
    """A template to look for."""

    parts: np.ndarray  # (parts,), complex
    span: slice  # where the first object with this template lies among all the parts
    kind: int  # its group in Layout.kinds
    mirrored: bool
    symmetry: int  # how many turns map it onto itself
    orders: Orders  # where each such turn takes the parts; only the identity if appearance tells them apart


class Query(NamedTuple):
    """What to look for, and what to accept."""

    shapes: list[Shape]
    supply: list[float]  # how many objects of each kind there may be
    tolerance: float
    radius: tuple[float, float] | None
    min_parts: int | None
    false_alarm: float | None

    @property
    def width(self) -> int:
        """The most parts in a template."""
        return max(len(shape.parts) for shape in self.shapes)

    @property
    def capacity(self) -> float:
        """The most points that the objects can explain."""
        return sum(self.supply[shape.kind] * len(shape.parts) for shape in self.shapes if not shape.mirrored)

    def fewest(self, shape: Shape) -> int:
        """Return the fewest parts that make an object."""
        return min(self.min_parts or 3, len(shape.parts))

    def in_units(self, unit: float) -> "Query":
        """Return the query for points that were divided by ``unit``."""
        if self.radius is None:
            return self
        return self._replace(radius=(self.radius[0] / unit, self.radius[1] / unit))


def list_shapes(layout: Layout, mirror: bool, plain: bool) -> list[Shape]:
    """Return the shapes of ``layout``. ``plain`` says that no appearance tells the parts apart."""
    everything, shapes = layout.parts.cpu().numpy().astype(complex), []
    for kind, objects in enumerate(layout.kinds):
        span = layout.spans[objects[0]]
        parts = everything[span]
        key = tuple(parts.tolist())
        turns = _overlays(key, False)
        orders = turns if plain and turns else (tuple(range(len(parts))),)
        shapes.append(Shape(parts, span, kind, False, max(1, len(turns)), orders))
        if mirror and not (plain and _overlays(key, True)):
            shapes.append(shapes[-1]._replace(parts=parts.conj(), mirrored=True))
    return shapes


@lru_cache(maxsize=4096)
def _overlays(template: tuple[complex, ...], mirrored: bool) -> Orders:
    """Return, for each turn that lays a centred template or its mirror image on it, where the parts land."""
    parts = np.array(template)
    moved = parts.conj() if mirrored else parts
    outer, orders = moved[np.abs(moved).argmax()], []
    for turn in parts[np.abs(np.abs(parts) - abs(outer)) < SAME] / outer:
        gaps = np.abs(turn * moved[:, None] - parts)
        order = tuple(gaps.argmin(1).tolist())
        if gaps.min(1).max() < SAME and len(set(order)) == len(parts):
            orders.append(order)
    return tuple(orders)


def unlike(pairs: Sequence[Sequence[int]], orders: Orders) -> list[int]:
    """Return the places of the ``pairs`` of parts that no turn of the template makes from an earlier one."""
    classes = [min(sorted((order[pair[0]], order[pair[1]])) for order in orders) for pair in pairs]
    return [place for place, own in enumerate(classes) if len(orders) == 1 or own not in classes[:place]]


def anchors(shape: Shape, seen: int) -> np.ndarray:
    """Return pairs of parts ``(A, 2)`` such that any ``seen`` parts include one, up to symmetry."""
    return _anchors(tuple(shape.parts.tolist()), seen, shape.orders)


@lru_cache(maxsize=4096)
def _anchors(parts: Sequence[complex], seen: int, orders: Orders) -> np.ndarray:
    # Of ``seen`` parts in ``seen - 1`` groups, two share a group. Dealing the parts out in their order about
    # the centre puts distant ones together, and those fix a pose best.
    around = sorted(range(len(parts)), key=lambda n: math.atan2(parts[n].imag, parts[n].real))
    deals = []
    for start in range(min(len(parts), 16)):
        order = around[start:] + around[:start]
        deals.append(
            [pair for group in range(seen - 1) for pair in combinations(order[group :: seen - 1], 2)]
        )
    best = max(deals, key=lambda pairs: -sum(1 / (abs(parts[a] - parts[b]) + SAME) ** 2 for a, b in pairs))
    best = [(a, b) for a, b in best if abs(parts[a] - parts[b]) > SAME]
    return np.array([best[place] for place in unlike(best, orders)], int).reshape(-1, 2)
