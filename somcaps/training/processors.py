"""What a backbone's own image processor does to the value of a pixel, found by running it."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_BLACK, _WHITE, _LEFT, _RIGHT = (0, 0, 0), (255, 255, 255), (200, 120, 30), (10, 90, 160)


def _processor(transformers: Any, place: str) -> Any:
    """Return the model's processor, or None for a folder that has none."""
    try:
        settings = transformers.ImageProcessingMixin.get_image_processor_dict(place)[0]
    except OSError:
        if os.path.isdir(place):
            return None
        raise
    try:
        return transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
    except ValueError:
        if settings.keys() & {"image_processor_type", "feature_extractor_type", "auto_map"}:
            raise
        return transformers.BitImageProcessor(**{"do_center_crop": False} | settings)  # plain settings


def _probe(processor: Any, side: int, left: tuple[int, ...], right: tuple[int, ...]) -> NDArray[Any]:
    """Return what the processor makes of an image whose halves have two colours."""
    image = Image.new("RGB", (side, side), right)
    image.paste(left, (0, 0, side // 2, side))
    pixels = np.asarray(processor(image, return_tensors="pt")["pixel_values"], np.float64)
    if pixels.ndim != 4 or pixels.shape[:2] != (1, 3):
        raise ValueError(f"its image processor gives shape {pixels.shape}, not one image of three channels")
    return pixels[0]


def _colours(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return the colours ``(2, 3)`` in the middle of the two halves."""
    height, width = pixels.shape[1:]
    return pixels[:, height // 2, [width // 4, 3 * width // 4]].T


def preparation(transformers: Any, place: str, config: Any) -> tuple[dict[str, Any], tuple[int, int]]:
    """Return the ``mean``, ``std`` and ``bgr`` that take pixels from 0 to 1 to the model's, and its size.

    Raises:
        ValueError: If the processor does anything else to their values.
    """
    if own := getattr(config, "pretrained_cfg", None):  # a timm model, whose processor does just this
        return {name: list(map(float, own[name])) for name in _IMAGENET}, tuple(own["input_size"][1:])
    size = getattr(config, "image_size", None) or 224
    height, width = size if isinstance(size, (list, tuple)) else (size, size)
    if (processor := _processor(transformers, place)) is None:
        return dict(_IMAGENET), (height, width)
    ends = _probe(processor, height, _BLACK, _WHITE)
    (black, white), found = _colours(ends), _colours(_probe(processor, height, _LEFT, _RIGHT))
    for bgr in (False, True):
        colours = np.array([_LEFT, _RIGHT])[:, :: -1 if bgr else 1] / 255
        if (white != black).all() and np.allclose((found - black) / (white - black), colours, atol=1e-4):
            # The processor's float32 is good to six digits, which bring back the numbers that it was given.
            mean, std = (
                [float(f"{each:.6g}") for each in row]
                for row in (black / (black - white), 1 / (white - black))
            )
            return {"mean": mean, "std": std, "bgr": bgr}, (ends.shape[1], ends.shape[2])
    raise ValueError(
        "its image processor does more to pixels than scale each channel, which somcaps cannot copy"
    )
