"""RANSAC's second half: choose candidates that share no point, by a beam search."""

from typing import NamedTuple

import torch
from torch import Tensor

from somcaps.generative.constellation.appearance import Looks
from somcaps.generative.constellation.proposals import (
    ANY,
    Candidates,
    Limits,
    best_distinct,
    hash_keys,
    propose,
)
from somcaps.generative.constellation.scoring import clutter, evidence, promise
from somcaps.generative.constellation.shapes import Query, list_shapes
from somcaps.generative.constellation.templates import Layout

BEAM = 32
CANDIDATES_PER_POINT = 8


class Choice(NamedTuple):
    """H candidates in each scene, and which of them explain it."""

    points: Tensor  # (B, H, parts), the point at each part, or -1
    shape: Tensor  # (B, H)
    chosen: Tensor  # (B, H)
    odds: Tensor  # (B,), the explanation's log odds against pure clutter


def search(points: Tensor, layout: Layout, tolerance: float) -> tuple[Tensor, Tensor]:
    """Explain ``points`` ``(B, M)`` by the objects of ``layout`` and clutter.

    Returns:
        Responsibilities ``(B, M, N)`` of zeros and ones, and their log odds against pure clutter ``(B,)``.
    """
    supply: list[float] = [len(objects) for objects in layout.kinds]
    query = Query(list_shapes(layout, False, False), supply, tolerance, None, None, None)
    choice = beam_search(points, query, None, ANY)
    resp = _assign(choice.points, choice.shape, choice.chosen, layout, points.shape[1])
    return resp.to(choice.odds), choice.odds


def beam_search(points: Tensor, query: Query, looks: Looks | None, limits: Limits) -> Choice:
    """Return the best explanation found of ``points`` ``(B, M)``."""
    count = points.shape[1]
    affinity = None if looks is None else looks.alone() - looks.stray[..., None]
    groups = []
    for shape in query.shapes:
        own = None if affinity is None else affinity[..., shape.span]
        template = torch.from_numpy(shape.parts).to(points)
        limits = limits._replace(turns=shape.orders)
        found = propose(points, template, own, query.tolerance, CANDIDATES_PER_POINT * count, limits)
        gain = found.gain if looks is None else found.gain + looks.together(found.points, shape.span)
        padded = torch.nn.functional.pad(found.points, (0, query.width - len(template)), value=-1)
        # Where the parts seen fit both ways, the template is not mirrored.
        groups.append(found._replace(points=padded, gain=gain - 0.05 if shape.mirrored else gain))

    shapes = torch.cat([torch.full_like(group.key, k) for k, group in enumerate(groups)], dim=1)
    pool = Candidates.join(groups)
    score = promise(pool.gain, pool.error, pool.spare)
    keep = min(4 * CANDIDATES_PER_POINT * count, max(1, int(score.isfinite().sum(1).max())))
    index = score.sort(descending=True, stable=True).indices[:, :keep]
    pool, shapes = pool.take(index), shapes.gather(1, index)
    kind = shapes.new_tensor([shape.kind for shape in query.shapes])[shapes]
    supply = [int(min(copies, count // 2)) for copies in query.supply]
    return Choice(pool.points, shapes, *_choose(pool, kind, supply, count))


def _choose(pool: Candidates, kind: Tensor, supply: list[int], count: int) -> tuple[Tensor, Tensor]:
    """Return the best set found, as a mask ``(B, H)`` over ``pool``, and its log odds.

    Each round adds one object to each of the best sets so far. Sets that use the same points and templates
    have the same future, so only the best of them is kept.
    """
    batch, size = kind.shape
    members = pool.gain.new_zeros(batch, size, count + 1).scatter_(2, pool.points + 1, 1)[..., 1:]
    kinds = torch.nn.functional.one_hot(kind, len(supply)).to(members)
    limits = members.new_tensor([1] * count + supply)
    needs = torch.cat([members, kinds], dim=-1)
    terms = torch.stack([pool.gain, pool.error, pool.spare])
    keys = pool.key + hash_keys(count + len(supply), kind.device)[count + kind]

    chosen = members.new_zeros(batch, 1, size)
    totals, key = terms.new_zeros(3, batch, 1), keys.new_zeros(batch, 1)
    all_clutter = clutter(members.new_tensor(count))
    best, best_odds = chosen[:, 0], members.new_zeros(batch)
    for found in range(1, min(sum(supply), count // 2) + 1):
        exhausted = (chosen @ needs >= limits).to(needs)
        sums = totals[..., None] + terms[:, :, None]
        odds = evidence(*sums) + clutter(count - sums[2] - 2 * found) - all_clutter
        odds = odds.masked_fill(exhausted @ needs.mT > 0, -torch.inf).flatten(1)
        key = (key[..., None] + keys[:, None]).flatten(1)
        index, odds = best_distinct(odds, key, BEAM, copies=4)
        if odds[:, 0].isinf().all():
            break
        chosen = chosen.take_along_dim(index[..., None] // size, 1).scatter(2, index[..., None] % size, 1)
        totals, key = sums.flatten(2).take_along_dim(index[None], 2), key.gather(1, index)
        totals[0].masked_fill_(odds.isinf(), -torch.inf)
        best = torch.where(odds[:, :1] > best_odds[:, None], chosen[:, 0], best)
        best_odds = best_odds.maximum(odds[:, 0])
    return best.bool(), best_odds


def _assign(points: Tensor, kind: Tensor, chosen: Tensor, layout: Layout, count: int) -> Tensor:
    """Give each chosen candidate an object of its kind, in the order of their first points."""
    first = points.masked_fill(points < 0, count).amin(-1)
    slots = torch.arange(count, device=points.device)[:, None]
    resp = chosen.new_zeros(len(points), count, len(layout.parts))
    for k, objects in enumerate(layout.kinds):
        firsts, order = first.masked_fill(~chosen | (kind != k), count).sort(dim=1)
        for place, span in enumerate(layout.spans[index] for index in objects[: order.shape[1]]):
            matched = points.take_along_dim(order[:, place, None, None], 1)[..., : span.stop - span.start]
            resp[..., span] = (matched == slots) & (firsts[:, place, None, None] < count)
    return resp
