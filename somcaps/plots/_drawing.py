"""What the plots share: their figures, colours and legends, and the checks of what they draw."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from somcaps._checks import check_shape
from somcaps._extras import need

#: For the user's text, in which a dollar sign starts no formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def pyplot() -> Any:
    need("matplotlib", "plot", "somcaps.plots", ImportError)
    from matplotlib import pyplot

    return pyplot


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Any, Any]:
    return pyplot().subplots(rows, columns, figsize=(width, height), squeeze=False, layout="constrained")


def grid(count: int, across: int, width: float, height: float) -> tuple[Any, list[Any]]:
    """Return a figure of this size, and its ``count`` panels, in rows of ``across``."""
    figure, axes = panels(-(-count // across), across, width, height)
    for spare in axes.flat[count:]:
        spare.remove()
    return figure, list(axes.flat[:count])


def single(ax: Any, width: float, height: float) -> tuple[Any, Any]:
    """Return the figure of the user's axes and those, or else new ones of this size."""
    if ax is None:
        figure, [[ax]] = panels(1, 1, width, height)
        return figure, ax
    if not isinstance(ax, pyplot().Axes):
        raise TypeError(f"ax must be one matplotlib Axes, got {type(ax).__name__}")
    return ax.figure.figure, ax  # the first may be a subfigure


def colours(count: int) -> list[Any]:
    """Return a colour for each parent, the same in every plot."""
    known = pyplot().colormaps
    palette = (
        known["tab10"] if count <= 10 else known["tab20"] if count <= 20 else known["turbo"].resampled(count)
    )
    return [palette(index) for index in range(count)]


def shades(name: str) -> Any:
    """Return a colour map in which a gap is grey."""
    return pyplot().colormaps[name].with_extremes(bad="0.85")


def values(name: str, x: Tensor) -> Tensor:
    x = x.detach().cpu().double()
    if x.numel() == 0:
        raise ValueError(f"{name} must not be empty, got shape {tuple(x.shape)}")
    if not x.isfinite().all():
        raise ValueError(
            f"{name} must be finite, got {int((~x.isfinite()).sum())} entries that are inf or NaN"
        )
    return x


def images(name: str, x: Tensor, batch: int | str = "batch", like: Tensor | None = None) -> Tensor:
    """Return values from 0 to 1. If those of ``like``, by default ``x``, lie outside, their range is used."""
    check_shape(name, x, (batch, "channels", "height", "width"), "; for one image, pass images[:1]")
    if x.shape[1] not in (1, 3):
        raise ValueError(f"{name} must have 1 or 3 channels, got {x.shape[1]}")
    x, like = (
        values(name, y) / (255 if y.dtype == torch.uint8 else 1) for y in (x, x if like is None else like)
    )
    low, high = like.aminmax()
    if low < -0.05 or high > 1.05:
        x = (x - low) / (high - low or 1)
    return x.clamp(0, 1)


def array(x: Any) -> np.ndarray:
    """Return what a measure has answered as an array."""
    return x.cpu().numpy() if isinstance(x, Tensor) else x


def listed(items: Any) -> Any:
    """Return a tensor, or a list of tensors, as plain numbers."""
    if isinstance(items, (list, tuple)):
        return [listed(each) for each in items] if items and isinstance(items[0], Tensor) else items
    return items.detach().cpu().tolist() if isinstance(items, Tensor) else items


def names(given: Any, count: int) -> list[str]:
    if given is not None and (isinstance(given, str) or len(given) != count):
        raise ValueError(f"names must be a sequence of {count} names, got {given!r}")
    if given is not None and hasattr(given, "keys") and set(given.keys()) == set(range(count)):
        given = [given[number] for number in range(count)]
    return [str(name) for name in (range(count) if given is None else listed(given))]


def show(ax: Any, image: Tensor) -> None:
    pixels = image[0] if len(image) == 1 else image.permute(1, 2, 0)
    ax.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    ax.set(xticks=[], yticks=[])


def legend(owner: Any, labels: list[str], shades: list[Any], rows: int, title: str | None) -> Any:
    """Put a legend at the right of a figure, or of the user's axes."""
    keys = [pyplot().Rectangle((0, 0), 1, 1, color=shade) for shade in shades]
    place: dict[str, Any] = {"loc": "outside right center"}
    if isinstance(owner, pyplot().Axes):
        place = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    # The labels come afterward, since some versions of matplotlib drop those that start with "_".
    found = owner.legend(keys, [" "] * len(keys), title=title, ncols=-(-len(keys) // rows), **place)
    for text, label in zip(found.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN)
    return found
