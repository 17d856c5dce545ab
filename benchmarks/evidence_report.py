"""Write the tables and the chart of docs/evidence.md and benchmarks/evidence.md from the raw results."""

import json
import statistics
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import heads
from benchmarks._measure import IMAGES, ROOT, replace_block, table
from benchmarks.evidence import TIMING, finished

COLUMNS = {
    "MNIST": ("mnist", "error"),
    "affine MNIST": ("mnist", "affine_error"),
    "Fashion-MNIST": ("fashion-mnist", "error"),
    "MultiMNIST": ("multimnist", "error"),
}
Runs = list[dict[str, Any]]


def select(runs: Runs, section: str, head: str) -> Runs:
    return [run for run in runs if (run["section"], run["head"]) == (section, head)]


def cell(runs: Runs, key: str = "error") -> str:
    """Return the mean and the sample standard deviation over seeds, and how many runs failed."""
    values = [run[key] for run in runs if key in run]
    text = f"{statistics.mean(values):.2f}" if values else ""
    text += f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return text + (f" ({len(runs) - len(values)} diverged)" if len(values) < len(runs) else "")


def chart(runs: Runs) -> None:
    figure, axes = plt.subplots(1, len(COLUMNS), figsize=(11, 3.4), sharey=True, layout="constrained")
    for axis, (title, (section, key)) in zip(axes, COLUMNS.items(), strict=True):
        for row, head in enumerate(heads.MAIN):
            values = [run[key] for run in select(runs, section, head) if key in run]
            colour = "tab:blue" if "SOM" in head else "dimgrey"
            axis.plot(values, [row] * len(values), "o", color=colour, alpha=0.5, markersize=4)
            axis.plot(statistics.mean(values), row, "|", color=colour, markersize=14, markeredgewidth=2)
        axis.set(title=title, xlabel="test error, %")
        axis.grid(axis="y", alpha=0.3)
    axes[0].set_yticks(range(len(heads.MAIN)), list(heads.MAIN))
    axes[0].invert_yaxis()
    figure.savefig(IMAGES / "evidence.png", dpi=100)


def main() -> None:
    runs, step_ms = finished(), json.loads(TIMING.read_text(encoding="utf-8"))["step_ms"]

    def costs(section: str, head: str) -> list[str]:
        return [f"{select(runs, section, head)[0]['parameters']:,}", f"{step_ms[head]:.1f}"]

    def errors(head: str) -> list[str]:
        return [cell(select(runs, section, head), key) for section, key in COLUMNS.values()]

    cost = ["parameters", "step, ms"]
    tables = {
        "main": table(["head", *COLUMNS], [[head, *errors(head)] for head in heads.MAIN]),
        "costs": table(["head", *cost], [[head, *costs("multimnist", head)] for head in heads.MAIN]),
        "others": table(
            ["head", "MultiMNIST", *cost],
            [[head, cell(select(runs, "others", head)), *costs("others", head)] for head in heads.OTHERS],
        ),
        "options": table(
            ["`SOMRouting` options", "MNIST"],
            [[f"`{head}`", cell(select(runs, "options", head))] for head in heads.OPTIONS],
        ),
        "tuning": table(
            ["setting", "validation error"],
            [[f"`{head}`", cell(select(runs, "tuning", head))] for head in heads.TUNING],
        ),
    }
    for name, text in tables.items():
        replace_block(ROOT / ("docs" if name == "main" else "benchmarks") / "evidence.md", name, text)
    chart(runs)


if __name__ == "__main__":
    main()
