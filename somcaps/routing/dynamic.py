"""Routing by agreement."""

from typing import ClassVar

import torch
from torch import Tensor

from somcaps._checks import check_flag, check_int
from somcaps._options import Option
from somcaps.functional import length, squash
from somcaps.routed import Routed
from somcaps.routing.soft import SoftRouter
from somcaps.votes import Votes


class DynamicRouting(SoftRouter):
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

    Examples:
        >>> DynamicRouting(10, 16)(torch.randn(4, 32, 10, 16)).scores.shape
        torch.Size([4, 10])
    """

    _options: ClassVar = {
        "iterations": Option(check_int),
        "detach": Option(check_flag),
    }

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        iterations: int = 3,
        detach: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim)
        self.iterations = iterations
        self.detach = detach

    def _last_parents(self, votes: Votes) -> Tensor | None:
        if self.iterations == 1:
            return None
        # The logits are linear in the capsules, so add the capsules up and never store the logits.
        total = squash(votes.sum() / self.num_parents)
        for _ in range(self.iterations - 2):
            total = total + squash(votes.soft_step(total))
        return total

    def route(self, votes: Votes) -> Routed:
        capsules = squash(self._won(votes, self.detach) if self.iterations > 1 else self._last_step(votes))
        return Routed(length(capsules), capsules)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, iterations={self.iterations}, detach={self.detach}"
