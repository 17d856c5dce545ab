"""Routing by fitting a mixture of Gaussians to the votes."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_int, check_number
from somcaps._options import Option
from somcaps.functional import length, normalize, winner_mask
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import StoredVotes, Votes

# Added to the mass of a parent, which may win nothing.
_MIN_MASS = 1e-6


class EMRouting(Router):
    """EM routing (Hinton, Sabour and Frosst 2018), on vector votes.

    Each parent is a Gaussian with a diagonal covariance. From ``R = 1 / J``, iteration t of T takes::

        M: r[n, j] = R[n, j] * a[n];  mean[j], var[j] = the moments of P[:, j], weighted by r[:, j]
           cost[j] = (sum over n of r[n, j]) * (sum over d of beta_u[j] + log(var[j, d]) / 2)
           score[j] = sigmoid(inverse_temperature * t / T * (beta_a[j] - cost[j]))
        E: R[n] = softmax over parents of log(score[j] * Normal(P[n, j]; mean[j], var[j]))

    The paper's capsules are a pose matrix and an activation, and ours are vectors, so we depart thus:

    - A child's activation ``a[n]`` is the length of all its votes together. Its poses ``P[n]`` are those
      votes, scaled to a mean square of 1. A zero vote therefore counts as absent.
    - The activations are scaled to add up to J, much as Gritzman (2019) advises. With the above, neither
      the number of votes nor their scale matters, and one temperature suits any layer.
    - A capsule has the direction of its mean and the length of its score, so the next layer sees both.
    - The temperature schedule and ``min_variance`` are ours.

    The variances are not linear in the votes, so this rule forms them even in a `CapsuleLayer`.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        iterations: The number of M steps, T.
        inverse_temperature: The slope of the last step's sigmoid.
        min_variance: Added to each variance. Much below the default, one parent can shrink onto a few
            poses and take every vote, and training stalls.

    Attributes:
        beta_a: The learnt cost of leaving a parent off, ``(J,)``, zero at first.
        beta_u: The learnt cost of each unit of data that a parent takes, ``(J,)``, zero at first.

    Examples:
        >>> EMRouting(10, 16)(torch.randn(4, 32, 10, 16)).scores.shape
        torch.Size([4, 10])
    """

    _options: ClassVar = {
        "iterations": Option(check_int),
        "inverse_temperature": Option(check_number, 0, strict=True),
        "min_variance": Option(check_number, 0, strict=True),
    }

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        iterations: int = 3,
        inverse_temperature: float = 1.0,
        min_variance: float = 0.3,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim)
        self.iterations = iterations
        self.inverse_temperature = inverse_temperature
        self.min_variance = min_variance
        self.beta_a = nn.Parameter(torch.empty(num_parents, device=device, dtype=dtype))
        self.beta_u = nn.Parameter(torch.empty(num_parents, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.beta_a)
        nn.init.zeros_(self.beta_u)

    def assign(self, votes: Votes) -> Tensor:
        return self._fit(votes)[1]

    def route(self, votes: Votes) -> Routed:
        return self._fit(votes)[0]

    def _fit(self, votes: Votes) -> tuple[Routed, Tensor]:
        """Return the parents, and the responsibilities R from which the last M step made them."""
        moments, activations, total = self._split(votes)
        beta_a, beta_u = self.beta_a.to(votes.dtype), self.beta_u.to(votes.dtype)
        shares = torch.full(votes.shape[:3], 1 / self.num_parents, dtype=votes.dtype, device=votes.device)
        for step in range(1, self.iterations + 1):
            weights = shares * activations
            mass = weights.sum(1)
            mean, square = (moments.weighted_sum(weights) / (mass.unsqueeze(-1) + _MIN_MASS)).chunk(2, -1)
            variance = (square - mean.square()).clamp_min(0) + self.min_variance
            spread = variance.log().sum(-1) / 2
            cost = mass * (self.dim * beta_u + spread)
            logits = self.inverse_temperature * step / self.iterations * (beta_a - cost)
            if step < self.iterations:
                # A log density is linear in a pose and its square, so the deviations are never formed.
                fit = moments.similarity(torch.cat([mean / variance, -0.5 / variance], -1))
                offset = -nn.functional.softplus(-logits) - spread - (mean.square() / variance).sum(-1) / 2
                shares = winner_mask(fit + offset.unsqueeze(1), "softmax")
        # The sigmoid, in a form that keeps small values in onnxruntime too.
        scores = torch.exp(-nn.functional.softplus(-logits)) * (total > 0)
        return Routed(scores, scores.unsqueeze(-1) * normalize(mean, "unit")), shares

    def _split(self, votes: Votes) -> tuple[Votes, Tensor, Tensor]:
        """Return the poses beside their squares, the activations ``(B, N, 1)`` and their raw sum."""
        stored = votes.tensor()
        lengths = length(stored.flatten(2))
        divisor = torch.where(lengths > 0, lengths, 1.0) / math.sqrt(self.num_parents * self.dim)
        poses = stored / divisor[:, :, None, None]
        total = lengths.sum(1, keepdim=True)
        activations = lengths / torch.where(total > 0, total, 1.0) * self.num_parents
        return StoredVotes(torch.cat([poses, poses.square()], -1)), activations.unsqueeze(-1), total

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, iterations={self.iterations}, "
            f"inverse_temperature={self.inverse_temperature}, min_variance={self.min_variance}"
        )
