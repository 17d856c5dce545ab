"""The tables of docs/maps.md and benchmarks/maps.md, from results/maps.json."""

import statistics
from typing import Any

from benchmarks._measure import ROOT, replace_block, table

Row = dict[str, Any]
#: A tuned map is the one that fits most closely, of those whose mean topographic error is at most this.
MOST_FOLDED = 0.05
MINISOM_USUAL = {"side / sigma": 3, "decay": "epoch"}


def _mean(row: Row, key: str) -> float:
    return statistics.mean(row[key])


def _tuned(rows: list[Row]) -> Row:
    return min(
        rows, key=lambda row: (max(_mean(row, "topographic"), MOST_FOLDED), _mean(row, "quantization"))
    )


def _cell(row: Row) -> str:
    folds = "-".join(dict.fromkeys(f"{100 * pick(row['topographic']):.1f}" for pick in (min, max)))
    fits = "-".join(dict.fromkeys(f"{pick(row['quantization']):#.3g}" for pick in (min, max)))
    return f"{fits}, {folds}%"


def _distinct(rows: list[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def _having(rows: list[Row], **values: Any) -> list[Row]:
    return [row for row in rows if values.items() <= row.items()]


def _median(rows: list[Row], key: str, **values: Any) -> float:
    return statistics.median(row[key] for row in _having(rows, **values))


def quality(rows: list[Row]) -> str:
    lines = []
    for name in _distinct(rows, "data"):
        (default, *own), peer = (_having(rows, data=name, library=each) for each in ("somcaps", "MiniSom"))
        cells = map(_cell, (default, *_having(peer, setting=MINISOM_USUAL), _tuned(own), _tuned(peer)))
        lines.append([name, f"{default['side']} x {default['side']}", *cells])
    return table(["data", "lattice", "somcaps", "MiniSom", "somcaps, tuned", "MiniSom, tuned"], lines)


def fits(rows: list[Row]) -> str:
    lines = []
    for name in _distinct(rows, "data"):
        for library in _distinct(_having(rows, data=name), "library"):
            runs = _having(rows, data=name, library=library)
            seconds, fit, folds = (_median(runs, key) for key in ("s", "quantization", "topographic"))
            lines.append([name, library, str(len(runs)), f"{seconds:.1f}", f"{fit:.3f}", f"{folds:.1%}"])
    return table(["rows", "library", "runs", "seconds", "quantisation error", "topographic error"], lines)


def speed(fitted: list[Row], searched: list[Row]) -> str:
    names = _distinct(searched, "data")
    work = [("fit", fitted, each, ".1f") for each in ("somcaps", "fastersom", "XPySom")]
    work += [("search", searched, each, ".2f") for each in _distinct(searched, "library")]
    lines = [
        [
            f"{what}, {library}",
            *(format(_median(rows, "s", data=name, library=library), form) for name in names),
        ]
        for what, rows, library, form in work
    ]
    return table(["seconds", *names], lines)


def memory(rows: list[Row]) -> str:
    lines = [[f"{row['rows']:,}", *(f"{row[key]:.0f}" for key in ("mb", "labelled_mb"))] for row in rows]
    return table(["rows", "MB without labels", "MB with labels"], lines)


def write(results: Row) -> None:
    rows = {name: section["rows"] for name, section in results.items()}
    fitted = [row for name in rows if name.startswith("fit") for row in rows[name]]
    replace_block(ROOT / "docs" / "maps.md", "speed", speed(fitted, rows["search"]))
    replace_block(ROOT / "benchmarks" / "maps.md", "fits", fits(fitted))
    for block in (quality, memory):
        replace_block(ROOT / "benchmarks" / "maps.md", block.__name__, block(rows[block.__name__]))
