"""Scenes in the model's units, each scaled by itself.

Scenes with equally many points are handled together, without their masked slots. So no algorithm sees
padding, and nothing that one scene holds can reach another.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from somcaps.generative._exact import able_device
from somcaps.generative.constellation.appearance import Looks, Traits
from somcaps.generative.constellation.inputs import Scenes
from somcaps.generative.constellation.neighbours import NEIGHBOURS, Field
from somcaps.generative.constellation.surprise import Ground

# The paper's precisions suit points about this far apart.
SPACING = 0.2
# A scene that reaches farther than this, in the model's units, is too wide for single precision.
WIDE = 100.0
# One or two points that lie this many times farther out than the rest belong to no tidy scene.
FAR = 30.0
# About how many elements go in the largest temporary tensor.
BUDGET = 2**23


class Units(NamedTuple):
    """For each of B scenes, a point of `Scenes` is ``centre + unit * point`` of a `Frame`."""

    centre: np.ndarray  # (B, 1), complex
    unit: np.ndarray  # (B, 1)
    reach: np.ndarray  # (B,), the largest coordinate in the frame


class Frame(NamedTuple):
    """Scenes with M points each, in the model's units."""

    scenes: np.ndarray  # (B, 1), rows of the user's batch
    slots: np.ndarray  # (B, M), columns of the user's batch
    points: Tensor  # (B, M), complex
    looks: Looks | None


def check_count(mask: np.ndarray, limit: int, reason: str) -> None:
    """Refuse any scene with more than ``limit`` points."""
    counts = mask.sum(1)
    if (counts > limit).any():
        scene = int(counts.argmax())
        raise ValueError(
            f"points must number at most {limit} a scene, got {int(counts[scene])} in scene {scene}: {reason}"
        )


def without_far(points: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return ``mask`` less the one or two points, if any, that are far from the rest of their scene."""
    if mask.shape[1] < 4:
        return mask
    distance = np.where(mask, np.abs(points), np.inf)
    rest = np.take_along_axis(np.sort(distance, 1), np.maximum(mask.sum(1, keepdims=True) - 3, 2), 1)
    return mask & ((distance <= FAR * rest) | (rest == 0))


def groups(mask: np.ndarray, sizes: Sequence[int] = ()) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows ``(B, 1)`` and slots ``(B, M)`` of scenes of two points or more, equal sizes together.

    A group is small enough to hold its pairs of points, and to be searched for objects of ``sizes``.
    """
    counts, widest = mask.sum(1), max(sizes, default=0)
    for count in np.unique(counts[counts > 1]).tolist():
        group = np.flatnonzero(counts == count)
        step = max(1, BUDGET // (6 * count * (count * max(1, widest * max(count, widest)) + sum(sizes))))
        for start in range(0, len(group), step):
            rows = group[start : start + step]
            yield rows[:, None], np.nonzero(mask[rows])[1].reshape(-1, count)


def nearest_gaps(points: np.ndarray) -> np.ndarray:
    """Return the distances from ``points`` ``(B, M)`` to their nearest neighbours, in rising order."""
    if points.shape[1] <= 2 * NEIGHBOURS:
        return np.sort(np.abs(points[:, :, None] - points[:, None]), 2)[..., 1 : NEIGHBOURS + 1]
    gaps = np.full((*points.shape, NEIGHBOURS), np.inf)
    for scene, field in zip(gaps, map(Field, points), strict=True):
        scene[:, : field.gaps.shape[1]] = field.gaps[field.index]
    return gaps


def ground_of(scenes: Scenes, rows: np.ndarray, slots: np.ndarray) -> Ground:
    """Return one of `groups` as the ground against which its objects are weighed."""
    points = scenes.points[rows, slots]
    return Ground(points, nearest_gaps(points), scenes.grain[rows, slots])


def units(points: np.ndarray, mask: np.ndarray) -> Units:
    """Centre each scene, and scale its median distance to a second neighbour, which strays barely move."""
    centre, unit, reach = np.zeros((len(mask), 1), complex), np.ones((len(mask), 1)), np.zeros(len(mask))
    for rows, slots in groups(mask):
        own, row = points[rows, slots], rows[:, 0]
        xy = own.view(np.float64).reshape(*own.shape, 2)
        low, high = xy.min(1), xy.max(1)
        extent = (high - low).max(1) / 2
        # Of a large scene, the points nearest the middle tell the spacing well enough.
        if own.shape[1] > 512:
            own = np.take_along_axis(own, np.argpartition(np.abs(own), 511)[:, :512], 1)
        gaps = nearest_gaps(own)
        beyond = (gaps == 0).sum(2, keepdims=True) + 1
        second = np.take_along_axis(gaps, np.minimum(beyond, gaps.shape[2] - 1), 2)
        second = np.where(beyond < gaps.shape[2], second, np.inf)[..., 0]
        spacing = np.sort(second, 1)[:, (own.shape[1] - 1) // 2]
        spacing = np.where(spacing < np.inf, spacing, np.where(extent > 0, extent, 1))
        centre[row], unit[row, 0] = ((low + high) / 2).view(complex), spacing / SPACING
        reach[row] = extent / unit[row, 0]
    return Units(centre, unit, reach)


def units_of_used(points: np.ndarray, used: np.ndarray, scale: Units) -> Units:
    """Return ``scale``, but for wide scenes, where only the ``used`` points count."""
    wide = (scale.reach > WIDE) | (np.abs(points - scale.centre) * used > 2 * WIDE * scale.unit).any(1)
    if not wide.any():
        return scale
    centre, unit, reach = units(points, used & wide[:, None])
    rows = wide[:, None]
    return Units(
        np.where(rows, centre, scale.centre),
        np.where(rows, unit, scale.unit),
        np.where(wide, reach, scale.reach),
    )


def frames(
    scenes: Scenes, mask: np.ndarray, scale: Units, sizes: Sequence[int], traits: Traits | None = None
) -> Iterator[Frame]:
    """Yield the points under ``mask`` as tensors, in `groups`."""
    device, dtype = able_device(scenes.device), scenes.dtype
    for rows, slots in groups(mask, sizes):
        points = (scenes.points[rows, slots] - scale.centre[rows[:, 0]]) / scale.unit[rows[:, 0]]
        moved = torch.from_numpy(points).to(device, torch.promote_types(dtype, torch.complex64))
        looks = None
        if traits is not None and scenes.features is not None:
            looks = Looks.of(traits, torch.from_numpy(scenes.features[rows, slots]).to(device, dtype))
        yield Frame(rows, slots, moved, looks)
