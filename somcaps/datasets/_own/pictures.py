"""Turn a picture into pixels that do not depend on how it was saved."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from somcaps.datasets._reading import misdownloaded

Pixels = NDArray[np.uint8]

MAX_PIXELS = 120_000_000
# Pillow knows more, but some of them start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")
_READ = ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .pnm .avif .jp2"
# These are pictures too, and must be reported rather than passed over.
_UNREAD = ".heic .heif .jxl .dng .cr2 .cr3 .nef .arw .dcm .psd .svg"
SUFFIXES = frozenset(f"{_READ} {_UNREAD}".split())


class Unreadable(Exception):
    """A picture cannot be used. The message says why."""


def is_image(name: str) -> bool:
    """Return whether a file of this name claims to be a picture."""
    return os.path.splitext(name)[1].lower() in SUFFIXES


def describe(shape: tuple[int, ...]) -> dict[str, Any]:
    """Return what `fitted` does, for a program that has to do the same."""
    channels, height, width = shape
    return {
        "channels": channels,
        "height": height,
        "width": width,
        "orientation": "turned by the EXIF tag",
        "colour": {1: "grey (ITU-R 601 luma of sRGB)", 3: "sRGB"}.get(channels, "as in training"),
        "transparency": "over white",
        "resize": "the whole image, by Pillow's bicubic filter",
        "layout": "NCHW",
        "range": [0.0, 1.0],
    }


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """Hide Pillow's warnings about metadata and size. Filters are global: enter this outside any thread."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def upright(picture: Any) -> Image.Image | Pixels:
    """Return a path or Pillow image in 8-bit sRGB, as a viewer shows it. An array is returned as it is."""
    if isinstance(picture, np.ndarray):
        return picture
    try:
        if isinstance(picture, Image.Image):
            return _as_shown(picture)
        if os.path.exists(picture) and not os.path.isfile(picture):
            raise Unreadable("not a regular file")
        with open(picture, "rb") as file:
            if why := misdownloaded(file.read(16)):
                raise Unreadable(why)
            Image.init()
            with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
                return _as_shown(image)
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("damaged, or in a format that is not read; save it as JPEG or PNG") from None
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        raise Unreadable(getattr(error, "strerror", None) or f"damaged ({error})") from None


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # which would copy it


def _as_shown(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before anything is unpacked
        raise Unreadable(f"{image.width:,} x {image.height:,} is over the limit of {MAX_PIXELS:,} pixels")
    image.load()
    profile = image.info.get("icc_profile")
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # viewers ignore a broken tag too
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    image = _in_mode(image, "RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey down. Pillow's own conversion clips it, which leaves a white picture."""
    values, top = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise Unreadable(f"its values must be from 0 to {top}, got {values.min():g} to {values.max():g}")
    return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """Return the conversion from an embedded colour profile, unless it is sRGB already or cannot be used."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in (source.profile.profile_description or "").lower():
            return None
        flags = ImageCms.Flags.NOCACHE  # so that threads can share it
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError, ImportError):
        return None


def fitted(picture: Any, shape: tuple[int, ...]) -> Pixels:
    """Return the picture as uint8 of ``shape``, ``(C, H, W)``."""
    channels, size = shape[0], (shape[2], shape[1])
    image = upright(picture)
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
    image = _in_mode(image, "L" if channels == 1 else "RGB").resize(size, Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
