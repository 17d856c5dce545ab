"""The forms of MNIST's family, given as a path: IDX files, and tables of a label and its pixels."""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np

from somcaps.datasets._catalogue import FASHION_MNIST
from somcaps.datasets._idx import checksum, read_idx, stream_idx
from somcaps.datasets._own.arrays import paired
from somcaps.datasets._own.cells import Reading, readings
from somcaps.datasets._own.pictures import is_image
from somcaps.datasets._own.tables import LABEL_HEADS, key, label_columns, split_of
from somcaps.datasets._own.types import TEST, TRAIN, Collection, Example, Stream, clean, some
from somcaps.datasets._reading import find_file
from somcaps.datasets._types import DataError, DataWarning

IDX_NAME = re.compile(r"(.*?)(train|t10k|test)-(?:images|labels)[-.]idx[13]-ubyte(?:\.gz)?")
_FEWEST_PIXELS = 64


def _is_transposed(path: Path) -> bool:
    return path.name.lower().startswith("emnist")


def _emnist_classes(folder: Path, prefix: str) -> dict[str, str]:
    """Return the character of each label, if EMNIST's mapping file is there."""
    path = folder / f"{prefix}mapping.txt"
    if not os.path.isfile(path):
        return {}
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        return {line.split()[0]: chr(int(line.split()[1])) for line in lines if line}
    except (OSError, ValueError, IndexError, OverflowError):
        raise DataError(f"{path}: expected a label and a character code on each line") from None


def _idx_examples(images: Path, labels: Path, names: dict[str, str]) -> Iterator[Example]:
    count, pictures = stream_idx(images)
    for example in paired(str(images), pictures, count, read_idx(labels, 1), None, floats=False):
        picture = example.picture.transpose(0, 2, 1) if _is_transposed(images) else example.picture
        yield Example(example.name, picture, names.get(example.label, example.label))


def read_idx_set(folder: Path, prefixes: set[str]) -> Collection:
    """Return the IDX files in ``folder`` whose names start with the one prefix."""
    if len(prefixes) > 1:
        raise DataError(
            f"{folder}: ambiguous: it holds the data sets {some(sorted(prefixes), 8)}; give one file of one"
        )
    (prefix,) = prefixes
    names = _emnist_classes(folder, prefix)
    parts: dict[str, Iterable[Example]] = {}
    for word, split in (("train", TRAIN), ("t10k", TEST), ("test", TEST)):
        wanted = [f"{prefix}{word}-{kind}-ubyte" for kind in ("images-idx3", "labels-idx1")]
        images, labels = (find_file(folder, name) for name in wanted)
        if images and labels:
            if checksum(read_idx(labels, 1)) in FASHION_MNIST.checksums:
                names = {str(index): name for index, name in enumerate(FASHION_MNIST.classes)}
            parts[split] = Stream(partial(_idx_examples, images, labels, names))
        elif images or labels:
            raise DataError(f"{folder / wanted[bool(images)]}: no such file, gzipped or not")
    return Collection(str(folder), parts, tuple(names.values()) or None, numbered=True)


def _numbers(row: list[str]) -> int:
    return sum(bool(re.fullmatch(r"-?\d*[.,]?\d+\.?([eE][-+]?\d+)?", cell)) for cell in row)


def _pixel_table(path: Path) -> Reading | None:
    """Return how to read the file, if its rows are long runs of numbers, and name no image."""
    with suppress(DataError):  # the reader of labels will say why
        for reading in readings(path):
            rows = [row for _, row in reading.start(20)]
            runs = any(_numbers(row) >= max(_FEWEST_PIXELS, len(row) - 3) for row in rows)
            if runs and not any(is_image(cell) for row in rows for cell in row if not cell.isdigit()):
                return reading.chosen()
    return None


