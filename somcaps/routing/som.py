"""SOM routing with one map for all samples."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.utils import parametrize

from somcaps._checks import check_choice
from somcaps._options import Option
from somcaps._state import MovingMap
from somcaps.functional.lattice import Topology
from somcaps.ops import dispatch
from somcaps.ops.norms import Norm
from somcaps.ops.recomputation import read_map
from somcaps.ops.resizing import normed
from somcaps.ops.rule import State, Update
from somcaps.ops.sync import add_across_ranks, several_ranks
from somcaps.ops.update import commit, divisor, log_sizes, move, settle, step_once, warn_of_overshoot
from somcaps.ops.winners import Contest, Metric, Winners
from somcaps.routed import MapRouted, Routed
from somcaps.routing.som_rule import Lattice, SOMRouter
from somcaps.votes import FactoredVotes, Votes
from somcaps.votes.competition import ranking

#: Where the thesis's layer differs from the default one.
THESIS: dict[str, Any] = {"parent_norm": None, "reduction": "mean", "capsules": "map"}
# What "auto" stands for. A norm would pull a Euclidean map off its data.
_USUAL = {"dot": {"parent_norm": "unit", "reduction": "sum", "capsules": "pose"}, "euclidean": THESIS}


def som_routing(
    votes: Votes, start: Tensor, state: State, contest: Contest, lattice: Lattice, update: Update, sync: bool
) -> Tensor:
    """Move the map from ``start`` by the thesis's rule, store it, and return a copy."""
    once = update.iterations == 1 and votes.parent_mask is None and not sync
    if once and dispatch.fuses(votes.backend, state.parents, start):
        counted = None if votes.mask is None and votes.weights is None else votes.count().detach().sum()
        sums = _compete(votes, start, contest, lattice)
        return step_once(state, start, sums, counted, votes.sizes(), contest.winners == "tanh", update)

    # Numbers that the host knows cost no launch.
    known = votes.mask is None and votes.weights is None and votes.parent_mask is None
    known = known and not (sync or torch.compiler.is_compiling() or 0 in votes.shape)
    voters: tuple[Any, Any] = (votes.shape[0] * votes.shape[1], None) if known else _voters(votes)
    count, present = voters
    sizes = log_sizes(votes.sizes()) if sync else []
    own = [count, present.expand(len(start)).to(count.dtype), *sizes] if sync else []
    parents = wins = peak = start
    for iteration in range(update.iterations):
        won, tallies = _compete(votes, parents, contest, lattice)
        if sync:
            parents, (won, tallies, count, offered, *sizes) = add_across_ranks(parents, [won, tallies, *own])
            start, present = parents if iteration == 0 else start, offered > 0
        mass, ranks, firsts = tallies.unbind()
        wins = ranks if iteration == 0 else wins + ranks
        moved = move(parents, won, mass, wins, count, present, update)
        parents, largest = settle(moved, parents, present, update), vector_norm(moved, torch.inf)
        peak = largest if iteration == 0 else torch.maximum(peak, largest)

    firsts = (firsts + count) / 2 if contest.winners == "tanh" else firsts
    typical = (lambda: sizes) if sync else (lambda: log_sizes(votes.sizes()))
    parents, skipped = commit(state, start, parents, peak, firsts, typical, update)
    if skipped:
        warn_of_overshoot(mass / count, update)
    return parents


def poses(votes: Votes, parents: Tensor, unit: bool) -> tuple[Tensor, Tensor]:
    """Return the summed scores, and the capsules that `SOMRouting` describes. The parents may be ``unit``."""
    sums, tiny = votes.sum(), torch.finfo(votes.dtype).tiny
    size = None if unit else vector_norm(parents, dim=-1, keepdim=True)
    nodes = parents if size is None else parents / size.clamp_min(tiny)
    along = (sums * nodes).sum(-1, keepdim=True)
    scores = (along if size is None else along * size).squeeze(-1)
    tilted = nodes + torch.addcmul(sums, along, nodes, value=-1)
    if not sums.is_cpu and votes.mask is None and votes.weights is None and dispatch.may_cut((sums,)):
        logits = torch.rsub(along, -math.log(9), alpha=-4 / math.sqrt(max(votes.shape[1], 1)))
        return scores, logits.sigmoid() * normed(tilted, "unit")  # in fewer launches than what follows
    lengths = torch.sigmoid(along * (4 * divisor(votes.count()).rsqrt()).unsqueeze(-1) - math.log(9))
    # With a largest entry of 1, no square overflows.
    tilted = tilted / tilted.detach().abs().amax(-1, keepdim=True).clamp_min(tiny)
    return scores, tilted * (lengths * tilted.square().sum(-1, True).clamp_min(0.5).rsqrt())


