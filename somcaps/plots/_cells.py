"""A lattice as cells that tile the plane."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from somcaps.functional.lattice import neighbours, positions
from somcaps.maps.adapter import Map
from somcaps.plots import _drawing as drawing

# The corners of a node's cell, as (across, down).
_CORNERS = {
    "rectangular": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2,
    "hexagonal": np.array([(0, -2), (1, -1), (1, 1), (0, 2), (-1, 1), (-1, -1)]) / (2, 12**0.5),
}


def corners(som: Map) -> np.ndarray:
    """Return the corners of each node's cell, ``(J, 4 or 6, 2)``, as (across, down)."""
    places = positions(som.shape, som.topology, torch.empty(0, dtype=torch.float64, device="cpu"))
    return places.flip(1).numpy()[:, None] + _CORNERS[som.topology]


def borders(som: Map, groups: np.ndarray) -> np.ndarray:
    """Return the sides at which cells of different groups meet, ``(sides, 2, 2)``."""
    own, other = neighbours(som.shape, som.topology, False).numpy()
    parted, cells = (own < other) & (groups[own] != groups[other]), corners(som)
    own, other = cells[own[parted]], cells[other[parted]]
    shared = np.isclose(own[:, :, None], other[:, None]).all(-1).any(-1)
    return own[shared & (shared.sum(1, keepdims=True) == 2)].reshape(-1, 2, 2)


def inches(som: Map, size: float, least: float = 3.2, most: float = 12) -> np.ndarray:
    """Return the width and height of cells about ``size`` inches wide, the longer within these bounds."""
    extent = np.ptp(corners(som), (0, 1))
    return extent * np.clip(size * max(extent), least, most) / max(extent)


def draw(som: Map, ax: Any, size: float, margin: float, title: str) -> tuple[Any, Any, Any]:
    """Draw a cell for each node. A new figure has `inches`, and ``margin`` to spare at the right."""
    width, height = inches(som, size)
    figure, ax = drawing.single(ax, max(width, 2.4) + margin + 0.1, max(height, 1) + 0.4)
    from matplotlib.collections import PolyCollection

    points = corners(som)
    low, high = points.min((0, 1)), points.max((0, 1))
    cells = ax.add_collection(PolyCollection(list(points), edgecolors="white", linewidths=0.5))
    ax.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect="equal")
    ax.set_title(title, **drawing.PLAIN)
    ax.set_axis_off()
    return figure, ax, cells


def write(ax: Any, cells: Any, texts: Sequence[str], least: float = 3) -> None:
    """Write in each cell, in black or white, unless the type would have to be smaller than ``least``."""
    cells.update_scalarmappable()
    ax.apply_aspect()
    cell = 72 * ax.bbox.width / ax.figure.dpi / np.ptp(ax.get_xlim())
    size = min(7, 1.45 * cell / max(2, *(len(line) for text in texts for line in text.split("\n"))))
    style = {"size": size, "ha": "center", "va": "center", "in_layout": False, **drawing.PLAIN}
    for path, colour, text in zip(cells.get_paths(), cells.get_facecolor(), texts, strict=True):
        if text and size >= least:
            ink = "black" if colour[:3] @ (0.3, 0.6, 0.1) > 0.5 else "white"
            ax.text(*path.vertices[:-1].mean(0), text, color=ink, **style)
