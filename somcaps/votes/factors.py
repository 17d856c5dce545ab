"""Votes held as their two factors: the vote-free path, and what goes to which back end."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from somcaps._checks import check_choice
from somcaps._precision import widen
from somcaps.ops import dispatch, operators
from somcaps.ops.modes import free_to_read
from somcaps.ops.norms import NORMS, Norm, gain, rescale
from somcaps.ops.reference import form_votes
from somcaps.ops.rule import SoftRule
from somcaps.ops.winners import Metric, by_distance
from somcaps.routed import Routed
from somcaps.votes.base import (
    Votes,
    checked_couplings,
    checked_parents,
    detached,
    parent_bias,
    passed_on,
    repeat_mask,
    zero_absent,
)
from somcaps.votes.stored import StoredVotes

_SHARED = "shared votes are smaller than their products with each sample's parents, so they are materialised"
_FAR = "shared or normalised votes are materialised for their distances"
_TWICE = "votes that are normalised twice are materialised"
# No coupling underflows in float32 while every logit is within this of zero.
_SAFE_LOGIT = 30.0


class Factors(Votes):
    """The votes ``gains[i, k, b] * weight[k, :, i % T] @ children[b, i]``, or those under a norm.

    Each question goes to the back end that their `Plan` names.
    """

    # A norm that is still to be applied. A kernel does that itself; `_applied` does it for the products.
    _norm: Norm | None = None
    _with_gains: "Factors | None" = None
    _formed: Votes | None = None
    _plan: Any = None  # a `dispatch.Plan`, from the first question on

    def __init__(
        self, children: Tensor, weight: Tensor, shared: bool, mask: Tensor | None, gains: Tensor | None
    ) -> None:
        (batch, count, _), (columns, dim, _, _) = children.shape, weight.shape
        self._repeats, self._weight = columns if shared else 1, widen(weight)
        shape = batch, count * self._repeats, columns // self._repeats, dim
        super().__init__(shape, None if mask is None else repeat_mask(mask, self._repeats), self._weight)
        self.source_dtype = children.dtype
        # The GPU kernels read half-precision children as they are.
        self._children = children if children.element_size() == 2 else children.to(self.dtype)
        self._shared, self._child_mask, self._gains = shared, mask, gains

    @abstractmethod
    def _twin(self, children: Tensor, weight: Tensor) -> "Factors":
        """Return votes of this kind and mask, with other factors."""

    @abstractmethod
    def _product(self, name: str, backend: str, third: Tensor | None, weight: Tensor | None = None) -> Tensor:
        """Return one of `operators.PRODUCTS` of the children and our matrices, or others."""

    def _like(self, children: Tensor, weight: Tensor, gains: Tensor | None, norm: Norm | None) -> Any:
        votes = self._twin(children, weight)
        votes._gains, votes._norm = gains, norm
        votes._plan = self._plan if children.shape == self._children.shape else None
        return passed_on(self, votes, self.weights, self.parent_mask)

    def using(self, backend: str) -> Votes:
        """Return these votes, in the form that suits a layer's ``backend``."""
        self.backend, self._plan = backend, dispatch.plan(backend, self._children, self._weight)
        return self

    def _choose(self, operation: str, *others: Tensor | None, formed: str | None = None) -> str:
        self._plan = self._plan or dispatch.plan(self.backend, self._children, self._weight)
        return self._plan.choose(operation, formed, others) if self._formed is None else "reference"

    def _wide(self) -> Tensor:
        return self._children.to(self.dtype)

    def _children_for(self, backend: str) -> Tensor:
        return self._children if backend == "triton" else self._children.to(self.dtype)

    def _linear(self) -> bool:
        return self._norm is None and self._gains is None

    def _stored(self) -> Votes:
        """Materialise the votes, once."""
        if self._formed is None:
            votes = form_votes(self._wide(), self._weight)
            votes = votes if self._gains is None else votes * self._gains.permute(2, 0, 1).unsqueeze(-1)
            stored = StoredVotes(votes.flatten(1, 2).unsqueeze(2) if self._shared else votes, self.mask)
            formed = stored if self._norm is None else stored.normalized(self._norm)
            self._formed = passed_on(self, formed, self.weights, self.parent_mask)
        return self._formed

    def _applied(self) -> "Factors":
        """Return these votes with their norm turned into gains, on children scaled so that none overflows."""
        if self._norm is None:
            return self
        if self._with_gains is None:
            (children, child_scale), (weight, scale) = rescale(self._wide()), rescale(self._weight, (1, 3))
            scale = scale[:, 0].transpose(0, 1).repeat(children.shape[1] // weight.shape[2], 1, 1)
            votes = self._with_gains = self._like(children, self._weight, None, None)
            squared = votes._product("distances", "torch", None, weight)
            votes._gains = gain(squared, child_scale.permute(1, 2, 0) * scale, self._norm) / scale
        return self._with_gains

    def _gained(self, x: Tensor) -> Tensor:
        """Multiply ``(B, N, J)`` by each vote's gain."""
        if self._gains is None:
            return x
        return x * (self._gains.flatten(0, 1).unsqueeze(1) if self._shared else self._gains).permute(2, 0, 1)

    def similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        own = parents.dim() == 3
        if by_distance(metric):
            parents = checked_parents(self, parents)
            backend = self._choose("distances", formed=None if self._linear() and not self._shared else _FAR)
        else:
            operation = "similarity" if own or self._norm else "map_similarity"
            backend = self._choose(operation, formed=_SHARED if self._shared and own else None)
        if backend == "reference":
            return self._stored().similarity(parents, metric)
        if metric != "dot":
            distances = self._product("distances", backend, parents.expand(self.shape[0], -1, -1))
            return distances.permute(2, 0, 1) / -2
        votes = self._applied()
        found = votes._product("similarity", backend if own else "torch", parents)
        return votes._gained(found.permute(2, 0, 1))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        backend = self._choose("weighted_sum", formed=_SHARED if self._shared else None)
        if backend == "reference":
            return self._stored().weighted_sum(weights)
        votes = self._applied()
        couplings = votes._gained(checked_couplings(self, weights)).permute(1, 2, 0)
        return zero_absent(votes._product("weighted_sum", backend, couplings), self.parent_mask)

    def fused(self, rule: SoftRule, start: Tensor | None = None) -> Routed | None:
        # By distance a kernel takes one step, and its second output is the mass.
        formed = _SHARED if self._shared else _TWICE if rule.cosine and self._norm is not None else None
        backend = self._choose("iterate", start, self.weights, formed=formed)
        if backend == "reference":
            self._stored()  # so that every later question shares them
        if backend == "reference" or self._gains is not None:
            return None
        weights = self.counts() if rule.metric != "dot" and self.mask is not None else self.weights
        bias, plan = parent_bias(self), self._plan
        if backend != "cpp":
            simple = rule.metric == "dot" and not rule.cosine and self._norm is None
            learnt = start is not None and start.requires_grad and torch.is_grad_enabled()
            plain = simple and not learnt and weights is None and bias is None
            if not (plain and (backend == "triton" or plan.in_blocks)):
                return None
        if rule.may_vanish(start) and not self._has_safe_logits(rule.sharpness):
            self.using("torch" if backend == "cpp" else self.backend)
            return None
        numbers, rule = (None, rule) if plan.eager else operators.scheduled(rule, self._weight)
        tensors = self._children_for(backend), self._weight, start, weights, bias, numbers
        capsules, scores = operators.ITERATE(backend, *tensors, self._norm, rule)
        return Routed(scores, capsules)

    def _has_safe_logits(self, sharpness: float) -> bool:
        """Return whether the host can see that the votes' products with unit vectors are small."""
        if not free_to_read(self._children):
            return False
        longest = vector_norm(self._wide().detach(), 2, 2).amax()
        stretch = vector_norm(self._weight.detach(), 2, 3).square().sum(1).amax().sqrt()
        return abs(sharpness) * (float(longest * stretch) if self._norm is None else 1) <= _SAFE_LOGIT

    def step(
        self, rule: SoftRule, parents: Tensor | None, logits: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if parents is not None and logits is None:
            one = SoftRule(1, None, 1.0, rule.sharpness, False, False, rule.cosine, rule.metric, rule.detach)
            found = self.fused(one, parents)
            if found is not None:
                return found.capsules, None if rule.metric == "dot" else found.scores
        return super().step(rule, parents, logits)

    def sum(self) -> Tensor:
        linear = self._norm is None and self._gains is None
        weights = None if self.weights is None else self.weights.unflatten(1, (-1, self._repeats))
        backend = self._choose("sum" if linear else "normalized_sum", self.weights)
        if backend == "reference" or (weights is not None and self._repeats > 1):
            return self._stored().sum()
        if linear:
            total = operators.plain_sum(self._children.to(self.dtype), self._weight, weights)
        elif backend == "cpp" and self._gains is None:
            tensors = self._wide(), self._weight, None, self.weights, None, None
            total = operators.ITERATE(backend, *tensors, self._norm, SoftRule(1, summed=True))[0]
        else:
            votes: Any = self._applied()
            couplings = votes._gains if weights is None else votes._gains * weights.permute(1, 2, 0)
            total = votes._product("weighted_sum", backend, couplings)
        return zero_absent(total.sum(1, keepdim=True) if self._shared else total, self.parent_mask)

    def pick(self, samples: Tensor, places: Tensor) -> Tensor:
        if not self._linear():
            return super().pick(samples, places)
        children = self._children[samples, places // self._repeats]
        matrices = places // self._repeats % self._weight.shape[2]
        blocks = dispatch.cut(len(children), self._weight[:, :, 0].numel(), self.device) or [slice(0)]
        parts = [(self._weight[:, :, matrices[at]] * children[at]).sum(3) for at in blocks]
        votes = torch.cat(parts, 2).permute(2, 0, 1)
        return votes.take_along_dim((places % self._repeats)[:, None, None], 1) if self._shared else votes

    def sizes(self) -> Tensor:
        sizes = vector_norm(self._children.detach(), torch.inf, 2, dtype=self.dtype)
        if self._linear():
            sizes = sizes * vector_norm(self._weight.detach(), torch.inf)
        else:
            sizes = sizes.clamp_max(1)
        sizes = repeat_mask(sizes, self._repeats)
        return sizes if self.weights is None else sizes * (self.weights > 0)

    def weighted(self, weights: Tensor | None, parent_mask: Tensor | None) -> Votes:
        votes = self._like(self._children, self._weight, self._gains, self._norm)
        return passed_on(self, votes, weights, parent_mask)

    def normalized(self, norm: Norm) -> Votes:
        if not self._linear():
            self._choose("normalized", formed=_TWICE)
        if not self._linear() or self._formed is not None:
            return self._stored().normalized(norm)
        return self._like(self._children, self._weight, None, check_choice("norm", norm, NORMS))

    def detach(self) -> Votes:
        return self._detached() if self._formed is None else self._formed.detach()

    def _detached(self) -> Any:
        votes = self._like(self._children.detach(), self._weight.detach(), detached(self._gains), self._norm)
        return passed_on(self, votes, detached(self.weights), self.parent_mask)

    def tensor(self) -> Tensor:
        self._choose("tensor", formed="the rule asks for the votes themselves")
        return self._stored().tensor()
