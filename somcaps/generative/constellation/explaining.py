"""Finding the objects of a batch: small tidy scenes together by a beam search, and the rest one by one."""

import math

import numpy as np
import torch

from somcaps.generative.constellation.appearance import Traits
from somcaps.generative.constellation.detection import Judge, detect, may_be_tidy
from somcaps.generative.constellation.frames import WIDE, Frame, Units, check_count, frames, ground_of
from somcaps.generative.constellation.inputs import Scenes
from somcaps.generative.constellation.neighbours import Field, tree_class
from somcaps.generative.constellation.proposals import Limits
from somcaps.generative.constellation.screening import effort, reach
from somcaps.generative.constellation.search import beam_search
from somcaps.generative.constellation.selection import FALSE_ALARM, tidy
from somcaps.generative.constellation.shapes import Query, Shape
from somcaps.generative.constellation.surprise import Found, measure_each
from somcaps.generative.constellation.templates import Layout

# The beam search takes cubic time, and serves up to this many points.
SMALL = 64
# It tries enough anchors to find any three parts of a template of up to this many.
FULLY_ANCHORED = 5
# Points closer than this share of the spacing that they would have if spread out may be repeated detections.
HUDDLE = 0.07
# Without a radius every pair of points is tried; with one, the pairs that an object could span.
MAX_POINTS = 4000
MAX_PAIRS = 2e8
# A low ``min_parts`` may ask for this many look-ups for a template, a few minutes' work.
MAX_EFFORT = 2e10


def check_size(scenes: Scenes, query: Query) -> None:
    """Refuse scenes that would take too long, before any is searched."""
    counts = scenes.mask.sum(1)
    if query.radius is None:
        reason = "pass radius=(smallest, largest), the range of the objects' root-mean-square radii"
        check_count(scenes.mask, MAX_POINTS, f"without a radius every pair is tried; {reason}")
    tree_class(int(counts.max(initial=0)))
    for row in np.flatnonzero(
        counts > (math.isqrt(int(MAX_PAIRS)) if query.min_parts is None else SMALL)
    ).tolist():
        farthest = reach(query.in_units(scenes.scale[row, 0]))
        pairs = Field(scenes.points[row, scenes.mask[row]]).pairs_within(farthest)
        if pairs > MAX_PAIRS:
            raise ValueError(
                f"radius must leave at most {MAX_PAIRS:.0e} pairs of points within an object's reach, got "
                f"{pairs:.1e} in scene {row} with radius={query.radius}; lower the largest radius, keep only "
                "the strongest points, or cut the scene into overlapping tiles"
            )
        sizes = {len(shape.parts) for shape in query.shapes} if query.min_parts else set()
        if any(
            effort(size, query.min_parts, max(pairs, 1.0), int(counts[row])) > MAX_EFFORT for size in sizes
        ):
            raise ValueError(
                f"min_parts={query.min_parts} would take over {MAX_EFFORT:.0e} look-ups a template "
                f"among the {counts[row]} points of scene {row}; raise it, leave it out, or narrow the radius"
            )


def explain(scenes: Scenes, core: np.ndarray, scale: Units, query: Query, traits: Traits | None) -> Found:
    """Return the objects of all ``scenes``, whose points but for far strays are under ``core``."""
    counts = core.sum(1)
    small = may_be_tidy(query, counts) & (counts <= SMALL) & (scale.reach <= WIDE)
    pending = scenes.mask.sum(1) > 1
    results, guesses = [], {}
    sizes = [len(shape.parts) for shape in query.shapes]
    for frame in frames(scenes, core & small[:, None], scale, sizes, traits):
        rows = frame.scenes[:, 0]
        found, settled = _guess(scenes, frame, scale, query)
        pending[rows[settled]] = False
        for row in np.flatnonzero(~settled).tolist():
            guesses[rows[row]] = found.take(found.scene == row)
        found = found.take(settled[found.scene])
        results.append(found._replace(scene=rows[found.scene]))

    for row in np.flatnonzero(pending).tolist():
        slots = np.flatnonzero(scenes.mask[row])
        guess, judge = guesses.get(row), None
        if guess is not None:
            guess = guess._replace(scene=guess.scene * 0).renumber(scenes.mask[row].cumsum() - 1)
        if traits is not None and scenes.features is not None:
            judge = _judge(traits, scenes.features[row, slots])
        own = query.in_units(scenes.scale[row, 0])
        found = detect(scenes.points[row, slots], scenes.grain[row, slots], own, judge, guess)
        results.append(found._replace(scene=found.scene + row).renumber(slots))
    return Found.join(results, query.width)


def _guess(scenes: Scenes, frame: Frame, scale: Units, query: Query) -> tuple[Found, np.ndarray]:
    """Return the beam search's objects, and for which of the frame's scenes they need no second opinion."""
    rows, count = frame.scenes[:, 0], frame.slots.shape[1]
    radius = None
    if query.radius is not None:
        radius = torch.from_numpy(np.array(query.radius) / (scenes.scale * scale.unit)[rows]).to(
            frame.points.real
        )
    choice = beam_search(frame.points, query, frame.looks, Limits(radius, query.min_parts or 3))
    chosen = choice.chosen.cpu().numpy()
    shape, points = choice.shape.cpu().numpy()[chosen], choice.points.cpu().numpy()[chosen]
    ground = ground_of(scenes, frame.scenes, frame.slots)
    found = measure_each(ground, query, np.nonzero(chosen)[0], shape, points)
    found = found._replace(
        points=np.where(found.points >= 0, frame.slots[found.scene[:, None], found.points], -1)
    )

    strays = count - np.bincount(found.scene, found.number, len(rows))
    spacing = 2 * scale.reach[rows, None] * scale.unit[rows] / math.sqrt(count)
    huddled = (ground.gaps[..., 0] < HUDDLE * spacing).sum(1) >= max(4, count / 3)
    settled = tidy(found, np.full(len(rows), count)) & (strays < 3 + count // 10) & ~huddled
    if query.width > FULLY_ANCHORED:
        settled[found.scene[found.chance > math.log(FALSE_ALARM)]] = False
    return found, settled


def _judge(traits: Traits, given: np.ndarray) -> Judge:
    """Return what scores candidates by the features ``(M, D)`` of a scene's points."""
    features = torch.from_numpy(given)
    stray = traits.stray(features).numpy()

    def judge(shape: Shape, points: np.ndarray) -> np.ndarray:
        own, layout = traits.select(shape.span), Layout(torch.from_numpy(shape.parts), [len(shape.parts)])
        chunks = torch.from_numpy(points).split(2**22 // own.means.numel() + 1)
        density = torch.cat([own.explain(features[chunk], chunk >= 0, layout)[1] for chunk in chunks])
        return density.numpy() - (stray[points] * (points >= 0)).sum(1)

    return judge
