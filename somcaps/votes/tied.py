"""Votes by matrices that all children of a type share: two small products, for any number of children."""

import math
from typing import Any

import torch
from torch import Tensor

from somcaps._precision import no_autocast
from somcaps.ops import dispatch, operators, tied
from somcaps.ops.rule import SoftRule
from somcaps.ops.winners import Contest, Metric, by_distance, scaled
from somcaps.routed import Routed
from somcaps.votes.base import Votes, in_steps, passed_on, zero_absent
from somcaps.votes.competition import compete
from somcaps.votes.factored import FactoredVotes
from somcaps.votes.factors import Factors

# How many children the kernels take at a time.
_LANES = 16


class TiedFactors(Factors):
    """The votes ``weight[j, :, t] @ children[b, p * T + t]``, for T types at P positions.

    Args:
        children: Shape ``(B, P * T, Di)``, already zero where ``mask`` is False.
        weight: Shape ``(J, D, T, Di)``. With J = 1, every parent sees the same votes.
        mask: Which children are present, ``(B, P * T)``.
    """

    def __init__(self, children: Tensor, weight: Tensor, mask: Tensor | None = None) -> None:
        super().__init__(children, weight, weight.shape[0] == 1, mask, None)

    def _twin(self, children: Tensor, weight: Tensor) -> Factors:
        return TiedFactors(children, weight, self._child_mask)

    def using(self, backend: str) -> Votes:
        self.backend, self._plan = backend, dispatch.plan(backend, self._children, self._weight)
        chosen = self._plan.for_tied()
        if chosen == "reference":
            with no_autocast(self.device):
                return self._stored()
        if chosen != "cpp":
            return self
        weight = self._weight.repeat(1, 1, self.shape[1] // self._weight.shape[2], 1)
        untied = FactoredVotes(self._children.contiguous(), weight, False, self.mask)
        return passed_on(self, untied, self.weights, self.parent_mask).using(backend)

    def _choose(self, operation: str, *others: Tensor | None, formed: str | None = None) -> str:
        # `using` has chosen, and only the GPU kernels take tied matrices as they are.
        self._plan = self._plan or dispatch.plan(self.backend, self._children, self._weight)
        if formed is None and self._plan.request == "triton":
            return self._plan.choose(operation, None, others)
        return "torch" if formed is None else "reference"

    def _product(self, name: str, backend: str, third: Tensor | None, weight: Tensor | None = None) -> Tensor:
        weight = self._weight if weight is None else weight
        return operators.tied_product(name, backend, self._children_for(backend), weight, third)

    def factors(self) -> tuple[Tensor, Tensor] | None:
        """Return the children and the matrices, if the votes are their plain product."""
        return (self._wide(), self._weight) if self._linear() else None

    def _steps_in_torch(self, rule: SoftRule) -> bool:
        plain = rule.metric == "dot" and not rule.cosine and self.parent_mask is None and self._linear()
        return plain and not self._shared and self._choose("iterate") == "torch"

    def fused(self, rule: SoftRule, start: Tensor | None = None) -> Routed | None:
        return in_steps(self, rule, start, None) if self._steps_in_torch(rule) else super().fused(rule, start)

    def step(
        self, rule: SoftRule, parents: Any, logits: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if logits is not None or not self._steps_in_torch(rule):
            return super().step(rule, parents, logits)
        if parents is None:
            return self.sum() / (1 if rule.summed else self.shape[2]), None
        parents = scaled(parents, rule.sharpness)
        return tied.soft_step(self._wide(), self._weight, parents, self.weights, rule.detach), None

    def total_similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        if not by_distance(metric) or not self._linear():
            return super().total_similarity(parents, metric)
        distances = tied.total_distances(self._wide(), self._weight, parents, self.counts())
        return zero_absent(distances / -2, self.parent_mask)

    def _compete(self, parents: Tensor, contest: Contest) -> tuple[Tensor, Tensor]:
        if self.parent_mask is not None:
            return compete([self.detach()], parents, contest)
        # A shared map does not ask which sample a vote is from. So a few positions can pass for a sample of
        # untied children, for which the competition has kernels and blocks.
        types = self._weight.shape[2]
        copies = _LANES // math.gcd(_LANES, types) if types < 4 * _LANES else 1

        def regrouped(x: Tensor) -> Tensor:
            x, width = x.detach().flatten(0, 1), copies * types
            count = (x.shape[0] + width - 1) // width
            x = torch.cat([x, x.new_zeros(count * width - x.shape[0], *x.shape[1:])])
            return x.unflatten(0, (count, width))

        weight = self._weight.detach().repeat(1, 1, copies, 1)
        votes = FactoredVotes(regrouped(self._children), weight, False).using(self.backend)
        votes = votes.weighted(regrouped(self.counts()), None)
        votes = votes if self._norm is None else votes.normalized(self._norm)
        return votes.compete(parents, *contest)
