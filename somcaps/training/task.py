"""What a recipe trains on, and what it is scored on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from somcaps.datasets import DataError, Dataset, Split, overlay_pairs
from somcaps.training.processes import room_for_data
from somcaps.training.recipe import Recipe
from somcaps.training.rows import Rows

# MultiMNIST is scored on this many pairs for each held-out digit, always the same ones.
PAIRS_PER_DIGIT = 5


class Part(NamedTuple):
    """A `Split` whose images, or their features, may be on disk."""

    images: Tensor | Rows
    labels: Tensor

    def on(self, device: torch.device) -> "Part":
        """Return the labels on an accelerator, and the images too if they fit there."""
        if device.type == "cpu":
            return self
        images, first = self.images, in_memory(self.images[:1])
        if first.is_cpu and len(images) * first.nbytes <= room_for_data(device):
            images = torch.empty(images.shape, dtype=first.dtype, device=device)
            # In pieces, since the device may have more memory than the host.
            rows = max(1, 2**26 // first.nbytes)
            for place, piece in zip(images.split(rows), self.images.split(rows), strict=True):
                place.copy_(in_memory(piece))
        return Part(images, self.labels.to(device))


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

    @property
    def has_pairs(self) -> bool:
        return self.held_out.labels.shape[1] == 2

    def on(self, device: torch.device) -> "Task":
        """Return the task with its training images on the device. Pairs are made on the host, each epoch."""
        if self.has_pairs:
            return self
        return replace(self, train=Part(Part(*self.train).on(device).images, self.train.labels))

    def epoch(self) -> Part:
        """Return one epoch of training data, in an order drawn from the global CPU generator."""
        images, labels = self.train
        if self.has_pairs:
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


def _check_pairs(dataset: Dataset, name: str, split: Split) -> None:
    if len(split.labels.unique()) < 2:
        raise DataError(
            f"{dataset.source}: multimnist pairs digits of different classes, "
            f"but every {name} digit in use is a {int(split.labels[0])}"
        )


def for_scoring(dataset: Dataset, split: Split, recipe: Recipe) -> Split:
    """Return a split of the data set as the recipe scores it, with labels ``(N, objects in an image)``."""
    split = _take(split, slice(recipe.limit))
    if recipe.dataset != "multimnist":
        return Split(
            (_shrunk(split) if recipe.dataset == "smallnorb" else split).images, split.labels[:, None]
        )
    _check_pairs(dataset, "held-out", split)
    generator = torch.Generator().manual_seed(0)
    return Split(*overlay_pairs(split, PAIRS_PER_DIGIT * len(split.labels), generator=generator)[:2])


def make_task(dataset: Dataset, recipe: Recipe) -> Task:
    """Hold out the test split or, for validation, the last of the training split: by default a sixth."""
    train, held_out, count = dataset.train, dataset.test, len(dataset.train.labels)
    if (share := recipe.validation_share) or recipe.validation:
        cut = count - max(1, round(share * count)) if share else count * 5 // 6
        train, held_out = _take(train, slice(cut)), _take(train, slice(cut, None))
    if share and recipe.limit and recipe.shrink_validation:
        held_out = _take(held_out, slice(max(2, round(share * recipe.limit))))  # a pair takes two digits
    train = _take(train, slice(recipe.limit))
    if len(train.labels) < 2:
        raise DataError(f"{dataset.source}: training needs at least 2 images, got {len(train.labels)}")
    if recipe.dataset == "multimnist":
        _check_pairs(dataset, "training", train)
    train = _shrunk(train) if recipe.dataset == "smallnorb" else train
    return Task(train, for_scoring(dataset, held_out, recipe), len(dataset.classes))
