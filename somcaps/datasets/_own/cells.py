"""The one reader of tables: the cells of a CSV, TSV or Excel file, as text."""

import csv
import io
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import TextIO

from somcaps._extras import need
from somcaps.datasets._own.types import clean
from somcaps.datasets._reading import check_start, open_data
from somcaps.datasets._types import DataError, DataWarning

#: The line on which a row starts, and its cells.
Row = tuple[int, list[str]]

SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class Reading:
    """One way to read a table: a sheet of a workbook, or text with one delimiter."""

    path: Path
    encoding: str = "utf-8"
    delimiter: str = ""
    sheet: list[Row] | None = None

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        with open_data(self.path) as stream:
            yield io.TextIOWrapper(stream, self.encoding, "replace")  # type: ignore[type-var]

    def records(self, *, checked: bool = True) -> Iterator[Row]:
        """Yield every row as it stands in the file. A quote that would swallow other rows is an error."""
        if self.sheet is not None:
            yield from self.sheet
            return
        with self.text() as text:
            lines, again = tee(line.strip("\ufeff\x1a") for line in text)
            reader, line = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True), 1
            try:
                for cells, first in zip(reader, again, strict=False):
                    if reader.line_num > line:
                        spanned = [first, *islice(again, reader.line_num - line)]
                        if checked:
                            self._check_quotes(line, spanned, len(cells))
                    yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise DataError(f"{self.path}: line {line}: {error}; is a quote left open?") from None

    def _check_quotes(self, line: int, spanned: list[str], width: int) -> None:
        next(csv.reader(spanned, delimiter=self.delimiter, skipinitialspace=True, strict=True))
        if all(each.count(self.delimiter) >= width - 1 for each in spanned if each.strip()):
            message = (
                f"line {line}: a quoted cell takes in {len(spanned) - 1:,} more lines that look like rows"
            )
            warnings.warn(DataWarning(f"{self.path}: {message}; is a quote left open?"), stacklevel=2)

    def rows(self, *, checked: bool = True) -> Iterator[Row]:
        """Yield the rows that are not blank, with their cells trimmed."""
        trimmed = ((line, list(map(clean, cells))) for line, cells in self.records(checked=checked))
        return (row for row in trimmed if any(row[1]))

    def start(self, count: int) -> list[Row]:
        """Return the first rows, as far as they can be read: a wrong delimiter may well make nonsense."""
        found: list[Row] = []
        with suppress(DataError):
            found.extend(islice(self.rows(checked=False), count))
        return found


def _regularity(reading: Reading) -> int:
    widths = Counter(len(cells) for _, cells in reading.start(20))
    return 0 if reading.delimiter == " " else max(((w - 1) * n for w, n in widths.items()), default=0)


def readings(path: Path, *, sample: int | None = None) -> list[Reading]:
    """Return the ways to read a file, the likeliest first. With ``sample``, its first bytes decide."""
    from bs4 import UnicodeDammit

    with open_data(path) as stream:
        data = stream.read(sample or MAX_BYTES + 1)
    check_start(path, data[:16])
    if len(data) > MAX_BYTES:
        raise DataError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB for a table")
    if data.startswith(b"PK\x03\x04"):
        return [Reading(path, sheet=sheet) for sheet in _sheets(path, data)]
    # In this order, since statistical detectors take some short UTF-8 tables for Excel's Windows-1252.
    found = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252"])
    encoding, text = found.original_encoding or "utf-8", found.unicode_markup or ""
    if not sample and (found.contains_replacement_characters or not encoding.startswith("utf")):
        warnings.warn(DataWarning(f"{path}: is not UTF-8, so it is read as {encoding.title()}"), stacklevel=2)
    marks = [mark for mark in ",;\t| " if mark in text] or [","]
    return sorted((Reading(path, encoding, mark) for mark in marks), key=_regularity, reverse=True)


def _sheets(path: Path, data: bytes) -> list[list[Row]]:
    openpyxl = need("openpyxl", "excel", f"{path}: reading Excel files", DataError)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs write a wrong size
            return [
                [
                    (line, ["" if value is None else str(value) for value in row])
                    for line, row in enumerate(sheet.iter_rows(values_only=True), 1)
                ]
                for sheet in book.worksheets
            ]
    except Exception as error:  # a damaged workbook can raise almost anything
        raise DataError(f"{path}: damaged, or not an Excel workbook ({error})") from None
