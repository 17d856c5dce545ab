"""The tables of docs/codebook.md and of README.md here."""

import json
import statistics
from pathlib import Path

from benchmarks._measure import RESULTS, ROOT, replace_block, table
from benchmarks._runs import kept

RUNS, SPEED, SEEDS = RESULTS / "codebook.jsonl", RESULTS / "codebook-speed.json", (0, 1, 2)
#: Each set of images, with its title and its number of codes.
IMAGES = {"mnist": ("MNIST", 1024), "cifar10": ("CIFAR-10", 1024), "eth80": ("ETH-80", 400)}
SINGLE = ("SOMQuantizer", "VectorQuantize")
STACKS = ("ResidualSOMQuantizer", "ResidualVQ", "residual k-means")
WIDE = "ResidualSOMQuantizer, radius 0.5"


def report() -> None:
    runs, page, method_page = kept(RUNS), ROOT / "docs" / "codebook.md", Path(__file__).with_name("README.md")

    def cell(job: str, method: str, key: str = "error") -> str:
        values = [runs[f"test {job} {method} {seed}"][key] for seed in SEEDS]
        mean = statistics.mean(values)
        if key == "error":
            return f"{1e3 * mean:.2f}±{1e3 * statistics.stdev(values):.2f}"
        if key.startswith("one off"):
            return f"{1e3 * mean:.1f}"
        return f"{mean:.2f}" if key.startswith("gap") else f"{mean:.1%}"

    rows = [
        [f"{title}, {codes:,}", *[cell(job, m) for m in SINGLE]] for job, (title, codes) in IMAGES.items()
    ]
    replace_block(page, "single", table(["images, codes", *SINGLE], rows))

    rows = [
        [title, *[cell(job, method, key) for method in STACKS]]
        for title, job, key in (
            ("items: error", "items", "error"),
            ("items that share their ID", "items", "colliding"),
            ("IDs kept over the last 100 steps", "items", "kept"),
            ("heartbeats: error", "ecg", "error"),
        )
    ]
    rows[2][-1] = ""  # k-means takes no steps
    for codes, rounds in json.loads(SPEED.read_text(encoding="utf-8"))["ms"].items():
        times = [f"{statistics.median(each[method] for each in rounds):.1f}" for method in STACKS[:2]]
        rows.append([f"ms a step, {int(codes):,} codes", *times, ""])
    replace_block(page, "stacks", table(["three levels", *STACKS], rows))

    rows = [
        [
            f"{job}: {method}{how}",
            cell(job, method),
            *[cell(job, method, key + how) for key in ("gap", "one off")],
        ]
        for job, methods in (("eth80", SINGLE), ("items", (STACKS[0], WIDE, STACKS[2])))
        for method in methods
        for how in ("", " sorted")
    ]
    replace_block(method_page, "order", table(["codebook", "error", "gap", "error, one index off"], rows))

    rows = []
    for name, run in runs.items():
        if name.startswith("tune "):
            setting = ", ".join(f"{option}={value}" for option, value in run["setting"].items())
            rows.append([f"{name[5:-2]}: `{setting}`", f"{1e3 * run['error']:.2f}"])
    replace_block(method_page, "tuning", table(["setting", "validation error"], rows))
