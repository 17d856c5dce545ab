"""What the rules that repeat the soft step have in common."""

from torch import Tensor

from somcaps.routing.base import Router
from somcaps.votes import Votes


class SoftRouter(Router):
    """A rule that ends in one `Votes.soft_step`, toward parents that its earlier steps have found."""

    takes_weights = takes_parent_mask = True

    def _last_parents(self, votes: Votes) -> Tensor | None:
        """Return the parents of the last step, or None if it shares each vote equally."""
        raise NotImplementedError

    def _by_cosine(self) -> bool:
        return False

    def assign(self, votes: Votes) -> Tensor:
        parents = self._last_parents(votes)
        if parents is None:
            return self._equal_shares(votes)
        return votes.couplings(parents, cosine=self._by_cosine())

    def _assigns_as(self, rule: type[Router]) -> bool:
        """Return False if a subclass has its own `assign`, whose couplings must then be formed and used."""
        return type(self).assign is rule.assign and "assign" not in self.__dict__

    def _equal_sum(self, votes: Votes) -> Tensor:
        """Return what each parent wins if every vote is shared equally."""
        present = self._present_parents(votes)
        return votes.sum() / (present.unsqueeze(-1) if isinstance(present, Tensor) else present)

    def _last_step(self, votes: Votes, detach: bool = False) -> Tensor:
        parents = self._last_parents(votes.detach() if detach else votes)
        if parents is None:
            return self._equal_sum(votes)
        return votes.soft_step(parents, cosine=self._by_cosine(), detach=detach)

    def _won(self, votes: Votes, detach: bool = False) -> Tensor:
        """Return each parent's sum of its votes times the couplings of `assign`."""
        if self._assigns_as(SoftRouter):
            return self._last_step(votes, detach)
        return votes.weighted_sum(self.assign(votes.detach() if detach else votes))
