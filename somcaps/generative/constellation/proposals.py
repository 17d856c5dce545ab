"""Candidate objects: two points matched to two parts fix a pose, and the other parts look for points."""

from collections import Counter
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from somcaps.generative.constellation.frames import BUDGET
from somcaps.generative.constellation.scoring import object_gain, promise
from somcaps.generative.constellation.shapes import Orders, unlike
from somcaps.generative.constellation.templates import abs2

# Weighs distance against appearance when a part picks its point.
TYPICAL_NOISE = 0.3
MAX_ANCHORS = 6
# An object gains nothing more by being smaller once this many fit in the scene's area for each point.
# Otherwise any few points of a tight clump would beat a real object.
MAX_ROOM = 50


class Limits(NamedTuple):
    """What narrows the search: what the user admits as an object, and the template's symmetry."""

    radius: Tensor | None = None  # (B, 2), the smallest and the largest
    parts: int = 3
    turns: Orders = ()  # as in Shape.orders; of placements that differ by one, any may be returned


ANY = Limits()


class Candidates(NamedTuple):
    """H placements of one template in each scene."""

    points: Tensor  # (B, H, parts), the point at each part, or -1
    gain: Tensor  # (B, H), -inf for an empty slot; this and the next two are defined in scoring.py
    error: Tensor  # (B, H)
    spare: Tensor  # (B, H)
    key: Tensor  # (B, H), a hash of the set of points

    def take(self, index: Tensor) -> "Candidates":
        """Keep the candidates at ``index`` ``(B, H')``."""
        return Candidates(
            self.points.take_along_dim(index[..., None], 1), *(x.gather(1, index) for x in self[1:])
        )

    def best(self, count: int) -> "Candidates":
        """Keep the best ``count`` that differ in their points."""
        index, score = best_distinct(promise(self.gain, self.error, self.spare), self.key, count)
        kept = self.take(index)
        return kept._replace(gain=kept.gain.masked_fill(score.isinf(), -torch.inf))

    @classmethod
    def join(cls, groups: list["Candidates"]) -> "Candidates":
        """Put candidates with equally many parts side by side."""
        return cls(*(torch.cat(field, dim=1) for field in zip(*groups, strict=True)))


def best_distinct(score: Tensor, key: Tensor, count: int, copies: int = 32) -> tuple[Tensor, Tensor]:
    """Return the indices and scores of each row's best ``count`` entries; a repeated ``key`` scores -inf.

    Only the best ``copies * count`` are looked at, to spare sorting them all.
    """
    score, index = score.topk(min(copies * count, score.shape[1]))
    key, order = key.gather(1, index).sort(stable=True)
    repeated = torch.nn.functional.pad(key[:, 1:] == key[:, :-1], (1, 0))
    score, best = score.gather(1, order).masked_fill(repeated, -torch.inf).topk(min(count, score.shape[1]))
    return index.gather(1, order.gather(1, best)), score


