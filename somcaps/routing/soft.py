"""A router whose rule is one `SoftRule`."""

from torch import Tensor

from somcaps.functional import length
from somcaps.ops.rule import normed
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import SoftRule, Votes


class SoftRouter(Router):
    """Runs `_rule` whole, unless a subclass has its own `assign`, whose couplings then decide."""

    takes_weights = takes_parent_mask = True

    def _rule(self, votes: Votes) -> SoftRule:
        raise NotImplementedError

    def _logits(self, votes: Votes) -> Tensor | None:
        return None

    def _assigns_as(self, rule: type[Router]) -> bool:
        return type(self).assign is rule.assign and "assign" not in self.__dict__

    def assign(self, votes: Votes) -> Tensor:
        return votes.assign(self._rule(votes), None, self._logits(votes))

    def route(self, votes: Votes) -> Routed:
        rule, logits = self._rule(votes), self._logits(votes)
        if self._assigns_as(SoftRouter) or (rule.steps == 1 and logits is None):
            return votes.iterate(rule, None, logits)
        capsules = normed(
            votes.weighted_sum(self.assign(votes.detach() if rule.detach else votes)), rule.capsule_norm
        )
        return Routed(length(capsules), capsules)
