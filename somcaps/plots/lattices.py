"""Pictures of a map, with a cell for each node. ``som`` is an estimator, its pipeline, or a router."""

import math
import textwrap
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from somcaps import maps
from somcaps.maps.adapter import Map, as_map, check_aligned
from somcaps.plots import _cells
from somcaps.plots import _drawing as drawing
from somcaps.routing.som_rule import check_lattice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PLANES = 64


def u_matrix(som: Any, *, ax: "Axes | None" = None) -> "Figure":
    """Shade each node by its mean distance from its neighbours. Dark ridges part light clusters."""
    som = as_map(som)
    distances = drawing.values("the map's nodes", torch.as_tensor(maps.u_matrix(som))).flatten().numpy()
    figure, axes, cells = _cells.draw(som, ax, 0.2, 0.9, "U-matrix")
    cells.set(array=distances, cmap="bone_r", edgecolor="0.75")
    axes.figure.colorbar(cells, ax=axes, label="distance")
    return figure


def clusters(som: Any, *, names: Sequence[object] | None = None, ax: "Axes | None" = None) -> "Figure":
    """Outline and name the clusters over the U-matrix. A border that follows a dark ridge is a real gap.

    Args:
        som: A map that has ``n_clusters``.
        names: A name for each cluster.
    """
    som = as_map(som)
    if som.clusters is None:
        raise ValueError("som must have clusters, got none; call its recut(n_clusters) first")
    groups, centres = drawing.array(som.clusters), _cells.corners(som).mean(1)
    titles = drawing.names(names, int(groups.max()) + 1)
    figure = u_matrix(som, ax=ax)
    ax = ax or figure.axes[0]
    from matplotlib.collections import LineCollection

    ax.add_collection(LineCollection(list(_cells.borders(som, groups)), colors="orangered", capstyle="round"))
    ax.set_title("clusters")
    box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "orangered", "alpha": 0.9}
    for cluster, title in enumerate(titles):
        # The most crowded of its own nodes, since the middle of a cluster in parts can lie outside it.
        own = centres[groups == cluster]
        x, y = own[np.exp(-np.square(own[:, None] - own).sum(-1) / 8).sum(1).argmax()]
        ax.text(x, y, title, size=8, ha="center", va="center", bbox=box, in_layout=False, **drawing.PLAIN)
    return figure


def _column(column: Any, titles: list[str]) -> int:
    if isinstance(column, Integral) and 0 <= int(column) < len(titles):
        return int(column)
    if column not in titles:
        raise ValueError(f"columns must be among {titles}, or numbers below {len(titles)}, got {column!r}")
    return titles.index(column)


def component_planes(
    som: Any, columns: Any = None, *, names: Sequence[object] | None = None, ax: Any = None
) -> "Figure":
    """Shade the map by each column in turn, in that column's own units.

    Args:
        columns: A name or a number, or several. By default all, if there are at most 64.
        names: A name for each of the map's columns. By default, those of the frame that it was fitted to.
        ax: Where to draw: one `Axes` for each column that is drawn.
    """
    som = as_map(som)
    drawing.values("the map's nodes", som.seen_nodes())
    (usual, values), (width, height) = som.shown(), _cells.inches(som, 0, 2, 2)
    titles = drawing.names(usual if names is None else names, values.shape[1])
    if columns is None and len(titles) > _MOST_PLANES:
        raise ValueError(f"columns must pick some of the {len(titles)} columns, got None")
    columns = range(len(titles)) if columns is None else drawing.listed(columns)
    chosen = [_column(each, titles) for each in ([columns] if np.ndim(columns) == 0 else columns)]
    if not chosen:
        raise ValueError("columns must hold at least one column, got none")
    if ax is None:
        across = min(len(chosen), max(4, math.ceil(math.sqrt(len(chosen)))))
        down = math.ceil(len(chosen) / across)
        ax = drawing.grid(
            len(chosen), across, across * (max(width, 1.2) + 0.8), down * (max(height, 1) + 0.4)
        )[1]
    elif np.size(ax) != len(chosen):
        raise ValueError(f"ax must hold {len(chosen)} Axes, one for each column, got {np.size(ax)}")
    for column, panel in zip(chosen, np.ravel(ax), strict=True):
        figure, _, cells = _cells.draw(som, panel, 0.2, 0, textwrap.fill(titles[column], 24))
        cells.set(array=values[:, column], cmap=drawing.shades("viridis"), edgecolor="face")
        panel.figure.colorbar(cells, ax=panel, shrink=0.85)
    return figure


