"""Pictures of what a router does, and of maps. They need matplotlib, the ``plot`` extra.

Each function returns a pyplot figure, to save, show or close. One that draws a single plot takes ``ax=``, and
then returns the figure of those axes. Images are ``(B, 1 or 3, H, W)``, rescaled if not within 0 to 1.
Tensors may be on any device and need not be detached. `explore` makes a web page instead.
"""

from somcaps.plots.decoding import reconstructions, sweep
from somcaps.plots.lattices import (
    clusters,
    component_planes,
    hit_map,
    label_map,
    nearest_inputs,
    nodes,
    u_matrix,
    value_map,
)
from somcaps.plots.page import explore
from somcaps.plots.routing import trajectories, winners, wins

__all__ = [
    "clusters",
    "component_planes",
    "explore",
    "hit_map",
    "label_map",
    "nearest_inputs",
    "nodes",
    "reconstructions",
    "sweep",
    "trajectories",
    "u_matrix",
    "value_map",
    "winners",
    "wins",
]