def _voters(votes: Votes) -> tuple[Tensor, Tensor]:
    """Return how many votes have a parent to go to, and which parents are offered any, ``(J or 1,)``."""
    count, mask = votes.count().detach(), votes.parent_mask
    if mask is None:
        return count.sum(), count.sum(0) > 0
    return (count * mask.any(1, keepdim=True)).sum(), (mask & (count > 0)).any(0)


def _compete(votes: Votes, parents: Tensor, contest: Contest, lattice: Lattice) -> tuple[Tensor, Tensor]:
    """Return `Votes.compete`, with the won sums and their masses spread over the lattice."""
    if lattice.shape is None:
        return votes.compete(parents, *contest)
    if votes.parent_mask is None:
        won, tallies = votes.compete(parents, *contest)
        won, mass = lattice.spread(won, tallies[0], None)
        return won, torch.stack([mass, tallies[1], tallies[2]])
    votes = votes.detach()  # each sample has its own neighbours
    pull, masks = ranking(votes, parents, contest)
    won, mass = lattice.spread(votes.weighted_sum(pull), votes.mass(pull), votes.parent_mask)
    wins = torch.stack([votes.mass(mask).sum(0) for mask in masks])
    return won.sum(0), torch.stack([mass.sum(0), wins.sum(0), wins[0]])


