"""SOM routing with a map for each sample."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from somcaps._checks import check_choice, check_flag, check_int, check_number
from somcaps._options import Option
from somcaps.functional import length, normalize
from somcaps.functional.lattice import Topology
from somcaps.ops.norms import Norm
from somcaps.ops.resizing import normed
from somcaps.ops.rule import Update
from somcaps.ops.update import divisor, move, settle
from somcaps.ops.winners import Contest, Metric, Winners, scaled
from somcaps.routed import Routed
from somcaps.routing.som_rule import DEFAULTS, Lattice, SOMRouter
from somcaps.votes import SoftRule, Votes
from somcaps.votes.competition import ranking

_DEFAULTS: dict[str, dict[str, Any]] = {
    "batch": {"iterations": 2, "winners": "softmax", "reduction": "sum"},
    "literal": DEFAULTS,
}
_SHARPNESS = 2.0
# The options that each rule would ignore, and the one value that they may have under it.
_UNUSED: dict[str, dict[str, Any]] = {
    "batch": {"radical": False, "use_win_ratio": False, "parent_norm": None},
    "literal": {"sharpness": _SHARPNESS, "capsule_norm": None},
}


def batch_rule(votes: Votes, start: Tensor, rule: SoftRule, contest: Contest, lattice: Lattice) -> Tensor:
    """Move each sample's copy of the map C, ``start``, and return the parents c of the last iteration."""
    c = start = normed(start, rule.norm)
    for _ in range(rule.steps - 1):
        won, mass = lattice.spread(*_win(votes, c, rule, contest), votes.parent_mask)
        moved = start + scaled(won, rule.rate)
        c = normalize(moved, "unit") if mass is None else moved / (1 + rule.rate * mass.unsqueeze(-1))
    return c


def _win(votes: Votes, parents: Tensor, rule: SoftRule, contest: Contest) -> tuple[Tensor, Tensor | None]:
    """Return the sum of the votes that each parent wins and, by distance, the sum of their weights."""
    if contest.winners == "hard" or contest.use_similarity:
        pull, _ = ranking(votes, parents, contest, rule.sharpness)
        return votes.weighted_sum(pull), None if rule.metric == "dot" else votes.mass(pull)
    won, mass = votes.step(rule, parents)
    won = won if contest.winners == "softmax" else 2 * won - votes.sum()
    # Soft winners have no ranks, so the thetas add up. torch 2.7 would fix a sum of floats.
    theta = sum(contest.thetas, won.new_zeros(()) if torch.compiler.is_compiling() else 0.0)
    return scaled(won, theta), None if mass is None else scaled(mass, theta)


def literal_rule(
    votes: Votes, parents: Tensor, iterations: int, contest: Contest, lattice: Lattice, update: Update
) -> Tensor:
    """Return each sample's parents after this many iterations of the thesis's rule on its own votes."""
    count = votes.count()
    wins = count.new_zeros(())
    for _ in range(iterations):
        pull, masks = ranking(votes, parents, contest)
        wins = sum([votes.mass(mask) for mask in masks], wins)
        won, mass = lattice.spread(votes.weighted_sum(pull), votes.mass(pull), votes.parent_mask)
        moved = move(parents, won, mass, wins, count, votes.parent_mask, update)
        parents = settle(moved, parents, count > 0, update)
    return parents


