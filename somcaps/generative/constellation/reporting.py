"""From the objects that were found to a result: numbering them, refining them, and the user's units."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from somcaps.generative.constellation.appearance import Traits
from somcaps.generative.constellation.frames import SPACING, Frame, Units, frames, ground_of, groups
from somcaps.generative.constellation.inputs import Scenes
from somcaps.generative.constellation.poses import Poses
from somcaps.generative.constellation.result import ConstellationResult
from somcaps.generative.constellation.shapes import Query
from somcaps.generative.constellation.surprise import Found, measure_each
from somcaps.generative.constellation.templates import Layout, abs2
from somcaps.generative.constellation.variational import (
    LAST_PRECISION,
    Problem,
    anneal,
    anneal_from_random,
    matched_elbo,
)

# So precise that the prior, which is centred on the scene, does not move the reported poses.
EXACT = 1e10
# Beyond this reach, in the model's units, the prior would pull objects off their points.
WIDEST = 1000.0


class Variational(NamedTuple):
    """How to run variational inference."""

    mixture: bool
    restarts: int | None  # None to start from the objects already found
    seed: int


class Report:
    """An explanation of ``scenes`` by the objects of ``layout``, in the scenes' units; empty at first."""

    def __init__(self, scenes: Scenes, layout: Layout, traits: Traits | None, query: Query) -> None:
        self.scenes, self.layout, self.traits, self.query = scenes, layout, traits, query
        self.owner = layout.owner.numpy()
        self.starts = np.array([span.start for span in layout.spans])
        batch, objects = len(scenes.mask), (len(scenes.mask), len(layout.spans))
        self.matches = np.full(scenes.mask.shape, -1)
        self.shift, self.turn = np.zeros(objects, complex), np.zeros(objects, complex)
        self.presence, self.errors = np.zeros(objects), np.zeros(objects)
        self.chance = np.full(objects, np.inf)
        self.mirrored, self.elbo = np.zeros(objects, bool), np.zeros(batch)
        self.latents = None if traits is None else np.zeros((*objects, traits.loadings.shape[2]))
        self.responsibilities: np.ndarray | None = None

    def enter(self, found: Found) -> None:
        """Give each of ``found`` an object of its kind, in the order of their first points."""
        kinds = self.layout.kinds
        kind = np.array([shape.kind for shape in self.query.shapes])[found.shape]
        first = np.where(found.points >= 0, found.points, self.scenes.mask.shape[1]).min(1)
        order = np.lexsort((first, kind, found.scene))
        found, kind = found.take(order), kind[order]
        group = found.scene * len(kinds) + kind
        place = np.arange(len(group)) - np.searchsorted(group, group)
        objects = np.concatenate(kinds)[np.cumsum([0, *map(len, kinds)])[kind] + place]

        row, part = np.nonzero(found.points >= 0)
        self.matches[found.scene[row], found.points[row, part]] = self.starts[objects[row]] + part
        at = found.scene, objects
        self.shift[at], self.turn[at] = found.shift, found.turn
        self.presence[at] = found.number / self.layout.sizes.numpy()[objects]
        self.mirrored[at] = np.array([shape.mirrored for shape in self.query.shapes])[found.shape]
        self._grade(found, found.scene, objects)

    def _grade(self, found: Found, rows: np.ndarray, objects: np.ndarray) -> None:
        self.errors[rows, objects] = np.sqrt(found.error / found.number) * np.abs(found.turn)
        self.chance[rows, objects] = found.chance

    def _posed_layout(self, rows: np.ndarray | slice) -> Layout:
        """Return the layout with the parts of these scenes, mirrored where their objects are."""
        parts = self.layout.parts.numpy()
        return self.layout.with_parts(
            torch.from_numpy(np.where(self.mirrored[rows][:, self.owner], parts.conj(), parts))
        )

    def score(self, scale: Units) -> None:
        """Find the ELBO and the latents of the matches as they stand."""
        scenes, (row, slot) = self.scenes, np.nonzero(self.matches >= 0)
        at, shape = (row, self.matches[row, slot]), (len(self.elbo), len(self.owner))
        seen, points = np.zeros(shape, bool), np.zeros(shape, complex)
        seen[at], points[at] = True, (scenes.points[row, slot] - scale.centre[row, 0]) / scale.unit[row, 0]
        layout = self._posed_layout(slice(None))
        self.elbo = matched_elbo(torch.from_numpy(points), torch.from_numpy(seen), layout).numpy()
        if self.traits is not None and scenes.features is not None:
            features = np.zeros((*shape, scenes.features.shape[2]))
            features[at] = scenes.features[row, slot]
            latents, density = self.traits.explain(torch.from_numpy(features), torch.from_numpy(seen), layout)
            self.latents, self.elbo = latents.numpy(), self.elbo + density.numpy()

    def refine(self, mask: np.ndarray, scale: Units, options: Variational) -> None:
        """Run variational inference on the points under ``mask``, and report its answer."""
        if scale.reach.max(initial=0) > WIDEST:
            raise ValueError(
                f"the variational methods need points within {WIDEST / SPACING:.0f} usual spacings of the "
                f"centre, got {scale.reach.max() / SPACING:.3g} in scene {scale.reach.argmax()}; "
                "use method='ransac'"
            )
        shape = (*self.matches.shape, len(self.owner))
        self.responsibilities = np.zeros(
            shape, np.float64 if self.scenes.dtype == torch.float64 else np.float32
        )
        holders = np.full((len(mask), len(self.owner)), -1)
        for frame in frames(self.scenes, mask, scale, self.layout.sizes.tolist(), self.traits):
            layout = self._posed_layout(frame.scenes[:, 0])
            layout = layout.with_parts(layout.parts.to(frame.points))
            used = torch.ones_like(frame.points, dtype=torch.bool)
            problem = Problem(frame.points, used, layout, frame.looks, options.mixture)
            if options.restarts is None:
                start = self.matches[frame.scenes, frame.slots][..., None] == np.arange(len(self.owner))
                resp = anneal(problem, problem.with_dummies(torch.from_numpy(start).to(frame.points.real)))
            else:
                resp = anneal_from_random(problem, options.restarts, options.seed)
            holders[frame.scenes[:, 0]] = self._record(frame, scale, problem, resp)
        self._regrade(holders)

    def _record(self, frame: Frame, scale: Units, problem: Problem, resp: Tensor) -> np.ndarray:
        """Take over a frame's responsibilities. Returns the slot of each part's likeliest point, or -1."""
        layout, rows = problem.layout, frame.scenes[:, 0]
        self.elbo[rows] = problem.elbo(resp).cpu().numpy()
        resp = _drop_unsupported(resp[:, :-1], frame.points, layout, self.query.tolerance)
        presence = (layout.per_object(resp.sum(1).clamp_max(1)) / layout.sizes).cpu().numpy()
        poses = Poses.given(resp, frame.points, layout, EXACT)
        self.presence[rows], self.mirrored[rows] = presence, self.mirrored[rows] & (presence > 0)
        self.shift[rows] = scale.centre[rows] + scale.unit[rows] * poses.shift.cpu().numpy()
        self.turn[rows] = scale.unit[rows] * poses.turn.cpu().numpy()
        if self.latents is not None and problem.looks is not None:
            self.latents[rows] = problem.looks.posterior(resp, layout)[0].cpu().numpy()
        if self.responsibilities is not None:
            self.responsibilities[frame.scenes, frame.slots] = resp.cpu().numpy()
        part = _likeliest(resp, layout)[1].masked_fill(~resp.any(-1), -1).cpu().numpy()
        self.matches[frame.scenes, frame.slots] = part
        claims = np.where(part[..., None] == np.arange(len(self.owner)), resp.cpu().numpy(), 0)
        return np.where(claims.any(1), np.take_along_axis(frame.slots, claims.argmax(1), 1), -1)

    def _regrade(self, holders: np.ndarray) -> None:
        """Weigh every object again, given the slot of the likeliest point at each part, ``(B, N)``."""
        scenes, query = self.scenes, self.query
        shapes = np.zeros((len(self.starts), 2), int)
        for place, shape in enumerate(query.shapes):
            shapes[self.layout.kinds[shape.kind], int(shape.mirrored)] = place
        self.errors[:], self.chance[:] = 0, np.inf
        for rows, slots in groups(scenes.mask & (self.presence.sum(1, keepdims=True) > 0)):
            scene, objects = np.nonzero(self.presence[rows[:, 0]] > 0)
            index = shapes[objects, self.mirrored[rows[scene, 0], objects].astype(int)]
            # `measure_each` keeps the order of objects that come sorted by shape.
            scene, objects, index = (x[np.argsort(index, kind="stable")] for x in (scene, objects, index))
            parts = np.minimum(self.starts[objects, None] + np.arange(query.width), len(self.owner) - 1)
            held = holders[rows[scene], parts]
            points = np.where(held >= 0, (scenes.mask[rows[:, 0]].cumsum(1) - 1)[scene[:, None], held], -1)
            found = measure_each(ground_of(scenes, rows, slots), query, scene, index, points)
            self._grade(found, rows[scene, 0], objects)

    def result(self, template_ids: np.ndarray) -> ConstellationResult:
        """Return the explanation in the user's units, type and device."""
        scenes, present = self.scenes, self.presence > 0

        def tensor(values: np.ndarray) -> Tensor:
            whole = torch.from_numpy(values)
            whole = whole.to(scenes.dtype) if whole.is_floating_point() else whole
            return (whole[0] if scenes.single else whole).to(scenes.device)

        shift = np.where(present, scenes.origin + scenes.scale * self.shift, 0)
        turn = np.where(present, scenes.scale * self.turn, 0)
        parts = shift[:, self.owner] + turn[:, self.owner] * self._posed_layout(slice(None)).parts.numpy()
        return ConstellationResult(
            objects=tensor(np.where(self.matches >= 0, self.owner[self.matches], -1)),
            unexplained=tensor(scenes.mask & (self.matches < 0)),
            _responsibilities=None if self.responsibilities is None else tensor(self.responsibilities),
            poses=tensor(np.stack([shift.real, shift.imag, turn.real, -turn.imag], -1)),
            parts=tensor(np.stack([parts.real, parts.imag], -1)),
            presence=tensor(self.presence),
            elbo=tensor(self.elbo),
            latents=None if self.latents is None else tensor(self.latents),
            matches=tensor(self.matches),
            errors=tensor(scenes.scale * self.errors),
            surprise=tensor(-self.chance / math.log(10)),
            mirrored=tensor(self.mirrored),
            template_ids=torch.from_numpy(template_ids).to(scenes.device),
            sizes=tuple(self.layout.sizes.tolist()),
        )


