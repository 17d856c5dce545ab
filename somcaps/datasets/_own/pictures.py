"""Open a picture, or say why it cannot be read, and bring it to the size that a net takes."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from somcaps.datasets._own.levels import Levels, Pixels, Unreadable
from somcaps.datasets._own.viewing import as_shown, in_mode
from somcaps.datasets._reading import misdownloaded

MAX_PIXELS = 120_000_000
# And TIFF. Pillow knows more, but some of them start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")
_READ = ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .pnm .avif .jp2"
# These are pictures too, and must be reported rather than skipped.
_UNREAD = ".heic .heif .jxl .dng .cr2 .cr3 .nef .arw .dcm .psd .svg"
SUFFIXES = frozenset(f"{_READ} {_UNREAD}".split())


def is_image(name: str) -> bool:
    """Return whether a file of this name claims to be a picture."""
    return os.path.splitext(name)[1].lower() in SUFFIXES


@contextmanager
def reading_pictures() -> Iterator[None]:
    """Let Pillow read large metadata, and hide its warnings. Both are global: call this outside threads."""
    usual, PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = usual


def upright(picture: Any, levels: Levels) -> Image.Image | Pixels:
    """Return a path, bytes or a Pillow image in 8-bit sRGB, as a viewer shows it; or an array in 8 bits."""
    if isinstance(picture, np.ndarray):
        return levels.eight_bits(picture)
    try:
        with _opened(picture) as image:
            if image.width * image.height > MAX_PIXELS:  # known from the header, before anything is unpacked
                raise Image.DecompressionBombError
            return as_shown(image, levels)
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        if "MAX_TEXT" in str(error):
            raise Unreadable(f"its metadata is over {PngImagePlugin.MAX_TEXT_MEMORY >> 20} MiB") from None
        if re.search("unknown pixel mode|samples per pixel", str(error)):
            raise Unreadable(
                "Pillow cannot read this depth and these channels; give it as an array"
            ) from None
        raise Unreadable(getattr(error, "strerror", None) or f"damaged ({error})") from None


@contextmanager
def _opened(picture: Any) -> Iterator[Image.Image]:
    if isinstance(picture, Image.Image):
        yield picture
        return
    suffix = "" if isinstance(picture, bytes) else os.path.splitext(picture)[1].lower()
    if not isinstance(picture, bytes) and os.path.exists(picture) and not os.path.isfile(picture):
        raise Unreadable("not a regular file")
    with io.BytesIO(picture) if isinstance(picture, bytes) else open(picture, "rb") as file:
        start = file.read(16)
        # A camera's raw file would open as a TIFF of its thumbnail.
        unread, tiff = suffix in _UNREAD.split(), start[:4] in TiffImagePlugin.PREFIXES
        file.seek(0)
        Image.init()
        try:
            if tiff and not unread:
                yield TiffImagePlugin.TiffImageFile(file)  # whose errors, unlike those of `open`, say why
            else:
                yield Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            why = f"{suffix} files are not read" if unread else "damaged, or in a format that is not read"
            raise Unreadable(
                (not unread and misdownloaded(start)) or f"{why}; save it as JPEG or PNG"
            ) from None


def fitted(picture: Any, shape: tuple[int, ...], levels: Levels | None = None) -> Pixels:
    """Return the picture as uint8 of ``shape``, ``(C, H, W)``."""
    channels, size = shape[0], (shape[2], shape[1])
    image = upright(picture, levels or Levels())
    if isinstance(image, np.ndarray):
        if image.shape == shape:
            return image
        if len(image) == channels:
            planes = (Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC) for plane in image)
            return np.stack([np.asarray(plane) for plane in planes])
        if len(image) not in (1, 3):
            raise Unreadable(f"has {len(image)} channels, where {channels} are needed")
        image = Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))
    if channels not in (1, 3):
        raise Unreadable(f"is a picture, where an array of {channels} channels is needed")
    image = in_mode(image, "L" if channels == 1 else "RGB").resize(size, Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
