"""Routing rules, described so that one kernel can take them whole."""

from typing import NamedTuple

from torch import Tensor

from somcaps._checks import check_choice, check_int
from somcaps.ops.norms import NORMS, Norm, normalize
from somcaps.ops.winners import METRICS, Metric, scaled


class SoftRule(NamedTuple):
    """The rule that `Votes.iterate` runs. From the parents ``c = s = norm(start)``, each step sets::

        A[n] = softmax over parents of sharpness * V[n, j] . c[j]
        won[j] = sum over n of A[n, j] * V[n, j]
        c[j] = norm(s[j] + rate * won[j])

    Without a start, s is 0, and so the first step shares each vote equally. The capsules are what the last
    step has won, and the scores are their lengths. A subclass may override `move`, and then runs as a loop.

    Attributes:
        steps: How often the votes are shared out.
        norm: The parents' norm: "squash", "tanh", "unit" or None.
        rate: How far they move.
        sharpness: The inverse temperature of the softmax.
        accumulate: Add each move to c, in place of replacing c.
        summed: Without a start, the first step gives each parent the whole sum of its votes.
        cosine: Take the votes at unit length in the softmax.
        metric: "euclidean" has ``-|V - c|² / 2`` in place of ``V . c``, and moves c to a weighted mean, in
            which the start counts once and each vote ``rate * A`` times.
        detach: Treat A as a constant.
        capsule_norm: A norm for the capsules.

    Examples:
        >>> import torch
        >>> from somcaps.votes import StoredVotes
        >>> StoredVotes(torch.randn(4, 32, 10, 16)).iterate(SoftRule(3, "unit")).scores.shape
        torch.Size([4, 10])
    """

    steps: int
    norm: Norm | None = None
    rate: float = 1.0
    sharpness: float = 1.0
    accumulate: bool = False
    summed: bool = False
    cosine: bool = False
    metric: Metric = "dot"
    detach: bool = False
    capsule_norm: Norm | None = None

    def move(self, start: Tensor | None, parents: Tensor | None, won: Tensor, mass: Tensor | None) -> Tensor:
        """Return the next c, given s, c, ``won`` and, under the Euclidean metric, the sums of A."""
        moved = scaled(won, self.rate) if start is None else start + scaled(won, self.rate)
        if mass is not None:
            total = scaled(mass, self.rate).unsqueeze(-1)
            moved = moved / (total + (total == 0) if start is None else total + 1)
        moved = moved if self.norm is None else normalize(moved, self.norm)
        return parents + moved if self.accumulate and parents is not None else moved

    def may_vanish(self, start: Tensor | None) -> bool:
        """Return whether a parent is the direction of a sum in which every coupling could underflow."""
        plain = start is None and self.metric == "dot" and not self.cosine
        return plain and self.norm == "unit" and self.steps > 2


def check_rule(rule: SoftRule) -> None:
    """Refuse what is no `SoftRule`, or one with an option that does not exist."""
    if not isinstance(rule, SoftRule):
        raise TypeError(f"rule must be a SoftRule, got {type(rule).__name__}")
    check_int("steps", rule.steps)
    check_choice("norm", rule.norm, (None, *NORMS))
    check_choice("capsule_norm", rule.capsule_norm, (None, *NORMS))
    check_choice("metric", rule.metric, METRICS)


class Update(NamedTuple):
    """The options by which a map moves; `SOMRouting` describes them."""

    lr: float
    iterations: int
    radical: bool
    use_similarity: bool
    use_win_ratio: bool
    parent_norm: Norm | None


class State(NamedTuple):
    """The buffers of a shared map."""

    parents: Tensor
    win_counts: Tensor
    skipped_updates: Tensor
    updates: Tensor
