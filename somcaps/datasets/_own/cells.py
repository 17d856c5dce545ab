"""The cells of a CSV, TSV or Excel table, as text."""

import csv
import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path

from somcaps._extras import need
from somcaps.datasets._own.types import clean
from somcaps.datasets._reading import check_start, open_data
from somcaps.datasets._types import DataError, DataWarning

#: A row's line number, and its cells.
Row = tuple[int, list[str]]

SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_BYTES = 256 << 20


def readings(path: Path) -> Iterator[list[Row]]:
    """Yield the rows that are not blank, once for each way to read the file: by each delimiter, or sheet."""
    with open_data(path) as stream:
        data = stream.read(MAX_BYTES + 1)
    check_start(path, data[:16])
    if len(data) > MAX_BYTES:
        raise DataError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB for a table of labels")
    for rows in _sheets(path, data) if data.startswith(b"PK\x03\x04") else _delimited(path, data):
        yield [(line, [clean(cell) for cell in row]) for line, row in rows if any(map(clean, row))]


def _delimited(path: Path, data: bytes) -> Iterator[list[Row]]:
    # Statistical detectors take some short UTF-8 tables for cp1252, and would change their labels.
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:  # Excel's plain "CSV" on Western Windows
        warnings.warn(DataWarning(f"{path}: is not UTF-8, so it is read as Windows-1252"), stacklevel=2)
        text = data.decode("cp1252", "replace")
    text = text.rstrip("\x1a")
    for at, delimiter in enumerate([each for each in ",;\t| " if each in text] or ","):
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            yield [(reader.line_num, row) for row in reader]
        except csv.Error as error:
            if at == 0:  # a less likely delimiter may well split the text into nonsense
                raise DataError(f"{path}: line {reader.line_num}: {error}; is a quote left open?") from None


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
