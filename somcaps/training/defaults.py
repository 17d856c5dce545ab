"""The settings for the user's own images, which follow from how many there are and how large."""

import math
from typing import Any

from somcaps.training.recipe import CUSTOM, RECONSTRUCTION, Recipe

#: Images are shrunk to about this side, unless a backbone or ``--image-size`` says otherwise.
SIDE = 48
MAX_EPOCHS = 200
# Routing takes time for each child and class, so with many classes the positions are pooled to fewer.
MAX_VOTES = 2**17
#: For a `sabour_capsnet` that is given as the user's own model.
WITH_DECODER = {"loss": "margin", "reconstruction": RECONSTRUCTION, "lr": 1e-3}


def _between(low: float, value: float, high: float) -> float:
    return max(low, min(value, high))


def _stages(side: float, count: int) -> tuple[tuple[int, ...], ...]:
    """Return enough halvings to leave at most 6 x 6 positions. More images can feed a wider net."""
    last = ((32,), (64, 64), (128, 128)) if count >= 10_000 else ((32,), (64,), (96, 96))
    halvings = max(1, math.ceil(math.log2(side / 6)))
    return (((16,),) * halvings + last)[-halvings:]


def adapted(recipe: Recipe, count: int, image_shape: tuple[int, ...], num_classes: int) -> dict[str, Any]:
    """Return the settings for ``count`` training images."""
    side = math.sqrt(image_shape[1] * image_shape[2])
    # From 1 at a thousand images or fewer, to a quarter at 64,000.
    scarcity = _between(0.25, (1000 / count) ** (1 / 3), 1)
    # The scores of shared-map routing span at most 8 directions for each type.
    types = 16 if num_classes <= 100 else 32
    settings: dict[str, Any] = {
        "batch_size": int(_between(16, 2 ** round(math.log2(count / 32)), 128)),
        "num_types": types,
        "grid": int(_between(1, math.isqrt(MAX_VOTES // (types * num_classes)), Recipe.grid)),
        # A small image has little around its subject to crop.
        "zoom": round(scarcity * (0.4 if side > 32 else 0.25), 2),
        "light": round(0.2 * scarcity, 2),
        "lr": 3e-3,
    }
    if recipe.backbone is not None:
        views = 150 if recipe.fine_tune else 400
        settings |= (
            {"batch_size": min(settings["batch_size"], 32)}
            if recipe.fine_tune
            else {"zoom": 0.0, "light": 0.0}
        )
    elif recipe.model == CUSTOM:
        views = 1000
    else:
        views = 1100
        settings |= {
            "stages": _stages(side, count),
            "pool": True,
            "muon": recipe.optimizer != "nadam",
            "lr": 6e-3,
        }
    # The images seen grow as the root of their number: few images are seen often, and many a few times.
    return settings | {"epochs": int(_between(3, round(views / math.sqrt(count)), MAX_EPOCHS))}
