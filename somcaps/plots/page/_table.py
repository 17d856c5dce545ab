"""The user's points and details as named columns, with each row's place on the map."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from somcaps import maps
from somcaps.maps.adapter import Map, check_aligned
from somcaps.plots import _drawing as drawing


class Table(NamedTuple):
    """Columns by their names, no two of which are the same."""

    labels: dict[str, pd.Series]  # the index
    places: dict[str, pd.Series]  # each row's node, its cluster, and its distance from the node
    details: dict[str, pd.Series]
    features: dict[str, pd.Series]
    nodes: np.ndarray
    clusters: list[str]
    named: bool  # whether the features came with names


def read(som: Map, points: Any, details: Any, names: Any) -> Table:
    if som.clusters is None and names is not None:
        raise ValueError(f"names must be None for a map without clusters, got {names!r}")
    nodes, clusters = drawing.array(maps.best_nodes(som, points)), []
    if len(nodes) == 0:
        raise ValueError("points must hold at least one point, got none")
    places = {"cell": nodes}
    if som.clusters is not None:
        given = drawing.names(names, int(som.clusters.max()) + 1)
        clusters = [f"{name} ({at})" if given.count(name) > 1 else name for at, name in enumerate(given)]
        places["cluster"] = np.array(clusters, object)[drawing.array(som.clusters)[nodes]]
    places["distance from cell"] = drawing.array(maps.novelty(som, points))

    index, named = points.index if hasattr(points, "iloc") else None, hasattr(points, "columns")
    taken: set[str] = set()
    features = _named(_columns(points) if named else _numbered(som, points), taken, "again")
    others = [(name, _detail(name, values, len(nodes), points)) for name, values in _columns(details)]
    others = [(name, column) for name, column in others if not column.equals(features.get(str(name)))]
    extra = _named(others, taken, "details")
    levels = (pd.RangeIndex(len(nodes)) if index is None else index).to_frame().items()
    labels = _named(
        [(name if isinstance(name, str) else "row", level) for name, level in levels], taken, "index"
    )
    return Table(labels, _named(list(places.items()), taken, "map"), extra, features, nodes, clusters, named)


def _named(columns: list[tuple[Any, Any]], taken: set[str], mark: str) -> dict[str, pd.Series]:
    """Return the columns by name, with a mark after each name that is taken, and take their names."""
    found = {}
    for given, values in columns:
        name = str(given)
        while name in taken:
            name += f" ({mark})"
        taken.add(name)
        found[name] = _series(values)
    return found


def _numbered(som: Map, points: Any) -> list[tuple[Any, Any]]:
    if isinstance(points, Tensor):  # NumPy has no bfloat16
        points = (points.float() if points.element_size() < 4 else points).numpy(force=True)
    elif hasattr(points, "tocsr") and som.prepare is not None:  # too wide to list until it is reduced
        points = np.asarray(som.prepare(points))
    frame = pd.DataFrame(points, copy=False)
    if som.columns and som.prepare is None:
        return _columns(frame.set_axis(som.columns, axis=1))
    return [(name if isinstance(name, str) else f"column {name}", column) for name, column in frame.items()]


def _columns(table: Any) -> list[tuple[Any, Any]]:
    """Return the names and columns of a frame, a dict, one column or None."""
    if isinstance(table, (dict, pd.DataFrame)):
        return list(table.items())
    if hasattr(table, "columns"):
        return [(name, table[name]) for name in table.columns]
    return [] if table is None else [(getattr(table, "name", None) or "details", table)]


def _detail(name: Any, values: Any, count: int, points: Any) -> pd.Series:
    values, where = drawing.listed(values), f"in the column {name!r}"
    if (shape := values.shape if hasattr(values, "shape") else np.array(values, object).shape) != (count,):
        raise ValueError(f"details must have a value for each of {count} points, got shape {shape} {where}")
    check_aligned("details", values, points)
    return _series(values)


def _series(values: Any) -> pd.Series:
    """Return a column, of a numeric type if it holds numbers. A gap does not turn integers into floats."""
    if hasattr(values, "null_count"):  # polars
        values = values.to_list() if values.null_count() else values.to_numpy()
    column = pd.Series(values, dtype=None if hasattr(values, "dtype") else object, copy=False)
    column.index = pd.RangeIndex(len(column))
    kind = pd.api.types.infer_dtype(column)
    if kind == "categorical":
        return column.astype(object).astype("string")
    whole = kind.startswith("integer")
    if (whole or kind == "decimal") and not column.dropna().between(-(2**53), 2**53).all():
        return column.astype(object)  # a browser would round these, so they go as text
    if column.dtype == object and (whole or kind in ("floating", "mixed-integer-float", "decimal")):
        return column.where(column.notna(), None).astype("Int64" if whole else float)
    return column
