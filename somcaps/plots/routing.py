"""Pictures of a router: its wins, its winners over an image, and the paths of its parents."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from somcaps._checks import check_floats, check_number, check_pair, check_shape
from somcaps.plots import _drawing as drawing
from somcaps.routing.som import SOMRouting

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def wins(
    counts: Tensor | SOMRouting, *, names: Sequence[object] | None = None, ax: "Axes | None" = None
) -> "Figure":
    """Draw a bar of wins for each parent, and mark those with none as idle.

    Args:
        counts: A `SOMRouting`, for its ``win_counts``; or ``(J,)``, such as ``assignments.sum((0, 1))``.
        names: A name for each parent.
    """
    counts = counts.win_counts if isinstance(counts, SOMRouting) else counts
    heights = drawing.values("counts", check_shape("counts", counts, ("parents",))).tolist()
    labels, idle = drawing.names(names, len(heights)), [j for j, height in enumerate(heights) if height == 0]
    given = ax is not None
    figure, ax = drawing.single(ax, min(max(5, 0.3 * len(heights)), 16), 2.8)
    ax.bar(range(len(heights)), heights, color=drawing.colours(len(heights)))
    ax.set_xticks(
        range(len(heights)), labels, rotation=90 if max(map(len, labels)) > 3 else 0, **drawing.PLAIN
    )
    ax.set(xlabel="parent", ylabel="votes won", title=f"{len(idle)} of {len(heights)} parents idle")
    ax.set_ylim(bottom=min(0, *heights))
    if idle:
        ax.plot(idle, [0] * len(idle), "x", color="red", markersize=9, clip_on=False, zorder=5, label="idle")
        if given:
            ax.legend()
        else:
            figure.legend(loc="outside right upper")
    return figure


def winners(
    images: Tensor,
    assignments: Tensor,
    grid_size: int | tuple[int, int],
    *,
    margin: float = 0.0,
    names: Sequence[object] | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Colour each position of the capsule grid by the parent that took most of its votes, over the image.

    A position stays clear if its votes are absent or its best parents tie.

    Args:
        images: ``(B, C, H, W)``; each gets a panel.
        assignments: ``(B, N, J)``, from ``layer.assignments(children)``.
        grid_size: The children's rows and columns, as `PrimaryCaps.grid_size` gives them.
        margin: Pixels between the edge of the image and the grid. Unpadded convolutions need
            ``(receptive field - total stride) / 2`` to centre each cell on what it saw.
        names: A name for each parent.
        ax: Where to draw, if there is one image.
    """
    images = drawing.images("images", images, "batch" if ax is None else 1)
    weights = drawing.values(
        "assignments", check_shape("assignments", assignments, (len(images), "votes", "parents"))
    )
    (rows, columns), (_, num_votes, num_parents) = check_pair("grid_size", grid_size), weights.shape
    if num_votes % (rows * columns):
        raise ValueError(
            f"grid_size must divide the {num_votes} votes evenly, got {rows} x {columns} positions"
        )
    height, width = images.shape[2:]
    if 2 * check_number("margin", margin, 0) >= min(height, width):
        raise ValueError(f"margin must be under half of the {height} x {width} image, got {margin}")
    labels, colours = drawing.names(names, num_parents), drawing.colours(num_parents)

    taken = weights.unflatten(1, (rows, columns, -1)).sum(3)
    best, winner = taken.max(-1)
    clear = ((taken == best.unsqueeze(-1)).sum(-1) > 1) | (taken == 0).all(-1)
    tint = torch.tensor(colours, device="cpu")[winner]
    tint[..., 3] = torch.where(clear, 0.0, 0.55)

    if ax is None:
        across = min(len(images), 4)
        down = -(-len(images) // across)
        figure, axes = drawing.grid(len(images), across, 1.2 + 2.2 * across, max(2.2 * down, 2.8))
    else:
        figure, axes = drawing.single(ax, 0, 0)[0], [ax]
    for panel, image, cells in zip(axes, images, tint, strict=True):
        drawing.show(panel, image)
        extent = (margin - 0.5, width - margin - 0.5, height - margin - 0.5, margin - 0.5)
        panel.imshow(cells.numpy(), extent=extent, interpolation="nearest")
        panel.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    shown = winner[~clear].unique().tolist()
    if shown:
        drawing.legend(ax or figure, [labels[j] for j in shown], [colours[j] for j in shown], 10, "parent")
    return figure


def trajectories(
    history: Tensor | Sequence[Tensor], *, names: Sequence[object] | None = None, ax: "Axes | None" = None
) -> "Figure":
    """Draw each parent's path from a ring (first) to a named dot (last).

    Parents of more than two dimensions are projected on the history's first two principal components.

    Args:
        history: ``(steps, J, D)``, or a list of ``router.parents.clone()``, one for each step.
        names: A name for each parent.
    """
    if not isinstance(history, Tensor):
        if not isinstance(history, Sequence) or not history:
            raise ValueError(f"history must be a tensor or a list of at least one, got {history!r}")
        shape = check_floats("each of history", history[0], ("parents", "dim")).shape
        if any(check_floats("each of history", step, shape) is history[0] for step in history[1:]):
            raise ValueError(
                "history must hold copies, got one tensor repeated; append router.parents.clone()"
            )
        history = torch.stack([step.detach().cpu() for step in history])
    points = drawing.values("history", check_floats("history", history, ("steps", "parents", "dim")))
    labels, titles = drawing.names(names, points.shape[1]), ["dimension 0", "dimension 1"]
    if points.shape[2] == 1:
        steps = torch.arange(len(points), device="cpu")[:, None, None].expand_as(points)
        points, titles = torch.cat([steps, points], -1), ["step", "dimension 0"]
    elif points.shape[2] > 2:
        centred = points - points.mean((0, 1))
        variances, directions = torch.linalg.eigh(centred.flatten(0, 1).t() @ centred.flatten(0, 1))
        points, shares = centred @ directions[:, [-1, -2]], (variances / variances.sum()).nan_to_num().abs()
        titles = [f"component {k} ({shares[-k]:.0%} of the variance)" for k in (1, 2)]
    figure, ax = drawing.single(ax, 5, 4.2)
    for path, label, colour in zip(
        points.transpose(0, 1).numpy(), labels, drawing.colours(len(labels)), strict=True
    ):
        ax.plot(*path.T, color=colour, linewidth=1)
        ax.scatter(*path[[0, -1]].T, facecolors=["white", colour], edgecolors=[colour], zorder=3)
        ax.annotate(label, path[-1], xytext=(4, 4), textcoords="offset points", **drawing.PLAIN)
    ax.set(xlabel=titles[0], ylabel=titles[1])
    ax.margins(0.08)
    return figure
