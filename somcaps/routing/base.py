"""What every routing rule shares."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from somcaps._checks import check_floats, check_int, check_mask
from somcaps._options import Configured, Option
from somcaps._precision import autocasting, no_autocast
from somcaps.routed import Routed
from somcaps.votes import FactoredVotes, StoredVotes, Votes
from somcaps.votes.base import zero_absent

T = TypeVar("T")


def _check_option(check: Callable[..., T], name: str, limits: tuple, keywords: dict, value: Any) -> T:
    """Routers that were pickled in format 1 name this function."""
    return check(name, value, *limits, **keywords)


class Router(Configured):
    """The base class of routing rules.

    A rule implements :meth:`route`, and :meth:`assign` if it can say where each vote went. Input checks,
    masks, mixed precision and the vote-free path of `CapsuleLayer` come from here.

    Args:
        num_parents: The number of parent capsules, J.
        dim: Their size, D.
        device: Unused by a rule without state; accepted so that all routers are built alike.
        dtype: Likewise.

    Shape:
        - votes: ``(B, N, J, D)``, or ``(B, N, 1, D)`` if every parent sees every vote; or a `Votes`.
        - mask: ``(B, N)``, True where a vote is present. A `Votes` has its own.
        - output: `Routed` scores ``(B, J)`` and capsules ``(B, J, D)``, in the type of the votes, or in
          float32 under autocast.
    """

    #: Whether the rule can tell its parents apart when they all see the same votes.
    takes_shared_votes: ClassVar[bool] = False
    #: Whether its capsules depend on the sample, so that further layers can be built on them.
    per_sample: ClassVar[bool] = True

    _options: ClassVar = {"num_parents": Option(check_int), "dim": Option(check_int)}

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_parents = num_parents
        self.dim = dim

    def _checked(self, check: Callable[..., T], name: str, value: Any, *limits: Any, **keywords: Any) -> T:
        """Add an `Option` to this one router, as subclasses written for version 0.1 do, and check ``value``."""
        self._known = {**self._known, name: Option(check, *limits, **keywords)}
        return check(name, value, *limits, **keywords)

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("_checks", {})  # format 1 kept the checks with each router
        super().__setstate__(state)
        for check, name, limits, keywords in (each.args for each in stored.values()):
            if name not in self._known:
                self._checked(check, name, getattr(self, name), *limits, **keywords)

    def reset_parameters(self) -> None:
        """Draw the rule's state afresh, if it has any."""

    def route(self, votes: Votes) -> Routed:
        """Apply the rule to checked votes."""
        raise NotImplementedError(f"{type(self).__name__} must implement route(votes)")

    def assign(self, votes: Votes) -> Tensor:
        """Return each vote's weight for each parent, ``(B, N, J)``, changing no state."""
        raise NotImplementedError(f"{type(self).__name__} must implement assign(votes) to report assignments")

    def linear_map(self, votes: FactoredVotes) -> Tensor:
        """Return the ``(J, I * Di)`` matrix that takes flattened children to the scores in eval mode.

        Raises:
            ValueError: If the scores are not linear in the children. The message says why.
        """
        raise ValueError(
            f"only SOMRouting's scores are linear in the votes, and this is {type(self).__name__}"
        )

    def assignments(self, votes: Tensor | Votes, mask: Tensor | None = None) -> Tensor:
        """Return each vote's final weight for each parent, ``(B, N, J)``, and zero for an absent vote.

        This routes again, changes no state and keeps no graph, so `forward` pays nothing for it.
        """
        votes = self._read(votes, mask)
        with torch.no_grad(), no_autocast(votes.device):
            return votes.drop_absent(self.assign(votes)).contiguous()

    def forward(self, votes: Tensor | Votes, mask: Tensor | None = None) -> Routed:
        votes = self._read(votes, mask)
        dtype = votes.dtype if autocasting(votes.device) else votes.source_dtype
        with no_autocast(votes.device):
            routed = self.route(votes)
        name, batch = f"{type(self).__name__}.route", votes.shape[0]
        if not isinstance(routed, Routed):
            raise TypeError(f"{name} must return Routed(scores, capsules), got {type(routed).__name__}")
        check_floats(f"the scores of {name}", routed.scores, (batch, self.num_parents))
        return self._finish(routed, dtype)

    def _finish(self, routed: Routed, dtype: torch.dtype) -> Routed:
        """Give the outputs their type, and a layout on which ``.view`` works."""
        return Routed(routed.scores.to(dtype).contiguous(), routed.capsules.to(dtype).contiguous())

    def _read(self, votes: Tensor | Votes, mask: Tensor | None) -> Votes:
        if isinstance(votes, Votes):
            if mask is not None:
                raise ValueError("mask must be None beside a Votes, which has its own, got a mask")
            self.check_fit(votes.shape[2], votes.shape[3])
            return votes
        check_floats("votes", votes, ("batch", "votes", "parents or 1", "dim"))
        self.check_fit(votes.shape[2], votes.shape[3])
        if mask is not None:
            check_mask(mask, votes.shape[:2])
        return StoredVotes(zero_absent(votes, mask), mask)

    def check_fit(self, columns: int, dim: int) -> None:
        """Refuse votes ``(B, N, columns, dim)`` that this router cannot route."""
        if dim != self.dim or columns not in (1, self.num_parents):
            raise ValueError(
                f"votes must have shape (batch, votes, {self.num_parents} or 1, {self.dim}) for this "
                f"{type(self).__name__}, got (batch, votes, {columns}, {dim}); give the vote layer and the "
                "router the same num_parents and dim"
            )
        if columns != self.num_parents and not self.takes_shared_votes:
            raise ValueError(
                f"{type(self).__name__} cannot tell its {self.num_parents} parents apart on shared votes "
                f"(batch, votes, 1, {dim}); use ReducedVotes, or SOMRouting or PerSampleSOMRouting"
            )

    def extra_repr(self) -> str:
        return f"{self.num_parents}, {self.dim}"
