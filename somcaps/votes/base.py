"""The questions that a routing rule may ask of the votes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from somcaps._checks import check_shape
from somcaps._precision import as_type
from somcaps.ops.norms import Norm
from somcaps.ops.resizing import resize
from somcaps.ops.rule import SoftRule, check_rule, normed
from somcaps.ops.winners import Contest, Metric, Winners, neighbourhood, rank_masks, scaled, shares, tally
from somcaps.routed import Routed


class Votes(ABC):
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
    _units: "Votes | None" = None

    def __init__(self, shape: tuple[int, int, int, int], mask: Tensor | None, like: Tensor) -> None:
        self.shape = shape
        self.mask = mask
        self.dtype = self.source_dtype = like.dtype
        self.device = like.device

    @abstractmethod
    def similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        """Return each vote's similarity to each parent, ``(B, N, J)``."""

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return each sample's sum of its votes times ``weights`` ``(B, N, J)``, as ``(B, J, D)``."""
        check_shape("weights", weights, (*self.shape[:2], "parents"))
        weights = weights if self.weights is None else weights * self.weights.unsqueeze(-1)
        return zero_absent(self._weighted_sum(weights), self.parent_mask)

    @abstractmethod
    def _weighted_sum(self, weights: Tensor) -> Tensor:
        """Return :meth:`weighted_sum` as if each vote counted once, at every parent."""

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
    def tensor(self) -> Tensor:
        """Materialise the votes, for a rule that is not linear in them."""

    def using(self, backend: str) -> "Votes":
        """Return these votes, in the form that suits a layer's ``backend``."""
        self.backend = backend
        return self

    def weighted(self, weights: Tensor | None, parent_mask: Tensor | None) -> "Votes":
        """Return the same votes with these ``weights`` and this ``parent_mask``."""
        raise NotImplementedError(f"{type(self).__name__} takes weights and a parent_mask through a Router")

    def _passed_on(self, votes: "Votes", weights: Tensor | None, parent_mask: Tensor | None) -> "Votes":
        """Give these fields, and the back end and the source's type, to new votes that come from ours."""
        votes.weights, votes.parent_mask = weights, parent_mask
        votes.backend, votes.source_dtype = self.backend, self.source_dtype
        return votes

    def sum_alone(self) -> Tensor:
        """Return :meth:`sum` for a rule that asks nothing else, so that storing the votes cannot pay."""
        return self.sum()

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

    def common_sum(self, weights: Tensor) -> Tensor:
        """Return :meth:`weighted_sum` for ``weights`` ``(N, J)`` that all samples have in common."""
        return self.weighted_sum(weights.expand(self.shape[0], -1, -1))

    def softmax(self, logits: Tensor) -> Tensor:
        """Return the softmax of ``logits`` ``(B, N, J)`` over the parents that are present."""
        return shares(logits, self._bias())

    def _bias(self) -> Tensor | None:
        """Return what keeps an absent parent from winning: -inf, or else 0, ``(B, J)``."""
        return None if self.parent_mask is None else self.parent_mask.to(self.dtype).log()

    def couplings(self, parents: Tensor, *, cosine: bool = False) -> Tensor:
        """Return each parent's share of each vote in :meth:`soft_step`, ``(B, N, J)``."""
        return self.assign(SoftRule(1, cosine=cosine), parents)

    def soft_step(self, parents: Tensor, *, cosine: bool = False, detach: bool = False) -> Tensor:
        """Return :meth:`weighted_sum` of the :meth:`softmax` of :meth:`similarity`, in one compiled step.

        `SoftRule` describes ``cosine`` and ``detach``.
        """
        return self.step(SoftRule(1, cosine=cosine, detach=detach), self._checked(parents))[0]

    def iterate(self, rule: SoftRule, start: Tensor | None = None, logits: Tensor | None = None) -> Routed:
        """Run a whole `SoftRule`, as one compiled operation where there is one.

        Args:
            rule: How often to take the soft step, and how the parents move in between.
            start: The first parents, if the rule has any.
            logits: Added to those of every step; ``(N, J)`` or ``(B, N, J)``.
        """
        won, _ = self.step(rule, self._last_parents(rule, start, logits), logits)
        capsules = normed(won, rule.capsule_norm)
        return Routed(resize(capsules, "length"), capsules)

    def assign(self, rule: SoftRule, start: Tensor | None = None, logits: Tensor | None = None) -> Tensor:
        """Return the couplings of the last step of :meth:`iterate`, ``(B, N, J)``."""
        return self._couple(rule, self._last_parents(rule, start, logits), logits)

    def step(
        self, rule: SoftRule, parents: Tensor | None, logits: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Take one step of a rule. Return what each parent has won and, by distance, its :meth:`mass`."""
        if parents is None and logits is None and rule.metric == "dot":
            present = self.shape[2] if self.parent_mask is None else self.parent_mask.sum(1)[:, None, None]
            return self.sum() if rule.summed else self.sum() / (present + (present == 0)), None
        couplings = self._couple(rule, parents, logits)
        couplings = couplings.detach() if rule.detach else couplings
        return self.weighted_sum(couplings), None if rule.metric == "dot" else self.mass(couplings)

    def _last_parents(self, rule: SoftRule, start: Tensor | None, logits: Tensor | None) -> Tensor | None:
        check_rule(rule)
        votes = self.detach() if rule.detach and rule.steps > 1 else self
        parents = start = None if start is None else normed(self._checked(start), rule.norm)
        for _ in range(rule.steps - 1):
            parents = rule.move(start, parents, *votes.step(rule, parents, logits))
        return parents

    def _couple(self, rule: SoftRule, parents: Tensor | None, logits: Tensor | None) -> Tensor:
        if parents is None:
            zeros = torch.zeros(self.shape[:3], dtype=self.dtype, device=self.device)
            return zeros + 1 if rule.summed else self.softmax(zeros if logits is None else zeros + logits)
        if rule.cosine and self._units is None:
            self._units = self.normalized("unit")
        votes = self._units if rule.cosine and self._units is not None else self
        found = votes._compared(parents, rule.metric, rule.sharpness)
        return self.softmax(found if logits is None else found + logits)

    def _compared(self, parents: Tensor, metric: Metric, sharpness: float) -> Tensor:
        if metric == "dot":  # the parents are far fewer than the similarities
            return self.similarity(scaled(parents, sharpness))
        return scaled(self.similarity(parents, metric), sharpness)

    def _checked(self, parents: Tensor) -> Tensor:
        batch, _, columns, dim = self.shape
        shape = ("parents" if columns == 1 else columns, dim)
        own = isinstance(parents, Tensor) and parents.dim() == 3
        return as_type(check_shape("parents", parents, (batch, *shape) if own else shape), self.dtype)

    def ranking(
        self,
        parents: Tensor,
        thetas: Sequence[float],
        winners: Winners,
        use_similarity: bool,
        metric: Metric = "dot",
        sharpness: float = 1.0,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return each vote's pull on each parent, and each rank's mask, all ``(B, N, J)``."""
        logits = similarity = self._compared(parents, metric, sharpness)
        if self.parent_mask is not None:
            # A sample with no parent lets all compete, or its softmax would be NaN, and drops what they win.
            competing = self.parent_mask | ~self.parent_mask.any(1, keepdim=True)
            logits = similarity + competing.to(self.dtype).log().unsqueeze(1)
        masks = [self.drop_absent(mask) for mask in rank_masks(logits, len(thetas), winners)]
        if use_similarity:
            return sum(masks[1:], masks[0]) * similarity, masks
        return neighbourhood(masks, thetas), masks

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
            Each parent's sum of votes times their pull in :meth:`ranking`, ``(J, D)``, and three tallies
            ``(3, J)``: that pull, its wins at any rank, and its wins at the first.
        """
        return self._compete(parents.detach(), Contest(thetas, winners, use_similarity, metric))

    def _compete(self, parents: Tensor, contest: Contest) -> tuple[Tensor, Tensor]:
        won, tallies = torch.zeros_like(parents), parents.new_zeros(3, parents.shape[0])
        for part in self.detach()._parts(parents.shape[0]):
            pull, masks = Votes.ranking(part, parents, *contest)
            wins = torch.stack([part.mass(mask).sum(0) for mask in masks])
            mass = wins[0] if pull is masks[0] else part.mass(pull).sum(0)
            won, tallies = won + part.pooled_sum(pull), tallies + torch.stack([mass, wins.sum(0), wins[0]])
        return won, tallies

    def _parts(self, num_parents: int) -> Iterable["Votes"]:
        """Cut the votes into groups whose similarities to this many parents stay in the cache."""
        return [self]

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

    def counted(self, weights: Tensor) -> Tensor:
        """Return ``weights`` ``(B, N, J)`` times how often each vote counts at each parent."""
        weights = self.drop_absent(weights)
        return weights if self.weights is None else weights * self.weights.unsqueeze(-1)

    def mass(self, weights: Tensor) -> Tensor:
        """Return each sample's sum of ``weights`` ``(B, N, J)`` over its votes, ``(B, J)``."""
        return tally(self.counted(weights))


def detached(x: Tensor | None) -> Tensor | None:
    """Return ``x``, if there is one, cut off from the graph."""
    return None if x is None else x.detach()


def zero_absent(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return ``x`` ``(B, N, ...)`` with zeros where ``mask`` ``(B, N)`` is False, even over NaN."""
    return x if mask is None else torch.where(mask[(..., *[None] * (x.dim() - mask.dim()))], x, 0.0)


def repeat_mask(mask: Tensor, times: int) -> Tensor:
    """Turn a mask of children ``(B, I)`` into one of their votes ``(B, I * times)``."""
    return mask if times == 1 else mask.unsqueeze(-1).expand(-1, -1, times).flatten(1)
