"""Who wins a vote, given its similarities ``(..., parents)``, in plain PyTorch."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from somcaps._checks import check_choice
from somcaps._precision import widen
from somcaps.ops import modes

Winners = Literal["hard", "softmax", "tanh"]
WINNERS: tuple[Winners, ...] = get_args(Winners)
Metric = Literal["dot", "euclidean"]
METRICS: tuple[Metric, ...] = get_args(Metric)


class Contest(NamedTuple):
    """The options by which parents compete; `SOMRouting` describes them."""

    thetas: Sequence[float]
    winners: Winners
    use_similarity: bool
    metric: Metric = "dot"


def by_distance(metric: str) -> bool:
    """Return whether a metric, which must exist, is the Euclidean one."""
    return metric != "dot" and check_choice("metric", metric, METRICS) == "euclidean"


def _batch_last(x: Tensor) -> Tensor:
    """View ``(batch, ..., parents)`` as ``(..., parents, batch)``.

    That is how vote-free similarities lie in memory. A reduction over the few parents then runs
    along whole rows of the batch, several times faster than one over a short last axis.
    """
    return x.movedim(0, -1) if x.dim() > 1 else x[:, None]


def _batch_first(x: Tensor, like: Tensor) -> Tensor:
    return (x.movedim(-1, 0) if like.dim() > 1 else x[:, 0]).to(like.dtype)


def _best(similarity: Tensor, priority: Tensor) -> Tensor:
    """Mark the largest entry along axis -2; among equals, the one of the highest positive priority."""
    peak = similarity.amax(-2, keepdim=True)
    if modes.needs_plain_code(()):  # vmap has no rule for `eq_`
        tied = (similarity == peak) * priority
        return (tied == tied.amax(-2, keepdim=True).clamp_min(1)).to(tied.dtype)
    # Float comparisons in place are vectorised; argmax and bool masks are 10 to 40 times slower on a CPU.
    tied = similarity.clone().eq_(peak).mul_(priority)
    # The clamp leaves a vote with a NaN similarity without a winner, where it would have them all.
    return tied.eq_(tied.amax(-2, keepdim=True).clamp_min(1))


def shares(similarity: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the softmax over parents of ``(B, N, J)`` plus a ``bias`` ``(B, J)``.

    A parent whose bias is -inf gets nothing, even if that leaves no parent at all.
    """
    if bias is None:
        return _batch_first(_batch_last(similarity).softmax(-2), similarity)
    anyone = (bias != -torch.inf).any(-1, keepdim=True)
    return shares(similarity + torch.where(anyone, bias, 0.0).unsqueeze(1)) * anyone.unsqueeze(1)


def rank_masks(similarity: Tensor, ranks: int, winners: str) -> list[Tensor]:
    """Return one mask for each of the best ``ranks`` parents of every vote."""
    if winners != "hard":
        soft = shares(similarity)
        return [soft if winners == "softmax" else 2 * soft - 1] * ranks

    rest = _batch_last(widen(similarity.detach()))
    if ranks == 1 and not (rest.is_cpu or modes.needs_plain_code(())):  # in half as many launches
        peak, first = rest.max(-2, keepdim=True)
        return [_batch_first(torch.zeros_like(rest).scatter_(-2, first, peak.eq_(peak)), similarity)]
    priority = torch.arange(similarity.shape[-1], 0, -1, device=rest.device, dtype=rest.dtype)[:, None]
    masks = [_best(rest, priority)]
    for _ in range(ranks - 1):
        rest = rest.masked_fill(masks[-1].bool(), -torch.inf)
        # An earlier winner may still tie with similarities of -inf, so it loses its priority too.
        priority = torch.addcmul(priority, priority, masks[-1], value=-1)
        masks.append(_best(rest, priority))
    return [_batch_first(mask, similarity) for mask in masks]


def as_tensor(numbers: Sequence[float], like: Tensor) -> Tensor:
    """Return these numbers on a device, with no copy from the host."""
    if len(numbers) == 1 and not torch.compiler.is_compiling():
        return like.new_full((1,), numbers[0], dtype=torch.float32)
    # Sums, which a compiler follows through a schedule, where it would fix the entries of a new tensor.
    zero = like.new_zeros((), dtype=torch.float32)
    return torch.stack([zero + number for number in numbers])


def scaled(x: Tensor, factor: float | Tensor) -> Tensor:
    """Return ``x * factor``, at no cost for a factor of 1. A compiled graph does not depend on the value."""
    plain = not torch.compiler.is_compiling() and not isinstance(factor, Tensor)
    return x if plain and factor == 1 else x * factor


def neighbourhood(masks: Sequence[Tensor], thetas: Sequence[float] | Tensor) -> Tensor:
    """Return the sum of each rank's mask times its theta."""
    weights = scaled(masks[0], thetas[0])
    for rank in range(1, len(masks)):
        weights = weights + masks[rank] * thetas[rank]
    return weights


def tally(weights: Tensor) -> Tensor:
    """Add ``(B, N, J)`` up over the votes, in the order in which it lies in memory."""
    return weights.permute(1, 2, 0).sum(0).t()
