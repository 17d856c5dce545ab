"""Read the four IDX files of MNIST or Fashion-MNIST, and check that they belong together."""

from collections.abc import Sequence
from pathlib import Path

from somcaps.datasets._catalogue import CATALOGUE, Entry
from somcaps.datasets._idx import checksum, read_idx
from somcaps.datasets._reading import as_dataset
from somcaps.datasets._types import DataError, Dataset

AXES = (3, 1, 3, 1)


def read_mnist(entry: Entry, paths: Sequence[Path]) -> Dataset:
    """Return the data set in ``paths``, which are in the order of ``entry.files``."""
    arrays = [read_idx(path, axes) for path, axes in zip(paths, AXES, strict=True)]
    checksums = tuple(map(checksum, arrays))
    for path, name, found in zip(paths, entry.files, checksums, strict=True):
        _check_identity(path, entry, name, found)
    return as_dataset(entry, paths, arrays, checksums == entry.checksums)


def _check_identity(path: Path, entry: Entry, name: str, found: str) -> None:
    """Refuse a published file that is in another's place. Files that we do not know are the user's own."""
    for owner in CATALOGUE.values():
        if found not in owner.checksums:
            continue
        true_name = owner.files[owner.checksums.index(found)]
        if owner.name != entry.name:
            raise DataError(
                f"{path}: belongs to {owner.title}, not {entry.title}; "
                f"ask for {owner.name}, or give another folder"
            )
        if true_name != name:
            raise DataError(f"{path}: is really {owner.title}'s {true_name}; are train and test swapped?")
