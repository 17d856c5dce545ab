"""Labelled images to score a trained model on."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from somcaps.datasets import DataError
from somcaps.datasets.own import TEST, TRAIN, VALIDATION, labelled, some
from somcaps.training import decoding
from somcaps.training.augment import distort
from somcaps.training.evaluation import Evaluation, tally
from somcaps.training.loop import score
from somcaps.training.rows import Rows
from somcaps.training.task import batches


class Sample(NamedTuple):
    """Images, their labels ``(N, objects in an image)``, any names that they have, and their split if any."""

    images: Tensor | Rows
    labels: Tensor
    names: list[str] | None
    split: str | None

    def distorted(self) -> "Sample":
        """Return the images under affine maps, which are the same on every call and every device."""
        images, shift = Rows(tuple(self.images.shape[1:]), np.uint8), min(self.images.shape[2:]) // 14
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for batch in batches(self.images):
                warped = distort(batch / 255, shift=shift, warp=1.0, edges="border")
                images.append((255 * warped).round().byte().numpy())
        return self._replace(images=images)

    def evaluate(self, model: Any) -> Evaluation:
        """Score a classifier, which is in eval mode."""
        return tally(score(model, self.images), self.labels, model.classes, self.names, self.split)


def labelled_sample(model: Any, data: Any, labels: Any, label_column: str | None, skip: bool) -> Sample:
    """Return the test split of ``data``, else its validation split, else all of it, for a classifier."""
    collection = labelled(data, labels, label_column)
    split = next(name for name in (TEST, VALIDATION, TRAIN) if name in collection.parts)
    found = decoding.decode(collection.parts[split], model.image_shape, model.pixel_range)
    decoding.report(collection.source, [found], skip=skip, stored=model.pixel_range)
    if not found.labels:
        raise DataError(f"{collection.source}: has no images to score")
    index = {name: at for at, name in enumerate(model.classes)}
    if collection.numbered and not all(name.removeprefix("-").isdecimal() for name in model.classes):
        index = {str(at): at for at in range(len(model.classes))} | index
    if strangers := sorted(set(found.labels) - index.keys()):
        raise DataError(
            f"{collection.source}: has classes that the model lacks: {some(strangers)}; "
            f"it knows {some(model.classes)}"
        )
    truth = torch.tensor([[index[label]] for label in found.labels])
    return Sample(found.images, truth, found.names, None if split == TRAIN else split)