class SOMRouting(SOMRouter, MovingMap):
    """Parents compete for votes like the nodes of a self-organising map (after A. Barmperis).

    In training, each forward pass moves the parents C toward the votes V that they win, without gradient.
    In eval mode the map stays put. With s the sum of a sample's N votes at a parent::

        score = s . C
        capsule = sigmoid(4 * score / sqrt(N) - log 9) * unit(C + s - score * C)

    So the longest capsule has the best score, and the votes tilt its node into the sample's pose. With
    another ``parent_norm`` or ``reduction``, a pose still takes C at unit length and the summed score.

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
        parent_norm: Normalise the parents after each step, likewise. "auto" is "unit", or None by distance.
        reduction: A score is the "sum" of the similarities, or their "mean". "auto" is "mean" by distance.
        capsules: "pose", or "map" for the parents themselves, which is faster where only the scores are
            used. "auto" is "pose", or "map" by distance.
        metric: "euclidean" takes ``-|V - C|² / 2`` for the similarity, in the competition and the scores.
        lattice: ``(rows, columns)`` lays the parents out on a grid, in row-major order. What a parent wins
            then also moves each other one, by ``exp(-d² / 2 radius²)`` at a distance d on the grid.
        topology: "hexagonal" moves the lattice's odd rows half a step right, so a node has six neighbours.
        radius: The width of that neighbourhood, in steps of the lattice. At 0 only the winner moves.
        wrap: Join the lattice's opposite edges, into a torus or a ring.
        frozen: Keep the map still in training mode too.
        sync: Add the update up over all processes of the default group, as SyncBatchNorm does.
        total_weight: Count every set as this many votes; see `Router`.

    Each option from ``lr`` on is also an attribute, which may be set between steps.

    Attributes:
        parents: The map, ``(J, D)``.
        win_counts: Votes won by each parent in training, ``(J,)``; soft wins are rounded at each step.
        skipped_updates: Updates dropped because they were not finite, or took the map to over 1,000
            times the size of a typical vote.
        columns: For a map of a table, the names of its columns, or an empty list if it had none. Else None.

    Examples:
        >>> scores, capsules = SOMRouting(10, 16)(torch.randn(4, 32, 10, 16))
        >>> scores.shape, capsules.shape
        (torch.Size([4, 10]), torch.Size([4, 10, 16]))
    """

    capsules: str = "map"
    automatic: tuple[str, ...] = ()
    win_counts: Tensor
    _buffers: dict[str, Any]
    columns: list[str] | None = None

    takes_weights = takes_parent_mask = True
    stack_gain = 1.0

    _stored = (*SOMRouter._stored, *THESIS)
    _options: ClassVar = {"capsules": Option(check_choice, ("pose", "map"))}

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
        parent_norm: Norm | Literal["auto"] | None = "auto",
        reduction: Literal["auto", "mean", "sum"] = "auto",
        capsules: Literal["auto", "pose", "map"] = "auto",
        metric: Metric = "dot",
        lattice: tuple[int, int] | None = None,
        topology: Topology = "rectangular",
        radius: float = 1.0,
        wrap: bool = False,
        frozen: bool = False,
        sync: bool = True,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        self._configure(lr=lr, iterations=iterations, thetas=thetas, winners=winners, radical=radical)
        self._configure(use_similarity=use_similarity, use_win_ratio=use_win_ratio, vote_norm=vote_norm)
        self._configure(metric=metric, lattice=lattice, topology=topology, radius=radius, wrap=wrap)
        self._configure(parent_norm=parent_norm, reduction=reduction, capsules=capsules)
        self._configure(frozen=frozen, sync=sync)
        if self.parent_norm is None and (winners == "tanh" or (radical and use_similarity)):
            fate = "winners='tanh' makes the parents overflow"
            if winners != "tanh":
                fate = "radical with use_similarity shrinks the parents to zero"
            warnings.warn(f"Without a parent_norm, {fate} in training; set parent_norm='unit'.", stacklevel=2)
        self._build(device, dtype)

    @classmethod
    def thesis(cls, num_parents: int, dim: int, **options: Any) -> "SOMRouting":
        """Return the thesis's own layer: no ``parent_norm``, mean scores, and the map as capsules."""
        return cls(num_parents, dim, **THESIS | options)

    def __setattr__(self, name: str, value: Any) -> None:
        metric, auto = self.metric, name in THESIS and isinstance(value, str) and value == "auto"
        super().__setattr__(name, _USUAL[metric][name] if auto else value)
        if name in THESIS:
            self.automatic = (*[other for other in self.automatic if other != name], *[name] * auto)
        elif self.metric != metric:
            self._configure(**dict.fromkeys(self.automatic, "auto"))

    def _admit(self, name: str, value: Any) -> None:
        super()._admit(name, value)
        chosen = None if "capsules" in self.automatic else self.capsules
        options = {"capsules": chosen, "metric": self.metric, name: value}
        if options["capsules"] == "pose" and options["metric"] != "dot":
            raise ValueError("capsules='pose' needs metric='dot', got metric='euclidean'")

    def _take_settings(self, stored: dict[str, Any]) -> None:
        super()._take_settings(stored)
        vars(self).update({name: stored[name] for name in self.automatic if name in stored})

    def _counters(self) -> dict[str, tuple[int, ...]]:
        return {"win_counts": (self.num_parents,)} | super()._counters()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.columns is not None:
            getattr(destination, "_metadata", {}).get(prefix[:-1], {})["columns"] = self.columns

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **named: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **named)
        self.columns = local_metadata.get("columns", self.columns)

    @property
    def moves(self) -> bool:
        return self.training and not self.frozen and self.iterations > 0

    def idle_parents(self) -> Tensor:
        """Return the indices of the parents that have won nothing since `win_counts` was last zero."""
        return (self.win_counts == 0).nonzero().flatten()

    def route(self, votes: Votes) -> Routed:
        updating = self.moves
        if updating and "parents" not in self._buffers and parametrize.is_parametrized(self, "parents"):
            raise RuntimeError(
                "SOMRouting cannot move parents that are parametrized, since an update would be lost. Use "
                "parent_norm to constrain the map, or set frozen=True."
            )
        nodes, updates = self.parents, self._buffers["_updates"]
        parents = read_map(nodes, updates, updating, copy=not updating)  # an update makes a new tensor
        parents, votes = parents.to(votes.dtype), self._prepare(votes)
        if updating:
            state = State(nodes, self._buffers["win_counts"], self._buffers["skipped_updates"], updates)
            contest, update, sync = self._contest(), self._update(), self.sync and several_ranks()
            whole = type(votes) is FactoredVotes and self.lattice is None and not sync
            moved = votes.step_map(state, contest, update) if whole else None  # type: ignore[attr-defined]
            if moved is None:
                moved = som_routing(votes, parents, state, contest, self._lattice(), update, sync)
            parents = moved
        if self.capsules == "map":
            return MapRouted(self._reduce(votes.total_similarity(parents, self.metric), votes), parents)
        unit = updating and self.parent_norm == "unit" and votes.parent_mask is None
        scores, capsules = poses(votes, parents, unit)
        return Routed(self._reduce(scores, votes), capsules)

    def assign(self, votes: Votes) -> Tensor:
        contest = Contest((1.0,), self.winners, False, self.metric)
        return ranking(self._prepare(votes), self.parents.to(votes.dtype), contest)[0]