class PerSampleSOMRouting(SOMRouter):
    """SOM routing in which every sample moves its own copy of the map, in training and in eval alike.

    The capsules depend on the input and pass gradients, so they can feed a decoder or another capsule
    layer. No sample affects another, and the shared map C, ``parents``, moves only if it is learnt.

    ``rule="batch"`` is ours: the batch form of the SOM rule, and a near relative of k-means and of dynamic
    routing. From ``c = unit(C)``, each iteration sets::

        A = softmax over parents of sharpness * (V . c)
        won[j] = sum over n of A[n, j] * V[n, j]
        c[j] = unit(unit(C[j]) + lr * won[j])

    The capsules are ``won`` and the scores are their lengths. With ``metric="euclidean"``, c starts at C,
    the logits are ``-sharpness * |V - c|² / 2``, and ``c = (C + lr * won) / (1 + lr * sum over n of A)``.
    On a ``lattice``, c also moves by what its neighbours have won; the capsules stay each node's own.

    ``rule="literal"`` runs `SOMRouting`'s training pass on each sample alone, with `SOMRouting`'s defaults.
    The capsules are the moved parents, and gradients flow through the votes in the update too.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        rule: "batch" or "literal".
        sharpness: The inverse temperature of the batch rule's competition; 2 by default.
        capsule_norm: "squash" or "tanh" brings the batch rule's capsules, and so its scores, below length 1.
            Left alone they have no bound, and drift through a stack that has no `CapsuleNorm`.
        learn_start: Make C a parameter, in place of a buffer, as slot attention's starting slots can be.
        iterations: 2 by default, or 1 for the literal rule.
        winners: "softmax" by default, or "hard" for the literal rule.
        reduction: How a sample's votes add up in its outputs: "sum" by default, or "mean" for the
            literal rule.

    The other options are `SOMRouting`'s. ``radical``, ``use_win_ratio`` and ``parent_norm`` belong to the
    literal rule alone.

    Examples:
        >>> votes = torch.randn(4, 32, 10, 16)
        >>> capsules = PerSampleSOMRouting(10, 16)(votes).capsules
        >>> capsules.shape, torch.equal(capsules[0], capsules[1])
        (torch.Size([4, 10, 16]), False)
    """

    rule: str
    sharpness: float
    capsule_norm: Norm | None
    learn_start: bool = False
    takes_weights = takes_parent_mask = True

    _options: ClassVar = {
        "rule": Option(check_choice, _DEFAULTS, fixed=True),
        "sharpness": Option(check_number, 0, strict=True),
        "capsule_norm": Option(check_choice, (None, "squash", "tanh")),
        "learn_start": Option(check_flag, fixed=True),
    }

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        rule: Literal["batch", "literal"] = "batch",
        sharpness: float = _SHARPNESS,
        capsule_norm: Literal["squash", "tanh"] | None = None,
        learn_start: bool = False,
        lr: float = 1.0,
        iterations: int | None = None,
        thetas: Sequence[float] = (1.0,),
        winners: Winners | None = None,
        radical: bool = False,
        use_similarity: bool = False,
        use_win_ratio: bool = False,
        vote_norm: Norm | None = None,
        parent_norm: Norm | None = None,
        reduction: Literal["mean", "sum"] | None = None,
        metric: Metric = "dot",
        lattice: tuple[int, int] | None = None,
        topology: Topology = "rectangular",
        radius: float = 1.0,
        wrap: bool = False,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        self._configure(rule=rule, sharpness=sharpness, capsule_norm=capsule_norm, learn_start=learn_start)
        for name, value in {"iterations": iterations, "winners": winners, "reduction": reduction}.items():
            setattr(self, name, _DEFAULTS[rule][name] if value is None else value)
        self._configure(lr=lr, thetas=thetas, radical=radical, use_similarity=use_similarity)
        self._configure(use_win_ratio=use_win_ratio, vote_norm=vote_norm, parent_norm=parent_norm)
        self._configure(metric=metric, lattice=lattice, topology=topology, radius=radius, wrap=wrap)
        self._build(device, dtype)
        if learn_start:
            self.parents = nn.Parameter(self.parents.to(dtype or torch.get_default_dtype()))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw a new map. For the Euclidean batch rule all nodes have length 1, so that none is favoured."""
        super().reset_parameters()
        if self.rule == "batch" and self.metric == "euclidean":
            self.parents.copy_(normalize(self.parents, "unit"))

    def _admit(self, name: str, value: Any) -> None:
        super()._admit(name, value)
        rule = self.__dict__.get("rule")
        if name == "iterations" and rule == "batch":
            check_int(name, value)
        if rule is not None and value != _UNUSED[rule].get(name, value):
            raise ValueError(
                f"{name}={value!r} has no meaning under rule={rule!r}; leave it out, or choose the other rule"
            )

    def _check_together(self, options: dict[str, Any]) -> None:
        super()._check_together(options)
        if self.__dict__.get("rule") != "batch":
            return
        if options["lattice"] is not None and options["iterations"] == 1:
            raise ValueError(
                "a lattice needs iterations of at least 2 under rule='batch', got 1: it steers the map's "
                "moves, and the map moves only between two iterations"
            )
        if options["metric"] == "euclidean" and (options["winners"] == "tanh" or min(options["thetas"]) < 0):
            raise ValueError(
                "metric='euclidean' under rule='batch' moves a node to a weighted mean, so it takes neither "
                f"winners='tanh' nor negative thetas, got {options['winners']!r} and {options['thetas']}"
            )

    @property
    def stack_gain(self) -> float:
        if self.rule == "literal":
            return 1.0
        # Unbounded, a layer multiplies a length n by about (gain + sharpness * n * gain² / D) / J. That is
        # 1 at one length only, here 0.7: shorter capsules fade slowly, and longer ones grow.
        bend = 0.7 * self.sharpness / self.dim
        balance = 2 * self.num_parents / (1 + math.sqrt(1 + 4 * bend * self.num_parents))
        return balance if self.capsule_norm is None else 2 * balance

    def route(self, votes: Votes) -> Routed:
        votes, contest = self._prepare(votes), self._contest()
        start = self._start(votes)
        if self.rule == "literal":
            parents = literal_rule(votes, start, self.iterations, contest, self._lattice(), self._update())
            scores = self._reduce(votes.total_similarity(parents, self.metric), votes)
            return Routed(scores, parents.expand(votes.shape[0], -1, -1).clone())
        softmax = self.winners == "softmax" and self._unit_theta and not self.use_similarity
        whole, summed = softmax and self.lattice is None and self.metric == "dot", self.reduction == "sum"
        rule = self._soft_rule(self.capsule_norm if summed else None)
        routed = votes.fused(rule, start) if whole else None
        if routed is None:
            won, _ = _win(votes, batch_rule(votes, start, rule, contest, self._lattice()), rule, contest)
        elif summed:
            return routed
        else:
            won = routed.capsules
        won = won if summed else won / divisor(votes.count()).unsqueeze(-1)
        capsules = normed(won, self.capsule_norm)
        return Routed(length(capsules), capsules)

    def assign(self, votes: Votes) -> Tensor:
        votes, contest, lattice = self._prepare(votes), self._contest(), self._lattice()
        start = self._start(votes)
        if self.rule == "batch":
            parents = batch_rule(votes, start, self._soft_rule(), contest, lattice)
            return ranking(votes, parents, contest, self.sharpness)[0]
        parents = literal_rule(votes, start, self.iterations - 1, contest, lattice, self._update())
        return ranking(votes, parents, contest)[0]

    def _soft_rule(self, capsule_norm: Norm | None = None) -> SoftRule:
        norm: Norm | None = "unit" if self.metric == "dot" else None
        return SoftRule(
            self.iterations, norm, self.lr, self.sharpness, metric=self.metric, capsule_norm=capsule_norm
        )

    def _start(self, votes: Votes) -> Tensor:
        """Return the map from which each sample starts, ``(J, D)`` or ``(B, J, D)``."""
        return self.parents.to(votes.dtype, copy=True)  # DDP writes to the buffer
