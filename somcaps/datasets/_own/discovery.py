"""Tell from a path which form the user's data has."""

import os
from collections.abc import Iterable
from pathlib import Path

from somcaps.datasets._catalogue import CIFAR10, SMALLNORB
from somcaps.datasets._cifar import PICKLES, read_cifar
from somcaps.datasets._own import cells
from somcaps.datasets._own.arrays import paired
from somcaps.datasets._own.folders import entries, holding_images, images_under, read_folders
from somcaps.datasets._own.npz import read_npz
from somcaps.datasets._own.packed import IDX_NAME, read_idx_set, read_pixel_tables
from somcaps.datasets._own.pictures import is_image
from somcaps.datasets._own.tables import Images, NoLabels, read_table, split_of
from somcaps.datasets._own.types import SPLIT_NAMES, TEST, TRAIN, Collection, Example, clean, some
from somcaps.datasets._reading import find_file
from somcaps.datasets._smallnorb import read_smallnorb
from somcaps.datasets._types import DataError, Dataset

_MAX_DEPTH = 4


def discover(path: str | os.PathLike[str], label_column: str | None = None) -> Collection:
    """Return the labelled images at ``path``. docs/your-images.md lists the forms."""
    if not os.fspath(path):
        raise DataError("the path of the data is empty")
    root = Path(os.path.expanduser(path))
    if os.path.isfile(root):
        return _from_file(root, label_column)
    if not os.path.isdir(root):
        raise DataError(f"{root}: no such file or folder")
    for _ in range(_MAX_DEPTH):
        if found := _packed_in(root, label_column) or _from_tables(root, label_column):
            return found
        # Unpacking an archive often leaves a folder whose only content is another folder.
        folders, files = entries(root)
        inner = list(holding_images(folders).values()) or folders
        if len(inner) != 1 or any(map(is_image, files)) or os.path.basename(inner[0]).lower() in SPLIT_NAMES:
            break
        below = entries(inner[0])[1]
        if any(map(is_image, below)) and not any(file.lower().endswith(cells.SUFFIXES) for file in below):
            break
        root = Path(inner[0])
    return read_folders(root)


def from_dataset(dataset: Dataset) -> Collection:
    """Return a data set that `load` gave."""
    parts: dict[str, Iterable[Example]] = {
        name: paired(name, images.numpy(), len(images), labels.tolist(), dataset.classes)
        for name, (images, labels) in ((TRAIN, dataset.train), (TEST, dataset.test))
    }
    return Collection(dataset.source, parts, dataset.classes)


def _from_file(path: Path, label_column: str | None) -> Collection:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".npz":
        return read_npz(path)
    if match := IDX_NAME.fullmatch(path.name):
        return read_idx_set(path.parent, {match[1]})
    if suffix not in (*cells.SUFFIXES, ".txt"):
        advice = "unpack it first" if suffix in (".zip", ".tar", ".tgz", ".7z") else f"got {suffix or 'none'}"
        raise DataError(
            f"{path}: expected a folder, or a file that ends in .csv, .tsv, .xlsx or .npz; {advice}"
        )
    if pixels := read_pixel_tables([path], label_column):
        return pixels
    parts = read_table(path, images := Images(path.parent), label_column)
    return images.collect(path, {TRAIN: next(iter(parts.values()))} if len(parts) == 1 else parts)


def _packed_in(folder: Path, label_column: str | None) -> Collection | None:
    """Return the data set in ``folder`` whose files each hold many images, if there is one."""
    folders, files = entries(folder)
    if any(find_file(folder, name) for name in (CIFAR10.files[0], PICKLES.files[0])):
        return from_dataset(read_cifar(folder))
    if find_file(folder, SMALLNORB.files[0]):
        return from_dataset(read_smallnorb(folder))
    if prefixes := {match[1] for path in folders + files if (match := IDX_NAME.fullmatch(Path(path).name))}:
        return read_idx_set(folder, prefixes)
    archives = [Path(file) for file in files if file.lower().endswith(".npz")]
    tables = [Path(file) for file in files if file.lower().endswith(cells.SUFFIXES)]
    if not (archives or tables) or any(images_under(folder)):
        return None
    if len(archives) > 1:
        raise DataError(f"{folder}: ambiguous: it holds {some(path.name for path in archives)}; give one")
    return read_npz(archives[0]) if archives else read_pixel_tables(tables, label_column)


def _from_tables(root: Path, label_column: str | None) -> Collection | None:
    """Return what the tables in ``root`` list, unless there are none, or class folders say the same."""
    folders, files = entries(root)
    paths = [Path(file) for file in files if file.lower().endswith(cells.SUFFIXES)]
    paths = [path for path in paths if "submission" not in path.name.lower()]  # Kaggle's made-up labels
    if not paths:
        return None
    images, by_class = Images(root), _has_class_folders(folders)
    tables, reasons = {}, []
    for path in paths:
        try:
            tables[path] = read_table(path, images, label_column)
        except NoLabels as error:
            reasons.append(error)
        except DataError as error:
            if by_class:
                raise DataError(
                    f"{error.args[0]}, or move it away to use the class folders", error.details
                ) from None
            raise
    if not tables:
        if by_class or not images.paths:
            return None
        raise reasons[0]
    parts = {split: part for table in tables.values() for split, part in table.items()}
    if len(parts) < sum(map(len, tables.values())):
        raise DataError(f"{root}: ambiguous: {some(path.name for path in tables)} all list images; give one")
    if len(tables) == len(parts) == 1 and split_of(next(iter(tables))) != TEST:
        parts = {TRAIN: next(iter(parts.values()))}
    listed = {(each.name, each.label) for part in parts.values() for each in part}
    if by_class and all(label in map(clean, Path(name).parts) for name, label in listed):
        return images.collect(root, parts) if len(parts) > 1 else None
    if by_class:
        raise DataError(
            f"{root}: ambiguous layout: the labels could be the folders' names, or those in "
            f"{some(path.name for path in tables)}; give the table's path to use it, or move it away"
        )
    return images.collect(root, parts)


def _has_class_folders(folders: list[str]) -> bool:
    found = holding_images(folders)
    splits = [path for name, path in found.items() if name.lower() in SPLIT_NAMES]
    if splits:
        return any(len(holding_images(entries(path)[0])) > 1 for path in splits)
    return len(found) > 1 and not any(set(name.lower().split("_")) & SPLIT_NAMES.keys() for name in found)