def nodes(som: Any, shape: tuple[int, int] | None = None, *, ax: "Axes | None" = None) -> "Figure":
    """Draw each node in its cell, in the columns' own units and on one scale.

    Args:
        shape: ``(height, width)``, if each row is a flattened field; empty columns are then grey. By default
            a node is a curve over the columns, such as a spectrum, in the colour of its cluster.
    """
    som = as_map(som)
    drawing.values("the map's nodes", som.seen_nodes())
    values = som.shown()[1]
    low, high = np.nanmin(values), np.nanmax(values)
    if shape is not None:
        if math.prod(shape := check_lattice("shape", shape)) != values.shape[1]:
            raise ValueError(f"shape must hold the map's {values.shape[1]} columns, got {shape}")
        figure, ax = _mosaic(som, torch.tensor(values).reshape(-1, 1, *shape), ax, "nodes", torch.nan)
        if 1 / 4 < -low / (high or 1) < 4 and high > 0:  # anomalies, which are white at zero
            low, high = -max(-low, high), max(-low, high)
        ax.images[-1].set(cmap=drawing.shades("RdBu_r" if low == -high else "viridis"), clim=(low, high))
        ax.figure.colorbar(ax.images[-1], ax=ax, shrink=0.85)
        return figure
    figure, ax, cells = _cells.draw(som, ax, 0.6, 0, f"nodes, each from {low:.3g} to {high:.3g}")
    cells.set_facecolor("0.94")
    groups = np.zeros(len(values), int) if som.clusters is None else drawing.array(som.clusters)
    colours, across = drawing.colours(groups.max() + 1), np.linspace(-0.42, 0.42, values.shape[1])
    ups = 0.66 * (values - (low + high) / 2) / (high - low or 1)
    for (x, y), up, group in zip(_cells.corners(som).mean(1), ups, groups, strict=True):
        ax.plot(x + across, y - up, "-" if len(up) > 1 else ".", color=colours[group], linewidth=0.9)
    return figure


def hit_map(som: Any, points: Any, *, ax: "Axes | None" = None) -> "Figure":
    """Shade each node by how many of the ``points`` it wins, and write the count. An idle node is grey."""
    som, hits = as_map(som), drawing.array(maps.hit_map(som, points)).flatten()
    counts = [f"{n / 1000:.0f}k" if n > 9999 else str(n or "") for n in hits]
    title = f"{(hits == 0).sum()} of {len(hits)} nodes idle"
    figure, axes, cells = _cells.draw(som, ax, 0.08 * max(3, *map(len, counts)), 0.9, title)
    cells.set(array=np.ma.masked_equal(hits, 0), cmap=drawing.shades("viridis"), clim=(0, max(hits.max(), 1)))
    ticks = drawing.pyplot().MaxNLocator(5, integer=True)
    axes.figure.colorbar(cells, ax=axes, label="points won", ticks=ticks)
    _cells.write(axes, cells, counts)
    return figure


def value_map(som: Any, points: Any, values: Any, *, ax: "Axes | None" = None) -> "Figure":
    """Shade each node by the mean of a variable over the points that it wins. A node with none is grey.

    Args:
        points: ``(N, D)``.
        values: ``(N,)`` numbers or flags, in the order of the points, such as an outcome. Gaps do not count.
    """
    check_aligned("values", values, points)
    som, best = as_map(som), drawing.array(maps.best_nodes(som, points))
    try:
        numbers = np.asarray(drawing.listed(values), float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"values must be numbers; label_map shows classes: {error}") from None
    if numbers.shape != best.shape:
        raise ValueError(f"values must have shape {best.shape}, one for each point, got {numbers.shape}")
    known, count = np.isfinite(numbers), len(som.nodes)
    sums, hits = (np.bincount(best[known], each, count) for each in (numbers[known], None))
    name = getattr(values, "name", None) or "value"
    figure, axes, cells = _cells.draw(som, ax, 0.2, 0.9, f"mean {name}")
    cells.set(array=sums / np.ma.masked_equal(hits, 0), cmap=drawing.shades("viridis"))
    axes.figure.colorbar(cells, ax=axes)
    return figure


def _number_labels(labels: Any, names: Sequence[object] | None) -> tuple[Any, list[str]]:
    """Return the labels as integers from 0, and a name for each integer."""
    labels = np.asarray(drawing.listed(labels))
    if labels.dtype.kind == "f" and (fractions := labels[labels % 1 > 0]).size:
        raise ValueError(f"labels must name classes, got {fractions[0]}; value_map shows a measurement")
    if names is None:
        classes, numbers = np.unique(
            labels.astype(str) if labels.dtype == object else labels, return_inverse=True
        )
        whole = "{:.0f}" if classes.dtype.kind == "f" else "{}"
        return numbers.reshape(labels.shape), [whole.format(name) for name in classes]
    if labels.dtype.kind not in "biu":
        raise TypeError(f"labels must be integers if names is given, got {labels.dtype}")
    return labels, drawing.names(names, max(len(names), int(labels.max(initial=0)) + 1))