def _columns(path: Path, rows: list[list[str]], name: str | None) -> tuple[int, list[int], bool]:
    """Return the column of labels, those of the pixels in order, and whether the first row is a header."""
    heads, body = rows[0], rows[1:] or rows
    filled = [at for at in range(len(heads)) if any(any(row[at : at + 1]) for row in body)]
    if not heads[0] and len({row[0] for row in body}) == len(body) > 1:
        filled.remove(0)  # the row numbers that pandas writes
    # The names of pixels differ only by their numbers. Unnamed, they are all numbers; pandas counts them.
    stems = [re.sub(r"\d+(e\d+)?", "0", key(head)) for head in heads]
    common, counted = Counter(stems).most_common(1)[0][0], [int(head) for head in heads if head.isdecimal()]
    titled = common != "0" or set(np.diff(counted)) == {1} or not LABEL_HEADS.isdisjoint(stems)
    others = [at for at in filled if stems[at] != common and stems.count(common) >= _FEWEST_PIXELS]
    if name:
        named = [at for at in filled if key(name) == (str(at + 1) if name.isdecimal() else key(heads[at]))]
    else:
        named = label_columns(path, dict(enumerate(heads)), filled)
    last = Counter(row[filled[-1]] for row in rows if len(row) > filled[-1])
    # Labels take a few values, and none nearly always.
    could_be_last = len(last) <= len(rows) / 3 and max(last.values()) <= 0.6 * len(rows)
    if len(named) != 1 and (named or name or len(others) > 1 or (could_be_last and not others)):
        got = f", got {name!r}" if name else ""
        raise DataError(f"{path}: pass --label-column, a column's name or its number from 1{got}")
    label = (named or others or filled)[0]
    pixels = [at for at in filled if at != label and at not in others]
    if math.isqrt(len(pixels)) ** 2 != len(pixels):
        raise DataError(f"{path}: expected a label and a square of pixels, got {len(filled)} columns")
    if titled and all(len(re.findall(r"\d+", heads[at])) == 1 for at in pixels):
        pixels.sort(key=lambda at: int(re.sub(r"\D", "", heads[at])))
    return label, pixels, titled


def _pixel_examples(table: Reading, label_column: str | None, names: dict[str, str]) -> Iterator[Example]:
    top = [row for row in table.start(100) if sum(map(bool, row[1])) >= _FEWEST_PIXELS]  # below any titles
    path, (start, first) = table.path, top[0]
    column, places, titled = _columns(path, [row for _, row in top], label_column)
    pick, side = itemgetter(*places), math.isqrt(len(places))
    for line, row in table.records():
        if line < start + titled or not any(row) or (titled and row == first):
            continue
        if len(row) != len(first):
            raise DataError(f"{path}: line {line}: has {len(row)} cells, where the first has {len(first)}")
        # numpy.savetxt writes the label 5 as 5.000000000000000000e+00.
        label = re.sub(r"^\d\.\d+e\+\d\d$", lambda found: f"{float(found[0]):.15g}", clean(row[column]))
        try:
            pixels = np.array(pick(row), np.float32).reshape(1, side, side)
        except ValueError as error:
            raise DataError(f"{path}: line {line}: {error}") from None
        if not (label and ((pixels >= 0) & (pixels <= 255) & (pixels == np.rint(pixels))).all()):
            raise DataError(f"{path}: line {line}: expected a label, and whole numbers from 0 to 255")
        pixels = pixels.transpose(0, 2, 1) if _is_transposed(path) else pixels
        yield Example(f"{path}:{line}", pixels.astype(np.uint8), names.get(label, label))


def read_pixel_tables(paths: list[Path], label_column: str | None = None) -> Collection | None:
    """Return the table of pixels among ``paths``, or one for each split, if there are any."""
    if not (tables := list(filter(None, map(_pixel_table, paths)))):
        return None
    parts: dict[str, Iterable[Example]] = {}
    first = tables[0].path
    names = _emnist_classes(first.parent, re.sub("(train|test).*", "", first.name))
    for table in tables:
        width, split = len(table.start(20)[-1][1]), (len(tables) > 1 and split_of(table.path)) or TRAIN
        if split == TEST and math.isqrt(width) ** 2 == width:
            warnings.warn(DataWarning(f"{table.path}: skipped, as it has no labels"), stacklevel=2)
        elif split in parts:
            found = some(each.path.name for each in tables)
            raise DataError(f"{first.parent}: ambiguous: it holds the tables {found}; give one")
        else:
            parts[split] = Stream(partial(_pixel_examples, table, label_column, names))
    source = first.parent if len(tables) > 1 else first
    return Collection(str(source), parts, tuple(names.values()) or None, numbered=True)
