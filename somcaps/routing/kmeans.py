"""Routing as soft k-means under the cosine similarity."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from somcaps._checks import check_choice, check_int
from somcaps._options import Option
from somcaps.functional import length, normalize, squash
from somcaps.routed import Routed
from somcaps.routing.base import Router
from somcaps.votes import SoftRule, Votes


def kmeans_routing(votes: Votes, iterations: int, cosine: bool) -> Tensor:
    """Follow the rule of Ren and Lu, and return its last couplings c."""
    compared = votes.normalized("unit") if cosine else votes
    s = votes.sum()
    for _ in range(iterations - 1):
        c = votes.softmax(compared.similarity(normalize(s, "unit")), lifted=not cosine)
        s = votes.weighted_sum(c)
    return votes.softmax(compared.similarity(normalize(s, "unit")))


class KMeansRouting(Router):
    """K-means routing (Ren and Lu 2018).

    From ``s[j] = sum over n of V[n, j]``, each iteration sets
    ``c = softmax over parents of cos(V[n, j], s[j])`` and ``s[j] = sum over n of c[n, j] * V[n, j]``.
    Unlike dynamic routing's, the logits are replaced, not added up, and s is squashed only at the end.
    The capsules are ``squash(s)`` and the scores their lengths, below 1.

    The cosine with a zero vector is taken to be 0.

    Args:
        num_parents: The number of parents, J.
        dim: Their size, D.
        iterations: How often the couplings c are computed.
        similarity: "dot" multiplies the cosine by the vote's length. The authors' library offers both, and
            its later versions default to "dot".
        total_weight: Count every set as this many votes; see `Router`.

    Examples:
        >>> KMeansRouting(10, 16)(torch.randn(4, 32, 10, 16)).scores.shape
        torch.Size([4, 10])
    """

    takes_weights = takes_parent_mask = True

    _options: ClassVar = {
        "iterations": Option(check_int),
        "similarity": Option(check_choice, ("cosine", "dot")),
    }

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        iterations: int = 3,
        similarity: Literal["cosine", "dot"] = "cosine",
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        self.iterations = iterations
        self.similarity = similarity

    def route(self, votes: Votes) -> Routed:
        cosine = self.similarity == "cosine"
        rule = SoftRule(1 + self.iterations, "unit", summed=True, cosine=cosine, capsule_norm="squash")
        if (routed := votes.fused(rule)) is not None:
            return routed
        v = squash(votes.weighted_sum(kmeans_routing(votes, self.iterations, cosine)))
        return Routed(length(v), v)

    def assign(self, votes: Votes) -> Tensor:
        return kmeans_routing(votes, self.iterations, self.similarity == "cosine")
