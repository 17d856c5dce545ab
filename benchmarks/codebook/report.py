"""The tables of docs/codebook.md and of README.md here."""

import json
import statistics
from pathlib import Path

from benchmarks._measure import RESULTS, ROOT, replace_block, table
from benchmarks._runs import kept

RUNS = RESULTS / "codebook.jsonl"
#: By whether the allocator was told to keep freed memory.
SPEED = {True: RESULTS / "codebook-speed-kept.json", False: RESULTS / "codebook-speed.json"}
DATA, SIZES, SEEDS = {"mnist": "MNIST", "cifar10": "CIFAR-10"}, (256, 1024, 4096), (0, 1, 2)
METHODS = ("SOMQuantizer", "VectorQuantize", "FSQ", "no lattice")


def report() -> None:
    runs, page, method_page = kept(RUNS), ROOT / "docs" / "codebook.md", Path(__file__).with_name("README.md")

    def cell(data: str, method: str, codes: int, key: str) -> str:
        values = [runs[f"test {data} {method} {codes} {seed}"][key] for seed in SEEDS]
        mean = statistics.mean(values)
        if key == "error":
            return f"{1e3 * mean:.2f}±{1e3 * statistics.stdev(values):.2f}"
        return {"used": f"{100 * mean:.1f}", "perplexity": f"{mean:.0f}"}.get(key, f"{1e3 * mean:.1f}")

    def by_size(*keys: str) -> str:
        rows = [
            [f"{title}, {codes:,}", *[" / ".join(cell(data, m, codes, key) for key in keys) for m in METHODS]]
            for data, title in DATA.items()
            for codes in SIZES
        ]
        return table(["data, codes", *METHODS], rows)

    replace_block(page, "error", by_size("error"))
    replace_block(method_page, "used", by_size("used", "perplexity"))
    replace_block(method_page, "disturbed", by_size("one off", "random"))

    for keeping, path in SPEED.items():
        rows = [
            [f"{int(codes):,}", *[f"{statistics.median(each[m] for each in rounds):.2f}" for m in METHODS]]
            for codes, rounds in json.loads(path.read_text(encoding="utf-8"))["ms"].items()
        ]
        replace_block(page if keeping else method_page, "speed", table(["codes", *METHODS], rows))

    rows = []
    for method in METHODS:
        tuned = [[run for name, run in runs.items() if name.startswith(f"tune {d} {method} ")] for d in DATA]
        best = [min(run["error"] for run in each) for each in tuned]
        for pair in zip(*tuned, strict=True):
            setting = ", ".join(f"{name}={value}" for name, value in pair[0]["setting"].items())
            errors = [
                ("**{:.2f}**" if run["error"] == least else "{:.2f}").format(1e3 * run["error"])
                for run, least in zip(pair, best, strict=True)
            ]
            rows.append([f"{method}: `{setting}`", *errors])
    replace_block(method_page, "tuning", table(["setting", *DATA.values()], rows))
