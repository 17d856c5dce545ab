"""No routing at all: the baseline that every rule should beat."""

import torch
from torch import Tensor

from somcaps.functional import length, squash
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import Votes


class SumRouting(Router):
    """Every coupling is 1: ``v[j] = squash(sum over n of V[n, j])``.

    The capsules are v and the scores their lengths, below 1. In a `CapsuleLayer` this is one matrix
    product and a squash.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        total_weight: Count every set as this many votes; see `Router`.

    Examples:
        >>> SumRouting(1, 2)(torch.tensor([[[[0.0, 1.0]], [[0.0, 2.0]]]])).scores
        tensor([[0.9000]])
    """

    takes_weights = takes_parent_mask = True
    stack_gain = 3.0

    def assign(self, votes: Votes) -> Tensor:
        return torch.ones(votes.shape[:3], dtype=votes.dtype, device=votes.device)

    def route(self, votes: Votes) -> Routed:
        capsules = squash(votes.sum())
        return Routed(length(capsules), capsules)
