"""What earlier releases left with users: pickled routers, and their own subclasses of `Votes`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from somcaps.ops.norms import Norm
from somcaps.ops.winners import Metric
from somcaps.votes.base import Votes, detached, zero_absent


class SOMRule:
    """Where a SOM router of format 1 has its options."""


def check_option(check: Callable[..., Any], name: str, limits: tuple, keywords: dict, value: Any) -> Any:
    """Format 1 kept one of these with each router, for each of its options."""
    return check(name, value, *limits, **keywords)


def upgrade(state: dict[str, Any]) -> list[tuple[Any, ...]]:
    """Move what a pickled router holds to its place. Return the arguments of each `check_option`."""
    if isinstance(state.get("_rule"), SOMRule):  # format 1
        state.update(vars(state.pop("_rule")))
    for old, new in ("_form", "rule"), ("_columns", "columns"):  # of formats 1 and 2
        if old in state and ("parents" in state["_buffers"] or "parametrizations" in state["_modules"]):
            state[new] = state.pop(old)
    return [each.args for each in state.pop("_checks", {}).values()]


class Forwarded(Votes):
    """Adds weights, absent parents and distances to a user's own subclass, which need know of none."""

    def __init__(self, votes: Votes, weights: Tensor | None, parent_mask: Tensor | None) -> None:
        self._votes, self.shape, self.mask = votes, votes.shape, votes.mask
        self.dtype, self.device = votes.dtype, votes.device
        self.backend, self.source_dtype = votes.backend, votes.source_dtype
        self.weights, self.parent_mask = weights, parent_mask

    def similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        if metric == "dot":
            return self._votes.similarity(parents)
        return (self.tensor() - parents.unsqueeze(-3)).square().sum(-1) / -2

    def _weighted_sum(self, weights: Tensor) -> Tensor:
        return self._votes.weighted_sum(weights)

    def sum(self) -> Tensor:
        if self.weights is None:
            return zero_absent(self._votes.sum(), self.parent_mask)
        return zero_absent(
            self._weighted_sum(self.weights.unsqueeze(-1).expand(self.shape[:3])), self.parent_mask
        )

    def normalized(self, norm: Norm) -> Votes:
        return Forwarded(self._votes.normalized(norm), self.weights, self.parent_mask)

    def detach(self) -> Votes:
        return Forwarded(self._votes.detach(), detached(self.weights), self.parent_mask)

    def weighted(self, weights: Tensor | None, parent_mask: Tensor | None) -> Votes:
        return Forwarded(self._votes, weights, parent_mask)

    def tensor(self) -> Tensor:
        return self._votes.tensor()


def complete(votes: Votes) -> Votes:
    """Return the votes in a class that answers every question with every argument."""
    ours = type(votes).__module__.startswith("somcaps.")
    return votes if ours else Forwarded(votes, None, None)
