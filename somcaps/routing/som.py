"""SOM routing with one map for all samples."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from somcaps._checks import check_flag
from somcaps._options import Option
from somcaps.functional import winner_mask
from somcaps.functional.norms import Norm
from somcaps.functional.som import Winners
from somcaps.routed import MapRouted, Routed
from somcaps.routing.recomputation import read_map
from somcaps.routing.som_rule import DEFAULTS, SOMRouter
from somcaps.routing.sync import add_across_ranks
from somcaps.votes import FactoredVotes, Votes


class SOMRouting(SOMRouter):
    """Parents compete for votes like the nodes of a self-organising map (after A. Barmperis).

    In training, each forward pass moves the parents C toward the votes V that they win, without
    gradient. A score is then ``mean over n of V[b, n, j] . C[j]``. In eval mode the map stays put.

    The returned capsules are the map itself, the same for every sample, so this is a last layer.
    Hidden layers and decoders take `PerSampleSOMRouting`.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        lr: The map's step size.
        iterations: Steps in each training pass; 0 leaves the map at its random start.
        thetas: The weights of a vote for its most similar parent, the second most similar, and so on.
        winners: "hard", "softmax" or "tanh"; see `somcaps.functional.winner_mask`.
        radical: Replace each parent by the mean of its weighted votes, in place of moving toward it.
        use_similarity: Weigh a won vote by its similarity, in place of its theta.
        use_win_ratio: Scale each parent's step by the softmax of its share of the wins.
        vote_norm: Normalise the votes first: "squash", "tanh" or "unit".
        parent_norm: Normalise the parents after each step, likewise.
        reduction: "sum" adds a sample's similarities up, which trains faster than their "mean".
        frozen: Keep the map still in training mode too.
        sync: Add the update up over all processes of the default group, as SyncBatchNorm does.

    Each option from ``lr`` on is also an attribute, which may be set between steps.

    Attributes:
        parents: The map, ``(J, D)``, and the only entry of the state dict.
        win_counts: Votes won by each parent in training, ``(J,)``; soft wins are rounded at each step.
        skipped_updates: Updates dropped because they were not finite.

    Examples:
        >>> scores, capsules = SOMRouting(10, 16)(torch.randn(4, 32, 10, 16))
        >>> scores.shape, capsules.shape
        (torch.Size([4, 10]), torch.Size([4, 10, 16]))
    """

    per_sample = False
    win_counts: Tensor
    skipped_updates: Tensor
    _updates: Tensor

    _options: ClassVar = {
        "frozen": Option(check_flag),
        "sync": Option(check_flag),
    }

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        lr: float = 1.0,
        iterations: int = 1,
        thetas: Sequence[float] = (1.0,),
        winners: Winners = "hard",
        radical: bool = False,
        use_similarity: bool = False,
        use_win_ratio: bool = False,
        vote_norm: Norm | None = None,
        parent_norm: Norm | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        frozen: bool = False,
        sync: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, device=device, dtype=dtype)
        self._configure(lr=lr, iterations=iterations, thetas=thetas, winners=winners, radical=radical)
        self._configure(use_similarity=use_similarity, use_win_ratio=use_win_ratio, vote_norm=vote_norm)
        self._configure(parent_norm=parent_norm, reduction=reduction)
        self.frozen = frozen
        self.sync = sync
        if parent_norm is None and (winners == "tanh" or (radical and use_similarity)):
            fate = "winners='tanh' makes the parents overflow"
            if winners != "tanh":
                fate = "radical with use_similarity shrinks the parents to zero"
            warnings.warn(f"Without a parent_norm, {fate} in training; set parent_norm='unit'.", stacklevel=2)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a new map, and start the counts again."""
        super().reset_parameters()
        self._start_counts()

    def _start_counts(self) -> None:
        for name, shape in (("win_counts", (self.num_parents,)), ("skipped_updates", ()), ("_updates", ())):
            with torch.inference_mode(False):  # or a load in inference mode would end all training
                zeros = torch.zeros(shape, dtype=torch.int64, device=self.parents.device)
            self.register_buffer(name, zeros, persistent=False)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if prefix + "parents" in state_dict:
            self._start_counts()  # they described another map, or are still on the meta device

    def _replicate_for_data_parallel(self) -> Any:
        if self.training and not self.frozen and self.iterations > 0:
            warnings.warn(
                "DataParallel throws away the updates that its replicas make to SOMRouting's map; "
                "use DistributedDataParallel with sync=True.",
                stacklevel=2,
            )
        return super()._replicate_for_data_parallel()

    def idle_parents(self) -> Tensor:
        """Return the indices of the parents that have won nothing since `win_counts` was last zero."""
        return (self.win_counts == 0).nonzero().flatten()

    def route(self, votes: Votes) -> Routed:
        updating = self.training and not self.frozen and self.iterations > 0
        parents = read_map(self.parents, self._updates, updating).to(votes.dtype)
        votes = self._prepare(votes)
        if updating:
            parents = self._update(votes, parents)
        return Routed(self._reduce(votes.total_similarity(parents), votes), parents)

    def assign(self, votes: Votes) -> Tensor:
        similarity = self._prepare(votes).similarity(self.parents.to(votes.dtype))
        return winner_mask(similarity, self.winners)

    def linear_map(self, votes: FactoredVotes) -> Tensor:
        if type(self).route is not SOMRouting.route:
            raise ValueError("an overridden method could compute anything")
        if self.vote_norm is not None:
            raise ValueError(f"vote_norm={self.vote_norm!r} makes the scores non-linear in the children")
        return self._reduce(votes.linear_map(self.parents.to(votes.dtype)), votes)

    def _finish(self, routed: Routed, dtype: torch.dtype) -> Routed:
        scores = routed.scores.to(dtype).contiguous()
        return MapRouted(scores, routed.capsules.to(dtype).expand(scores.shape[0], -1, -1))

    def _update(self, votes: Votes, start: Tensor) -> Tensor:
        """Move the map from ``start``, store it, and return it as a tensor of this call's own."""
        parents, wins = start, start.new_zeros(self.num_parents)
        for iteration in range(self.iterations):
            sums = [
                *votes.compete(parents, self.thetas, self.winners, self.use_similarity),
                votes.count().sum(),
            ]
            if self.sync:
                parents, sums = add_across_ranks(parents, sums)
                start = parents if iteration == 0 else start
            won, tallies, count = sums
            mass, ranks, firsts = tallies.unbind()
            wins = wins + ranks
            parents = self._move(parents, won, mass, wins, count)

        # One inf or NaN would ruin the map for good. `where` drops the update without asking the host.
        finite = parents.to(self.parents.dtype).isfinite().all()
        parents = torch.where(finite, parents, start)
        firsts = (firsts + count) / 2 if self.winners == "tanh" else firsts
        self.parents.copy_(parents)
        self.win_counts.add_(torch.where(finite, firsts, 0.0).round().long())
        self.skipped_updates.add_(~finite)
        self._updates.add_(1)
        return parents

    def extra_repr(self) -> str:
        flags = [f"{name}=True" for name in ("frozen", "sync") if getattr(self, name)]
        return ", ".join([super().extra_repr(), *self._describe(DEFAULTS), *flags])
