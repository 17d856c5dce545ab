"""The per-user folder of downloaded files. It serves only bytes that match the published checksums."""

import contextlib
import os
from pathlib import Path

from somcaps._files import write_atomically
from somcaps.datasets._catalogue import Entry
from somcaps.datasets._download import Unavailable, download, mirrors_for
from somcaps.datasets._idx import checksum, read_idx
from somcaps.datasets._mnist import AXES, read_mnist
from somcaps.datasets._reading import find_file, find_files
from somcaps.datasets._types import DataError, Dataset


def cache_root() -> Path:
    """Return the folder of the cache."""
    shared = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "somcaps")
    return Path(os.path.expanduser(os.environ.get("SOMCAPS_CACHE") or shared))


def cache_folder(entry: Entry) -> Path:
    """Return where this data set is cached."""
    return cache_root() / entry.name


def read_cached(entry: Entry) -> Dataset:
    """Return the data set from the cache, after downloading any file that is missing or damaged.

    There is no lock to go stale: processes that download at once each put the same bytes in place.

    Raises:
        Unavailable: If a file is missing and cannot be downloaded.
        DataError: If a file is damaged and cannot be downloaded, or the cache cannot be written.
    """
    folder = cache_folder(entry)
    with contextlib.suppress(DataError):
        dataset = read_mnist(entry, find_files(folder, entry._replace(folders=(".",))))
        if dataset.canonical:
            return dataset
    _repair(folder, entry)
    return read_mnist(entry, [find_file(folder, name) or folder / name for name in entry.files])


def _repair(folder: Path, entry: Entry) -> None:
    wanted, damage = {}, []
    for name, axes, published in zip(entry.files, AXES, entry.checksums, strict=True):
        path = find_file(folder, name)
        fault = path and _fault(path, axes, published)
        if fault:
            damage.append(fault)
        if fault or not path:
            wanted[name] = published
    try:
        if wanted and os.environ.get("SOMCAPS_OFFLINE", "").lower() not in ("", "0", "false", "no", "off"):
            raise Unavailable("SOMCAPS_OFFLINE is set")
        mirrors = mirrors_for(entry)
        for name, published in wanted.items():
            _store(folder / name, download(name, published, mirrors))
    except Unavailable as error:
        if damage:
            raise DataError(
                f"{damage[0]}; cannot download it again ({error}); delete or replace it"
            ) from None
        raise


def _fault(path: Path, axes: int, published: str) -> str | None:
    try:
        return None if checksum(read_idx(path, axes)) == published else f"{path}: wrong checksum"
    except DataError as error:
        return str(error)


def _store(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        raise DataError(
            f"{path}: cannot be written ({error.strerror}); set SOMCAPS_CACHE to a writable folder"
        ) from None
