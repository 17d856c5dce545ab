"""What a recipe trains on, and what it is scored on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from somcaps.datasets import DataError, Dataset, Split, overlay_pairs
from somcaps.datasets._own.rows import Rows
from somcaps.training.recipe import Recipe

# MultiMNIST is scored on this many pairs for each held-out digit, always the same ones.
PAIRS_PER_DIGIT = 5


class Part(NamedTuple):
    """A `Split` whose images, or their features, may be on disk."""

    images: Tensor | Rows
    labels: Tensor


def in_memory(images: Tensor | Rows) -> Tensor:
    """Return the images as a tensor."""
    return images.read() if isinstance(images, Rows) else images


def batch_rows(shape: tuple[int, ...]) -> int:
    """Return how many images to score at a time: about a million pixels."""
    return max(1, min(250, 2**20 // (shape[-2] * shape[-1])))


def batches(images: Tensor | Rows) -> Iterator[Tensor]:
    """Yield the images in order, a few at a time."""
    return map(in_memory, images.split(batch_rows(images.shape)))


@dataclass(frozen=True)
class Task:
    """Training images, and the held-out ones with their labels as ``(N, objects in an image)``."""

    train: Split | Part
    held_out: Split | Part
    num_classes: int

    def epoch(self) -> Part:
        """Return one epoch of training data, in an order drawn from the global generator."""
        images, labels = self.train
        if self.held_out.labels.shape[1] == 2:
            return Part(*overlay_pairs(Split(in_memory(images), labels), len(labels))[:2])
        order = torch.randperm(len(labels))
        return Part(images[order], labels[order, None])

    def class_weights(self) -> Tensor:
        """Return the weights with which all classes count the same, and the mean image counts once."""
        counts = torch.bincount(self.train.labels, minlength=self.num_classes)
        return counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))


def _shrunk(split: Split) -> Split:
    """Return smallNORB's images at 48 x 48, the size at which it is usually run."""
    parts = [
        F.interpolate(images, (48, 48), mode="bicubic", antialias=True) for images in batches(split.images)
    ]
    return Split(torch.cat(parts), split.labels)


def _take(split: Split, part: slice) -> Split:
    return Split(split.images[part], split.labels[part])


def make_task(dataset: Dataset, recipe: Recipe) -> Task:
    """Hold out the test split or, for validation, the last sixth of the training split."""
    train, held_out = dataset.train, dataset.test
    if recipe.validation:
        cut = len(train.labels) * 5 // 6
        train, held_out = _take(train, slice(cut)), _take(train, slice(cut, None))
    train, held_out = _take(train, slice(recipe.limit)), _take(held_out, slice(recipe.limit))
    if len(train.labels) < 2:
        raise DataError(f"{dataset.source}: training needs at least 2 images, got {len(train.labels)}")
    if recipe.dataset == "smallnorb":
        train, held_out = _shrunk(train), _shrunk(held_out)
    if recipe.dataset == "multimnist":
        for name, split in (("training", train), ("held-out", held_out)):
            if len(split.labels.unique()) < 2:
                raise DataError(
                    f"{dataset.source}: multimnist pairs digits of different classes, "
                    f"but every {name} digit in use is a {int(split.labels[0])}"
                )
        pairs = overlay_pairs(
            held_out, PAIRS_PER_DIGIT * len(held_out.labels), generator=torch.Generator().manual_seed(0)
        )
        return Task(train, Split(pairs.images, pairs.labels), len(dataset.classes))
    return Task(train, Split(held_out.images, held_out.labels[:, None]), len(dataset.classes))