@lru_cache(maxsize=256)
def hash_keys(count: int, device: torch.device) -> Tensor:
    """Return fixed random integers whose sums identify sets."""
    return torch.randint(2**52, (count,), generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def anchor_orders(template: Tensor, turns: Orders) -> Tensor:
    """Return orderings ``(A, parts)`` that each begin with a pair of parts to match first.

    Distant pairs fix a pose best. The pairs are spread over the parts, since any part may be missing.
    """
    return torch.tensor(_anchor_orders(tuple(template.tolist()), turns), device=template.device)


@lru_cache(maxsize=4096)
def _anchor_orders(parts: tuple[complex, ...], turns: Orders) -> list[list[int]]:
    length = {(i, j): round(abs(parts[i] - parts[j]), 4) for i, j in combinations(range(len(parts)), 2)}
    pairs = [pair for pair in length if length[pair] > 0]
    uses: Counter[int] = Counter()
    orders = []
    for _ in range(min(MAX_ANCHORS, len(pairs))):
        pair = min(pairs, key=lambda pair: (uses[pair[0]] + uses[pair[1]], -length[pair]))
        pairs.remove(pair)
        uses.update(pair)
        orders.append([*pair, *(n for n in range(len(parts)) if n not in pair)])
    return [orders[place] for place in unlike(orders, turns)] if turns else orders


def propose(
    points: Tensor,
    template: Tensor,
    affinity: Tensor | None,
    tolerance: float,
    count: int,
    limits: Limits = ANY,
) -> Candidates:
    """Try every ordered pair of points on every anchor pair, and keep the best ``count`` candidates.

    Args:
        points: Complex, shape ``(B, M)``.
        template: Complex, shape ``(parts,)``.
        affinity: What appearance adds to the log odds of each match, shape ``(B, M, parts)``.
        tolerance: The farthest a point may be from its part, in object radii.
        count: Candidates to keep.
        limits: What else a candidate must meet.
    """
    num_points, orders = points.shape[1], anchor_orders(template, limits.turns)
    pairs = (~torch.eye(num_points, dtype=torch.bool, device=points.device)).nonzero()
    found = []
    for chunk in pairs.split(max(1, BUDGET // (orders.numel() * max(num_points, len(template))))):
        found.append(_complete(points, template, affinity, tolerance, orders, chunk, count, limits))
    return found[0] if len(found) == 1 else Candidates.join(found).best(count)


def _complete(
    points: Tensor,
    template: Tensor,
    affinity: Tensor | None,
    tolerance: float,
    orders: Tensor,
    pairs: Tensor,
    count: int,
    limits: Limits,
) -> Candidates:
    """Grow each pair into candidates. Tensors have axes (scene, anchor, pair, part)."""
    (batch, num_points), size = points.shape, len(template)
    scenes = torch.arange(batch, device=points.device)[:, None, None, None]
    shape = template[orders][:, None]
    first, second = points[:, None, pairs[:, :1]], points[:, None, pairs[:, 1:]]
    turn = (second - first) * (shape[..., 1:2] - shape[..., :1]).reciprocal()
    apart = abs2(second - first) > 1e-12 * abs2(points).amax(1)[:, None, None, None]
    turn = turn.masked_fill(~apart, 1)
    predicted = first + turn * (shape - shape[..., :1])

    cost, nearest = _match(points, predicted[..., 2:], abs2(turn), affinity, tolerance, orders[:, 2:], pairs)
    # With the closest matches first, each prefix is a candidate that calls the remaining parts missing.
    cost, rank = cost.sort(stable=True)
    nearest = nearest.gather(-1, rank)
    taken = (nearest[..., :, None] == nearest[..., None, :]).tril(-1).any(-1)
    lead = (*turn.shape[:3], 2)
    seen = torch.cat([apart.expand(lead), apart & cost.isfinite() & ~taken], dim=-1)
    nearest = torch.cat([pairs.expand(lead), nearest], dim=-1)
    rank = torch.cat([torch.arange(2, device=rank.device).expand(lead), rank + 2], dim=-1)
    part = orders[:, None].expand_as(rank).gather(-1, rank)

    offsets = (points[scenes, nearest] - predicted.gather(-1, rank)) * turn.reciprocal()
    shortest = min(2, size - 1)
    number, scatter, stretch, error = refit(template[part], offsets, seen, shortest)
    turn = turn * stretch
    area = 4 * torch.view_as_real(points).square().amax((1, 2))[:, None, None, None]
    scale2 = abs2(turn)
    gain = object_gain(number, size, scatter, (area / scale2).clamp_max(MAX_ROOM * num_points))
    # Leave no tie to rounding: prefer a symmetric template's least rotation, and a duplicate's first copy.
    repeats = (points[:, :, None] == points[:, None]).tril(-1).sum(-1)[scenes, nearest]
    gain = gain + 0.01 * (turn.real * scale2.rsqrt() - (repeats * seen).cumsum(-1)[..., shortest:])
    if affinity is not None:
        gain = gain + (affinity[scenes, nearest, part] * seen).cumsum(-1)[..., shortest:]
    valid = seen[..., shortest:] & (number >= min(limits.parts, size)) & (gain + error).isfinite()
    if limits.radius is not None:
        low, high = limits.radius.square().T[..., None, None, None]
        valid &= (scale2 >= low) & (scale2 <= high)
    key = (hash_keys(num_points, points.device)[nearest] * seen).cumsum(-1)[..., shortest:]
    gain, error = gain.masked_fill(~valid, -torch.inf), error.masked_fill(~valid, 1)
    gain, error, spare, key = (x.flatten(1) for x in (gain, error, (number - 2).clamp_min(0), key))

    index, score = best_distinct(promise(gain, error, spare), key, count)
    row, last = (index // (size - shortest))[..., None], (index % (size - shortest))[..., None] + shortest
    nearest, part, seen = (x.flatten(1, 2).take_along_dim(row, 1) for x in (nearest, part, seen))
    nearest = nearest.masked_fill(~seen | (torch.arange(size, device=last.device) > last), -1)
    gain, error, spare, key = (x.gather(1, index) for x in (gain, error, spare, key))
    return Candidates(
        nearest.scatter(-1, part, nearest), gain.masked_fill(score.isinf(), -torch.inf), error, spare, key
    )


def _match(
    points: Tensor,
    predicted: Tensor,
    scale2: Tensor,
    affinity: Tensor | None,
    tolerance: float,
    parts: Tensor,
    pairs: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the cost and index of each predicted part's best point, outside the pair; inf if too far."""
    slots = torch.arange(points.shape[1], device=points.device)
    in_pair = (pairs[:, :, None] == slots).any(1, keepdim=True)
    across = points.real[:, None, None, None].masked_fill(in_pair, torch.inf)
    gaps = (predicted.real.contiguous()[..., None] - across).square_()
    gaps += (predicted.imag.contiguous()[..., None] - points.imag.contiguous()[:, None, None, None]).square_()
    if affinity is None:
        cost, nearest = gaps.min(-1)
        return cost.masked_fill(cost > tolerance**2 * scale2, torch.inf), nearest
    gaps /= scale2[..., None]
    costs = gaps / (2 * TYPICAL_NOISE**2) - affinity.mT[:, parts][:, :, None]
    cost, nearest = costs.masked_fill(gaps > tolerance**2, torch.inf).min(-1)
    return cost, nearest


def refit(parts: Any, offsets: Any, seen: Any, shortest: int) -> tuple[Any, Any, Any, Any]:
    """Fit a pose by least squares to every prefix of the matches, from the ``shortest`` index on.

    ``offsets`` are residuals of the two-point pose in the template's own frame. Being small, they lose no
    precision in running sums. Tensors and NumPy arrays both serve.

    Returns:
        Points used, their parts' scatter, the factor on the two-point turn, and the relative squared error.
    """

    def total(values: Any) -> Any:
        return (values * seen).cumsum(-1)[..., shortest:]

    number = total(parts.real * 0 + 1)
    part_sum, offset_sum, share = total(parts), total(offsets), 1 / number
    scatter = total(abs2(parts)) - abs2(part_sum) * share
    moment = total(parts.conj() * offsets) - part_sum.conj() * offset_sum * share
    error = total(abs2(offsets)) - abs2(offset_sum) * share - abs2(moment) / scatter
    stretch = 1 + moment * (1 / scatter)
    return number, scatter, stretch, error.clip(min=0) / abs2(stretch)
