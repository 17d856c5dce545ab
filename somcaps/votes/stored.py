"""Votes held as a tensor."""

from collections.abc import Iterable

import torch
from torch import Tensor

from somcaps._checks import check_choice
from somcaps._precision import widen
from somcaps.ops import dispatch
from somcaps.ops.nearest import nearest
from somcaps.ops.norms import NORMS, Norm
from somcaps.ops.pairs import add_up, exact_matmul, squared_distances
from somcaps.ops.resizing import resize
from somcaps.ops.update import divisor
from somcaps.ops.winners import Contest, Metric, by_distance, neighbourhood
from somcaps.votes.base import Votes, checked_couplings, checked_parents, detached, passed_on, zero_absent
from somcaps.votes.competition import compete


class StoredVotes(Votes):
    """Votes ``(B, N, J, D)`` or ``(B, N, 1, D)``, already zero where ``mask`` is False."""

    def __init__(self, votes: Tensor, mask: Tensor | None = None) -> None:
        batch, num_votes, columns, dim = votes.shape
        self._votes = widen(votes)
        super().__init__((batch, num_votes, columns, dim), mask, self._votes)
        self.source_dtype = votes.dtype
        self._by_parent: Tensor | None = None

    def _matrices(self) -> Tensor:
        """Return the votes as ``(B, J, N, D)``, copied once where each product would copy them again."""
        if self._by_parent is None:
            self._by_parent = self._votes.transpose(1, 2).contiguous()
        return self._by_parent

    def similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        parents = checked_parents(self, parents) if by_distance(metric) else parents
        if metric == "dot" and self.shape[2] > 1:
            return (parents.unsqueeze(-2) @ self._matrices().mT)[:, :, 0].mT
        if self.shape[2] > 1:
            return (self._votes - parents.unsqueeze(-3)).square().sum(-1) / -2
        points = self._votes.squeeze(2)
        found = points @ parents.mT if metric == "dot" else squared_distances(points, parents) / -2
        # The softmax hands back a gradient with the batch last, which `bmm` would copy sample by sample.
        # Going through one axis makes that a single copy.
        return found.flatten().view(found.shape) if found.requires_grad else found

    def total_similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        if not by_distance(metric) or self.shape[2] > 1:
            return super().total_similarity(parents, metric)
        # About each sample's mean vote, only that mean need meet every parent.
        points, counts = self._votes.squeeze(2), self.counts().unsqueeze(-1)
        count = self.count().unsqueeze(-1)
        mean = ((counts * points).sum(1, keepdim=True) / divisor(count)).detach()
        offsets = counts * (points - mean)
        drift, scatter = offsets.sum(1, keepdim=True), (offsets * (points - mean)).sum((1, 2), keepdim=True)
        across = (drift * mean).sum(2, keepdim=True) - exact_matmul(drift, parents.mT)
        return (count * squared_distances(mean, parents) + 2 * across + scatter)[:, 0] / -2

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weights = checked_couplings(self, weights).mT.contiguous()
        if self.shape[2] == 1:
            return zero_absent(exact_matmul(weights, self._votes.squeeze(2)), self.parent_mask)
        return zero_absent((weights.unsqueeze(2) @ self._matrices())[:, :, 0], self.parent_mask)

    def sum(self) -> Tensor:
        if self.weights is None:
            return zero_absent(self._votes.sum(1), self.parent_mask)
        return self.weighted_sum(self.weights.new_ones(self.shape[1:3]))

    def _compete(self, parents: Tensor, contest: Contest) -> tuple[Tensor, Tensor]:
        thetas, *options = contest
        if options != ["hard", False, "euclidean"] or self.shape[2] > 1 or self.parent_mask is not None:
            return compete(self.detach()._parts(parents.shape[0]), parents, contest)
        points, counts = self._votes.detach().flatten(0, 2), self.counts().detach().reshape(-1, 1)
        rows = torch.cat([points * counts, counts], 1)
        best = nearest(points, parents, len(thetas), backend=self.backend)
        sums = [add_up(rows, nodes, len(parents)) for nodes in best.unbind(1)]
        pulled, wins = neighbourhood(sums, thetas), torch.stack(sums)[:, :, -1]
        return pulled[:, :-1], torch.stack([pulled[:, -1], wins.sum(0), wins[0]])

    def _parts(self, num_parents: int) -> Iterable[Votes]:
        # Shared votes can be far smaller than their similarities, and than each sample's won sums. So they
        # pass for one sample's, a block at a time.
        if self.shape[2] > 1 or self.parent_mask is not None:
            return [self]
        if not dispatch.may_cut((self._votes, self.weights)):
            return [self]
        votes = self._votes.flatten(0, 1).unsqueeze(0)
        blocks = dispatch.cut(votes.shape[1], 2 * num_parents, self.device)
        if self.mask is None and self.weights is None:
            return (StoredVotes(votes[:, at]) for at in blocks)
        counts = self.counts().reshape(votes.shape[:2])
        return (StoredVotes(votes[:, at]).weighted(counts[:, at], None) for at in blocks)

    def weighted(self, weights: Tensor | None, parent_mask: Tensor | None) -> Votes:
        return passed_on(self, StoredVotes(self._votes, self.mask), weights, parent_mask)

    def normalized(self, norm: Norm) -> Votes:
        votes = StoredVotes(resize(self._votes, check_choice("norm", norm, NORMS)), self.mask)
        return passed_on(self, votes, self.weights, self.parent_mask)

    def detach(self) -> "StoredVotes":
        votes = StoredVotes(self._votes.detach(), self.mask)
        return passed_on(self, votes, detached(self.weights), self.parent_mask)

    def tensor(self) -> Tensor:
        return self._votes
