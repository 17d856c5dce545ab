"""Bring stored numbers of any type to 8 bits."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
#: What 12 bits come to in a file of 16.
FEW_LEVELS = 17


class Unreadable(Exception):
    """A picture cannot be used. The message says why."""


class OutOfRange(Unreadable):
    """Its numbers do not say what is black and what is white."""


@dataclass
class Levels:
    """The numbers that stand for black and for white, or None to go by each image's type.

    Attributes:
        faint: The low and the high values of each image so far that has lost nearly all its contrast.
    """

    pixel_range: tuple[float, float] | None = None
    faint: list[tuple[float, float]] = field(default_factory=list)

    def eight_bits(self, values: NDArray[Any], white: float | None = None) -> Pixels:
        """Return the values from 0 to 255. ``white`` is a file's own, where its type does not tell it."""
        if values.dtype == np.uint8 and not self.pixel_range:
            return values
        low, high, kind = float(values.min()), float(values.max()), values.dtype.kind
        deep = kind == "u" and (values.itemsize == 2 or high > 255)
        black, white = self.pixel_range or (0, white or (65535 if deep else 255 if kind in "iu" else 1))
        if np.isnan(low):
            raise OutOfRange("pixels must be numbers, got nan")
        if not (self.pixel_range or -0.002 * white <= low <= high <= 1.002 * white):
            raise OutOfRange(
                f"{values.dtype} pixels must be from 0 to {white}, got {low:g} to {high:g}; give them with "
                "no mean taken off, or pass --pixel-range LOW HIGH"
            )
        above: NDArray[Any] = values.astype("f8" if self.pixel_range else "f4") - black
        pixels = np.rint(above * (255 / (white - black))).clip(0, 255).astype(np.uint8)
        left = np.count_nonzero(np.bincount(pixels.ravel()))
        if left <= FEW_LEVELS and len(np.unique(values)) > 4 * left:
            self.faint.append(tuple(np.percentile(values, (0.1, 99.9), method="nearest").tolist()))
        return pixels
