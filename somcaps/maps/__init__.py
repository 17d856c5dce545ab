"""Self-organising maps: fit one to points, measure it, and start or mend those inside a model."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from somcaps._extras import need
from somcaps.maps.measures import (
    best_nodes,
    hit_map,
    label_map,
    nearest_inputs,
    novelty,
    quantization_error,
    topographic_error,
    u_matrix,
)
from somcaps.maps.starting import revive_maps, start_maps

if TYPE_CHECKING:
    from somcaps.maps.estimators import SelfOrganizingMap, SOMClassifier

_ESTIMATORS = ("SOMClassifier", "SelfOrganizingMap")
__all__ = [
    "SOMClassifier",
    "SelfOrganizingMap",
    "best_nodes",
    "hit_map",
    "label_map",
    "nearest_inputs",
    "novelty",
    "quantization_error",
    "revive_maps",
    "start_maps",
    "topographic_error",
    "u_matrix",
]
if find_spec("sklearn") is None:  # so that `import *` works without the extra
    del __all__[: len(_ESTIMATORS)]


def __getattr__(name: str) -> Any:
    """Load scikit-learn only for the estimators."""
    if name not in _ESTIMATORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    need("sklearn", "maps", name, ImportError, install="scikit-learn")
    from somcaps.maps import estimators

    return getattr(estimators, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