def label_map(
    som: Any, points: Any, labels: Any, *, names: Sequence[object] | None = None, ax: "Axes | None" = None
) -> "Figure":
    """Colour each node by the commonest label among the points that it wins. A node with none is left blank.

    Labels of up to two characters are written in the cells. Longer ones get a legend, and words a number.

    Args:
        points: ``(N, D)``.
        labels: ``(N,)``, numbers or text.
        names: A name for each label, if those are integers from 0.
    """
    check_aligned("labels", labels, points)
    som, (numbers, titles) = as_map(som), _number_labels(labels, names)
    commonest = drawing.array(maps.label_map(som, points, numbers)).flatten().tolist()
    shown, colours = sorted(set(commonest) - {-1}), dict(enumerate(drawing.colours(len(titles))))
    short = all(len(titles[k]) <= 2 for k in shown)
    figure, axes, cells = _cells.draw(som, ax, 0.2, 0, "commonest label")
    cells.set_facecolor([colours.get(k, "0.96") for k in commonest])
    if short or not any(titles[k].lstrip("-")[:1].isdigit() for k in shown):  # ours would pass for theirs
        _cells.write(axes, cells, ["" if k < 0 else titles[k] if short else str(k) for k in commonest])
    if shown and (not short or not axes.texts):
        keys = [f"{k}: {titles[k]}" if axes.texts else titles[k] for k in shown]
        legend = drawing.legend(ax or figure, keys, [colours[k] for k in shown], 14, None)
        if ax is None:
            box = legend.get_window_extent()
            figure.set_figwidth(figure.get_figwidth() + box.width / figure.dpi + 0.2)
            figure.set_figheight(max(figure.get_figheight(), box.height / figure.dpi + 0.2))
    return figure


def nearest_inputs(som: Any, points: Any, inputs: Any, *, ax: "Axes | None" = None) -> "Figure":
    """Show at each node the nearest of the inputs that it wins. A node with none is left blank.

    Args:
        points: ``(N, D)``.
        inputs: What the points stand for: images ``(N, C, H, W)``, or N texts, of which the start is shown.
    """
    som = as_map(som)
    check_aligned("inputs", inputs, points)
    nearest = drawing.array(maps.nearest_inputs(som, points, own=True))[:, 0]
    if isinstance(inputs, str) or not hasattr(inputs, "__len__"):
        raise TypeError(f"inputs must be images or a sequence of texts, got {type(inputs).__name__}")
    if len(inputs) != len(points):
        raise ValueError(
            f"inputs must hold one input for each of the {len(points)} points, got {len(inputs)}"
        )
    shape = tuple(getattr(inputs, "shape", ()))
    if len(shape) > 1:
        if len(shape) != 4:
            raise ValueError(f"inputs must have shape (points, channels, height, width), got {shape}")
        rows = nearest.clip(nearest[nearest >= 0].min())
        tiles = drawing.images("inputs", torch.as_tensor(inputs[rows]))
        tiles[torch.from_numpy(nearest < 0)] = 1
        return _mosaic(som, tiles, ax, "nearest inputs", 1.0)[0]
    texts = list(drawing.listed(inputs))
    if not np.isscalar(texts[0]):
        raise TypeError(
            f"inputs must be texts, or images stacked in one tensor, got {type(texts[0]).__name__}"
        )
    figure, ax, cells = _cells.draw(som, ax, 0.8, 0, "nearest inputs")
    cells.set_facecolor(["0.92"] * len(nearest))
    lines = ["" if n < 0 else textwrap.fill(str(texts[n]), 12, max_lines=3, placeholder="…") for n in nearest]
    _cells.write(ax, cells, lines, least=0)
    return figure


def _mosaic(som: Map, tiles: Tensor, ax: "Axes | None", title: str, blank: float) -> tuple["Figure", Any]:
    # A blank line parts the images. The odd rows of a hexagonal lattice lie half an image to the right.
    (rows, columns), tiles = som.shape, nn.functional.pad(tiles, (0, 1, 0, 1), value=blank)
    shift = tiles.shape[3] // 2 if som.topology == "hexagonal" and rows > 1 else 0
    strips = [
        nn.functional.pad(torch.cat(list(row), 2), (shift, 0) if down % 2 else (0, shift), value=blank)
        for down, row in enumerate(tiles.split(columns))
    ]
    whole = torch.cat(strips, 1)[:, :-1, :-1]
    inches = min(max(0.45 * max(rows, columns), 4.5), 12) / max(whole.shape[1:])
    figure, axes = drawing.single(ax, max(inches * whole.shape[2], 2.4) + 0.1, inches * whole.shape[1] + 0.4)
    drawing.show(axes, whole)
    axes.images[-1].set_interpolation("antialiased")
    axes.set(title=title, frame_on=False)
    return figure, axes
