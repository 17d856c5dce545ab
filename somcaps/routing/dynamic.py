"""Routing by agreement."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_dtype, check_flag, check_floats, check_int
from somcaps._options import Option
from somcaps.functional import length, squash
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import SoftRule, Votes


def dynamic_routing(votes: Votes, b: Tensor, iterations: int) -> Tensor:
    """Follow Procedure 1 of Sabour et al. from the logits b, and return the last couplings c."""
    for _ in range(iterations - 1):
        c = votes.softmax(b)
        v = squash(votes.weighted_sum(c))
        b = b + votes.similarity(v)
    return votes.softmax(b)


class DynamicRouting(Router):
    """Dynamic routing (Sabour, Frosst and Hinton 2017).

    From logits b = 0, each iteration sets ``c = softmax over parents of b``,
    ``v[j] = squash(sum over n of c[n, j] * V[n, j])`` and ``b[n, j] += V[n, j] . v[j]``.
    The capsules are v and the scores their lengths, below 1.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        iterations: How often v is computed.
        detach: Treat the couplings c as constants. The outputs are the same and a training step is
            about twice as fast, but the gradient is not the exact one.
        logits: Where b starts, ``(most votes, J)``; vote n takes row n. Random ones tell the parents apart,
            so that the rule takes shared votes, as in MIND (Li et al. 2019). They are copied to a buffer or,
            from an `nn.Parameter`, to a parameter. `reset_parameters` draws them from N(0, 1).
        total_weight: Count every set as this many votes; see `Router`.

    Examples:
        >>> DynamicRouting(10, 16)(torch.randn(4, 32, 10, 16)).scores.shape
        torch.Size([4, 10])
        >>> DynamicRouting(3, 16, logits=torch.randn(50, 3))(torch.randn(4, 32, 1, 16)).scores.shape
        torch.Size([4, 3])
    """

    takes_weights = takes_parent_mask = True
    _started = False
    logits: Tensor

    _options: ClassVar = {"iterations": Option(check_int), "detach": Option(check_flag)}

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        iterations: int = 3,
        detach: bool = False,
        logits: Tensor | None = None,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        self.iterations = iterations
        self.detach = detach
        if logits is not None:
            check_floats("logits", logits, ("votes", self.num_parents))
            start = logits.detach().to(device=device, dtype=check_dtype(dtype), copy=True)
            if not (start.is_meta or start.isfinite().all()):
                raise ValueError("logits must be finite, got inf or NaN; parent_mask leaves a parent out")
            if isinstance(logits, nn.Parameter):
                self.logits = nn.Parameter(start, logits.requires_grad)
            else:
                self.register_buffer("logits", start)
            self.takes_shared_votes = self._started = True

    def reset_parameters(self) -> None:
        if self._started:
            nn.init.normal_(self.logits)

    def route(self, votes: Votes) -> Routed:
        # To a kernel, b is V . (the sum of the v so far), and is never stored.
        rule = SoftRule(self.iterations, "squash", accumulate=True, detach=self.detach, capsule_norm="squash")
        if not self._started and (routed := votes.fused(rule)) is not None:
            return routed
        c = dynamic_routing(
            votes.detach() if self.detach else votes, self._first_logits(votes), self.iterations
        )
        v = squash(votes.weighted_sum(c))
        return Routed(length(v), v)

    def assign(self, votes: Votes) -> Tensor:
        return dynamic_routing(votes, self._first_logits(votes), self.iterations).expand(
            votes.shape[0], -1, -1
        )

    def _first_logits(self, votes: Votes) -> Tensor:
        count = votes.shape[1]
        if not self._started:
            return torch.zeros(count, self.num_parents, dtype=votes.dtype, device=votes.device)
        if count > len(self.logits):
            raise ValueError(f"votes must number at most the {len(self.logits)} rows of logits, got {count}")
        return (self.logits.detach() if self.detach else self.logits)[:count].to(votes.dtype)
