"""The pictures that the commands save. Pillow draws them, so they need no extra."""

import io
import math
import os
from collections.abc import Sequence
from functools import cache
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
_COLOURS = {"train": "#08408c", "validation": "#d9600a"}


def save(image: Image.Image, path: str | os.PathLike[str]) -> None:
    """Write a PNG file, whole or not at all."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    write_result(Path(os.path.expanduser(path)), ".png", buffer.getvalue)


@cache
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


def gallery(images: Tensor, rows: Sequence[str], columns: Sequence[str]) -> Image.Image:
    """Return images ``(rows, columns, C, H, W)`` from 0 to 1 as a table. Only three channels make colour."""
    font, zoom = _font(14), max(1, round(56 / images.shape[-1]))
    pixels = (
        (255 * images.clamp(0, 1)).round().byte().cpu().repeat_interleave(zoom, 3).repeat_interleave(zoom, 4)
    )
    columns, (height, width) = [_short(name) for name in columns], pixels.shape[3:]
    left = 12 + round(max(map(font.getlength, rows)))
    across, down = 4 + round(max(width, *map(font.getlength, columns))), 4 + height
    picture = Image.new("RGB", (left + across * len(columns), 24 + down * len(rows)), "white")
    draw = ImageDraw.Draw(picture)
    for column, name in enumerate(columns):
        draw.text((left + across * column + width / 2, 12), name, "black", font, "mm")
    for row, name in enumerate(rows):
        draw.text((left - 6, 24 + down * row + height / 2), name, "black", font, "rm")
        for column, image in enumerate(pixels[row]):
            array = (image.permute(1, 2, 0) if len(image) == 3 else image[0]).numpy()
            picture.paste(Image.fromarray(array), (left + across * column, 24 + down * row))
    return picture


def _ticks(low: float, high: float, least: float) -> list[float]:
    """Return a few round numbers, at least ``least`` apart, from ``low`` or under to ``high`` or over."""
    rough = max((high - low) / 5, least)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
    first = math.floor(low / step)
    return [step * at for at in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _chart(title: str, lines: dict[str, dict[int, float]], kept: int | None) -> Image.Image:
    """Return a chart of each split's values by epoch."""
    picture, font = Image.new("RGB", (440, 320), "white"), _font(13)
    draw, (left, top, right, bottom) = ImageDraw.Draw(picture), (60, 34, 420, 276)
    values = [value for line in lines.values() for value in line.values()]
    xs = _ticks(0, max(map(max, lines.values())), 1)
    ys = _ticks(min(0, *values), max(values), 1e-6)

    def place(x: float, y: float) -> tuple[float, float]:
        return left + (right - left) * x / xs[-1], bottom - (bottom - top) * (y - ys[0]) / (ys[-1] - ys[0])

    for y in ys:
        draw.line([place(0, y), place(xs[-1], y)], "gainsboro")
        draw.text((left - 6, place(0, y)[1]), f"{y:.4g}", "dimgray", font, "rm")
    for x in xs:
        draw.text((place(x, 0)[0], bottom + 12), f"{x:g}", "dimgray", font, "mm")
    if kept:
        draw.line([place(kept, ys[0]), place(kept, ys[-1])], "gray")
    draw.text((left, 16), title, "black", font, "lm")
    draw.text(((left + right) / 2, 306), f"epoch (kept: {kept})" if kept else "epoch", "black", font, "mm")
    for at, (split, line) in enumerate(reversed(lines.items())):
        points = [place(*point) for point in line.items()]
        draw.line(points, _COLOURS[split], 2)
        for x, y in points:
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), _COLOURS[split])
        draw.text((right - 85 * at, 16), split, _COLOURS[split], font, "rm")
    return picture


def curves(history: Sequence[dict[str, Any]], kept: int | None) -> Image.Image:
    """Return the loss of each epoch, beside its validation error if there is one."""

    def line(name: str) -> dict[int, float]:
        return {entry["epoch"]: entry[name] for entry in history if name in entry}

    charts = [_chart("loss", {split: found for split in _COLOURS if (found := line(f"{split}_loss"))}, kept)]
    if errors := {epoch: 100 * (1 - share) for epoch, share in line("validation_accuracy").items()}:
        charts.append(_chart("error, %", {"validation": errors}, kept))
    return Image.fromarray(np.hstack([np.asarray(chart) for chart in charts]))
