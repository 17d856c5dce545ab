"""The one reader of tables: the cells of a CSV, TSV or Excel file, as text."""

import csv
import io
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import TextIO

import charset_normalizer

from somcaps._extras import need
from somcaps.datasets._own.types import clean
from somcaps.datasets._reading import check_start, open_data, read_up_to
from somcaps.datasets._types import DataError, DataWarning

#: The line on which a row starts, and its cells.
Row = tuple[int, list[str]]

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx")
MAX_BYTES = 2 << 30
_RESAVE = "save it as UTF-8 (in Excel, as CSV UTF-8)"


@dataclass(frozen=True)
class Reading:
    """One way to read a table: a sheet of a workbook, or text with one delimiter."""

    path: Path
    encoding: str = "utf-8"
    delimiter: str = ""
    sheet: list[Row] | None = None

    def chosen(self) -> "Reading":
        """Return itself. Other encodings can pass for Windows-1252, so a warning then shows a word of it."""
        if self.encoding == "cp1252":
            with self.text() as text:
                line = next(line for line in text if not line.isascii())
            word = next(word for word in re.split(r'[,;|"\t\n]', line) if not word.isascii()).strip(" ")
            found = f"is not UTF-8, so it is read as Windows-1252, which gives '{word[:60]}'"
            doubt = f"if that is garbled, the file has another encoding, so {_RESAVE}"
            warnings.warn(DataWarning(f"{self.path}: {found}; {doubt}"), stacklevel=2)
        return self

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        with open_data(self.path) as stream:
            yield io.TextIOWrapper(stream, self.encoding)  # type: ignore[type-var]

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


def readings(path: Path) -> list[Reading]:
    """Return the ways to read a file, the likeliest first."""
    with open_data(path) as stream:
        data = bytes(read_up_to(stream, MAX_BYTES + 1))
    check_start(path, data[:16])
    if len(data) > MAX_BYTES:
        raise DataError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB for a table")
    if data.startswith(b"PK\x03\x04"):
        return [Reading(path, sheet=sheet) for sheet in _sheets(path, data)]
    allowed = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    fitting = charset_normalizer.from_bytes(data, threshold=math.inf, cp_isolation=allowed)
    # Not the detector's favourite, which for valid UTF-8 such as "20°C" can be Windows-1252.
    found = min(fitting, key=lambda each: each.encoding == "cp1252", default=None)
    # Read as Windows-1252, Cyrillic or Japanese has longer runs of accents than any Western word.
    # Where rows in UTF-8 were joined to it, their accents start with the byte C3.
    if found is None or (found.encoding == "cp1252" and re.search(rb"[\x80-\xff]{4}|\xc3[\x80-\xbf]", data)):
        raise DataError(f"{path}: its encoding is not UTF-8, UTF-16 or Windows-1252 throughout; {_RESAVE}")
    encoding, marks = found.encoding, [mark for mark in ",;\t| " if mark in str(found)] or [","]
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
