"""Routing in one step, by the votes' attention to each other."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_int
from somcaps._options import Option, optional
from somcaps.functional import length, normalize
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import SoftRule, Votes


def attention_routing(votes: Votes, prior: Tensor | None) -> Tensor:
    """Return the couplings of Mazzia et al., with their prior."""
    c = votes.softmax(votes.similarity(votes.sum() / math.sqrt(votes.shape[3])))
    return c if prior is None else c + prior


class SelfAttentionRouting(Router):
    """The self-attention routing of Efficient-CapsNet (Mazzia, Salvetti and Chiaberge 2021).

    With ``c = softmax over parents of (sum over m of V[n, j] . V[m, j]) / sqrt(D)`` and
    ``s[j] = sum over n of (c[n, j] + prior[n, j]) * V[n, j]``, capsule j has the direction of ``s[j]`` and
    the length ``1 - exp(-|s[j]|)``, which is its score. The sum over m is taken first, so the N x N
    attention is never formed.

    Two departures: the prior needs the number of votes, so it is left out unless ``num_votes`` is given;
    and D is the size of a vote, as in the authors' code.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        num_votes: If given, learn a prior for exactly this many votes.
        total_weight: Count every set as this many votes; see `Router`.

    Attributes:
        prior: Shape ``(num_votes, J)``, zero at first; None without ``num_votes``.

    Examples:
        >>> SelfAttentionRouting(10, 16, num_votes=32)(torch.randn(4, 32, 10, 16)).scores.shape
        torch.Size([4, 10])
    """

    prior: Tensor | None

    takes_weights = takes_parent_mask = True

    _options: ClassVar = {
        "num_votes": Option(optional, check_int, fixed=True),
    }

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        num_votes: int | None = None,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        self.num_votes = num_votes
        self.register_parameter("prior", None)
        if self.num_votes is not None:
            self.prior = nn.Parameter(torch.empty(self.num_votes, num_parents, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.prior is not None:
            nn.init.zeros_(self.prior)

    @property
    def stack_gain(self) -> float:
        return 1.5 * self.num_parents  # its curve, unlike squash, does not square a short length

    def _prior(self, votes: Votes) -> Tensor | None:
        if self.num_votes is not None and votes.shape[1] != self.num_votes:
            raise ValueError(f"votes must number num_votes={self.num_votes} a sample, got {votes.shape[1]}")
        return None if self.prior is None else self.prior.to(votes.dtype)

    def assign(self, votes: Votes) -> Tensor:
        return attention_routing(votes, self._prior(votes))

    def route(self, votes: Votes) -> Routed:
        # To a kernel, a first step sums the votes, and a second compares each vote with that sum.
        prior, routed = self._prior(votes), votes.fused(SoftRule(2, summed=True, sharpness=self.dim**-0.5))
        if routed is None:
            total = votes.weighted_sum(attention_routing(votes, prior))
        else:
            total = routed.capsules if prior is None else routed.capsules + votes.weighted_sum(prior)
        # 1 - exp(-n), in a form that keeps small values in ONNX too, which has no expm1. For large n the
        # plain form keeps the small gradient.
        size = length(total)
        faded = torch.exp(-size)
        scores = torch.where(size < 1, torch.tanh(size / 2) * (1 + faded), 1 - faded)
        return Routed(scores, scores.unsqueeze(-1) * normalize(total, "unit"))
