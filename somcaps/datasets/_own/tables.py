"""A table of file names and labels. The column of file names is the one that names images."""

import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from somcaps.datasets._own.cells import Reading, Row, readings
from somcaps.datasets._own.folders import images_under
from somcaps.datasets._own.pictures import is_image
from somcaps.datasets._own.types import SPLIT_NAMES, TRAIN, Collection, Example, clean, some
from somcaps.datasets._types import ONE_LABEL, DataError, DataWarning

LABEL_HEADS = {"label", "labels", "class", "classes", "classname", "labelname", "category", "target"}
_FILE_HEADS = {"file", "filename", "filenames", "filepath", "filepaths", "path", "image", "imageid", "id"}
_SPLIT_HEADS = {"split", "set", "subset", "dataset", "partition"}


class NoLabels(DataError):
    """A table is about something else: it names no images, or gives them no labels."""


def key(head: str) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", head.casefold())


def label_columns(path: Path, header: dict[int, str], filled: Container[int]) -> list[int]:
    """Return the filled columns whose names say that they hold labels. No other stands in for "label"."""
    named = [at for at, head in header.items() if key(head) in LABEL_HEADS]
    for at in [at for at in named if key(header[at]).startswith("label")] or named:
        if at not in filled:
            raise NoLabels(f"{path}: the column '{header[at]}' is empty; fill it in, or pass --label-column")
    return [at for at in named if at in filled]


def _cell(row: Row, column: int) -> str:
    return row[1][column] if column < len(row[1]) else ""


def split_of(path: Path) -> str | None:
    """Return the split that a file's name mentions, as ``mnist_train.csv`` does."""
    words = re.findall("[a-z]+", path.name.lower())
    found = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return found.pop() if len(found) == 1 else None


