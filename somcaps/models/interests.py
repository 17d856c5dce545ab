"""A user's history as a few interests, for retrieval."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_floats, check_int, check_mask, check_number
from somcaps._options import Configured, Option
from somcaps._precision import as_type, no_autocast, widen
from somcaps.functional import length, normalize
from somcaps.functional.som import divisor
from somcaps.layers.tied import TiedVotes
from somcaps.ops.modes import exporting
from somcaps.routed import Routed
from somcaps.routing.seeded import SeededSOMRouting
from somcaps.votes import StoredVotes, Votes
from somcaps.votes.base import zero_absent

# A history counts as this many votes, against the one that holds a node at its start.
_TOTAL_WEIGHT = 5.0


def _check_share(name: str, value: Any) -> float:
    if check_number(name, value, 0) > 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return float(value)


class MultiInterest(Configured):
    """Sort the items of a history into a few interests, each a query for nearest-neighbour search.

    Each item casts one vote of length 1, and counts by a learnt weight for its age. Per-sample SOM routing,
    started from recent items that lie far apart, shares the votes among the interests. From what each has
    won::

        share[k] = |won[k]| / sum over j of |won[j]|
        query[k] = unit(unit(won[k]) + context * unit(sum over j of won[j]))

    Nothing is random, training and eval mode are alike, and no history affects another.

    Args:
        dim: The size of an item's embedding.
        num_interests: The most interests that a history can have, K.
        sharpness: The inverse temperature with which the interests compete for an item.
        iterations: How often the votes are shared out. The interests move between two iterations.
        context: How much of the whole history's direction each query takes on.
        temperature: What `score` divides the cosines by.
        min_share: Drop the interests whose share is below this, except the largest. Their share and
            query are 0, and the other shares add up to 1 again.
        num_ages: How many ages have a learnt weight of their own. The newest item has the age 0, and an item
            weighs ``exp(age_bias[min(age, num_ages - 1)]) / (1 + age)``, so a history may have any length.

    Attributes:
        votes: The shared `TiedVotes`. Its matrix starts as the identity.
        routing: The `PerSampleSOMRouting`.
        age_bias: Shape ``(num_ages,)``; it starts at 0.

    Shape:
        - history: ``(B, L, dim)``, oldest first.
        - mask: ``(B, L)``, True where an item is present. Padding may lie anywhere and hold anything.
        - output: `Routed` whose scores ``(B, K)`` are the shares, and whose capsules ``(B, K, dim)`` are
          the queries. Both are 0 for an empty history.

    Examples:
        >>> model, items = MultiInterest(16, 4), torch.randn(100, 16)
        >>> interests = model(items[torch.tensor([[3, 14, 15], [92, 65, 35]])])
        >>> interests.capsules.shape, model.score(interests, items).shape
        (torch.Size([2, 4, 16]), torch.Size([2, 100]))
    """

    dim: int
    num_interests: int
    num_ages: int
    context: float
    temperature: float
    min_share: float

    _options: ClassVar = {
        **{name: Option(check_int, fixed=True) for name in ("dim", "num_interests", "num_ages")},
        "sharpness": Option(check_number, 0, strict=True),
        "iterations": Option(check_int),
        "context": Option(check_number, 0),
        "temperature": Option(check_number, 0, strict=True),
        "min_share": Option(_check_share),
    }

    def __init__(
        self,
        dim: int,
        num_interests: int,
        *,
        sharpness: float = 8.0,
        iterations: int = 2,
        context: float = 0.25,
        temperature: float = 0.1,
        min_share: float = 0.0,
        num_ages: int = 20,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._configure(dim=dim, num_interests=num_interests, num_ages=num_ages)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.routing = SeededSOMRouting(
            num_interests, dim, vote_norm="unit", total_weight=_TOTAL_WEIGHT, **factory
        )
        self.votes = TiedVotes(dim, num_interests, dim, shared=True, **factory)
        self.age_bias = nn.Parameter(torch.empty(num_ages, **factory))
        self._configure(sharpness=sharpness, iterations=iterations, context=context)
        self._configure(temperature=temperature, min_share=min_share)
        self.reset_parameters()

    def _admit(self, name: str, value: Any) -> None:
        if name in ("sharpness", "iterations"):
            setattr(self.routing, name, value)

    def reset_parameters(self) -> None:
        self.routing.reset_parameters()
        nn.init.eye_(self.votes.weight[0, :, 0])
        nn.init.zeros_(self.age_bias)

    def forward(self, history: Tensor, mask: Tensor | None = None) -> Routed:
        votes, weights = self._cast(history, mask, spare=exporting())
        routed = self.routing(votes, weights=weights)
        shares, won = self._shares(widen(routed.scores)), widen(routed.capsules)
        whole = normalize(won.sum(1, keepdim=True), "unit")
        queries = normalize(won / divisor(length(won)).unsqueeze(-1) + self.context * whole, "unit")
        dtype = routed.capsules.dtype
        return Routed(as_type(shares, dtype), as_type(queries * (shares != 0).unsqueeze(-1), dtype))

    def score(self, routed: Routed, items: Tensor) -> Tensor:
        """Return each history's logit for each item, ``(B, N)``, under the mixture of its interests::

            log of the sum over k of share[k] * exp(cosine(query[k], item) / temperature)

        An empty history gives every item 0.

        Args:
            routed: What this module returned.
            items: Embeddings ``(N, dim)``, or ``(B, N, dim)`` if each history has candidates of its own.
        """
        if not isinstance(routed, Routed):
            raise TypeError(
                f"routed must be the Routed that this module returned, got {type(routed).__name__}"
            )
        queries = check_floats("routed.capsules", routed.capsules, ("batch", "interests", self.dim))
        shares = widen(check_floats("routed.scores", routed.scores, queries.shape[:2]))
        own = isinstance(items, Tensor) and items.dim() == 3
        check_floats("items", items, (queries.shape[0], "items", self.dim) if own else ("items", self.dim))
        # With equal shares an empty history's queries, which are all 0, give the logit 0.
        shares = torch.where(shares.sum(1, keepdim=True) == 0, 1 / shares.shape[1], shares)
        offsets = divisor(shares).log().masked_fill(shares == 0, -torch.inf)
        with no_autocast(queries.device):
            units = normalize(items.to(shares.dtype), "unit")
            logits = (widen(queries) / self.temperature) @ units.mT + offsets.unsqueeze(-1)
        return as_type(logits.logsumexp(1), queries.dtype)

    @torch.no_grad()
    def assignments(self, history: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return how much each item gives to each interest, ``(B, L, K)``.

        An item's row adds up to its age weight, and a history's age weights to 1. Padding and dropped
        interests have 0.
        """
        votes, weights = self._cast(history, mask)
        kept = self._shares(widen(self.routing(votes, weights=weights).scores)) != 0
        return self.routing.assignments(votes, weights=weights) * kept.unsqueeze(1) / _TOTAL_WEIGHT

    def _cast(self, history: Tensor, mask: Tensor | None, spare: bool = False) -> tuple[Votes, Tensor]:
        """Return the items' votes, and their weights ``(B, L)``.

        Args:
            spare: Add an absent item, since an exported program cannot branch on a length of 0.
        """
        check_floats("history", history, ("batch", "length", self.dim))
        if mask is None:
            present = torch.ones_like(history[:, :, 0], dtype=torch.long)
        else:
            present = check_mask(mask, history.shape[:2]).long()
        if spare:
            history, present = nn.functional.pad(history, (0, 0, 1, 0)), nn.functional.pad(present, (1, 0))
            mask = present != 0
        ages = present.sum(1, keepdim=True) - present.cumsum(1)
        weights = widen(self.age_bias).exp()[ages.clamp_max(self.num_ages - 1)] / (1 + ages)
        return StoredVotes(self.votes(zero_absent(history, mask)), mask), weights

    def _shares(self, lengths: Tensor) -> Tensor:
        shares = lengths / divisor(lengths.sum(1, keepdim=True))
        if self.min_share == 0:
            return shares
        shares = shares * ((shares >= self.min_share) | (shares == shares.amax(1, keepdim=True)))
        return shares / divisor(shares.sum(1, keepdim=True))
