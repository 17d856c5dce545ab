"""The page's figures, which are of all the rows.

The nodes, then the clusters, then the whole table are numbered as *groups*. A *layer* is one colouring. It
has a value for each node or, if it sums up a column of the table, for each group.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from somcaps import maps
from somcaps.maps.adapter import Map
from somcaps.plots import _cells
from somcaps.plots import _drawing as drawing
from somcaps.plots.page._table import Table

# Details that are integers with no more values than this are categories.
_FEW = 20
# More of the nodes' own values than this, as for a whole vocabulary, would swell the page.
_MOST_SMOOTHED = 500_000


def describe(som: Map, table: Table) -> dict[str, Any]:
    """Return the lattice, its clusters, each group's size, and the layers of each part of the menu."""
    nodes, count = len(som.nodes), len(table.clusters)
    clusters = np.zeros(nodes, int) if som.clusters is None else drawing.array(som.clusters)
    # For each way to part the table, the group of each row.
    parts = [table.nodes, nodes + clusters[table.nodes]] if count else [table.nodes]
    parts.append(np.full_like(table.nodes, nodes + count))
    sizes, (names, values) = _totals(parts), som.shown()
    if som.prepare is None:
        names = list(table.features)
    if values.size > _MOST_SMOOTHED:
        names, values = [], values[:, :0]
    own = [
        _numbers("number of rows", "count", sizes[:nodes]),
        _numbers("distance to neighbours", "distance", drawing.array(maps.u_matrix(som)).ravel()),
    ]
    details = [_summary(name, column, parts, _FEW) for name, column in table.details.items()]
    features = [_summary(name, column, parts, 0) for name, column in table.features.items()]
    corners = _cells.corners(som)
    return {
        "corners": corners.round(3).tolist(),
        "frame": [*corners.min((0, 1)) - 0.1, *np.ptp(corners, (0, 1)) + 0.2],
        "borders": _cells.borders(som, clusters).round(3).tolist(),
        "width": som.shape[1],
        "sizes": sizes.tolist(),
        "clusters": table.clusters,
        "cellClusters": clusters.tolist(),
        "layers": {
            "map": own,
            "details": list(filter(None, details)),
            "columns": list(filter(None, features)),
            "smoothed": [
                _numbers(name, "smoothed", each) for name, each in zip(names, values.T, strict=True)
            ],
        },
    }


def _totals(parts: list[np.ndarray], weights: np.ndarray | None = None) -> np.ndarray:
    return np.sum([np.bincount(part, weights, parts[-1][0] + 1) for part in parts], 0)


def _numbers(name: str, kind: str, values: np.ndarray) -> dict[str, Any]:
    """Return a layer in which each value keeps four digits, or up to seven if the values are close."""
    known = values[np.isfinite(values)]
    extent = float(np.ptp(known)) if known.size else 0

    def rounded(value: float) -> float:
        scale = min(abs(value), max(extent, abs(value) / 1000)) or 1
        return round(value, max(3 - math.floor(math.log10(scale)), 0))

    return {
        "name": name,
        "kind": kind,
        "values": [rounded(x) if math.isfinite(x) else None for x in values.tolist()],
    }


def _summary(name: str, column: pd.Series, parts: list[np.ndarray], few: int) -> dict[str, Any] | None:
    """Return each group's mean of a measurement, or its commonest of anything else. Gaps do not count."""
    if column.dtype.kind not in "iuf" or (few and column.dtype.kind != "f" and column.nunique() <= few):
        return _commonest(name, column.dropna().astype(str), parts)
    values = column.to_numpy(float, na_value=np.nan)
    known = np.isfinite(values)
    with np.errstate(all="ignore"):
        means = _totals(parts, np.where(known, values, 0)) / _totals(parts, known)
        spread = np.nan_to_num(values[known].std()) if known.any() else 0
    return _numbers(name, "mean", means) | {"spread": float(spread)}


def _commonest(name: str, texts: pd.Series, parts: list[np.ndarray]) -> dict[str, Any] | None:
    """Return the layer, or None for IDs and free text, in which no value is common."""
    texts = texts[texts != ""]
    if texts.nunique() > max(_FEW, len(texts) / 2):
        return None
    values, shares = [None] * (parts[-1][0] + 1), {}
    for part in parts:
        counted = texts.groupby(part[texts.index]).value_counts(normalize=True)
        for (group, text), share in counted.groupby(level=0).head(1).items():
            values[group], shares[group] = text, share
    return {"name": name, "kind": "commonest", "values": values, "shares": shares}
