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


def to_router(fit: Fit) -> SOMRouting:
    som = fit.map
    if som.metric == "manhattan":
        raise ValueError("metric must be 'euclidean' or 'cosine' for a router, got 'manhattan'")
    if som.standard is not None:
        raise ValueError("standardize must be False for a router, got True; scale the columns before the fit")
    options: dict[str, Any] = {"metric": "euclidean"}
    if som.metric == "cosine":
        options = {"metric": "dot", "vote_norm": "unit", "parent_norm": "unit"}
    options |= {"lattice": som.lattice, "topology": som.topology, "wrap": som.wrap, "radius": fit.radius}
    router = SOMRouting(*som.nodes.shape, **options, device="meta", dtype=som.nodes.dtype)
    router.load_state_dict({"parents": som.nodes.clone()}, assign=True)
    router.win_counts += fit.counts.sum(1).ceil().to(router.win_counts)
    router.columns = list(som.columns)
    return router.eval()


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
