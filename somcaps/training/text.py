"""Put the user's text into a table, a spreadsheet or a command, so that it stays text."""

import os
import re
import shlex
import unicodedata
from collections.abc import Sequence

from somcaps._checks import one_line


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, numbers: int) -> list[str]:
    """Return the lines of a table, whose last ``numbers`` columns are aligned to the right."""
    cells = [[one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_columns, column)) for column in zip(*cells, strict=True)]

    def padded(at: int, cell: str) -> str:
        space = " " * (widths[at] - _columns(cell))
        return space + cell if at >= len(header) - numbers else cell + space

    return ["  ".join(padded(at, cell) for at, cell in enumerate(row)) for row in cells]


def inert(cell: str) -> str:
    """Return a CSV cell that a spreadsheet will not run as a formula."""
    return (
        f"'{cell}"
        if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        else cell
    )


def quoted(path: str | os.PathLike[str], *, windows: bool = os.name == "nt") -> str:
    """Return a path as one argument: for sh and cmd.exe alike if that can be done, else for this system."""
    text = os.fspath(path)
    text = os.path.join(".", text) if text.startswith(("-", "~")) else text
    if re.fullmatch(r"[\w./:+-]+", text.replace("\\", "/") if windows else text):
        return text
    if windows:
        # cmd.exe expands %NAME% even inside quotes, and a backslash before a quote would hide the quote.
        return "^%".join('"' + re.sub(r"(\\+)$", r"\1\1", part) + '"' for part in text.split("%"))
    return shlex.quote(text) if re.search(r'["$`\\!]', text) else f'"{text}"'
