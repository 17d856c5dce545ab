"""Routing in which the parents compete for the children's attention."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_int
from somcaps._options import Option
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import Votes


class InvertedDotRouting(Router):
    """Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov 2020).

    From p = 0, each iteration sets ``c = softmax over parents of V[n, j] . p[j] / sqrt(D)`` and
    ``p[j] = LayerNorm(sum over n of c[n, j] * V[n, j])``. The capsules are p. Their lengths say nothing, so
    each score is a capsule's first entry, a logit, in place of the paper's linear classifier.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D. As in `nn.LayerNorm`, a size of 1 or 2 leaves nothing to learn from.
        iterations: How often p is computed.
        total_weight: Count every set as this many votes; see `Router`.

    Examples:
        >>> InvertedDotRouting(10, 16)(torch.randn(4, 32, 10, 16)).scores.shape
        torch.Size([4, 10])
    """

    takes_weights = takes_parent_mask = True
    stack_gain = 1.0

    _options: ClassVar = {"iterations": Option(check_int)}

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        iterations: int = 2,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        self.iterations = iterations
        self.weight = nn.Parameter(torch.ones(dim, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(dim, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def _parents(self, votes: Votes, iterations: int) -> Tensor:
        weight, bias = self.weight.to(votes.dtype), self.bias.to(votes.dtype)
        p = weight.new_zeros(self.num_parents, self.dim)
        for _ in range(iterations):
            p = nn.functional.layer_norm(votes.soft_step(p * self.dim**-0.5), (self.dim,), weight, bias)
        return p

    def route(self, votes: Votes) -> Routed:
        p = self._parents(votes, self.iterations) * (votes.count() > 0).unsqueeze(-1)  # no votes, no bias
        return Routed(p[..., 0].clone(), p)

    def assign(self, votes: Votes) -> Tensor:
        return votes.softmax(votes.similarity(self._parents(votes, self.iterations - 1) * self.dim**-0.5))
