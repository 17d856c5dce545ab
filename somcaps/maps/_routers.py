"""Between what an estimator has learnt and a router."""

from dataclasses import replace
from typing import Any

import torch

from somcaps.functional.lattice import spread
from somcaps.maps._training import Fit
from somcaps.maps.adapter import as_map
from somcaps.routing.som import SOMRouting

# A router that has lost its counts, as a loaded one has, is taken to have won this many votes at each node.
_USUAL_WINS = 10
# A point moves the node of a new router as if that stood for at least so many others.
_LEAST_MASS = 20


def to_router(fit: Fit) -> SOMRouting:
    som = fit.map
    if som.metric == "manhattan":
        raise ValueError("metric must be 'euclidean' or 'cosine' for a router, got 'manhattan'")
    if som.standard is not None:
        raise ValueError("standardize must be False for a router, got True; scale the columns before the fit")
    if som.known is not None:
        raise ValueError("nodes_ must have no NaN for a router; drop the columns of only gaps before the fit")
    options: dict[str, Any] = {"metric": "euclidean"}
    if som.metric == "cosine":
        options = {"metric": "dot", "vote_norm": "unit", "parent_norm": "unit", "reduction": "mean"}
    options |= {"lattice": som.lattice, "topology": som.topology, "wrap": som.wrap, "radius": fit.radius}
    options["lr"] = 1 / max(float(fit.masses.mean()), _LEAST_MASS)  # at 1, a lone point replaces its winner
    with torch.random.fork_rng([]):
        router = SOMRouting(*som.nodes.shape, **options, capsules="map", device="cpu", dtype=som.nodes.dtype)
    router.parents.copy_(som.nodes)
    router.win_counts += fit.counts.sum(1).ceil().long()
    router.columns = list(som.columns)
    return router.to(som.nodes.device).eval()


def from_router(router: SOMRouting) -> Fit:
    if not isinstance(router, SOMRouting):
        raise TypeError(f"router must be a SOMRouting, such as layer.routing, got {type(router).__name__}")
    som = as_map(router)
    if som.lattice is None:
        raise ValueError("router must have a lattice, got one without; build it with lattice=(rows, columns)")
    if som.metric == "dot":
        sizes = som.nodes.norm(dim=1)
        if not sizes.max() <= 1.0001 * sizes.min():
            raise ValueError(
                "router must have parents of one length under metric='dot', so that it goes by the cosine, "
                f"got lengths from {sizes.min():.3g} to {sizes.max():.3g}; train it with parent_norm='unit'"
            )
    elif som.norm is not None:
        raise ValueError(f"router must have no vote_norm under metric='euclidean', got {som.norm!r}")
    wins = router.win_counts.cpu().double()[:, None]
    wins = wins if wins.any() else torch.full_like(wins, _USUAL_WINS)
    metric = "cosine" if som.metric == "dot" else "euclidean"
    som = replace(som, nodes=som.nodes.clone(), metric=metric, norm=None)
    return Fit(som, router.radius, wins, spread(wins, som.shape, som.topology, router.radius, som.wrap))
