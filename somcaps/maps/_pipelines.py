"""A scikit-learn pipeline that ends in a map, as a `Map`."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import decomposition, preprocessing
from sklearn.pipeline import Pipeline

from somcaps.maps.adapter import Map, as_map

# Other steps have no way back, or one that makes values up.
_REVERSIBLE = (
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.RobustScaler,
    preprocessing.StandardScaler,
    decomposition.IncrementalPCA,
    decomposition.PCA,
    decomposition.TruncatedSVD,
)


def describe(pipeline: Pipeline) -> Map:
    """Return the last step's map, which reads points through the steps before it."""
    steps = _steps(pipeline)
    som = as_map(steps.pop()[1] if steps else None)
    if not steps:
        return som
    som = replace(som, prepare=Pipeline(steps[:]).transform, columns=som.columns or _names(steps))
    names, values = som.columns, som.shown()[1]
    while steps and isinstance(steps[-1][1], _REVERSIBLE):
        step = steps.pop()[1]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            values = np.asarray(step.inverse_transform(values.copy()))
        names = list(getattr(step, "feature_names_in_", _names(steps)))
    return replace(som, original=(names, values))


def _steps(pipeline: Pipeline) -> list[tuple[str, Any]]:
    """Return the steps that do something, with those of an inner pipeline in its place."""
    found = []
    for name, step in pipeline.steps:
        if isinstance(step, Pipeline):
            found += [(f"{name}.{inner}", each) for inner, each in _steps(step)]
        elif step not in (None, "passthrough"):
            found.append((name, step))
    return found


def _names(steps: list[tuple[str, Any]]) -> list[str]:
    """Return the names of the columns that these steps give, if every step can tell."""
    if steps and all(hasattr(step, "get_feature_names_out") for _, step in steps):
        return list(Pipeline(steps).get_feature_names_out())
    return []
