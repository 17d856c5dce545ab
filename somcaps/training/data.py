"""Load what a recipe trains on: a published data set, or the user's own images."""

import os
import random
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch

from somcaps import datasets
from somcaps.datasets import DataError, DataWarning, Split
from somcaps.datasets.own import TEST, TRAIN, VALIDATION, Collection, Example, Stream, labelled, some
from somcaps.training import decoding
from somcaps.training.decoding import Decoded
from somcaps.training.defaults import SIDE
from somcaps.training.labels import classes_of, warn_of_classes
from somcaps.training.recipe import CUSTOM, MAX_SIDE, MIN_SIDE, OWN, VALIDATION_SHARE, Recipe
from somcaps.training.task import Part, Task, batches, for_scoring, make_task

# More would only take images from training: the standard error of an accuracy is then under 0.7%.
MAX_VALIDATION = 5000

#: A path, images that a program holds, or None for wherever a published data set is found.
Source = str | Collection | None


@dataclass(frozen=True)
class Data:
    """A task, and what a run reports about it.

    Attributes:
        scored: The splits to score, by name, with labels ``(N, objects in an image)``.
        names: What to call the images of those splits, where they have names.
        skipped: A line for each image that could not be read.
    """

    task: Task
    scored: dict[str, Split | Part]
    classes: tuple[str, ...]
    source: str
    names: dict[str, list[str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    is_sample: bool = False
    canonical: bool = False

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.task.held_out.images.shape[1:])

    def fingerprints(self) -> tuple[int, int]:
        """Return checksums of what is trained on, and of what is scored."""
        return _checksum([self.task.train]), _checksum(self.scored.values())


def _checksum(parts: Iterable[Split | Part]) -> int:
    total = 0
    for images, labels in parts:
        for tensor in batches(images):
            total = zlib.crc32(tensor.contiguous().numpy().data, total)
        total = zlib.crc32(labels.contiguous().numpy().data, total)
    return total


def load(
    recipe: Recipe, source: Source, shape: tuple[int, ...] | None = None, *, progress: bool = False
) -> Data:
    """Return the data. The user's own images are brought to ``shape``, or else to one that suits them."""
    if recipe.dataset != OWN:
        name = "mnist" if recipe.dataset == "multimnist" else recipe.dataset
        dataset = datasets.load(name, source)  # type: ignore[arg-type]
        task = make_task(dataset, recipe)
        scored = {VALIDATION if recipe.validation or recipe.validation_share else TEST: task.held_out}
        if not (TEST in scored or recipe.validation):
            scored[TEST] = for_scoring(dataset, dataset.test, recipe)
        return Data(
            task, scored, dataset.classes, dataset.source, {}, [], dataset.is_sample, dataset.canonical
        )
    if source is None:
        raise DataError("this run was trained on images from Python, so they have to be given again")
    found = source if isinstance(source, Collection) else labelled(source, None, recipe.label_column)
    return _load_own(recipe, found, shape, progress)


def _load_own(recipe: Recipe, found: Collection, shape: tuple[int, ...] | None, progress: bool) -> Data:
    if TRAIN not in found.parts:
        raise DataError(f"{found.source}: has no training split, only {some(found.parts)}")
    wanted = [name for name in (TRAIN, VALIDATION, TEST) if not (name == TEST and recipe.validation)]
    parts = {name: _limited(found.parts[name], recipe.limit) for name in wanted if name in found.parts}
    if len(parts) == 1 and not recipe.validation_share:
        raise DataError(f"{found.source}: has no split to score, so --validation-share must be above 0")
    if recipe.watches and not (VALIDATION in parts or recipe.validation_share):
        flag = recipe.watches.replace("_", "-")
        raise DataError(f"{found.source}: --{flag} needs a validation split, so raise --validation-share")
    if all(isinstance(part, list) for part in parts.values()):  # say so before the long wait
        classes_of(found, {name: [each.label for each in part] for name, part in parts.items()}, recipe)

    shape = shape or _shape(parts[TRAIN], recipe)
    decoded = {
        name: decoding.decode(part, shape, recipe.pixel_range, progress=progress)
        for name, part in parts.items()
    }
    skipped = [line for part in decoded.values() for line in part.failures]
    decoding.report(found.source, decoded.values(), skip=recipe.skip_unreadable)
    classes = classes_of(found, {name: part.labels for name, part in decoded.items()}, recipe)

    chosen = {name: (part, list(range(len(part.labels)))) for name, part in decoded.items()}
    if VALIDATION not in chosen and recipe.validation_share:
        kept, held = stratified(decoded[TRAIN].labels, recipe.validation_share, recipe.seed)
        chosen = {TRAIN: (decoded[TRAIN], kept), VALIDATION: (decoded[TRAIN], held)} | {
            name: value for name, value in chosen.items() if name != TRAIN
        }
    _warn_of_leaks(found.source, chosen)
    warn_of_classes(found.source, Counter(decoded[TRAIN].labels), recipe)

    index = {name: at for at, name in enumerate(classes)}
    made = {
        name: Part(part.images[torch.tensor(rows)], torch.tensor([index[part.labels[at]] for at in rows]))
        for name, (part, rows) in chosen.items()
    }
    scored: dict[str, Split | Part] = {
        name: Part(images, labels[:, None]) for name, (images, labels) in made.items() if name != TRAIN
    }
    names = {name: [part.names[at] for at in rows] for name, (part, rows) in chosen.items() if name != TRAIN}
    task = Task(made[TRAIN], next(iter(scored.values())), len(classes))
    return Data(task, scored, classes, found.source, names, skipped)


def _limited(examples: Iterable[Example], limit: int | None) -> Iterable[Example]:
    """Return the first images. Files are listed class by class, so there the classes take turns."""
    if limit is None:
        return examples
    if not isinstance(examples, list):
        return Stream(lambda: islice(examples, min(limit, 2**62)))
    seen: Counter[str] = Counter()
    turns = []
    for at, example in enumerate(examples):
        seen[example.label] += 1
        turns.append((seen[example.label], at))
    return [examples[at] for at in sorted(at for _, at in sorted(turns)[:limit])]


def _shape(examples: Iterable[Example], recipe: Recipe) -> tuple[int, int, int]:
    # The user's own model was made for the size of the user's own arrays.
    keep = recipe.model == CUSTOM and any(
        isinstance(each.picture, np.ndarray) for each in islice(examples, 1)
    )
    largest, smallest = (MAX_SIDE, 1) if keep else (SIDE, MIN_SIDE)
    channels, height, width = decoding.natural_shape(examples, largest, smallest, recipe.pixel_range)
    return channels, *(recipe.size or (height, width))


def stratified(labels: Sequence[str], share: float, seed: int) -> tuple[list[int], list[int]]:
    """Return the indices to train on and those to hold out. Every class is on both sides."""
    share = min(share, MAX_VALIDATION / len(labels)) if share == VALIDATION_SHARE else share
    # Python promises that this generator's `random` stays the same, so an upgrade cannot change the split.
    generator = random.Random(seed)
    by_class = defaultdict(list)
    for at, label in enumerate(labels):
        by_class[label].append((generator.random(), at))
    held = {
        at
        for draws in by_class.values()
        for _, at in sorted(draws)[: max(1, min(round(share * len(draws)), len(draws) - 1))]
    }
    return [at for at in range(len(labels)) if at not in held], sorted(held)


def _warn_of_leaks(source: str, chosen: dict[str, tuple[Decoded, list[int]]]) -> None:
    train, kept = chosen[TRAIN]
    trained = np.frombuffer(train.digests, np.uint64)[kept]
    for name, (part, rows) in chosen.items():
        digests = np.frombuffer(part.digests, np.uint64)[rows]
        if name != TRAIN and len(leaked := np.flatnonzero(np.isin(digests, trained))):
            twins = [
                f"{part.names[rows[at]]} = {train.names[kept[int((trained == digests[at]).argmax())]]}"
                for at in leaked[:5]
            ]
            message = (
                f"{source}: {len(leaked):,} of the {len(rows):,} {name} images are identical to training "
                "images, which flatters the score; remove the duplicates, such as"
            )
            warnings.warn(DataWarning(message, twins), stacklevel=2)


def absolute(source: Source) -> str | None:
    """Return the path by which a run finds its data again, from any working folder."""
    return os.path.abspath(os.path.expanduser(source)) if isinstance(source, str) else None
