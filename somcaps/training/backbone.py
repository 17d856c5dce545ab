"""A pretrained vision model from transformers, as the backbone of a capsule net."""

import inspect
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from somcaps._checks import check_number
from somcaps._extras import need
from somcaps.training.error import TrainingError
from somcaps.training.processors import preparation
from somcaps.training.recipe import Coarse, Recipe

# A configuration can name code to fetch and run. A stored one is never allowed to.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


class Pretrained(nn.Module):
    """Images from 0 to 1, to a standardised feature map ``(B, channels, rows, columns)``.

    Attributes:
        description: Plain values from which `rebuild` makes this module again, without its weights.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, description: dict[str, Any], *, frozen: bool) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model).float().requires_grad_(not frozen)
        self.description, self.frozen = description, frozen
        self.coarse = Coarse(Recipe.grid)
        for name in ("mean", "std"):
            values = [check_number(name, value) for value in description[name]]
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)
        takes = inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        self.train()

    def train(self, mode: bool = True) -> "Pretrained":
        super().train(mode)
        for module in self.model.modules():
            # Its batch statistics came from far more images than a few small batches have.
            if self.frozen or isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.training = False
        return self

    def forward(self, images: Tensor) -> Tensor:
        features = self.coarse(self.feature_map(images))
        return F.layer_norm(features, features.shape[1:])

    def feature_map(self, images: Tensor) -> Tensor:
        """Return the model's own features, with their channels first."""
        if images.is_meta:  # a net's outline needs only the shape, and not every model runs there
            return images.new_empty(len(images), self.description["width"], *self.description["grid"])
        if self.description.get("bgr"):
            images = images.flip(1)
        pixels = ((images - self.mean) / self.std).contiguous()
        features = self.model(pixel_values=pixels, **self._options).last_hidden_state
        if features.dim() == 3:
            return self._as_map(features, *images.shape[2:])
        return features.movedim(3, 1) if self.description.get("channels_last") else features

    def _grid(self, count: int, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of patches among ``count`` tokens."""
        patch, side = getattr(self.model.config, "patch_size", None), math.isqrt(count)
        if isinstance(patch, int) and 0 < (height // patch) * (width // patch) <= count:
            return height // patch, width // patch  # the others are a class token and registers
        if height == width:
            return side, side
        for stride in (4, 8, 16, 32, 64):  # a model that merges its patches, as Swin does
            if math.prod(grid := (math.ceil(height / stride), math.ceil(width / stride))) == count:
                return grid
        raise ValueError(f"its {count} tokens fit no grid; try a square --image-size")

    def _as_map(self, tokens: Tensor, height: int, width: int) -> Tensor:
        """Put the patch tokens on their grid, and add the class token, if there is one, to each."""
        rows, columns = self._grid(tokens.shape[1], height, width)
        patches = tokens[:, -rows * columns :]
        if tokens.shape[1] > rows * columns:
            patches = patches + tokens[:, :1]
        return patches.transpose(1, 2).unflatten(2, (rows, columns))


@contextmanager
def _transformers() -> Iterator[Any]:
    """Yield the package, with its report of the weights that a backbone does not need switched off."""
    transformers = need("transformers", "pretrained", "a pretrained backbone", TrainingError)
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def download(name: str, size: tuple[int, int] | None, frozen: bool) -> tuple[Pretrained, tuple[int, int]]:
    """Return the model of this name on the hub or in this folder, and ``size``, or else its own."""
    place = os.path.expanduser(name)
    if not os.path.isdir(place) and (os.path.isabs(place) or place.startswith(".") or os.path.exists(place)):
        raise TrainingError(f"--backbone {name}: no such folder")
    with _transformers() as transformers:
        if os.path.isdir(place):  # nothing to download
            transformers.utils.logging.disable_progress_bar()
        try:
            model, report = transformers.AutoModel.from_pretrained(
                place, trust_remote_code=False, weights_only=True, output_loading_info=True
            )
            vision = getattr(model, "vision_model", model)
            if "pixel_values" not in inspect.signature(vision.forward).parameters:
                raise ValueError(f"it is a {model.config.model_type} model, which takes no images")
            scaling, own_size = preparation(transformers, place, vision.config)
        except Exception as error:  # the hub, the files and each architecture fail in their own ways
            raise TrainingError(f"--backbone {name}: cannot be loaded: {_first_line(error)}") from error
    if missing := sorted(
        key for key in report["missing_keys"] if not ("pooler" in key or "mask_token" in key)
    ):
        raise TrainingError(f"--backbone {name}: its files lack {len(missing)} weights, such as {missing[0]}")
    config = model.config.to_json_string(use_diff=False)
    description = scaling | {"config": config, "transformers": str(transformers.__version__)}
    backbone, size = Pretrained(model, description, frozen=frozen), size or own_size
    shape = _map_shape(backbone, name, (3, *size))
    if _has_channels_last(backbone.model, shape, size):
        description["channels_last"], shape = True, [shape[2], *shape[:2]]
    description["width"], *description["grid"] = shape
    return backbone, size


def _has_channels_last(model: nn.Module, shape: list[int], size: tuple[int, int]) -> bool:
    """Go by what timm says of its model, or else by which two axes have the image's proportions."""
    if layout := getattr(getattr(model, "timm_model", None), "output_fmt", None):
        return layout == "NHWC"
    first, last = (abs(math.log(rows / columns * size[1] / size[0])) for rows, columns in pairwise(shape))
    return first < last


def rebuild(description: dict[str, Any], *, frozen: bool) -> Pretrained:
    """Return the module that ``description`` came from, with random weights. This needs no network."""

    def harmless(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in _CODE_KEYS and key[:1] != "_"}

    with _transformers() as transformers:
        settings = json.loads(description["config"], object_hook=harmless)
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    return Pretrained(model, description, frozen=frozen)


@torch.no_grad()
def _map_shape(backbone: Pretrained, name: str, image_shape: tuple[int, ...]) -> list[int]:
    """Return the shape of the feature map, once it is seen that the model takes such images."""
    try:
        image = torch.linspace(0, 1, math.prod(image_shape)).view(1, *image_shape)
        first, second = (backbone.eval().feature_map(image) for _ in range(2))
    except Exception as error:
        raise TrainingError(
            f"--backbone {name}: gives no feature map for images of {image_shape[1]} x {image_shape[2]}: "
            f"{_first_line(error)}"
        ) from error
    if not torch.allclose(first, second, atol=1e-3 * float(first.std())):
        raise TrainingError(f"--backbone {name}: its features are random or not finite, so it cannot be used")
    if first.dim() != 4:
        raise TrainingError(
            f"--backbone {name}: gives no feature map, but features of shape {tuple(first.shape)}"
        )
    backbone.train()
    return list(first.shape[1:])
