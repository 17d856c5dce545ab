"""Votes by a matrix for each child and parent."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from somcaps._checks import check_floats, check_mask
from somcaps.ops import blocked, cpp, dispatch, modes, operators
from somcaps.ops.rule import State, Update
from somcaps.ops.update import REACH
from somcaps.ops.winners import Contest, Metric, as_tensor, by_distance
from somcaps.votes.base import Votes, counted, passed_on, zero_absent
from somcaps.votes.competition import compete
from somcaps.votes.factors import Factors


class FactoredVotes(Factors):
    """The votes ``gains[i, k, b] * weight[k, :, i] @ children[b, i]``, never materialised.

    Args:
        children: Shape ``(B, I, Di)``, already zero where ``mask`` is False.
        weight: Shape ``(K, D, I, Di)``.
        shared: Whether all parents see all K votes of a child, or parent k sees vote k.
        mask: Which children are present, ``(B, I)``.
        gains: A factor for each vote, ``(I, K, B)``.

    Examples:
        >>> FactoredVotes(torch.randn(4, 32, 8), torch.randn(10, 16, 32, 8), shared=False).sum().shape
        torch.Size([4, 10, 16])
    """

    _rows: Tensor | None = None

    def __init__(
        self,
        children: Tensor,
        weight: Tensor,
        shared: bool,
        mask: Tensor | None = None,
        gains: Tensor | None = None,
    ) -> None:
        check_floats("weight", weight, ("parents", "dim", "children", "child_dim"))
        check_floats("children", children, ("batch", *weight.shape[2:]))
        if mask is not None:
            check_mask(mask, children.shape[:2])
        # A single column is broadcast, as in stored votes.
        super().__init__(children, weight, shared or weight.shape[0] == 1, mask, gains)

    def _twin(self, children: Tensor, weight: Tensor) -> Factors:
        return FactoredVotes(children, weight, self._shared, self._child_mask)

    def _batch_last(self) -> Tensor:
        if self._rows is None:
            self._rows = blocked.lay_out(self._wide())
        return self._rows

    def _fold(self, parents: Tensor) -> Tensor:
        """Fold parents ``(J, D)`` into the matrices: ``(K, J, I*Di)`` if shared, else ``(J, 1, I*Di)``."""
        rows = parents.expand(self._weight.shape[0], -1, -1) if self._shared else parents.unsqueeze(1)
        return torch.bmm(rows, self._weight.flatten(2))

    def _product(self, name: str, backend: str, third: Tensor | None, weight: Tensor | None = None) -> Tensor:
        if third is not None and third.dim() == 2:  # a map that all samples share
            folded = self._fold(third).flatten(0, 1).unflatten(1, self._weight.shape[2:])
            found = torch.bmm(folded.transpose(0, 1), self._batch_last().permute(1, 2, 0))
            return found.unflatten(1, (self._repeats, len(third))).flatten(0, 1)
        weight = self._weight if weight is None else weight
        if backend == "triton":
            return operators.product(name, backend, self._children, weight, third)
        return operators.product(name, "torch", self._batch_last(), weight, third)

    def pooled_sum(self, weights: Tensor) -> Tensor:
        if self._choose("pooled_sum") == "reference":
            return self._stored().pooled_sum(weights)
        votes: Any = self._applied()
        columns, _, num_children, _ = self._weight.shape
        weights = weights if self.weights is None and self.parent_mask is None else counted(self, weights)
        weights = votes._gained(weights).permute(1, 2, 0).contiguous()
        weights = weights.unflatten(0, (num_children, self._repeats)).flatten(1, 2)
        pooled = torch.bmm(weights, votes._batch_last().transpose(0, 1)).transpose(0, 1).flatten(1)
        won = torch.bmm(pooled.unflatten(0, (columns, -1)), self._weight.flatten(2).mT)
        return won.sum(0) if self._shared else won[:, 0]

    def weighted_sum(self, weights: Tensor) -> Tensor:
        common = isinstance(weights, Tensor) and weights.dim() == 2 and weights.shape == self.shape[1:3]
        if not common or self._shared or self._norm is not None or self._formed is not None:
            return super().weighted_sum(weights)
        return self._like(
            self._children, self._weight * weights.t()[:, None, :, None], self._gains, None
        ).sum()

    def total_similarity(self, parents: Tensor, metric: Metric = "dot") -> Tensor:
        if by_distance(metric) and self._shared:
            return self._stored().total_similarity(parents, metric)
        if metric != "dot" or parents.dim() == 3 or self.weights is not None or not self._linear():
            return super().total_similarity(parents, metric)
        if self._choose("total_similarity") == "reference":
            return self._stored().total_similarity(parents)
        folded = self._fold(parents)
        matrix = folded.sum(0) if self._repeats > 1 else folded.flatten(0, 1)
        return zero_absent(self._wide().flatten(1) @ matrix.t(), self.parent_mask)

    def _contest(self, parents: Tensor, contest: Contest) -> tuple[str, tuple[Any, ...] | None]:
        """Return a competition's back end and, if a kernel takes it, `reference.compete`'s arguments."""
        euclidean = by_distance(contest.metric)
        if euclidean and self._shared:
            return self._choose("distances", formed="shared votes are smaller than their distances"), None
        backend = self._choose("compete", parents, self.weights)
        plain = backend == "triton" and self._norm is None and not euclidean
        plain = plain and dispatch.holds_contest(parents.shape[0], self._weight.shape[3])
        # The kernels have one weight for each child, where shared votes may have several.
        by_vote = self._gains is not None or (self.weights is not None and self._repeats > 1)
        if by_vote or self.parent_mask is not None or not (backend == "cpp" or plain):
            return backend, None
        whole = self.weights is None and self.mask is None
        weights = None if whole else self.counts()[:, :: self._repeats].detach()
        factors = self._children_for(backend).detach(), self._weight.detach()
        options = self._shared, self._norm, contest.winners, contest.use_similarity, euclidean
        on_host = backend == "cpp" and self._plan.eager
        thetas = parents.new_tensor(contest.thetas) if on_host else as_tensor(contest.thetas, parents)
        return backend, (*factors, parents, thetas, weights, *options)

    def _compete(self, parents: Tensor, contest: Contest) -> tuple[Tensor, Tensor]:
        backend, arguments = self._contest(parents, contest)
        if arguments is not None:
            return operators.COMPETE(backend, *arguments)
        if backend == "reference":
            return self._stored().compete(parents, *contest)
        votes = self._detached().using("torch") if backend == "cpp" else self._detached()
        votes._rows = None if parents.is_cpu else votes._wide()  # only a CPU gains from another layout
        return compete(votes._parts(parents.shape[0]), parents, contest)

    def step_map(self, state: State, contest: Contest, update: Update) -> Tensor | None:
        """Take a shared map's whole step as one kernel, and return the moved map, or else None."""
        parents, eager = state.parents, self._plan is not None and self._plan.eager
        writable = parents.is_cpu and parents.dtype == self.dtype and parents.is_contiguous()
        if not (eager and writable) or modes.is_in_torch_dispatch_mode():
            return None
        backend, arguments = self._contest(parents, contest)
        return cpp.step_map(arguments, state, update, REACH) if arguments and backend == "cpp" else None

    def _parts(self, num_parents: int) -> Iterable[Votes]:
        batch, num_children, child_dim = self._children.shape
        entries = 2 * max(num_parents * self._repeats, child_dim)  # two tensors of each kind are held at once
        if not dispatch.may_cut((self._children, self._weight)) or self.parent_mask is not None:
            return [self]
        columns = dispatch.cut(num_children, batch * entries, self.device)
        cuts = [(rows, part) for part in columns for rows in dispatch.cut(batch, entries, self.device)]
        return [self] if len(cuts) <= 1 else (self._part(*cut) for cut in cuts)

    def _part(self, rows: slice, part: slice) -> Votes:
        children = self._children[rows, part].transpose(0, 1).to(self.dtype).contiguous().transpose(0, 1)
        gains = None if self._gains is None else self._gains[part, :, rows]
        mask = None if self._child_mask is None else self._child_mask[rows, part]
        votes = FactoredVotes(children, self._weight[:, :, part], self._shared, mask, gains)
        votes._norm, votes._rows = self._norm, children  # products with a shared map need no second copy
        places = slice(part.start * self._repeats, part.stop * self._repeats)
        return passed_on(self, votes, None if self.weights is None else self.weights[rows, places], None)
