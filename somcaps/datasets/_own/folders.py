"""A folder for each class, with or without a folder for each split above them."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from somcaps.datasets._own.pictures import is_image
from somcaps.datasets._own.types import SPLIT_NAMES, TEST, TRAIN, Collection, Example, clean, some
from somcaps.datasets._types import DataError, DataWarning

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_RUN_PICTURES = ("curves", "confusion", "reconstructions", "dimensions")


def entries(folder: str | Path) -> tuple[list[str], list[str]]:
    """Return the paths of the folders and of the files in ``folder``, in order and without clutter."""
    try:
        with os.scandir(folder) as listing:
            found = [
                (
                    clean(entry.name),
                    entry.path,
                    os.path.isdir(entry) if entry.is_symlink() else entry.is_dir(),
                )
                for entry in listing
                if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _CLUTTER
            ]
    except OSError as error:
        raise DataError(f"{folder}: cannot be read ({error.strerror})") from None
    if any(name == "checkpoint.pt" for name, _, _ in found):  # a run that was put among its own data
        found = [each for each in found if each[0].removesuffix(".png") not in _RUN_PICTURES]
    found.sort()
    return [path for _, path, is_dir in found if is_dir], [path for _, path, is_dir in found if not is_dir]


def images_under(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the images at any depth. Links are followed, except back to a folder on the way here."""
    if (real := os.path.realpath(folder)) not in above:
        folders, files = entries(folder)
        yield from filter(is_image, files)
        for inner in folders:
            yield from images_under(inner, (*above, real))


def holding_images(folders: Iterable[str]) -> dict[str, str]:
    """Return, by name, the folders that have an image somewhere in them."""
    found: dict[str, str] = {}
    for folder in folders:
        above = (os.path.realpath(os.path.dirname(folder)),)
        if any(images_under(folder, above)) and found.setdefault(_name(folder), folder) != folder:
            raise DataError(f"{folder}: has the same name as {found[_name(folder)]}; merge or rename them")
    return found


def _name(path: str) -> str:
    return clean(os.path.basename(path))


def _classes(folder: str | Path) -> list[Example]:
    """Return the images in a folder of class folders."""
    folders, files = entries(folder)
    classes, loose = holding_images(folders), [_name(file) for file in files if is_image(file)]
    if loose and classes:
        raise DataError(
            f"{folder}: ambiguous layout: it has class folders, and also {some(loose)} in no class; "
            "move them into a class or away"
        )
    if loose:
        raise DataError(
            f"{folder}: the images have no labels; put each class in a folder of its own, "
            "or add a table of file names and labels, saved as .csv, .tsv or .xlsx"
        )
    inner = [entries(path) for path in classes.values()]
    if len(classes) > 1 and not any(is_image(file) for _, files in inner for file in files):
        shared = set.intersection(*({_name(path) for path in folders} for folders, _ in inner))
        if len(shared) > 1:
            raise DataError(
                f"{folder}: ambiguous layout: {some(classes)} each hold {some(sorted(shared))}, so either "
                "could be the classes; name splits train, val and test, and put the classes below them"
            )
    if empty := [_name(path) for path in folders if _name(path) not in classes]:
        warnings.warn(DataWarning(f"{folder}: skipped {some(empty)}, with no images"), stacklevel=2)
    above = (os.path.realpath(folder),)
    return [Example(file, file, name) for name, path in classes.items() for file in images_under(path, above)]


def read_folders(root: Path) -> Collection:
    """Return the images in a folder of class folders, or of split folders."""
    folders, files = entries(root)
    found = holding_images(folders)
    splits = {name: SPLIT_NAMES[name.lower()] for name in found if name.lower() in SPLIT_NAMES}
    # Beside airplane and truck, a folder of images named train is a class.
    if not any(holding_images(entries(found[name])[0]) for name in splits) and set(splits) != set(found):
        splits = {}
    if not splits:
        if not (examples := _classes(root)):
            raise DataError(
                f"{root}: no images found; expected a folder for each class, or a table of labels"
            )
        return Collection(str(root), {TRAIN: examples})
    if others := [name for name in found if name not in splits] + [_name(f) for f in files if is_image(f)]:
        raise DataError(
            f"{root}: ambiguous layout: it has the splits {some(splits)}, and also {some(others)}; "
            "move those into a split or away"
        )
    if len(set(splits.values())) < len(splits):
        raise DataError(f"{root}: ambiguous layout: two of {some(splits)} name the same split; keep one")
    parts: dict[str, Iterable[Example]] = {}
    for name, split in splits.items():
        if split == TEST and len(splits) > 1 and not holding_images(entries(found[name])[0]):
            warnings.warn(DataWarning(f"{found[name]}: skipped, as it has no class folders"), stacklevel=2)
        else:
            parts[split] = _classes(found[name])
    return Collection(str(root), parts)
