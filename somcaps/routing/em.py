"""Routing by fitting a mixture of Gaussians to the votes."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_flag, check_int, check_number
from somcaps._options import Option
from somcaps.functional import normalize
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import SoftRule, Votes
from somcaps.votes.moments import poses_and_activations

# Added to the mass of a parent, which may win nothing.
_MIN_MASS = 1e-6
# The logit of a parent that has no evidence: about the margin loss's target for an absent class.
_REST = -2.0


def em_routing(votes: Votes, em: "EMRouting") -> tuple[Routed, Tensor]:
    """Return the parents, and the responsibilities R from which the last M step made them."""
    beta_a, beta_u = em.beta_a.to(votes.dtype), em.beta_u.to(votes.dtype)
    (moments, activations, scale), dim = poses_and_activations(votes, em.poses), votes.shape[3]
    floor, shares = beta_a.new_zeros(()) + em.min_variance, votes.assign(SoftRule(1))  # equal ones
    for step in range(1, em.iterations + 1):
        weights = shares * activations.unsqueeze(-1)
        mass = weights.sum(1)
        mean, square = (moments.weighted_sum(weights) / (mass.unsqueeze(-1) + _MIN_MASS)).chunk(2, -1)
        variance = (square - mean.square()).clamp_min(0) + floor
        spread = variance.log().sum(-1) / 2
        cost = dim * beta_u + spread
        if em.tempered:
            cost = (cost - dim / 2 * (1 + floor).log()) / math.sqrt(dim)
        logits = (beta_a - mass * cost) * em.inverse_temperature * (step / em.iterations)
        # The log of a sigmoid, in a form that keeps small values in onnxruntime too.
        log_scores = -nn.functional.softplus(-(logits + _REST) if em.tempered else -logits)
        if step < em.iterations:
            # A log density is linear in a pose and its square, so the deviations are never formed.
            fit = moments.similarity(torch.cat([mean / variance, -0.5 / variance], -1))
            fit = fit + (log_scores - spread - (mean.square() / variance).sum(-1) / 2).unsqueeze(1)
            shares = votes.softmax(fit / dim if em.tempered else fit)
    scores = log_scores.exp() * (activations.sum(1, keepdim=True) != 0)
    capsules = mean * scale if em.poses else scores.unsqueeze(-1) * normalize(mean, "unit")
    return Routed(scores, capsules), shares


class EMRouting(Router):
    """EM routing (Hinton, Sabour and Frosst 2018), on vectors or on poses with activations.

    Each parent is a Gaussian with a diagonal covariance. From ``R = 1 / J``, iteration t of T takes::

        M: r[n, j] = R[n, j] * a[n];  mean[j], var[j] = the moments of P[:, j], weighted by r[:, j]
           cost[j] = (sum over n of r[n, j]) * (sum over d of beta_u[j] + log(var[j, d] / v) / 2) / sqrt(D)
           score[j] = sigmoid(inverse_temperature * t / T * (beta_a[j] - cost[j]) - 2)
        E: R[n] = softmax over parents of log(score[j] * Normal(P[n, j]; mean[j], var[j])) / D

    The poses P are the votes scaled to a mean square of 1, so votes that do not agree at all have the
    variance ``v = 1 + min_variance``. The activations a are scaled to add up to J, much as Gritzman (2019)
    advises. Neither the number of votes nor their scale then matters.

    The paper has no v, no -2 and neither division. Without them the E step is nearly hard: one parent takes
    most of the votes, its variance shrinks, its sigmoid saturates, and training often stays at chance.

    The variances are not linear in the votes, so this rule stores them even in a `CapsuleLayer`, except
    those of many narrow children with tied matrices.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        iterations: The number of M steps, T.
        inverse_temperature: The slope of the last step's sigmoid.
        min_variance: Added to each variance.
        poses: False is for vector capsules. A child's activation is then the length of all its votes, times
            its weight, and a capsule has the direction of its mean and the length of its score. True is the
            paper's matrix capsules: the activations are the call's ``weights``, one scale serves all votes of
            a sample, and a capsule is its mean, in the votes' units.
        tempered: False leaves out v, the -2 and both divisions, as somcaps 0.1 did. Loading a state dict sets
            this to what the saved router had.
        total_weight: Changes nothing, since the activations are already scaled; see `Router`.

    Attributes:
        beta_a: The learnt cost of leaving a parent off, ``(J,)``, zero at first.
        beta_u: The learnt cost of each unit of data that a parent takes, ``(J,)``, zero at first.
        version: A buffer that only a tempered router has, by which its state dict is known.

    Examples:
        >>> EMRouting(10, 16)(torch.randn(4, 32, 10, 16)).scores.shape
        torch.Size([4, 10])
        >>> routing = EMRouting(10, 16, poses=True)
        >>> activations, poses = routing(torch.randn(4, 32, 10, 16), weights=torch.rand(4, 32))
    """

    takes_weights = takes_parent_mask = True
    stack_gain = 1.0
    # What a router that was pickled without these options had.
    poses = tempered = False
    version: Tensor | None

    _options: ClassVar = {
        "iterations": Option(check_int),
        "inverse_temperature": Option(check_number, 0, strict=True),
        "min_variance": Option(check_number, 0, strict=True),
        "poses": Option(check_flag),
        "tempered": Option(check_flag),
    }

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        iterations: int = 3,
        inverse_temperature: float = 1.0,
        min_variance: float = 0.3,
        poses: bool = False,
        tempered: bool = True,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        self.iterations = iterations
        self.inverse_temperature = inverse_temperature
        self.min_variance = min_variance
        self.beta_a = nn.Parameter(torch.empty(num_parents, device=device, dtype=dtype))
        self.beta_u = nn.Parameter(torch.empty(num_parents, device=device, dtype=dtype))
        self._configure(poses=poses, tempered=tempered)
        self.reset_parameters()

    def _admit(self, name: str, value: Any) -> None:
        super()._admit(name, value)
        if name == "tempered":
            with torch.inference_mode(False):
                version = torch.full((), 2, device=self.beta_a.device) if value else None
            self.register_buffer("version", version)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.beta_a)
        nn.init.zeros_(self.beta_u)
        self.tempered = self.tempered

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if prefix + "beta_a" in state_dict:
            self.tempered = prefix + "version" in state_dict
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def assign(self, votes: Votes) -> Tensor:
        return em_routing(votes, self)[1]

    def route(self, votes: Votes) -> Routed:
        return em_routing(votes, self)[0]
