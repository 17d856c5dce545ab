"""A map as one web page. Bokeh draws the lattice, and page.html does the rest with the data from here."""

import html
import json
import os
from collections import Counter
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np
import torch

from somcaps import maps
from somcaps._extras import need
from somcaps._files import write_atomically
from somcaps.maps.adapter import Map, as_map
from somcaps.plots import _cells
from somcaps.plots import _drawing as drawing

# A page lists up to so many rows for each node, and fewer if it would then take more than these bytes.
_MOST_ROWS, _MOST_BYTES = 100, 8e6
# Points of more columns than this are embeddings or pixels, which nobody reads row by row.
_MOST_COLUMNS = 50
_LONGEST_TEXT = 300


class Page(NamedTuple):
    """A whole HTML document, which a notebook shows in a frame."""

    html: str

    def __repr__(self) -> str:
        return f"<a page of {len(self.html) / 1e6:.1f} MB>"

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def explore(
    som: Any,
    points: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    details: Any = None,
    names: Any = None,
) -> Page:
    """Make a page on which to colour the map by any column, and click a node for its profile and its rows.

    It needs Bokeh, the ``explore`` extra. The page works offline. It lists up to 100 of each node's rows,
    nearest first, and fewer where it would then take over 8 MB.

    Args:
        som: A map with a lattice.
        points: ``(N, D)``.
        path: The HTML file to write.
        details: More about each point, to list and to colour by: a data frame, a dict of columns, or one
            column, such as labels or texts. A pandas index must be that of ``points``.
        names: A name for each cluster.

    Returns:
        The page, which a notebook shows. Its ``html`` is the text of the file.
    """
    need("bokeh", "explore", "explore", ImportError)
    from bokeh.resources import Resources

    som = as_map(som)
    nodes, plot = drawing.values("the map's nodes", som.nodes).numpy(), _plot(som)
    best = drawing.array(maps.best_nodes(som, points))
    hits = np.bincount(best, minlength=len(nodes))
    extra = {name: column for name, column in _details(details, points).items() if name not in som.columns}
    columns, clusters = som.columns or [f"column {at}" for at in range(nodes.shape[1])], []
    if som.clusters is not None:
        titles = drawing.names(names, int(som.clusters.max()) + 1)
        clusters = [{"name": "cluster", "classes": titles, "values": som.clusters.tolist()}]
    elif names is not None:
        raise ValueError(f"names must be None for a map without clusters, got {names!r}")
    data = {
        "plot": plot,
        "columns": som.shape[1],
        "hits": hits.tolist(),
        "layers": {
            "map": [
                *clusters,
                _numbers("hits", hits),
                _numbers("U-matrix", drawing.array(maps.u_matrix(som)).ravel()),
            ],
            "columns": [_numbers(name, column) for name, column in zip(columns, nodes.T, strict=True)],
            "details": [_summary(name, column, best, len(nodes)) for name, column in extra.items()],
        },
    }
    script = Resources("inline", components=["bokeh"]).render_js()
    data |= _listing(som, points, hits, list(columns), extra, _MOST_BYTES - len(script) - len(_json(data)))
    template = Template((Path(__file__).parent / "page.html").read_text(encoding="utf-8"))
    page = Page(template.substitute(bokeh=script, data=_json(data)))
    if path is not None:
        write_atomically(Path(path), page.html.encode())
    return page


def _json(data: Any) -> str:
    """Without "<", no text can end the script that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _plot(som: Map) -> Any:
    """Return the lattice as Bokeh's JSON. It holds none of the user's text."""
    from bokeh import embed, models, palettes, plotting

    across, down = _cells.corners(som).round(4).transpose(2, 0, 1) * [[[1]], [[-1]]]
    count, (width, height) = len(across), (100 * _cells.inches(som, 0.35, 3.6, 5.2)).astype(int).tolist()
    fields = {"xs": across.tolist(), "ys": down.tolist(), "value": [0] * count, "text": [""] * count}
    source = models.ColumnDataSource(fields, name="cells")
    mapper = models.LinearColorMapper(palettes.Viridis256, low=0, high=1, nan_color="#eee", name="mapper")
    figure = plotting.figure(
        name="figure",
        frame_width=width,
        frame_height=height,
        x_range=(across.min(), across.max()),
        y_range=(down.min(), down.max()),
        tools="tap,pan,wheel_zoom,reset",
        toolbar_location="above",
        outline_line_color=None,
    )
    figure.axis.visible = figure.grid.visible = False
    figure.toolbar.logo = None
    cells = figure.patches(
        source=source, fill_color={"field": "value", "transform": mapper}, line_color="white"
    )
    cells.nonselection_glyph = None
    cells.selection_glyph = cells.glyph.clone(
        hatch_pattern="x", hatch_color="red", line_color="red", line_width=3
    )
    if som.clusters is not None:
        sides = _cells.borders(som, drawing.array(som.clusters)) * [1, -1]
        figure.segment(*sides.reshape(-1, 4).T, color="black", line_width=2, line_cap="round")
    figure.select_one(models.TapTool).update(renderers=[cells], mode="replace")
    figure.add_tools(models.HoverTool(tooltips="@text", renderers=[cells], visible=False))
    figure.add_layout(models.ColorBar(color_mapper=mapper, width=14, name="bar"), "right")
    return embed.json_item(figure, "map")


def _index(table: Any) -> Any:
    """Return a pandas object's index, or None."""
    return table.index if hasattr(table, "iloc") else None


