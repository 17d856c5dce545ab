"""Whether the user's labels are classes that a net can learn."""

import re
import unicodedata
import warnings
from collections import Counter

from somcaps.datasets import DataError, DataWarning
from somcaps.datasets.own import ONE_LABEL, TRAIN, Collection, some
from somcaps.training.recipe import CUSTOM, Recipe

MAX_CLASSES = 10_000


def _lists(labels: Counter[str]) -> list[str]:
    """Return the labels that look like lists of others, as "cat;dog" does beside "cat" and "dog"."""
    for marks in (";|", ",+/&", " "):
        parts = {name: {part.strip("[]()'\" ") for part in re.split(f"[{marks}]", name)} for name in labels}
        uses = Counter(part for each in parts.values() for part in each)
        several = [name for name in labels if len(parts[name]) > 1]
        if marks == ";|":
            found = [name for name in several if any(uses[part] > 1 for part in parts[name])]
        elif len(set(map(len, parts.values()))) == 1:  # such as "red car" and "blue bus"
            continue
        else:  # names have these marks too, as "hot dog" does
            found = [name for name in several if all(uses[part] > 1 for part in parts[name])]
        if len(found) > len(several) / 2:
            return found
    return []


def _not_classes(labels: Counter[str]) -> str | None:
    """Say what the labels look like, if that is lists or measurements."""
    if all(re.fullmatch(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", name) for name in labels):
        fractions = [name for name in labels if float(name.replace(",", ".")) % 1]
        rare = [name for name, count in labels.items() if count == 1]
        if len(rare) > max(5, len(labels) / 10) or (fractions and len(labels) > 2):
            return f"labels such as {some((fractions or rare)[:3])} look like measurements"
        return None
    return f"labels such as {some(lists[:3])} look like lists" if (lists := _lists(labels)) else None


def classes_of(found: Collection, labels: dict[str, list[str]], recipe: Recipe) -> tuple[str, ...]:
    """Return the classes in order, if a net can be trained on these labels and scored on them."""
    source, counts = found.source, Counter(labels[TRAIN])
    unseen = any(set(part) - counts.keys() for part in labels.values())
    if (unseen or 1 in counts.values()) and not recipe.limit and (doubt := _not_classes(counts)):
        raise DataError(f"{source}: {doubt}, and some occur too seldom to be classes; {ONE_LABEL}")
    for name, part in labels.items():
        if not part:
            raise DataError(f"{source}: the {name} split has no images")
        if strangers := sorted(set(part) - counts.keys()):
            raise DataError(f"{source}: the {name} split has classes that training lacks: {some(strangers)}")
    if len(counts) < 2:
        raise DataError(f"{source}: training needs at least 2 classes, got only {some(counts)}")
    if len(counts) > MAX_CLASSES:
        raise DataError(f"{source}: has {len(counts):,} classes, over the limit of {MAX_CLASSES:,}")
    if lonely := sorted(name for name, count in counts.items() if count == 1):
        remedy = "raise --limit" if recipe.limit else "add images or remove the class"
        raise DataError(
            f"{source}: a class needs at least 2 images, but {some(lonely)} has only one; {remedy}"
        )
    if found.classes is not None:
        if strangers := sorted(counts.keys() - set(found.classes)):
            raise DataError(f"{source}: has labels that are not among the named classes: {some(strangers)}")
        if twice := [name for name, count in Counter(found.classes).items() if count > 1]:
            raise DataError(f"{source}: the named classes must differ, but {some(twice)} is there twice")
        return found.classes
    if not (found.numbered and all(name.removeprefix("-").isdecimal() for name in counts)):
        return tuple(sorted(counts))
    numbers = sorted(counts, key=int)
    if recipe.model == CUSTOM and int(numbers[0]) >= 0 and int(numbers[-1]) < MAX_CLASSES:
        return tuple(map(str, range(int(numbers[-1]) + 1)))  # so that output i stays label i
    return tuple(numbers)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def warn_of_classes(source: str, counts: Counter[str], recipe: Recipe) -> None:
    """Warn of labels that may not be classes, of classes that look alike, and of very unequal ones."""
    if doubt := _not_classes(counts):
        warnings.warn(
            DataWarning(f"{source}: {doubt}, but each is taken for a class; {ONE_LABEL}"), stacklevel=2
        )
    folded = Counter(map(_folded, counts))
    # Single letters differ by case on purpose.
    if alike := sorted((name for name in counts if len(name) > 1 and folded[_folded(name)] > 1), key=_folded):
        warnings.warn(
            DataWarning(f"{source}: {some(alike)} look alike, but are separate classes"), stacklevel=2
        )
    (most, high), *_, (least, low) = counts.most_common()
    if high >= 5 * low and not recipe.balance:
        message = (
            f"{source}: '{most}' has {high:,} images and '{least}' {low:,}; --balance weighs them equally"
        )
        warnings.warn(DataWarning(message), stacklevel=2)
