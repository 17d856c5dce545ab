"""Choose where a data set comes from: the user's folder, the cache, a download or the bundled sample."""

import dataclasses
import os
import warnings
from pathlib import Path

import numpy as np

from somcaps._checks import check_choice, one_line
from somcaps.datasets._cache import cache_folder, read_cached
from somcaps.datasets._catalogue import CATALOGUE, CIFAR10, MNIST, SMALLNORB, Entry
from somcaps.datasets._cifar import CIFAR_HINT, read_cifar
from somcaps.datasets._download import Unavailable
from somcaps.datasets._idx import checksum
from somcaps.datasets._mnist import read_mnist
from somcaps.datasets._own.levels import Levels, Unreadable
from somcaps.datasets._own.npz import read_npz
from somcaps.datasets._own.packed import read_pixel_tables
from somcaps.datasets._reading import as_dataset, find_file, find_files
from somcaps.datasets._smallnorb import SMALLNORB_HINT, read_smallnorb
from somcaps.datasets._types import DataError, Dataset, SampleWarning

_SAMPLE = Path(__file__).with_name("mnist_sample")
_GIVE_FOLDER = "give the folder as --data (data= in Python) or SOMCAPS_DATA"
_OWN_HINT = "; for images of your own, use: somcaps train PATH"


def load(name: str, data: str | os.PathLike[str] | None = None) -> Dataset:
    """Load a data set into memory.

    The files come from ``data``, else the folder in ``SOMCAPS_DATA``, else the cache, else a download.
    If none of these has MNIST, a bundled sample of 5,000 digits stands in, with a `SampleWarning`.
    CIFAR-10 and smallNORB come only from a folder.

    In a folder, the first of these places that has all the files is read:

    - MNIST: ``MNIST/raw``, ``MNIST``, ``mnist``, the folder itself, ``raw``. The files are
      ``train-images-idx3-ubyte`` (or ``train-images.idx3-ubyte``) and the other three; else ``mnist.npz``, or
      ``mnist_train.csv`` and ``mnist_test.csv``. IDX files of your own need unsigned bytes, labels from 0 to
      9, and one image size.
    - Fashion-MNIST: likewise, with ``FashionMNIST`` and ``fashion-mnist`` in the names.
    - CIFAR-10: ``cifar-10-batches-bin`` or ``cifar-10-batches-py``, ``cifar10``, the folder itself.
    - smallNORB: ``smallnorb``, ``smallNORB``, the folder itself.

    An IDX file may have 256 MiB uncompressed and 10 million items, a CIFAR-10 file 10,000 images, and a
    smallNORB file 512 MiB. No file is unpacked past the size that its header claims.

    A mirror serves ``FILE.gz`` over HTTP or HTTPS. It is given up if it has not answered in 15 s, is silent
    for 10 s, takes 10 minutes over one file, or sends more than 48 MiB. A damaged file in the cache is
    downloaded again, and several processes may download at once.

    Args:
        name: ``"mnist"``, ``"fashion-mnist"``, ``"cifar10"`` or ``"smallnorb"``.
        data: A folder that holds the files, gzipped or not. It may also be the ``root`` under which
            torchvision keeps ``MNIST/raw``, ``FashionMNIST/raw`` or ``cifar-10-batches-py``.

    Raises:
        DataError: If the files are missing or unusable. A wrong folder never falls back to another source.

    """
    entry = CATALOGUE[check_choice("name", name, CATALOGUE)]
    if data is not None:
        if not isinstance(data, (str, os.PathLike)):
            raise TypeError(f"data must be the path of a folder, got {type(data).__name__}")
        return _read_folder(entry, os.fspath(data))
    if folder := os.environ.get("SOMCAPS_DATA"):
        try:
            return _read_folder(entry, folder)
        except DataError as error:
            raise DataError(f"{error} (from SOMCAPS_DATA)") from None
    if not entry.mirrors:
        hint = CIFAR_HINT if entry is CIFAR10 else SMALLNORB_HINT
        raise DataError(f"{entry.title} is never downloaded: {hint}, and {_GIVE_FOLDER}")
    try:
        return read_cached(entry)
    except Unavailable as error:
        why = one_line(f"{entry.title} is not in {cache_folder(entry)} and was not downloaded ({error})")
    remedy = f"allow the download, or fetch its four files from {entry.mirrors[0]} and {_GIVE_FOLDER}"
    if entry is not MNIST:
        raise DataError(f"{why}; {remedy}")
    sample = read_mnist(MNIST, find_files(_SAMPLE, MNIST))
    warnings.warn(
        f"Using the bundled sample of {len(sample.train.labels):,} training and {len(sample.test.labels):,} "
        f"test digits, so results are not comparable with the full MNIST. {why}. For the full set, {remedy}.",
        SampleWarning,
        stacklevel=2,
    )
    return dataclasses.replace(sample, source="bundled sample", is_sample=True)


def _read_folder(entry: Entry, folder: str) -> Dataset:
    if not folder:
        raise DataError("the path of the data folder is empty")
    folder = os.path.expanduser(folder)
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        raise DataError(f"{folder}: no such folder") from None
    except NotADirectoryError:
        raise DataError(f"{folder}: not a folder; give the folder that holds the data files") from None
    except (OSError, ValueError) as error:
        raise DataError(f"{folder}: cannot be read ({getattr(error, 'strerror', error)})") from None
    root = Path(folder)
    if entry in (CIFAR10, SMALLNORB):
        return read_cifar(root) if entry is CIFAR10 else read_smallnorb(root)
    try:
        paths = find_files(root, entry, _OWN_HINT)
    except DataError:
        if (dataset := _read_repacked(entry, root)) is None:
            raise
        return dataset
    return read_mnist(entry, paths)


def _read_repacked(entry: Entry, root: Path) -> Dataset | None:
    """Return the data set from Keras's .npz file or Kaggle's two tables, if they are there under its name."""
    found, paths = None, [find_file(root, f"{entry.name}_{split}.csv") for split in ("train", "test")]
    if archive := find_file(root, f"{entry.name}.npz"):
        found, paths = read_npz(archive), [archive] * 2
    elif all(paths):
        found = read_pixel_tables(list(filter(None, paths)))
    if found is None:
        return None
    arrays = []
    for split in ("train", "test"):
        examples = list(found.parts.get(split, ()))
        if not examples or not all(each.label.isdecimal() for each in examples):
            raise DataError(f"{found.source}: expected a {split} split whose labels are numbers")
        try:
            arrays.append(np.stack([Levels().eight_bits(each.picture) for each in examples]))
        except Unreadable as error:
            raise DataError(f"{found.source}: {error}") from None
        arrays.append(np.array([min(int(each.label), 2**31) for each in examples]))
    as_idx = [(array[:, 0] if array.ndim > 1 else array).astype(np.uint8) for array in arrays]
    canonical = tuple(map(checksum, as_idx)) == entry.checksums
    dataset = as_dataset(entry, [path for path in paths if path for _ in range(2)], arrays, canonical)
    return dataclasses.replace(dataset, source=found.source)
