"""Write the tables and the chart of docs/speed.md and benchmarks/speed.md from results/speed-cpu.json."""

import json
import math
from typing import Any

import matplotlib.pyplot as plt

from benchmarks._measure import IMAGES, RESULTS, ROOT, replace_block, table
from benchmarks.speed import Sgemm, Size

Rows = dict[str, dict[str, Any]]
BASELINE = "baseline"
# Products of the votes' size in a compiled per-sample training step: two forward, and four backward.
PRODUCTS = 6
RELATIVE = ["training time, multiple", "eval time, multiple", "peak, MB"]


def figures(row: dict[str, Any]) -> list[str]:
    return [f"{row[key]:.{2 if row[key] < 10 else 0}f}" for key in ("train_ms", "eval_ms", "peak_mb")]


def section_table(rows: Rows) -> str:
    """Return a section's figures and, if it has the baseline, the speed-ups over it."""
    header = ["layer", "training step, ms", "eval, ms", "peak, MB"]
    body = [[name, *figures(row)] for name, row in rows.items()]
    if BASELINE in rows:
        header += ["training speed-up", "eval speed-up"]
        for line, row in zip(body, rows.values(), strict=True):
            line += [f"{rows[BASELINE][key] / row[key]:.1f}" for key in ("train_ms", "eval_ms")]
    return table(header, body)


def multiples(row: dict[str, Any], base: dict[str, Any]) -> list[str]:
    """Return a row's times as multiples of another's from the same run, and its peak memory."""
    return [*(f"{row[key] / base[key]:.2f}" for key in ("train_ms", "eval_ms")), figures(row)[2]]


def rules_table(rows: Rows) -> str:
    """Return what each rule gains by not storing its votes."""
    pairs = {name: (name, f"{name}, stored votes") for name in ("SOM", "per-sample SOM")}
    pairs["inverted dot-product"] = "InvertedDotRouting", "InvertedDotRouting, stored votes"
    pairs["dynamic"] = "DynamicRouting, detach", BASELINE
    pairs["dynamic, against the compiled baseline"] = "DynamicRouting, detach", f"{BASELINE}, compiled"
    body = [
        [rule, *(f"{rows[stored][key] / rows[ours][key]:.1f}" for key in ("train_ms", "eval_ms", "peak_mb"))]
        for rule, (ours, stored) in pairs.items()
    ]
    return table(["rule", "training speed-up", "eval speed-up", "times less memory"], body)


def options_table(rows: Rows) -> str:
    body = [[f"`{name}`", *multiples(row, rows["defaults"])] for name, row in rows.items() if "=" in name]
    return table(["option", *RELATIVE], body)


def compiled_table(rows: Rows) -> str:
    eager = [name for name in rows if f"{name}, compiled" in rows]
    body = [[name, *multiples(rows[f"{name}, compiled"], rows[name])] for name in eager]
    return table(["compiled layer", *RELATIVE], body)


def scaling_table(rows: Rows) -> str:
    """Return each figure as a multiple of the same layer's at the base size."""
    body = []
    for name, row in rows.items():
        layer, axis = name.split(": ")
        if axis != "base":
            base = rows[f"{layer}: base"]
            ratios = [f"{row[key] / base[key]:.1f}" for key in ("train_ms", "eval_ms", "peak_mb")]
            body.append([f"{layer}, 10 x the {axis}", *ratios])
    return table(["multiple of the base size's", "training time", "eval time", "peak memory"], body)


def pairs_table(rows: Rows) -> str:
    """Return a line for each two rows, a size's first and second contestant."""
    names, body = list(rows), []
    for first, second in zip(names[::2], names[1::2], strict=True):
        ours, other = (second, first) if first.startswith(BASELINE) else (first, second)
        layer, size = ours.split(": ")
        ratios = [f"{rows[other][key] / rows[ours][key]:.1f}" for key in ("train_ms", "eval_ms", "peak_mb")]
        times = [figures(rows[name])[0] for name in (other, ours)]
        body.append([size if first.startswith(BASELINE) else f"{size}, {layer}", *times, *ratios])
    against = "baseline" if names[0].startswith(BASELINE) else "stored votes"
    header = ["B, I, Di, J, D", f"{against}, ms", "somcaps, ms", "training speed-up", "eval speed-up"]
    return table([*header, "times less memory"], body)


def backends_table(rows: Rows) -> str:
    """Return each back end's times against the first one's, and the kernels' share of sgemm's rate."""
    rate = 2 * Sgemm.SIDE**3 / rows["sgemm"]["eval_ms"]
    votes = 2 * math.prod(Size())  # the operations that give the votes once
    names, body = [name for name in rows if name not in (BASELINE, "sgemm")], []
    for name in names:
        share = f"{PRODUCTS * votes / rows[name]['train_ms'] / rate:.0%}" if name.startswith("cpp") else ""
        body.append([name, *multiples(rows[name], rows[names[0]]), share])
    return table(["back end", *RELATIVE, f"share of sgemm's {rate / 1e6:.0f} GFLOP/s"], body)


def chart(rows: Rows) -> None:
    names = sorted(rows, key=lambda name: -rows[name]["train_ms"])
    colours = ["tab:blue" if "SOM" in name or "Routing" in name else "darkgrey" for name in names]
    titles = {"train_ms": "forward + backward, ms", "eval_ms": "eval, ms", "peak_mb": "peak memory, MB"}
    figure, axes = plt.subplots(1, 3, figsize=(10, 4.2), sharey=True, layout="constrained")
    for column, (axis, (key, title)) in enumerate(zip(axes, titles.items(), strict=True)):
        bars = axis.barh(names, [rows[name][key] for name in names], color=colours)
        axis.bar_label(bars, [figures(rows[name])[column] for name in names], padding=2, fontsize=8)
        axis.set_title(title, fontsize=10)
        axis.margins(x=0.15)
        axis.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Batch 128, 1152 x 8 children, 10 x 16 parents, on the CPU (blue: somcaps)", fontsize=10)
    figure.savefig(IMAGES / "speed.png", dpi=100)


def main() -> None:
    results = json.loads((RESULTS / "speed-cpu.json").read_text(encoding="utf-8"))
    for name, section in results.items():
        rows = section["rows"]
        special = {
            "scaling": scaling_table,
            "sweep": pairs_table,
            "wide": pairs_table,
            "backends": backends_table,
            "options": options_table,
            "compiled": compiled_table,
        }
        page = ROOT / ("docs" if name == "main" else "benchmarks") / "speed.md"
        replace_block(page, name, special.get(name, section_table)(rows))
    replace_block(ROOT / "docs" / "speed.md", "rules", rules_table(results["main"]["rows"]))
    chart(results["main"]["rows"])


if __name__ == "__main__":
    main()
