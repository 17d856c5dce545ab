"""The heads that the evidence page compares. Each is built from the number of children."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from somcaps import (
    CapsuleLayer,
    DynamicRouting,
    PerSampleSOMRouting,
    ReducedVotes,
    Routed,
    Router,
    SharedVotes,
    SOMRouting,
    Votes,
)
from somcaps.functional import normalize
from somcaps.models import ROUTERS

CHILD_DIM, CLASSES, DIM = 8, 10, 16
Head = Callable[[int], nn.Module]


class Dense(nn.Module):
    """No capsules: a linear map of the children, or an MLP as large as the vote matrices."""

    def __init__(self, children: int, hidden: int = 0) -> None:
        super().__init__()
        first = nn.Linear(children * CHILD_DIM, hidden or CLASSES)
        self.layers = nn.Sequential(first, nn.ReLU(), nn.Linear(hidden, CLASSES)) if hidden else first

    def forward(self, children: Tensor) -> Routed:
        scores = self.layers(children.flatten(1)).float()
        return Routed(scores, scores.unsqueeze(-1))


class LearntParents(Router):
    """SOM routing's scores against unit parents that the optimiser trains, or that nothing does."""

    def __init__(self, num_parents: int, dim: int, *, trained: bool) -> None:
        super().__init__(num_parents, dim)
        self.parents = nn.Parameter(2 * torch.rand(num_parents, dim) - 1, requires_grad=trained)

    def route(self, votes: Votes) -> Routed:
        parents = normalize(self.parents, "unit")
        return Routed(votes.total_similarity(parents), parents.expand(votes.shape[0], -1, -1))


def capsules(router: Callable[..., nn.Module], gain: float = 1.0, **options: Any) -> Head:
    """Return a head of reduced votes and this router."""
    return lambda children: CapsuleLayer(
        ReducedVotes(children, CHILD_DIM, CLASSES, DIM, gain=gain), router(CLASSES, DIM, **options)
    )


def shared(router: Callable[..., nn.Module]) -> Head:
    """Return a head of two shared votes a child, and this router."""
    return lambda children: CapsuleLayer(SharedVotes(children, CHILD_DIM, 2, DIM), router(CLASSES, DIM))


MAIN: dict[str, Head] = {
    "linear": Dense,
    "MLP": partial(Dense, hidden=CLASSES * DIM),
    "frozen random parents": capsules(LearntParents, trained=False),
    "parents trained by gradient": capsules(LearntParents, trained=True),
    "shared-map SOM": capsules(ROUTERS["som"]),
    "shared-map SOM, shared votes": shared(ROUTERS["som"]),
    "sum": capsules(ROUTERS["sum"]),
    "dynamic": capsules(ROUTERS["dynamic"]),
    "per-sample SOM": capsules(ROUTERS["per-sample-som"]),
}

OTHERS: dict[str, Head] = {
    "per-sample SOM, not squashed": capsules(PerSampleSOMRouting),
    "per-sample SOM, shared votes": shared(ROUTERS["per-sample-som"]),
    "per-sample SOM, literal": capsules(
        PerSampleSOMRouting, rule="literal", lr=10.0, parent_norm="unit", reduction="sum"
    ),
    "dynamic, 2 iterations": capsules(DynamicRouting, iterations=2),
    "k-means": capsules(ROUTERS["kmeans"]),
    "EM": capsules(ROUTERS["em"]),
    "EM, not tempered": capsules(ROUTERS["em"], tempered=False),
    "self-attention": capsules(ROUTERS["self-attention"]),
    "von Mises-Fisher": capsules(ROUTERS["vmf"]),
}


def _named(
    router: Callable[..., nn.Module], settings: list[dict[str, Any]], prefix: str = ""
) -> dict[str, Head]:
    return {
        prefix + (", ".join(f"{key}={value!r}" for key, value in each.items()) or "defaults"): capsules(
            router, **each
        )
        for each in settings
    }


OPTIONS = _named(
    SOMRouting.thesis,
    [
        {},
        {"iterations": 0},
        {"iterations": 3},
        {"thetas": (1.0, 0.2)},
        {"winners": "softmax"},
        {"winners": "tanh", "parent_norm": "unit"},
        {"radical": True},
        {"radical": True, "parent_norm": "unit"},
        {"use_similarity": True},
        {"use_win_ratio": True},
        {"vote_norm": "squash"},
        {"parent_norm": "squash"},
        {"reduction": "sum"},
    ],
)

# Five settings each, on the validation split.
TUNING = {
    **_named(
        PerSampleSOMRouting,
        [
            {"sharpness": 2.0},
            {"sharpness": 1.0, "capsule_norm": "squash"},
            {"sharpness": 2.0, "capsule_norm": "squash"},
            {"sharpness": 4.0, "capsule_norm": "squash"},
            {"sharpness": 2.0, "capsule_norm": "squash", "iterations": 3},
        ],
        "per-sample SOM: ",
    ),
    **_named(
        DynamicRouting,
        [{"iterations": 2}, {"iterations": 3}, {"iterations": 4}, {"detach": True}],
        "dynamic: ",
    ),
    "dynamic: votes 5 times as large": capsules(DynamicRouting, gain=5.0),
}