class Images:
    """The images under a folder, to be looked up by whatever part of their path a table gives."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # By the name without its suffix, then by the folder's: a thousand classes may each have a 1.jpg.
        self._index: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
        self.paths = list(images_under(root))
        for path in self.paths:
            *_, folder, name = "", *self._parts(path)
            self._index[os.path.splitext(name)[0].casefold()].setdefault(folder.casefold(), []).append(path)

    def _parts(self, path: str) -> list[str]:
        return [clean(part) for part in path[len(os.path.join(self.root, "")) :].split(os.sep)]

    def find(self, cell: str, split: str | None = None) -> list[str]:
        """Return the images that ``cell`` fits best. More than one means that it is ambiguous."""
        given = [part for part in re.split(r"[\\/]", cell) if part not in ("", ".")]
        if not given:
            return []
        stem = os.path.splitext(given[-1])[0] if is_image(given[-1]) else given[-1]
        ranked: defaultdict[tuple[bool, ...], list[str]] = defaultdict(list)
        folders = self._index.get(stem.casefold(), {})
        wanted = ("", given[-2].casefold()) if len(given) > 1 else folders
        for path in (path for folder in wanted for path in folders.get(folder, ())):
            parts = self._parts(path)
            parts[-1] = parts[-1] if is_image(given[-1]) else os.path.splitext(parts[-1])[0]
            # The shorter path must be the end of the longer, which may come from another machine.
            pairs = list(zip(reversed(parts), reversed(given), strict=False))
            if all(ours.casefold() == theirs.casefold() for ours, theirs in pairs):
                own_split = split is not None and any(SPLIT_NAMES.get(p.lower()) == split for p in parts[:-1])
                ranked[parts == given, own_split, all(a == b for a, b in pairs)].append(path)
        if (os.path.isabs(cell) or ".." in given) and is_image(cell):
            elsewhere = os.path.join(self.root, cell.replace("\\", "/"))
            # Where that is one of our own images, it keeps the spelling that the others have.
            ours = [path for paths in ranked.values() for path in paths]
            if os.path.isfile(elsewhere):
                return [next((path for path in ours if os.path.samefile(path, elsewhere)), elsewhere)]
        return ranked[max(ranked)] if ranked else []

    def collect(self, source: Path, parts: dict[str, list[Example]]) -> Collection:
        """Return what the tables list, with a warning if they leave some of these images out."""
        listed = {each.name for part in parts.values() for each in part}
        if unlisted := [path for path in self.paths if path not in listed]:
            warnings.warn(DataWarning(f"{source}: skipped {some(unlisted, 2)}, with no label"), stacklevel=2)
        return Collection(str(source), dict(parts))


@dataclass
class _Table:
    path: Path
    header: list[str]
    rows: list[Row]
    files: int

    def named(self, heads: set[str]) -> list[int]:
        return [at for at, head in enumerate(self.header) if key(head) in heads and at != self.files]

    def values(self, column: int) -> set[str]:
        return {_cell(row, column) for row in self.rows}


def _locate(path: Path, images: Images) -> tuple[list[Row], int]:
    """Return the reading of the file, and the column in it, that name the most images."""
    best: tuple[tuple[int, ...], Reading | None, int] = ((0, 0), None, 0)
    for reading in readings(path):
        sample = reading.start(200)
        for column in range(min(64, max((len(cells) for _, cells in sample), default=0))):
            cells = {_cell(row, column) for row in sample}
            titled = any(key(_cell(row, column)) in _FILE_HEADS for row in sample[:10])
            found = {cell for cell in cells if images.find(cell)}
            # A column of row numbers can pass for the names of 1.jpg and 2.jpg, but has no suffix or title.
            suffixed = sum(is_image(cell) for cell in cells)
            score = (len(found) * (1 + bool(suffixed) + titled), suffixed)
            if score > best[0] and (suffixed or titled or len(found) > 1):
                best = score, reading, column
    if not best[1]:
        raise NoLabels(f"{path}: no column names the images in {images.root}")
    return list(best[1].chosen().rows()), best[2]


def _find_body(path: Path, images: Images, label_column: str | None) -> _Table:
    """Separate the header, the rows, and the titles and notes around them."""
    rows, files = _locate(path, images)
    names = [_cell(row, files) for row in rows]
    listed = [at for at, name in enumerate(names) if is_image(name) or images.find(name)]
    first, last = listed[0], listed[-1]
    heads = LABEL_HEADS | _FILE_HEADS | {key(label_column or "label")}
    titled = [at for at in range(first) if len(rows[at][1]) > 1 and heads & set(map(key, rows[at][1]))]
    # A row whose file is missing, and has no suffix, shares a label with others. A note does not.
    labels = {pair for at in listed for pair in enumerate(rows[at][1]) if pair[1] and pair[0] != files}
    shares = [not labels.isdisjoint(enumerate(cells)) for _, cells in rows]
    while first and first - 1 not in titled and names[first - 1] and shares[first - 1]:
        first -= 1
    header = rows[titled[-1] if titled else first - 1][1] if first else []
    body = []
    for at, row in enumerate(rows[first:], first):
        filled = [cell for cell in row[1] if cell]
        if row[1] == header or (filled[0].startswith("#") and not images.find(names[at])):
            continue
        note = len(filled) == 1 or key(filled[0]) in ("total", "sum", "count", "grandtotal")
        if at > last and (note or (is_image(names[last]) and not shares[at])):
            warnings.warn(DataWarning(f"{path}: skipped line {row[0]}, which names no image"), stacklevel=2)
            continue
        body.append(row)
    if files and all(len(cells) == len(header) + 1 and cells[0].isdecimal() for _, cells in body):
        header = ["", *header]  # R's write.table gives its row numbers no head
    return _Table(path, header, body, files)


def _label_column(table: _Table, name: str | None, splits: list[int]) -> int:
    if name is not None:
        if len(found := table.named({key(name)})) != 1:
            raise DataError(
                f"{table.path}: --label-column must name one column of {some(table.header, 20)}, got {name!r}"
            )
        return found[0]
    width = max(len(cells) for _, cells in table.rows)
    values = {at: each for at in range(width) if at != table.files and any(each := table.values(at))}
    header = {at: head for at, head in enumerate(table.header) if at != table.files}
    found = label_columns(table.path, header, values) or sorted(values.keys() - splits)
    # A column that differs in every row, or in none, holds no classes. A "label" of "?" may be yet to fill.
    fewest = {at: 1 if key(header.get(at, "")) == "label" else 2 for at in found}
    found = [at for at in found if fewest[at] <= len(values[at]) < len(table.rows)] or found
    if not found:
        raise NoLabels(f"{table.path}: names images, but has no column of labels")
    if len(found) > 1:
        names = some(header.get(at) or f"column {at + 1}" for at in found)
        remedy = "pass --label-column" if table.header else "add a header, and pass --label-column"
        hint = [ONE_LABEL] if all(values[at] <= {"0", "1"} for at in found) else []
        raise DataError(f"{table.path}: ambiguous: the labels could be in {names}; {remedy}", hint)
    return found[0]


def read_table(path: Path, images: Images, label_column: str | None) -> dict[str, list[Example]]:
    """Return the examples of each split, in an order that does not depend on that of the rows."""
    table = _find_body(path, images, label_column)
    splits = [at for at in table.named(_SPLIT_HEADS) if SPLIT_NAMES.keys() & map(str.lower, table.values(at))]
    labels, default = _label_column(table, label_column, splits), split_of(path)
    width = len(table.header) or Counter(len(cells) for _, cells in table.rows).most_common(1)[0][0]
    found: dict[tuple[str, str], tuple[str, int]] = {}
    faults = []
    for row in table.rows:
        line, name, label = row[0], _cell(row, table.files), _cell(row, labels)
        split = SPLIT_NAMES.get(_cell(row, splits[0]).lower()) if splits else default or TRAIN
        files = images.find(name, split if splits else default)
        if not files:
            faults.append(f"line {line}: '{name}' is missing" if name else f"line {line}: has no file name")
        elif len(files) > 1:
            faults.append(f"line {line}: '{name}' could be {some(files)}; give more of its path")
        elif not label:
            faults.append(f"line {line}: '{name}' has no label")
        elif "\n" in label:
            faults.append(f"line {line}: the label of '{name}' spans lines; is a quote left open?")
        elif labels < width and any(row[1][width:]):
            faults.append(f"line {line}: has more than {width} cells; put quotes around a label with a comma")
        elif split is None:
            faults.append(f"line {line}: the split must be train, val or test, got '{_cell(row, splits[0])}'")
        elif (other := found.setdefault((split, files[0]), (sys.intern(label), line)))[0] != label:
            faults.append(f"line {line}: '{name}' is '{label}', but '{other[0]}' on line {other[1]}")
    if faults:
        rows = f"{len(faults):,} row{'s' * (len(faults) > 1)}"
        hint = f"; {ONE_LABEL}" * (sum("', but '" in fault for fault in faults) > 1)
        raise DataError(f"{path}: {rows} cannot be used; mend or remove them{hint}", faults)
    parts: defaultdict[str, list[Example]] = defaultdict(list)
    for (split, file), (label, _) in found.items():
        parts[split].append(Example(file, file, label))
    return {
        split: sorted(part, key=lambda each: (each.label, clean(each.name))) for split, part in parts.items()
    }
