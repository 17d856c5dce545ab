"""The tables of docs/interests.md and of README.md here."""

import statistics
from itertools import product
from typing import Any

import torch
from torch import Tensor

from benchmarks._measure import table
from benchmarks.interests.data import DATA_SETS
from benchmarks.interests.encoders import METHODS, OURS, PEERS
from benchmarks.interests.quality import POPULARITY, chosen, unpack

Entry = dict[str, Any]


def _cell(entry: Entry, metric: str) -> str:
    values = [run[metric] for run in entry["test"].values()]
    return f"{statistics.mean(values):.2f}" + (f" ± {statistics.stdev(values):.2f}" if values[1:] else "")


def _recalls(entry: Entry) -> Tensor:
    return torch.stack([unpack(run["users"]) for run in entry["test"].values()]).mean(0)


def lead(ours: Entry, other: Entry) -> str:
    """Return our lead in recall at 20, with the 95% interval that the choice of test users leaves."""
    gaps = 100 * (_recalls(ours) - _recalls(other))
    middle, half = gaps.mean(), 1.96 * gaps.std() / len(gaps) ** 0.5
    return f"{middle:+.2f} ({middle - half:.2f} to {middle + half:.2f})"


def quality_tables(results: dict[str, Any]) -> dict[str, str]:
    """Return each table by the name of its block. A row needs a method that has run on every data set."""
    sets = {name: results[name] for name in DATA_SETS if name in results}
    names = [name.capitalize() for name in sets]
    done = [x for x in (POPULARITY, *METHODS) if all("test" in each.get(x, {}) for each in sets.values())]
    entries = {method: [each[method] for each in sets.values()] for method in done}
    tables = {}
    for metric, n in product(("recall", "NDCG"), (20, 50)):
        rows = [[x, *(_cell(entry, f"{metric.lower()}@{n}") for entry in entries[x])] for x in done]
        tables[f"{metric.lower()}-at-{n}"] = table([f"{metric} at {n}, %", *names], rows)
    tuned = [method for method in done if method != POPULARITY]
    leads = [[x, *map(lead, entries[OURS], entries[x])] for x in tuned if x != OURS]
    tables["leads"] = table([f"{OURS}'s lead over", *names], leads)
    tried = {x: f"{METHODS[x].setting}: {', '.join(map(str, METHODS[x].tries))}" for x in tuned}
    settings = [[x, tried[x], *map(chosen, entries[x])] for x in tuned]
    return tables | {"settings": table(["encoder", "tried", *names], settings)}


def speed_table(times: dict[str, dict[str, float]]) -> str:
    rows = [
        [case, f"{ms[OURS]:.2f}", *(f"{ms[peer] / ms[OURS]:.1f}" for peer in PEERS)]
        for case, ms in times.items()
    ]
    return table(["histories", f"{OURS}, ms", *(f"{peer}, times as long" for peer in PEERS)], rows)
