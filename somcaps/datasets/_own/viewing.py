"""Turn an open picture into what a viewer shows, whatever its depth, its mode and its colour profile."""

import io
import struct
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from somcaps.datasets._own.levels import FEW_LEVELS, Levels, Unreadable

_BITS, _COMPRESSION, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 259, 262, 284, 339  # tags of a TIFF


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Return the image in a mode, with no copy if it has that one."""
    return image if image.mode == mode else image.convert(mode)


def as_shown(image: Image.Image, levels: Levels) -> Image.Image:
    """Return the image upright, in 8-bit sRGB and over white."""
    # Loading forgets how the file stores its pixels, and turning forgets its tags.
    layout, tags, loose = str(getattr(image, "tile", "")), getattr(image, "tag_v2", {}), not image.format
    grey = image.mode[0] in "1IF" or image.mode in ("L", "LA", "La")
    bits, kind = tags.get(_BITS, (0,))[0], " uif"[tags.get(_SAMPLE_FORMAT, (1,))[0]]
    if bits > 8 and not grey and tags.get(_PLANAR) == 2 and tags.get(_COMPRESSION, 1) == 1:
        raise Unreadable("Pillow misreads 16-bit colour in separate planes; give it as an array")
    if bits > 8 and kind != "u" and tags.get(_COMPRESSION, 1) != 1 and getattr(tags, "prefix", 0) == b"MM":
        raise Unreadable("Pillow misreads compressed big-endian signed numbers; give it as an array")
    if levels.pixel_range and not grey:
        raise Unreadable("--pixel-range needs grey files or arrays, since Pillow reads colour at 8 bits")
    image.load()
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # viewers ignore a broken tag too
        image = ImageOps.exif_transpose(image)
    profile, (image, alpha) = image.info.get("icc_profile"), _without_alpha(image, layout)

    if image.mode[0] in "IF" or kind == "i" or levels.pixel_range:  # Pillow's own conversion clips these
        values = np.asarray(image).astype(f"{kind}{(bits + 7) // 8}") if bits >= 8 else np.asarray(image)
        wide = bits == 32 or (loose and image.mode == "I")  # which may hold 8 bits, or 16
        white = 255 if bits == 8 or (wide and values.max() <= 255) else 4095 if bits == 12 else 65535
        pixels = levels.eight_bits(values, 1 if image.mode == "F" else white)
        image = Image.fromarray(255 - pixels if bits > 8 and tags.get(_PHOTOMETRIC) == 0 else pixels)
    elif (bits > 8 or ";16B" in layout) and 0 < np.ptp(top_bytes := np.asarray(image)) < FEW_LEVELS:
        levels.faint.append((256 * int(top_bytes.min()), 256 * int(top_bytes.max()) + 255))

    if isinstance(profile, bytes) and not levels.pixel_range:
        greys = profile[16:20] == b"GRAY" and (grey or "LA;16" in layout)
        mode = "L" if greys else "CMYK" if image.mode == "CMYK" else "RGB"
        if transform := _to_srgb(profile, mode):
            image = transform.apply(in_mode(image, mode))
    image = in_mode(image, "RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _without_alpha(image: Image.Image, layout: str) -> tuple[Image.Image, Image.Image | None]:
    if not image.has_transparency_data:
        return image, None
    if image.mode in ("L", "I", "I;16", "RGB"):  # one value is transparent, in the file's own depth
        key = np.array(image.info["transparency"]) * (85 if "L;2" in layout else 17 if "L;4" in layout else 1)
        opaque = np.atleast_3d(np.asarray(image)) != (key >> 8 if "RGB;16" in layout else key)
        return image, Image.fromarray(opaque.any(2))
    image = image.convert("LA" if image.mode in ("LA", "La") else "RGBA")
    return image.convert(image.mode[:-1]), image.getchannel("A")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """Return the conversion from a colour profile, unless it cannot be used or changes next to nothing."""
    try:
        srgb, shared = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # by threads
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=shared)
    except (ImageCms.PyCMSError, OSError, ImportError):
        return None
    probe = Image.frombytes(mode, (1024, 1), np.random.default_rng(0).bytes(4096))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
