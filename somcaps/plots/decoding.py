"""Pictures of what a decoder makes of capsules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from somcaps._checks import check_floats, check_int, check_number
from somcaps._modes import evaluating
from somcaps.plots import _drawing as drawing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _gallery(rows: Sequence[Tensor], names: Sequence[str]) -> tuple["Figure", Any]:
    figure, axes = drawing.panels(len(rows), len(rows[0]), 1.3 + 0.8 * len(rows[0]), 0.3 + 0.8 * len(rows))
    for row, images, name in zip(axes, rows, names, strict=True):
        row[0].set_ylabel(name, rotation=0, ha="right", va="center", **drawing.PLAIN)
        for ax, image in zip(row, images, strict=True):
            drawing.show(ax, image)
    return figure, axes


def reconstructions(images: Tensor, *decoded: Tensor, names: Sequence[object] | None = None) -> "Figure":
    """Draw a row of images, and below it a row for each batch of their reconstructions.

    Args:
        images: ``(B, C, H, W)``.
        decoded: One or more batches of B images, such as one for each of two overlapping digits.
        names: A name for each row, the first included.
    """
    if not decoded:
        raise ValueError("decoded must hold at least one batch of reconstructions, got none")
    rows = [drawing.images("images", images)]
    rows += [drawing.images("each of decoded", batch, len(images), images) for batch in decoded]
    if names is None:
        names = ["input", *[f"decoded {k}" if len(decoded) > 1 else "decoded" for k in range(1, len(rows))]]
    return _gallery(rows, drawing.names(names, len(rows)))[0]


def sweep(
    decoder: nn.Module,
    capsules: Tensor,
    parent: int,
    dimensions: int | Sequence[int],
    *,
    offsets: Sequence[float] = (-0.25, -0.15, -0.05, 0.0, 0.05, 0.15, 0.25),
) -> "Figure":
    """Draw what the decoder makes of one capsule as one of its dimensions moves, the others masked.

    Args:
        decoder: Takes ``(B, J, D)`` to images. It runs in eval mode, and is left in the mode it had.
        capsules: One sample's, ``(J, D)``.
        parent: The capsule to keep.
        dimensions: The dimension to move, or several, for a row each.
        offsets: What to add to it, for a column each.
    """
    if not isinstance(decoder, nn.Module):
        raise TypeError(f"decoder must be a torch.nn.Module, got {type(decoder).__name__}")
    num_parents, dim = check_floats("capsules", capsules, ("parents", "dim"), "; pass capsules[0]").shape
    parent, dimensions = drawing.listed(parent), drawing.listed(dimensions)
    if check_int("parent", parent, 0) >= num_parents:
        raise ValueError(f"parent must be from 0 to {num_parents - 1}, got {parent}")
    moved = [
        check_int("dimensions", d, 0)
        for d in (dimensions if isinstance(dimensions, Sequence) else [dimensions])
    ]
    if not moved or max(moved) >= dim:
        raise ValueError(f"dimensions must be one or more of 0 to {dim - 1}, got {dimensions!r}")
    steps = [check_number("each of offsets", offset) for offset in drawing.listed(offsets)]
    if not steps:
        raise ValueError("offsets must hold at least one number, got none")

    device, capsules = next(decoder.parameters(), capsules).device, capsules.detach().cpu()
    batch = capsules.new_zeros(len(moved), len(steps), num_parents, dim)
    batch[:, :, parent] = capsules[parent]
    for row, dimension in zip(batch, moved, strict=True):
        row[:, parent, dimension] += capsules.new_tensor(steps)
    with torch.no_grad(), evaluating(decoder):
        decoded = [decoder(row.to(device)) for row in batch]
    rows = [drawing.images("the decoder's output", row, len(steps), decoded[0]) for row in decoded]
    figure, axes = _gallery(rows, [f"dimension {dimension}" for dimension in moved])
    for ax, step in zip(axes[0], steps, strict=True):
        ax.set_title(f"{step:+.3g}" if step else "0", fontsize="medium")
    return figure
