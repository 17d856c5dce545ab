"""How a map moves toward the votes that it has won, and which moves are kept."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from somcaps.ops.gpu import forms as gpu
from somcaps.ops.gpu.trust import trusted
from somcaps.ops.modes import free_to_read
from somcaps.ops.resizing import normed
from somcaps.ops.rule import State, Update

#: How many times the size of a typical vote, or of 1 if that is more, an entry of the map may become.
REACH = 1000.0


def divisor(total: Any) -> Any:
    """Return a total to divide by, with 1 in place of 0. Weighted votes can number less than 1."""
    return total + (total == 0)


def win_ratio(wins: Tensor, num_votes: Tensor | int) -> Tensor:
    """Return the softmax, over parents, of each parent's share of the votes.

    Args:
        wins: Votes won, shape ``(..., parents)``.
        num_votes: Votes cast, broadcastable to ``wins``. It may be zero.
    """
    return (wins / divisor(num_votes)).softmax(-1)


def som_update(
    parents: Tensor,
    won: Tensor,
    mass: Tensor,
    num_votes: Tensor | int,
    *,
    lr: float = 1.0,
    radical: bool = False,
    iterations: int = 1,
    ratio: Tensor | None = None,
) -> Tensor:
    """Return the parents after one step toward the votes that they won.

    With U = lr * ratio * (won - mass * parents) / num_votes, the result is parents + U. A radical step
    leaves the parents out of U, and gives (parents * (iterations - 1) + U) / iterations.

    Args:
        parents: Shape ``(..., parents, dim)``.
        won: The weighted sum of the votes, shape ``(..., parents, dim)``.
        mass: The sum of those weights, shape ``(..., parents)``.
        num_votes: Votes cast, broadcastable to ``mass``.
        lr: The step size.
        radical: Replace the parents, in place of nudging them.
        iterations: How many steps the caller takes in all.
        ratio: A factor for each parent, from :func:`win_ratio`.
    """
    rate = lr / divisor(num_votes)
    rate = rate if ratio is None else rate * ratio
    rate = rate.unsqueeze(-1) if isinstance(rate, Tensor) else rate
    if radical:
        return (parents * (iterations - 1) + rate * won) / iterations
    step = torch.addcmul(won, mass.unsqueeze(-1), parents, value=-1)
    return parents.addcmul(rate, step) if isinstance(rate, Tensor) else parents.add(step, alpha=rate)


def move(
    parents: Tensor, won: Tensor, mass: Tensor, wins: Tensor, count: Any, present: Any, update: Update
) -> Tensor:
    """Return `som_update` under these options. Only the parents that are ``present`` share the win ratio."""
    ratio = None
    if update.use_win_ratio and present is None:
        ratio = win_ratio(wins, count)
    elif update.use_win_ratio:
        competing = present | ~present.any(-1, keepdim=True)
        ratio = torch.where(competing, wins / divisor(count), -torch.inf).softmax(-1)
    options: dict[str, Any] = {"lr": update.lr, "radical": update.radical, "iterations": update.iterations}
    return som_update(parents, won, mass, count, ratio=ratio, **options)


def settle(moved: Tensor, parents: Tensor, voted: Tensor | None, update: Update) -> Tensor:
    """Return the moved parents under their norm or, where no vote was cast, the old ones."""
    moved = normed(moved, update.parent_norm)
    return moved if voted is None else torch.where(voted.unsqueeze(-1), moved, parents)


def log_sizes(sizes: Tensor) -> list[Tensor]:
    """Return the sum of the logs of the votes' sizes, each at least 1, and how many votes are not zero.

    Their geometric mean is hardly moved by a few huge ones, and its parts add up across processes.
    """
    return [sizes.clamp_min(1).log().sum(), vector_norm(sizes, 0)]


def _ceiling(parents: Tensor) -> float:
    """Return the entry beyond which the scores, being products of the map and the votes, would overflow."""
    return math.sqrt(torch.finfo(parents.dtype).max / parents.shape[1])


def commit(
    state: State,
    start: Tensor,
    parents: Tensor,
    peak: Tensor,
    wins: Tensor,
    sizes: Callable[[], list[Tensor]],
    update: Update,
) -> tuple[Tensor, bool]:
    """Store the map that has moved from ``start`` to ``parents``, and count its ``wins``, if it is sound.

    One inf or NaN would ruin the map for good, and one huge vote or an unstable ``lr`` for long. So an update
    is skipped if ``peak``, its largest entry, is far beyond the votes' `log_sizes`.

    Returns:
        The map that holds now, and whether the host can see that the update was skipped.
    """
    skipped, wins = False, wins.round().long()
    if not (free_to_read(peak) and float(peak) <= REACH):
        total, number = sizes()
        typical, reach = (total / number.clamp_min(1)).exp(), REACH
        if update.parent_norm is not None or update.radical:  # the step cannot build up, however long it is
            typical, reach = typical.square() if update.use_similarity else typical, reach * (1 + update.lr)
        limit = (reach * typical).clamp_max(_ceiling(state.parents))
        sound = peak <= torch.maximum(limit, vector_norm(start, torch.inf))
        # `where` drops the update without asking the host.
        parents = torch.where(sound, parents, start)
        state.win_counts.addcmul_(wins, sound)
        state.skipped_updates.add_(~sound)
        skipped = free_to_read(sound) and not sound
    else:
        state.win_counts.add_(wins)
    state.parents.copy_(parents)
    state.updates.add_(1)
    return parents, skipped


def warn_of_overshoot(shares: Tensor, update: Update) -> None:
    """Warn if an update was skipped because, at these ``shares`` of the votes, ``lr`` is unstable."""
    plain = update.parent_norm is None and not (update.radical or update.use_similarity)
    if plain and update.lr * float(shares.max()) > 2:
        warnings.warn(
            f"SOMRouting's map diverges at lr={update.lr:g}: a step overshoots the votes, and was "
            "skipped. Keep lr * sum(thetas) at 2 or below, or set parent_norm='unit'.",
            RuntimeWarning,
            stacklevel=2,
        )


def _step_once(start: Tensor, won: Tensor, tallies: Tensor, count: Any, *others: Any) -> Tensor:
    (sizes, *state, _, signed, update), (mass, wins, firsts) = others, tallies.unbind()
    count = start.new_full((), sizes.numel()) if count is None else count
    moved = move(start, won, mass, wins, count, None, update)
    parents, firsts = settle(moved, start, count > 0, update), (firsts + count) / 2 if signed else firsts
    peak = vector_norm(moved, torch.inf)
    return commit(State(*state), start, parents, peak, firsts, lambda: log_sizes(sizes), update)[0]


def step_once(
    state: State,
    start: Tensor,
    sums: tuple[Tensor, Tensor],
    count: Tensor | None,
    sizes: Tensor,
    signed: bool,
    update: Update,
) -> Tensor:
    """Take `move`, `settle` and `commit` as one GPU kernel, given the ``sums`` of `Votes.compete`.

    Without a ``count``, there are as many votes as ``sizes``. ``signed`` wins run from -1 to 1.
    """
    arguments = start, *sums, count, sizes, *state, (REACH, _ceiling(start)), signed, update
    if trusted((gpu.step_once, None, _step_once), "JD JD RJ _ b JD J _ _", arguments):
        return gpu.step_once(*arguments)[0]
    return _step_once(*arguments)
