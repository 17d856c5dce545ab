"""The questions that a routing rule may ask of the votes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from somcaps._checks import check_shape
from somcaps._precision import as_type
from somcaps.ops.norms import Norm
from somcaps.ops.resizing import normed, resize
from somcaps.ops.rule import SoftRule, check_rule
from somcaps.ops.winners import Contest, Metric, Winners, scaled, shares, tally
from somcaps.routed import Routed


class Votes:
    """A batch of votes V, which need not exist as a tensor.

    B samples each cast N votes of size D at J parents, which are ``(J, D)`` or ``(B, J, D)``. Absent votes
    are zero. Every answer is in float32 or wider, and passes gradients. Sums and counts take each vote
    ``weights`` times, and give an absent parent nothing. Under the ``metric`` "euclidean", a similarity is
    ``-|V - parents|² / 2``.

    Attributes:
        shape: ``(B, N, J, D)``, or ``(B, N, 1, D)`` if every parent sees the same votes.
        mask: Which votes are present, ``(B, N)``; None if all are.
        weights: How often each vote counts, ``(B, N)``, and 0 if it is absent; None for once.
        parent_mask: Which parents are present, ``(B, J)``; None if all are.
        dtype: The type of the answers.
        device: Where they are.
        source_dtype: The type of what they were made from, in which a router answers.
        backend: Which back end computes the answers; see `CapsuleLayer`.
    """

    backend: str = "auto"
    weights: Tensor | None = None
    parent_mask: Tensor | None = None

    def __init__(self, shape: tuple[int, int, int, int], mask: Tensor | None, like: Tensor) -> None:
        self.shape = shape
        self.mask = mask
        self.dtype = self.source_dtype = like.dtype
        self.device = like.device

    @abstractmethod
    def similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        """Return each vote's similarity to each parent, ``(B, N, J)``."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return each sample's sum, ``(B, J, D)``, of its votes times ``weights`` ``([B,] N, J)``."""

    @abstractmethod
    def sum(self) -> Tensor:
        """Return each sample's sum of its votes, ``(B, J, D)``, or ``(B, 1, D)`` if they are shared."""

    @abstractmethod
    def normalized(self, norm: Norm) -> "Votes":
        """Return these votes with their lengths normalised."""

    @abstractmethod
    def detach(self) -> "Votes":
        """Return the same votes, cut off from the graph."""

    @abstractmethod
    def weighted(self, weights: Tensor | None, parent_mask: Tensor | None) -> "Votes":
        """Return the same votes with these ``weights`` and this ``parent_mask``."""

    @abstractmethod
    def tensor(self) -> Tensor:
        """Materialise the votes, for a rule that is not linear in them."""

    def pooled_sum(self, weights: Tensor) -> Tensor:
        """Return :meth:`weighted_sum` added up over the batch, ``(J, D)``."""
        return self.weighted_sum(weights).sum(0)

    def total_similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        """Return :meth:`similarity` added up over each sample's votes, ``(B, J)``."""
        if metric != "dot":
            return self.mass(self.similarity(parents, metric))
        sums = self.sum()
        if sums.shape[1] == 1 and parents.dim() == 2:
            return sums[:, 0] @ parents.t()
        return (sums * parents).sum(-1)

    def softmax(self, logits: Tensor, *, lifted: bool = False) -> Tensor:
        """Return the softmax of ``logits`` ``(B, N, J)`` or ``(N, J)`` over the parents that are present.

        ``lifted`` scales each parent's couplings in log space, so that the largest is 1. Their weighted sum
        then has the same direction, and cannot underflow to zero.
        """
        bias = parent_bias(self)
        if not lifted or self.shape[1] == 0:
            return shares(logits, bias)
        logs = (logits if bias is None else logits + bias.nan_to_num().unsqueeze(1)).log_softmax(-1)
        peak = torch.where(self.counts().unsqueeze(-1) > 0, logs.detach(), -torch.inf).amax(1, keepdim=True)
        return (logs - peak.nan_to_num(neginf=0.0)).clamp_max(60).exp()  # a weightless vote may lie higher

    def soft_step(self, parents: Tensor, *, cosine: bool = False, detach: bool = False) -> Tensor:
        """Return :meth:`weighted_sum` of the :meth:`softmax` of :meth:`similarity`, in one compiled step.

        `SoftRule` describes ``cosine`` and ``detach``.
        """
        return self.step(SoftRule(1, cosine=cosine, detach=detach), checked_parents(self, parents))[0]

    def fused(self, rule: SoftRule, start: Tensor | None = None) -> Routed | None:
        """Return :meth:`iterate` if a kernel takes the rule whole, and otherwise None."""
        return None

    def iterate(self, rule: SoftRule, start: Tensor | None = None, logits: Tensor | None = None) -> Routed:
        """Run a whole `SoftRule`, as one compiled operation where there is one.

        Args:
            rule: How often to take the soft step, and how the parents move in between.
            start: The first parents, if the rule has any.
            logits: Added to those of every step; ``(N, J)`` or ``(B, N, J)``.
        """
        check_rule(rule)
        if logits is None and rule.metric == "dot" and type(rule) is SoftRule:
            routed = self.fused(rule, None if start is None else checked_parents(self, start))
            if routed is not None:
                return routed
        return in_steps(self, rule, start, logits)

    def assign(self, rule: SoftRule, start: Tensor | None = None, logits: Tensor | None = None) -> Tensor:
        """Return the couplings of the last step of :meth:`iterate`, ``(B, N, J)``."""
        check_rule(rule)
        return _couple(self, rule, _last_parents(self, rule, start, logits), logits)

    def step(
        self, rule: SoftRule, parents: Tensor | None, logits: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Take one step of a rule. Return what each parent has won and, by distance, its :meth:`mass`."""
        couplings = _couple(self, rule, parents, logits)
        couplings = couplings.detach() if rule.detach else couplings
        return self.weighted_sum(couplings), None if rule.metric == "dot" else self.mass(couplings)

    def compete(
        self,
        parents: Tensor,
        thetas: Sequence[float],
        winners: Winners,
        use_similarity: bool,
        metric: Metric = "dot",
    ) -> tuple[Tensor, Tensor]:
        """Let one map ``(J, D)`` compete for the votes of the whole batch, without gradients.

        Returns:
            Each parent's sum of votes times their pull on it, ``(J, D)``, and three tallies ``(3, J)``: that
            pull, its wins at any rank, and its wins at the first.
        """
        return self._compete(parents.detach(), Contest(thetas, winners, use_similarity, metric))

    @abstractmethod
    def _compete(self, parents: Tensor, contest: Contest) -> tuple[Tensor, Tensor]: ...

    def pick(self, samples: Tensor, places: Tensor) -> Tensor:
        """Materialise only the votes ``V[samples, places]``, as ``(M, J or 1, D)``."""
        return self.tensor()[samples, places]

    def sizes(self) -> Tensor:
        """Return about how large the entries of each vote are, ``(B, N)``, as constants."""
        sizes = self.tensor().detach().abs().amax((2, 3))
        return sizes if self.weights is None else sizes * (self.weights > 0)

    def counts(self) -> Tensor:
        """Return how often each vote counts, ``(B, N)``."""
        if self.weights is not None:
            return self.weights
        if self.mask is not None:
            return self.mask.to(self.dtype)
        return torch.ones(self.shape[:2], dtype=self.dtype, device=self.device)

    def count(self) -> Tensor:
        """Return how many votes each sample has present, ``(B, 1)``."""
        if self.mask is None and self.weights is None:
            return torch.ones(self.shape[0], 1, dtype=self.dtype, device=self.device) * self.shape[1]
        return self.counts().sum(1, keepdim=True)

    def drop_absent(self, weights: Tensor) -> Tensor:
        """Return finite ``weights`` ``(B, N, J)`` with those of absent votes and parents set to zero."""
        weights = weights if self.mask is None else weights * self.mask.unsqueeze(-1).to(weights.dtype)
        return weights if self.parent_mask is None else weights * self.parent_mask.unsqueeze(1)

    def mass(self, weights: Tensor) -> Tensor:
        """Return each sample's sum of ``weights`` ``(B, N, J)`` over its votes, ``(B, J)``."""
        return tally(counted(self, weights))


def in_steps(votes: Votes, rule: SoftRule, start: Tensor | None, logits: Tensor | None) -> Routed:
    """Return `Votes.iterate`, a step at a time."""
    won, _ = votes.step(rule, _last_parents(votes, rule, start, logits), logits)
    capsules = normed(won, rule.capsule_norm)
    return Routed(resize(capsules, "length"), capsules)


def _last_parents(votes: Votes, rule: SoftRule, start: Tensor | None, logits: Tensor | None) -> Tensor | None:
    """Return the parents of a rule's last step."""
    votes = votes.detach() if rule.detach and rule.steps > 1 else votes
    parents = start = None if start is None else normed(checked_parents(votes, start), rule.norm)
    for _ in range(rule.steps - 1):
        if parents is not None and type(rule) is SoftRule and rule.may_vanish(start):
            couplings = _couple(votes, rule, parents, logits, lifted=True)
            parents = rule.move(start, parents, votes.weighted_sum(couplings), None)
        else:
            parents = rule.move(start, parents, *votes.step(rule, parents, logits))
    return parents


def _couple(
    votes: Votes, rule: SoftRule, parents: Tensor | None, logits: Tensor | None, lifted: bool = False
) -> Tensor:
    if parents is None:
        zeros = torch.zeros(votes.shape[:3], dtype=votes.dtype, device=votes.device)
        return zeros + 1 if rule.summed else votes.softmax(zeros if logits is None else zeros + logits)
    found = compared(votes.normalized("unit") if rule.cosine else votes, parents, rule.metric, rule.sharpness)
    return votes.softmax(found if logits is None else found + logits, lifted=lifted)


def compared(votes: Votes, parents: Tensor, metric: Metric, sharpness: float) -> Tensor:
    """Return `Votes.similarity` times ``sharpness``."""
    if metric == "dot":  # the parents are far fewer than the similarities
        return votes.similarity(scaled(parents, sharpness))
    return scaled(votes.similarity(parents, metric), sharpness)


def counted(votes: Votes, weights: Tensor) -> Tensor:
    """Return ``weights`` ``(B, N, J)`` times how often each vote counts at each parent."""
    weights = votes.drop_absent(weights)
    return weights if votes.weights is None else weights * votes.weights.unsqueeze(-1)


def parent_bias(votes: Votes) -> Tensor | None:
    """Return what keeps an absent parent from winning: -inf, or else 0, ``(B, J)``."""
    return None if votes.parent_mask is None else votes.parent_mask.to(votes.dtype).log()


def checked_parents(votes: Votes, parents: Tensor) -> Tensor:
    """Return ``parents`` in the votes' type, if their shape suits the votes."""
    batch, _, columns, dim = votes.shape
    shape = ("parents" if columns == 1 else columns, dim)
    own = isinstance(parents, Tensor) and parents.dim() == 3
    return as_type(check_shape("parents", parents, (batch, *shape) if own else shape), votes.dtype)


def checked_couplings(votes: Votes, weights: Tensor) -> Tensor:
    """Return the argument of `Votes.weighted_sum` as ``(B, N, J)``, times the votes' own weights."""
    if isinstance(weights, Tensor) and weights.dim() == 2 and weights.shape[0] == votes.shape[1]:
        weights = weights.expand(votes.shape[0], -1, -1)
    check_shape("weights", weights, (*votes.shape[:2], "parents"))
    return weights if votes.weights is None else weights * votes.weights.unsqueeze(-1)


def passed_on(source: Votes, votes: Votes, weights: Tensor | None, parent_mask: Tensor | None) -> Any:
    """Give these fields, and the back end and the type of their ``source``, to new ``votes``."""
    votes.weights, votes.parent_mask = weights, parent_mask
    votes.backend, votes.source_dtype = source.backend, source.source_dtype
    return votes


def detached(x: Tensor | None) -> Tensor | None:
    """Return ``x``, if there is one, cut off from the graph."""
    return None if x is None else x.detach()


def zero_absent(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return ``x`` ``(B, N, ...)`` with zeros where ``mask`` ``(B, N)`` is False, even over NaN."""
    return x if mask is None else torch.where(mask[(..., *[None] * (x.dim() - mask.dim()))], x, 0.0)


def repeat_mask(mask: Tensor, times: int) -> Tensor:
    """Turn a mask of children ``(B, I)`` into one of their votes ``(B, I * times)``."""
    return mask if times == 1 else mask.unsqueeze(-1).expand(-1, -1, times).flatten(1)
