"""What every routing rule shares."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from somcaps._checks import check_flag, check_floats, check_int, check_mask, check_number, check_shape
from somcaps._options import Configured, Option, optional
from somcaps._precision import autocasting, no_autocast
from somcaps.routed import MapRouted, Routed
from somcaps.routing.weighting import spare_weightless, weigh
from somcaps.votes import StoredVotes, Votes
from somcaps.votes.base import counted, zero_absent


class Router(Configured):
    """The base class of routing rules.

    A rule implements :meth:`route`, and :meth:`assign` if it can say where each vote went. Input checks,
    masks, mixed precision and the vote-free path of `CapsuleLayer` come from here.

    Args:
        num_parents: The number of parent capsules, J.
        dim: Their size, D.
        total_weight: Scale each sample's weights to add up to this, so that every set counts as this many
            votes and the scores do not grow with its size.
        device: Unused by a rule without state; accepted so that all routers are built alike.
        dtype: Likewise.

    Shape:
        - votes: ``(B, N, J, D)``, or ``(B, N, 1, D)`` if every parent sees every vote; or a `Votes`.
        - mask: ``(B, N)``, True where a vote is present. A `Votes` has its own.
        - weights: ``(B, N)``, at least 0: how often each vote counts. They pass gradients.
        - parent_mask: ``(B, J)``, False where a parent takes no votes. Its score and capsule are then 0.
        - output: `Routed` scores ``(B, J)`` and capsules ``(B, J, D)``, in the type of the votes, or in
          float32 under autocast.
    """

    #: Whether the rule can tell its parents apart when they all see the same votes.
    takes_shared_votes: bool = False
    #: Whether it supports `Votes.weights`. A subclass with its own `route` or `assign` must say so again.
    takes_weights: ClassVar[bool] = False
    #: Whether it supports `Votes.parent_mask`; likewise.
    takes_parent_mask: ClassVar[bool] = False

    num_parents: int
    dim: int
    total_weight: float | None = None
    #: Called with the votes of each pass, before `route`. Unlike a forward hook, it keeps the vote-free path.
    votes_hook: Callable[[Votes], None] | None = None

    _options: ClassVar = {
        "num_parents": Option(check_int, fixed=True),
        "dim": Option(check_int, fixed=True),
        "total_weight": Option(optional, partial(check_number, strict=True), 0),
    }

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for flag in ("takes_weights", "takes_parent_mask"):
            nearest = next(vars(base) for base in cls.__mro__ if {flag, "route", "assign"} & set(vars(base)))
            setattr(cls, flag, nearest.get(flag, False))

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._configure(num_parents=num_parents, dim=dim, total_weight=total_weight)

    @property
    def stack_gain(self) -> float:
        """The vote layer's ``gain`` at which capsules keep their length through a stack of this router."""
        # Couplings start near 1 / J, and squash squares a short length unless it is first at least doubled.
        return 3.0 * self.num_parents

    def route(self, votes: Votes) -> Routed:
        """Apply the rule to checked votes."""
        raise NotImplementedError(f"{type(self).__name__} must implement route(votes)")

    def assign(self, votes: Votes) -> Tensor:
        """Return each vote's weight for each parent, ``(B, N, J)``, changing no state."""
        raise NotImplementedError(f"{type(self).__name__} must implement assign(votes) to report assignments")

    def assignments(
        self,
        votes: Tensor | Votes,
        mask: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        parent_mask: Tensor | None = None,
        grad: bool = False,
    ) -> Tensor:
        """Return each vote's final weight for each parent, times how often it counts, ``(B, N, J)``.

        This routes again and changes no state. With ``grad``, soft assignments pass gradients.
        """
        votes = self._weighed(votes, mask, weights, parent_mask)
        grad = check_flag("grad", grad) and torch.is_grad_enabled()
        with torch.set_grad_enabled(grad), no_autocast(votes.device):
            return counted(votes, self.assign(votes)).contiguous()

    def forward(
        self,
        votes: Tensor | Votes,
        mask: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        parent_mask: Tensor | None = None,
    ) -> Routed:
        votes = self._weighed(votes, mask, weights, parent_mask)
        mixed = autocasting(votes.device)
        if mixed or self.votes_hook is not None:
            with no_autocast(votes.device):
                if self.votes_hook is not None:
                    self.votes_hook(votes)
                routed = self.route(votes)
        else:
            routed = self.route(votes)
        name, batch = f"{type(self).__name__}.route", votes.shape[0]
        if not isinstance(routed, Routed):
            raise TypeError(f"{name} must return Routed(scores, capsules), got {type(routed).__name__}")
        check_floats(f"the scores of {name}", routed.scores, (batch, self.num_parents))
        dtype, kind = votes.dtype if mixed else votes.source_dtype, type(routed)
        scores, capsules = routed.scores.to(dtype).contiguous(), routed.capsules.to(dtype)
        capsules = capsules.expand(batch, -1, -1) if kind is MapRouted else capsules.contiguous()
        if votes.parent_mask is None:
            return kind(scores, capsules)
        return kind(zero_absent(scores, votes.parent_mask), zero_absent(capsules, votes.parent_mask))

    def _weighed(
        self, votes: Tensor | Votes, mask: Tensor | None, weights: Tensor | None, parent_mask: Tensor | None
    ) -> Votes:
        """Return a call's arguments, checked, as one `Votes`."""
        if not isinstance(votes, Votes):
            check_floats(
                "votes", votes, ("batch", "votes", "parents or 1", "dim"), "; squeeze any other axis"
            )
            if weights is not None:
                votes = spare_weightless(votes, check_shape("weights", weights, votes.shape[:2]))
            if mask is not None:
                check_mask(mask, votes.shape[:2])
            votes = StoredVotes(zero_absent(votes, mask), mask)
        elif mask is not None:
            raise ValueError("mask must be None beside a Votes, which has its own, got a mask")
        self.check_fit(votes.shape[2], votes.shape[3])
        if weights is not None or parent_mask is not None or self.total_weight is not None:
            votes = weigh(votes, weights, parent_mask, self.num_parents, self.total_weight)
        weighed = votes.weights is not None and not self.takes_weights
        if weighed or (votes.parent_mask is not None and not self.takes_parent_mask):
            given = "weights or a total_weight" if weighed else "a parent_mask"
            raise TypeError(
                f"{type(self).__name__} got {given}, which its rule may not support. If it does, set "
                f"takes_{'weights' if weighed else 'parent_mask'} = True in its class"
            )
        return votes

    def check_fit(self, columns: int, dim: int) -> None:
        """Refuse votes ``(B, N, columns, dim)`` that this router cannot route."""
        if dim != self.dim or columns not in (1, self.num_parents):
            raise ValueError(
                f"votes must have shape (batch, votes, {self.num_parents} or 1, {self.dim}) for this "
                f"{type(self).__name__}, got (batch, votes, {columns}, {dim}); transpose them if the parents "
                "come second, or give the vote layer and the router the same num_parents and dim"
            )
        if columns != self.num_parents and not self.takes_shared_votes:
            raise ValueError(
                f"{type(self).__name__} cannot tell its {self.num_parents} parents apart on shared votes "
                f"(batch, votes, 1, {dim}); use ReducedVotes, or SOMRouting or PerSampleSOMRouting, or "
                "DynamicRouting with logits"
            )
