"""One scene's distinct points, with a spatial index over them."""

from functools import lru_cache
from typing import Any

import numpy as np

# Density is read from this many neighbours of a point.
NEIGHBOURS = 32
# Up to this many points, comparing with them all is faster than a tree.
FEW = 32
# Up to this many it is bearable, and SciPy is not needed.
WITHOUT_TREE = 512


def tree_class(count: int) -> Any:
    """Return SciPy's k-d tree, or None if ``count`` points can do without."""
    if count <= FEW:
        return None
    try:
        from scipy.spatial import KDTree  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        if count <= WITHOUT_TREE:
            return None
        raise ImportError(
            f"scenes of more than {WITHOUT_TREE} points need SciPy, got {count} points; "
            "install somcaps with the extra `points`, or run `pip install scipy`"
        ) from error
    return KDTree


def _coordinates(points: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(points).view(np.float64).reshape(*points.shape, 2)


@lru_cache(maxsize=1)
def _keys(count: int) -> np.ndarray:
    return np.append(np.random.default_rng(0).integers(2**62, size=count), 0)


class Field:
    """The distinct points of a scene.

    Args:
        points: Complex, shape ``(M,)``.

    Attributes:
        points: The distinct points, ``(P,)``.
        first: Where each first occurs among those given, ``(P,)``.
        index: Which of them each given point is, ``(M,)``.
        gaps: Distances to each point's nearest neighbours in rising order, ``(P, NEIGHBOURS or P - 1)``.
        neighbours: Their indices.
        density: The points per unit area among them, ``(P,)``.
        keys: Random integers whose sums identify sets of points, with a last one of 0 for index -1.
    """

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.first, self.index = np.unique(points, return_index=True, return_inverse=True)
        tree = tree_class(len(self.points))
        self._tree = None if tree is None else tree(_coordinates(self.points))
        gaps, neighbours = self.nearest(self.points, min(NEIGHBOURS + 1, len(self.points)))
        self.gaps, self.neighbours = gaps[:, 1:], neighbours[:, 1:]
        self.density = (gaps.shape[1] - 1) / (np.pi * np.maximum(gaps[:, -1] ** 2, 1e-200))
        self.keys = _keys(max(len(self.points), WITHOUT_TREE))

    def __len__(self) -> int:
        return len(self.points)

    def nearest(self, places: np.ndarray, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices ``(Q, count)`` of the points nearest to ``places`` ``(Q,)``."""
        if self._tree is not None:
            gaps, index = self._tree.query(_coordinates(places), count)
            return gaps.reshape(-1, count), index.reshape(-1, count)
        index = np.empty((len(places), count), np.intp)
        step = 2**16 // len(self) + 1
        for start in range(0, len(places), step):
            chunk = places[start : start + step, None]
            gaps = np.square(chunk.real - self.points.real) + np.square(chunk.imag - self.points.imag)
            index[start : start + step] = (
                gaps.argmin(1)[:, None] if count == 1 else gaps.argsort(1)[:, :count]
            )
        return np.abs(places[:, None] - self.points[index]), index

    def within(self, centre: complex, reach: float) -> np.ndarray:
        """Return the indices of the points within ``reach`` of ``centre``, in rising order."""
        if self._tree is None or reach == np.inf:
            return np.flatnonzero(np.abs(self.points - centre) <= reach)
        return np.array(
            self._tree.query_ball_point((centre.real, centre.imag), reach, return_sorted=True), int
        )

    def pairs_within(self, reach: float) -> float:
        """Return about how many ordered pairs lie within ``reach``, from a sample of 256 points."""
        if self._tree is None or reach == np.inf:
            return len(self) * (len(self) - 1.0)
        sample = _coordinates(self.points[:: len(self) // 256 + 1])
        return len(self) * (float(self._tree.query_ball_point(sample, reach, return_length=True).mean()) - 1)
