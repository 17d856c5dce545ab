"""Routing as expectation-maximisation on the sphere."""

from typing import ClassVar

import torch
from torch import Tensor

from somcaps._checks import check_flag, check_int, check_number
from somcaps._options import Option
from somcaps.functional import length, normalize, squash
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import SoftRule, Votes


def vmf_routing(votes: Votes, iterations: int, kappa: float) -> Tensor:
    """Follow EM on the sphere from equal couplings, and return the last ones."""
    c = votes.softmax(torch.zeros(votes.shape[1:3], dtype=votes.dtype, device=votes.device))
    for step in range(2, iterations + 1):
        mu = normalize(votes.weighted_sum(c), "unit")
        c = votes.softmax(votes.similarity(kappa * mu), lifted=step < iterations)
    return c


class VMFRouting(Router):
    """Each parent is the mean direction of a von Mises-Fisher cluster of its votes.

    From equal couplings c, each iteration sets ``r[j] = sum over n of c[n, j] * V[n, j]``,
    ``mu[j] = r[j] / |r[j]|`` and ``c = softmax over parents of kappa * V[n, j] . mu[j]``. No iteration
    lowers ``sum over n of logsumexp over j of kappa * V[n, j] . mu[j]``.

    The capsules are ``squash(r)``, which points along mu. The scores are the lengths of r, which have
    no upper bound and can serve as logits. The rule is ours, suggested by Kiefer et al. (2022).

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        kappa: The concentration. At 0 every vote is shared equally; at large values it goes to one parent.
        iterations: How often mu is computed.
        detach: Treat the couplings c as constants. The outputs are the same and a training step is
            faster, but the gradient is not the exact one.
        total_weight: Count every set as this many votes; see `Router`.

    Examples:
        >>> VMFRouting(10, 16, kappa=4.0)(torch.randn(4, 32, 10, 16)).scores.shape
        torch.Size([4, 10])
    """

    takes_weights = takes_parent_mask = True

    _options: ClassVar = {
        "kappa": Option(check_number, 0),
        "iterations": Option(check_int),
        "detach": Option(check_flag),
    }

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        kappa: float = 1.0,
        iterations: int = 3,
        detach: bool = False,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        self.kappa = kappa
        self.iterations = iterations
        self.detach = detach

    @property
    def stack_gain(self) -> float:
        return 1.75 * self.num_parents  # the scores are not squashed, and more makes them too large to train

    def route(self, votes: Votes) -> Routed:
        routed = votes.fused(SoftRule(self.iterations, "unit", sharpness=self.kappa, detach=self.detach))
        if routed is not None:
            return Routed(routed.scores, squash(routed.capsules))
        r = votes.weighted_sum(
            vmf_routing(votes.detach() if self.detach else votes, self.iterations, self.kappa)
        )
        return Routed(length(r), squash(r))

    def assign(self, votes: Votes) -> Tensor:
        return vmf_routing(votes, self.iterations, self.kappa).expand(votes.shape[0], -1, -1)
