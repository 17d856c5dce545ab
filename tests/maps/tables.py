"""Small tables for the estimators' tests, and the estimators, which skip a test file without scikit-learn."""

import numpy as np
import pytest

from somcaps import maps

pytest.importorskip("sklearn")
SelfOrganizingMap, SOMClassifier = maps.SelfOrganizingMap, maps.SOMClassifier
METRICS = ("euclidean", "cosine", "manhattan")


def blobs(count=90, gaps=0.0, seed=0):
    """Return rows in three groups, with gaps in the last two columns, and each row's group."""
    random, groups = np.random.default_rng(seed), np.arange(count) % 3
    X = np.array([[9.0, 1, 2, 1], [1, 8, 1, 3], [4, 2, 9, 7]])[groups] + random.normal(0, 0.6, (count, 4))
    X[:, 2:][random.random((count, 2)) < gaps] = np.nan
    return X, groups


def frame(X, library="pandas"):
    return pytest.importorskip(library).DataFrame(dict(zip("abcd", X.T, strict=True)))
