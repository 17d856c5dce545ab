"""Other libraries' maps, each as a function from points, a side and a seed to its nodes."""

from typing import Any

import numpy as np

Row = dict[str, Any]


def fastersom(points: np.ndarray, side: int, seed: int, **setting: Any) -> np.ndarray:
    from fastersom import SOM

    return SOM(side, side, random_state=seed, device="cpu", **setting).fit(points).weights_


def xpysom(points: np.ndarray, side: int, seed: int) -> np.ndarray:
    """With the schedule that fastersom's defaults follow."""
    from xpysom import XPySom

    som = XPySom(side, side, points.shape[1], sigma=side / 2, random_seed=seed, n_parallel=4096, xp=np)
    som.train(points, 10)
    return som.get_weights()


def minisom_batch(points: np.ndarray, side: int, seed: int) -> np.ndarray:
    """One pass of its batch mode, which is compiled by Numba in a MiniSom that has that."""
    from minisom import MiniSom

    som = MiniSom(side, side, points.shape[1], sigma=1, learning_rate=1, random_seed=seed)
    som.random_weights_init(points)
    getattr(som, "train_batch_offline_fast", som.train_batch_offline)(points, 1)
    return som.get_weights()


def minisom(points: np.ndarray, side: int, seed: int, setting: Row) -> np.ndarray:
    """Ten epochs, a point at a time. Sigma and the rate fall to about a third, by "epoch" or by "step"."""
    from minisom import MiniSom

    som = MiniSom(side, side, points.shape[1], sigma=side / setting["side / sigma"], random_seed=seed)
    som.pca_weights_init(points)
    by_epoch = setting["decay"] == "epoch"
    som.train(points, 10 if by_epoch else 10 * len(points), random_order=True, use_epochs=by_epoch)
    return som.get_weights()
