"""Learning templates from unlabelled scenes by variational EM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from somcaps.generative.constellation.frames import frames, units, without_far
from somcaps.generative.constellation.inputs import Scenes
from somcaps.generative.constellation.poses import Poses
from somcaps.generative.constellation.search import search
from somcaps.generative.constellation.templates import Layout, abs2, normalise, to_complex
from somcaps.generative.constellation.variational import LAST_PRECISION, Problem

# EM has converged when no part moves farther than this, in object radii.
CONVERGED = 1e-3


def learn(
    given: Scenes,
    sizes: Sequence[int],
    copies: Sequence[int],
    restarts: int,
    steps: int,
    tolerance: float,
    seed: int,
) -> list[Tensor]:
    """Run EM from several starts and return the best templates, each repeated ``copies`` times."""
    shapes = [shape for shape, count in enumerate(copies) for _ in range(count)]
    mask = without_far(given.points, given.mask)
    groups = frames(given, mask, units(given.points, mask), [sizes[shape] for shape in shapes])
    scenes = [frame.points for frame in groups]
    generator = torch.Generator().manual_seed(seed)
    runs = []
    for _ in range(restarts):
        templates = [_neighbourhood(scenes, size, generator) for size in sizes]
        for _ in range(steps):
            updated, odds = em_step(scenes, templates, shapes, tolerance)
            moved = (torch.cat(updated) - torch.cat(templates)).abs().max()
            templates = updated
            if moved < CONVERGED:
                break
        runs.append((odds, templates))
    best = max(runs, key=lambda run: run[0])[1]
    return [torch.view_as_real(best[shape]).to(given.device) for shape in shapes]


def em_step(
    scenes: list[Tensor], templates: list[Tensor], shapes: list[int], tolerance: float
) -> tuple[list[Tensor], float]:
    """Return better templates, and the log odds of the scenes under the old ones.

    Object ``k`` has the template ``templates[shapes[k]]``.
    """
    layout = Layout(torch.cat([templates[shape] for shape in shapes]), [len(templates[s]) for s in shapes])
    moment, weight, total = torch.zeros_like(layout.parts), torch.zeros_like(layout.parts.real), 0.0
    for points in scenes:
        matches, odds = search(points, layout, tolerance)
        problem = Problem(points, matches.any(-1), layout, None, mixture=False)
        precision = matches.new_full((len(points), 1), LAST_PRECISION)
        resp = problem.normalise(problem.evaluate(problem.with_dummies(matches), precision)[1])[:, :-1]
        sums = part_statistics(resp, points, layout)
        moment, weight, total = moment + sums[0], weight + sums[1], total + float(odds.sum())

    updated = []
    for shape, old in enumerate(templates):
        spans = [span for span, own in zip(layout.spans, shapes, strict=True) if own == shape]
        pooled_moment, pooled_weight = (
            torch.stack([x[span] for span in spans]).sum(0) for x in (moment, weight)
        )
        # A part that no point matched stays where it was.
        parts = torch.where(pooled_weight > 1e-6, pooled_moment / pooled_weight, old)
        updated.append(_normalise(parts))
    return updated, total


def part_statistics(resp: Tensor, points: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return ``sum R E[conj(a) (x - t)]`` and ``sum R E|a|^2``, whose ratio is each part's best place."""
    poses = Poses.given(resp, points, layout, LAST_PRECISION)
    shift, turn, pivot, _, variance = (field[:, None, layout.owner] for field in poses)
    moment = turn.conj() * (points[..., None] - shift) + variance * pivot
    return (resp * moment).sum((0, 1)), (resp * (abs2(turn) + variance)).sum((0, 1))


def _neighbourhood(scenes: list[Tensor], size: int, generator: torch.Generator) -> Tensor:
    """Return a random point and its nearest neighbours as a first template."""
    large = [scene for group in scenes if group.shape[1] >= size for scene in group]
    # The fewer other points a scene has, the likelier it is that neighbours belong to one object.
    weights = torch.tensor([(1.0 + len(scene) - size) ** -2 for scene in large], device="cpu")
    order = (weights / torch.empty_like(weights).exponential_(generator=generator)).argsort(descending=True)
    for index in order.tolist():
        scene = large[index]
        gaps = abs2(scene - scene[int(torch.randint(len(scene), (), generator=generator, device="cpu"))])
        near = gaps.topk(size, largest=False)
        if near.values[-1] > 0:
            return _normalise(scene[near.indices])
    raise ValueError(f"points must include a scene of {size} distinct points to learn {size} parts, got none")


def _normalise(parts: Tensor) -> Tensor:
    return to_complex(normalise(torch.view_as_real(parts)))
