"""The recipes that ``--recipe`` names."""

from typing import Any

from somcaps.training.recipe import DATASETS, RECONSTRUCTION

_BEST: dict[str, Any] = {
    "stages": ((32, 48), (96, 96)),
    "pool": True,
    "num_types": 8,
    "muon": True,
    "lr": 1e-2,
}
_TOYS: dict[str, Any] = {"stages": ((32,), (48, 48), (64, 64)), "zoom": 0.25, "light": 0.3}
_PAIRS: dict[str, Any] = {"routing": "per-sample-som", "label_smoothing": 0.0}

# The training script of Barmperis's thesis.
_THESIS: dict[str, Any] = {
    "model": "thesis",
    "score_scale": False,
    "glorot": True,
    "label_smoothing": 0.0,
    "optimizer": "nadam",
    "schedule": "constant",
    "lr": 1e-3,
    "weight_decay": 0.0,
    "epochs": 50,
    "batch_size": 64,
    "validation_share": 0.1,
    "keep_best": True,
}
# Sabour, Frosst and Hinton (2017), with the optimiser of their code. Neither gives a number of epochs.
_SABOUR: dict[str, Any] = {
    "model": "sabour",
    "routing": "dynamic",
    "loss": "margin",
    "reconstruction": RECONSTRUCTION,
    "optimizer": "adam",
    "schedule": "exponential",
    "lr": 1e-3,
    "weight_decay": 0.0,
    "epochs": 50,
    "shift": 2,
}

#: Settings by recipe name and data set. "best" also asks for bfloat16 where the device is fast at it.
RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "quick": {
        "mnist": {"muon": True, "shift": 1, "warp": 0.5},
        "fashion-mnist": {"muon": True, "flip": True},
        "multimnist": _PAIRS | {"muon": True, "epochs": 3},
        "cifar10": {"muon": True, "shift": 2, "flip": True},
        "smallnorb": _TOYS | {"muon": True},
    },
    "best": {
        "mnist": _BEST | {"stages": ((32, 32), (64, 64)), "epochs": 25, "shift": 2, "warp": 0.6, "erase": 8},
        "fashion-mnist": _BEST | {"epochs": 12, "shift": 1, "flip": True, "erase": 8},
        "multimnist": _BEST | _PAIRS | {"stages": ((32, 32), (64, 64, 64)), "num_types": 6, "epochs": 11},
        "cifar10": _BEST | {"epochs": 20, "shift": 3, "flip": True, "erase": 8},
        "smallnorb": _BEST | _TOYS | {"epochs": 20},
    },
    "thesis": {
        "mnist": _THESIS,
        "fashion-mnist": _THESIS,
        "multimnist": _THESIS | {"loss": "margin"},
        "cifar10": _THESIS | {"batch_size": 32},
        "smallnorb": _THESIS | {"loss": "margin", "batch_size": 8},
    },
    "sabour": dict.fromkeys(DATASETS, _SABOUR) | {"multimnist": _SABOUR | {"shift": 0}},
}

_PHOTOS: dict[str, Any] = {
    "model": "photo",
    "stages": ((48, 48), (128, 128, 128), (192, 192)),
    "num_types": 12,
    "epochs": 28,
    "batch_size": 256,
    "weight_decay": 0.1,
    "erase": 10,
    "seamless": True,
}


def named_settings(name: str, dataset: str, model: str | None, routing: str | None = None) -> dict[str, Any]:
    """Return a recipe's settings for the ``model`` and ``routing`` that were asked for, or else its own."""
    settings = RECIPES[name][dataset]
    if (name, dataset) == ("best", "cifar10") and model in (None, "photo"):
        return settings | _PHOTOS
    if name == "thesis" and routing in (None, "som"):  # the thesis's router, in any net
        return settings | {"options": {"parent_norm": None, "reduction": "mean"}}
    return dict(settings)