def _likeliest(resp: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return each point's likeliest object ``(B, M)``, and its likeliest part of that object."""
    objects = layout.per_object(resp).argmax(-1)
    return objects, resp.masked_fill(layout.owner != objects[..., None], -1).argmax(-1)


def _drop_unsupported(resp: Tensor, points: Tensor, layout: Layout, tolerance: float) -> Tensor:
    """Take out points that are far from their part, and objects with too few parts to be more than chance.

    The variational methods have no notion of clutter: they give every point to some object.
    """
    poses = Poses.given(resp, points, layout, LAST_PRECISION)
    objects, part = _likeliest(resp, layout)
    gaps = abs2(points - layout.place(poses.shift, poses.turn).gather(1, part))
    near = resp.any(-1) & (gaps <= tolerance**2 * abs2(poses.turn).gather(1, objects))
    filled = torch.zeros_like(resp[:, 0]).scatter_add_(1, part, near.to(resp)).clamp_max(1)
    # Shrunk to a dot, any template fits a heap of duplicates.
    present = (layout.per_object(filled) >= layout.sizes.clamp_max(3)) & (
        abs2(poses.turn) > poses.turn_variance
    )
    kept = near & present.gather(1, objects)
    resp = resp * (kept[..., None] & present[:, None, layout.owner])
    return resp / resp.sum(-1, keepdim=True).clamp_min(1e-30)
