"""The pictures that the commands save. Pillow draws them, so they need no extra."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from somcaps._checks import one_line
from somcaps.training.folders import write_result

# With more classes, the confusion matrix has no room for names and counts.
MAX_NAMED = 64
_BLUE = np.array([8, 64, 140])


def save(image: Image.Image, path: str | os.PathLike[str]) -> None:
    """Write a PNG file, whole or not at all."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    write_result(Path(os.path.expanduser(path)), ".png", buffer.getvalue)


def _font(size: int) -> Any:
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):  # Pillow's own has few accents
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)


def _short(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= 32 else text[:29] + "..."


def confusion(counts: Tensor, classes: Sequence[str]) -> Image.Image:
    """Return the matrix, each cell shaded by its share of its row."""
    shares = (counts / counts.sum(1, keepdim=True).clamp(min=1)).sqrt().numpy()
    shaded = Image.fromarray((255 - np.uint8(247 * shares)).astype(np.uint8))
    matrix = Image.merge(
        "RGB", [shaded.point(lambda v, c=c: 255 - (255 - v) * (255 - c) // 247) for c in _BLUE.tolist()]
    )
    font, named = _font(14), len(classes) <= MAX_NAMED
    names = [_short(name) for name in classes] if named else []
    cell = (
        max(40, round(font.getlength(str(int(counts.max())))) + 8) if named else max(1, 1000 // len(classes))
    )
    side, margin = cell * len(classes), 36 + round(max(map(font.getlength, names), default=0))

    # The names are drawn once, down the left, and turned to run along the bottom.
    def strip(title: str) -> Image.Image:
        image = Image.new("RGB", (margin, side), "white")
        for at, name in enumerate(names):
            ImageDraw.Draw(image).text((margin - 6, (at + 0.5) * cell), name, "black", font, "rm")
        heading = Image.new("RGB", (side, 24), "white")
        ImageDraw.Draw(heading).text((side / 2, 12), title, "dimgray", font, "mm")
        image.paste(heading.rotate(90 if title == "true" else -90, expand=True))
        return image

    picture = Image.new("RGB", (margin + side + 10, margin + side + 10), "white")
    picture.paste(matrix.resize((side, side), Image.Resampling.NEAREST), (margin, 10))
    picture.paste(strip("true"), (0, 10))
    picture.paste(strip("predicted").rotate(90, expand=True), (margin, side + 10))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((margin - 1, 9, margin + side, 10 + side), outline="lightgray")
    for row, column in counts.nonzero().tolist() if named else ():
        centre = margin + (column + 0.5) * cell, 10 + (row + 0.5) * cell
        draw.text(
            centre,
            str(int(counts[row, column])),
            "white" if shares[row, column] > 0.6 else "black",
            font,
            "mm",
        )
    return picture


def regions(photo: Image.Image, votes: Tensor, caption: str) -> Image.Image:
    """Return the photo beside a copy that is lit where ``votes`` ``(rows, columns)`` are highest."""
    scale = 320 / max(photo.size)
    photo = photo.resize((max(1, round(photo.width * scale)), max(1, round(photo.height * scale))))
    above = votes - votes.min().clamp(min=0)
    strength = (above.clamp(min=0) / above.max().clamp(min=1e-12)).numpy()
    mask = Image.fromarray(np.rint(30 + 225 * strength).astype(np.uint8))
    lit = Image.composite(
        photo, Image.new("RGB", photo.size), mask.resize(photo.size, Image.Resampling.BILINEAR)
    )
    picture = Image.new("RGB", (max(2 * photo.width + 6, 320), photo.height + 26), "white")
    picture.paste(photo, (0, 26))
    picture.paste(lit, (photo.width + 6, 26))
    ImageDraw.Draw(picture).text((4, 13), one_line(caption), "black", _font(14), "lm")
    return picture
