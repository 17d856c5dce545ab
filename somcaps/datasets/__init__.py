"""MNIST, Fashion-MNIST, CIFAR-10 and smallNORB as tensors in memory, and MultiMNIST made from them."""

from somcaps.datasets._loading import load
from somcaps.datasets._multimnist import overlay_pairs
from somcaps.datasets._types import DataError, Dataset, DataWarning, Pairs, SampleWarning, Split

__all__ = ["DataError", "DataWarning", "Dataset", "Pairs", "SampleWarning", "Split", "load", "overlay_pairs"]
