"""Routing as soft k-means under the cosine similarity."""

from typing import ClassVar, Literal

import torch

from somcaps._checks import check_choice, check_int
from somcaps._options import Option
from somcaps.routing.soft import SoftRouter
from somcaps.votes import SoftRule, Votes


def kmeans_routing(iterations: int, cosine: bool) -> SoftRule:
    """Return the rule of Ren and Lu. Each step is ``c = softmax(V . s / |s|)`` and ``s = sum of c * V``."""
    return SoftRule(
        1 + iterations,
        summed=True,  # at first, s = sum of V
        norm="unit",  # s / |s|
        cosine=cosine,  # V / |V| in the softmax
        capsule_norm="squash",
    )


class KMeansRouting(SoftRouter):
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

    def _rule(self, votes: Votes) -> SoftRule:
        return kmeans_routing(self.iterations, self.similarity == "cosine")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, iterations={self.iterations}, similarity={self.similarity!r}"