def _details(details: Any, points: Any) -> dict[str, np.ndarray]:
    """Return each column by its name, as numbers or as objects."""
    if details is None:
        return {}
    names = details if isinstance(details, dict) else getattr(details, "columns", None)
    if names is None:
        name = getattr(details, "name", None) or "details"
        names, details = [name], {name: details}
    found, count, index = {}, len(points), _index(points)
    for name in names:
        column = drawing.listed(details[name])
        # As an array of strings, every text would take the room of the longest.
        texts = isinstance(column, (list, tuple)) and any(isinstance(each, str) for each in column)
        found[str(name)] = column = np.asarray(column, object if texts else None)
        if column.shape != (count,):
            raise ValueError(
                f"details must have one value for each of the {count} points, got shape {column.shape} "
                f"in the column {name!r}"
            )
        if index is not None and (own := _index(details[name])) is not None and not own.equals(index):
            raise ValueError(
                f"details must have the index of points, got another in the column {name!r}; "
                "align it with .loc[points.index], or match by position with .to_numpy()"
            )
    return found


def _text(value: Any) -> str:
    text = str(value)
    if not isinstance(value, str) and text in ("None", "nan", "NaT", "<NA>"):
        return ""
    if isinstance(value, float) and len(text) > 14:  # computed, and not as anyone wrote it
        return f"{value:.7g}"
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"


def _numbers(name: str, values: np.ndarray) -> dict[str, Any]:
    """Return a value for each node, to four digits of their range."""
    known = values[np.isfinite(values)]
    extent = np.ptp(known) or np.abs(known).max() if known.size else 0
    digits = 3 - int(np.floor(np.log10(extent))) if extent else 0
    return {"name": name, "values": [round(x, digits) if np.isfinite(x) else None for x in values.tolist()]}


def _classes(name: str, labels: list[Any]) -> dict[str, Any]:
    """Return a class for each node, or None."""
    numbers = {label: at for at, label in enumerate(sorted(set(labels) - {None}))}
    return {
        "name": name,
        "classes": [_text(each) for each in numbers],
        "values": list(map(numbers.get, labels)),
    }


def _summary(name: str, column: np.ndarray, best: np.ndarray, nodes: int) -> dict[str, Any]:
    """Return each node's mean of a measurement, or its commonest of anything else. Blanks do not count."""
    if column.dtype.kind == "f" or (column.dtype.kind in "iu" and len(np.unique(column)) > 20):
        known = np.isfinite(column)
        sums, counts = (np.bincount(best[known], weights, nodes) for weights in (column[known], None))
        return _numbers(name, sums / np.where(counts > 0, counts, np.nan))
    commonest: dict[int, str] = {}
    for (node, text), _ in Counter(zip(best.tolist(), map(_text, column), strict=True)).most_common():
        if text:
            commonest.setdefault(node, text)
    return _classes(name, [commonest.get(node) for node in range(nodes)])


def _listing(
    som: Map, points: Any, hits: np.ndarray, names: list[str], extra: dict[str, np.ndarray], room: float
) -> dict[str, Any]:
    """Return the header of the table of rows, and as many of each node's nearest as fit in ``room``."""
    nearest = drawing.array(
        maps.nearest_inputs(som, points, min(_MOST_ROWS, max(int(hits.max()), 1)), own=True)
    )
    data, names = som.read(points), names if len(names) <= _MOST_COLUMNS else []
    rows: list[list[Any]] = [[] for _ in hits]
    index = range(data.count) if _index(points) is None else points.index
    for rank in nearest.T:  # a row more for every node that has one, while they fit
        numbers = rank[rank >= 0]
        values = data.read(torch.from_numpy(numbers))[:, : len(names)].cpu().numpy()
        more = [
            [_text(index[number]), *(_text(column[number]) for column in extra.values()), *map(_text, own)]
            for number, own in zip(numbers, values, strict=True)
        ]
        room -= len(_json(more))
        if room < 0 and any(rows):
            break
        for node, row in zip(np.flatnonzero(rank >= 0), more, strict=True):
            rows[node].append(row)
    return {"header": ["row", *extra, *names], "rows": rows}
