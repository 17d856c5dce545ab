"""The options and the map that shared and per-sample SOM routing have in common."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from somcaps._checks import check_choice, check_dtype, check_flag, check_int, check_number
from somcaps._options import Option, optional
from somcaps._precision import widen
from somcaps._state import MapModule
from somcaps.functional.lattice import TOPOLOGIES, Topology, check_wrap, spread
from somcaps.ops.norms import NORMS, Norm
from somcaps.ops.rule import Update
from somcaps.ops.update import divisor
from somcaps.ops.winners import METRICS, WINNERS, Contest, Metric, Winners
from somcaps.routing.base import Router
from somcaps.votes.base import Votes, zero_absent


class Lattice(NamedTuple):
    """Where a map's nodes lie, if they lie anywhere, and how far a win reaches."""

    shape: tuple[int, int] | None
    topology: Topology
    radius: float
    wrap: bool

    def spread(self, won: Tensor, mass: Tensor | None, present: Tensor | None) -> tuple[Tensor, Any]:
        """Pass the won sums ``(..., J, D)`` and their masses on to the neighbours that are ``present``."""
        if self.shape is None:
            return won, mass
        both = won if mass is None else torch.cat([won, mass.unsqueeze(-1)], -1)
        both = zero_absent(spread(both, self.shape, self.topology, self.radius, self.wrap), present)
        return (both, None) if mass is None else (both[..., :-1], both[..., -1])


def _check_thetas(name: str, value: Any) -> tuple[float, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a sequence of numbers such as (1.0, 0.2), got {value!r}")
    return tuple(check_number(f"each of {name}", theta) for theta in value)


def check_lattice(name: str, value: Any) -> tuple[int, int]:
    """Return ``value`` as (rows, columns)."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (rows, columns) such as (4, 5), got {value!r}")
    return check_int(f"the rows of {name}", value[0]), check_int(f"the columns of {name}", value[1])


class SOMRouter(Router, MapModule):
    """A router with the options that `SOMRouting` describes, and a map: a buffer, never below float32."""

    takes_shared_votes = True
    _wide = ("parents",)
    parents: Tensor
    lr: float = 1.0
    iterations: int = 1
    thetas: tuple[float, ...] = (1.0,)
    winners: Winners = "hard"
    radical: bool = False
    use_similarity: bool = False
    use_win_ratio: bool = False
    vote_norm: Norm | None = None
    parent_norm: Norm | None = None
    reduction: str = "mean"
    metric: Metric = "dot"
    lattice: tuple[int, int] | None = None
    topology: Topology = "rectangular"
    radius: float = 1.0
    wrap: bool = False

    _options: ClassVar = {
        "lr": Option(check_number, 0),
        "iterations": Option(check_int, 0),
        "thetas": Option(_check_thetas),
        "winners": Option(check_choice, WINNERS),
        "radical": Option(check_flag),
        "use_similarity": Option(check_flag),
        "use_win_ratio": Option(check_flag),
        "vote_norm": Option(check_choice, (None, *NORMS)),
        "parent_norm": Option(check_choice, (None, *NORMS)),
        "reduction": Option(check_choice, ("mean", "sum")),
        "metric": Option(check_choice, METRICS),
        "lattice": Option(optional, check_lattice),
        "topology": Option(check_choice, TOPOLOGIES),
        "radius": Option(check_number, 0),
        "wrap": Option(check_flag),
    }

    def _build(self, device: torch.device | str | None, dtype: torch.dtype | None) -> None:
        parents = torch.empty(self.num_parents, self.dim, device=device, dtype=check_dtype(dtype))
        self.register_buffer("parents", widen(parents))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.parents, -1.0, 1.0)
        self._begin()

    def _admit(self, name: str, value: Any) -> None:
        super()._admit(name, value)
        if name == "thetas" and not 1 <= len(value) <= self.num_parents:
            raise ValueError(
                f"thetas must hold 1 to num_parents={self.num_parents} weights, got {len(value)}"
            )
        self._check_together({key: getattr(self, key) for key in DEFAULTS} | {name: value})
        if name == "thetas":
            self._note_thetas(value)

    def _note_thetas(self, thetas: tuple[float, ...]) -> None:
        # A compiler takes a tuple for a constant, and follows the entries of a list through a schedule.
        self._thetas, self._unit_theta = list(thetas), thetas == (1.0,)

    def _check_together(self, options: dict[str, Any]) -> None:
        """Refuse options of which one would spoil another, or go unused."""
        lattice = options["lattice"]
        if lattice is not None and lattice[0] * lattice[1] != self.num_parents:
            raise ValueError(
                f"lattice must have num_parents={self.num_parents} nodes, got {lattice[0]} x {lattice[1]}"
            )
        for name in ("topology", "radius", "wrap"):
            if lattice is None and options[name] != DEFAULTS[name]:
                raise ValueError(
                    f"{name}={options[name]!r} has no meaning without a lattice; give lattice=(rows, columns)"
                )
        check_wrap(lattice, options["topology"], options["wrap"])
        if options["metric"] == "euclidean" and options["use_similarity"]:
            raise ValueError(
                "use_similarity=True needs metric='dot': under 'euclidean' no similarity is positive, so "
                "each vote would push its winner away"
            )

    def _prepare(self, votes: Votes) -> Votes:
        """Return the votes that the parents compete for."""
        return votes if self.vote_norm is None else votes.normalized(self.vote_norm)

    def _contest(self) -> Contest:
        return Contest(self._thetas, self.winners, self.use_similarity, self.metric)

    def _lattice(self) -> Lattice:
        return Lattice(self.lattice, self.topology, self.radius, self.wrap)

    def _update(self) -> Update:
        return Update(
            self.lr, self.iterations, self.radical, self.use_similarity, self.use_win_ratio, self.parent_norm
        )

    def _reduce(self, total: Tensor, votes: Votes) -> Tensor:
        """Turn sums over each sample's votes, ``(B, J)``, into scores."""
        if self.reduction == "sum":
            return total
        whole = votes.mask is None and votes.weights is None
        return total / (max(votes.shape[1], 1) if whole else divisor(votes.count()))


#: The options of both routers, as the thesis sets them.
DEFAULTS: dict[str, Any] = {name: getattr(SOMRouter, name) for name in vars(SOMRouter)["_options"]}
