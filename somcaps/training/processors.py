"""What a backbone's own image processor does to the value of a pixel, found by running it."""

import os
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_FILES = ("preprocessor_config.json", "processor_config.json")
# The steps that every processor takes in the same way.
_USUAL = {"do_resize", "default_to_square", "do_center_crop", "do_convert_rgb", "do_rescale", "do_normalize"}
_BLACK, _WHITE, _LEFT, _RIGHT = (0, 0, 0), (255, 255, 255), (200, 120, 30), (10, 90, 160)


def _processor(transformers: Any, place: str) -> Any:
    """Return the model's processor, or one that does the same where that needs torchvision."""
    settings = transformers.ImageProcessingMixin.get_image_processor_dict(place)[0]
    # In 5.4 to 5.17 the package's own name for this class is a stub that asks for torchvision.
    auto = import_module("transformers.models.auto.image_processing_auto").AutoImageProcessor
    try:
        return auto.from_pretrained(place, trust_remote_code=False)
    except (ImportError, ValueError):
        if "auto_map" in settings or {name for name, value in settings.items() if value is True} - _USUAL:
            raise
    usual = {f"image_{name}": values for name, values in _IMAGENET.items()} | {"do_center_crop": False}
    plain = getattr(transformers, "BitImageProcessorPil", None) or transformers.BitImageProcessor
    return plain(**usual | {name: value for name, value in settings.items() if value is not None})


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
        ValueError: If the processor's file is malformed, or it does anything else to their values.
    """
    if own := getattr(config, "pretrained_cfg", None):  # a timm model, whose processor does just this
        return {name: list(map(float, own[name])) for name in _IMAGENET}, tuple(own["input_size"][1:])
    size = getattr(config, "image_size", None) or 224
    height, width = size if isinstance(size, (list, tuple)) else (size, size)
    if os.path.isdir(place) and set(os.listdir(place)).isdisjoint(_FILES):
        return dict(_IMAGENET), (height, width)
    try:
        processor = _processor(transformers, place)
        ends = _probe(processor, height, _BLACK, _WHITE)
    except Exception as error:  # each malformed setting fails in its own way
        raise ValueError(f"its {_FILES[0]} cannot be used: {error}") from error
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
