"""Train the three variants of Barmperis's thesis, and put them in docs/training.md.

    python -m benchmarks.thesis mnist --data DIR --epochs 50
    python -m benchmarks.thesis mnist --data DIR --minutes 60

The variants take turns, an epoch each, and the results and the table are written after every turn. Run it
again to go on from the runs in runs/. The test split is scored for the table, and decides nothing.
"""

import argparse
import itertools
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks._measure import RESULTS, ROOT, machine, replace_block, save, table
from somcaps import cli
from somcaps.training.recipe import DATASETS

VARIANTS = {"still": "iterations=0", "soft": "winners=softmax", "neighbour": "thetas=1,0.2"}
#: The thesis's test error in per cent after 50 epochs, for each variant.
THESIS = {
    "mnist": ("0.53", "0.68", "0.52"),
    "fashion-mnist": ("9.51", "9.45", "9.51"),
    "cifar10": ("34.93", "34.56", "36.26"),
    "smallnorb": ("5.30", "5.32", "6.49"),
}
KEPT = ("history", "kept_epoch", "test_accuracy", "train_samples", "recipe")

Results = dict[str, dict[str, Any]]


def folder_of(variant: str, args: argparse.Namespace) -> Path:
    return args.runs / "-".join(["thesis", args.dataset, variant, *([str(args.limit)] if args.limit else [])])


def epochs_done(folder: Path) -> int:
    path = folder / "metrics.json"
    return len(json.loads(path.read_text(encoding="utf-8"))["history"]) if path.exists() else 0


def train_to(epochs: int, variant: str, args: argparse.Namespace) -> dict[str, Any]:
    """Bring a variant's run to so many epochs. At a constant rate, that equals an unbroken run."""
    out = folder_of(variant, args)
    words = ["train", "--recipe", "thesis", "--dataset", args.dataset, "--option", VARIANTS[variant]]
    words += ["--epochs", str(epochs), "--out", str(out), *["--resume"] * (out / "checkpoint.pt").exists()]
    for flag in ("data", "device", "limit"):
        words += [f"--{flag}", str(value)] if (value := getattr(args, flag)) else []
    if status := cli.main(words):
        sys.exit(status)
    metrics = json.loads((out / "metrics.json").read_text(encoding="utf-8"))
    if metrics["data_is_sample"] and not args.limit:
        sys.exit("that was the bundled sample, not the full MNIST; pass --data, and remove that run")
    return {key: metrics[key] for key in KEPT} | {"machine": machine(torch.device(metrics["device"]))}


def report(results: Results) -> str:
    """Return the table, and what it was measured on."""
    rows, machines = [], set()
    for dataset, runs in results.items():
        for (variant, option), theirs in zip(VARIANTS.items(), THESIS.get(dataset, ("",) * 3), strict=True):
            if run := runs.get(variant):
                history, limit = run["history"], run["recipe"]["limit"]
                first, kept = (history[at]["validation_accuracy"] for at in (0, run["kept_epoch"] - 1))
                errors = [f"{100 * (1 - share):.2f}" for share in (first, kept, run["test_accuracy"])]
                name = f"{dataset}, `{option}`" + (f", {limit:,} images" if limit else "")
                counts = [str(len(history)), str(run["kept_epoch"])]
                rows.append([name, *counts, *errors[:2], f"**{errors[2]}**", theirs])
                machines.add("{device} with torch {torch}".format(**run["machine"]))
    header = ["data and `--option`", "epochs", "kept", "validation, epoch 1", "validation, kept"]
    text = table([*header, "test", "thesis's test, 50 epochs"], rows)
    return f"{text}\n\nMeasured on {' and on '.join(sorted(machines))}."


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("dataset", choices=DATASETS)
    add("--data", metavar="DIR")
    add("--device")
    add("--epochs", type=int, default=50, help="the most for each variant (50)")
    add(
        "--minutes", type=float, default=math.inf, help="after an epoch each, start none that would end later"
    )
    add("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="in the order of turns")
    add("--limit", type=int, metavar="N", help="for a trial: use only N images of each split")
    add("--runs", type=Path, default=ROOT / "runs", metavar="DIR")
    add("--results", type=Path, default=RESULTS / "thesis.json")
    add("--page", type=Path, default=ROOT / "docs" / "training.md")
    args = parser.parse_args(argv)

    results: Results = json.loads(args.results.read_text(encoding="utf-8")) if args.results.exists() else {}
    deadline, last_turn = time.monotonic() + 60 * args.minutes, 0.0
    for epochs, variant in itertools.product(range(1, args.epochs + 1), args.variants):
        if epochs_done(folder_of(variant, args)) >= epochs:
            continue
        if (began := time.monotonic()) + last_turn > deadline and epochs > 1:
            break
        results.setdefault(args.dataset, {})[variant] = train_to(epochs, variant, args)
        save(args.results, results)
        replace_block(args.page, "thesis", report(results))
        last_turn = time.monotonic() - began
    print(report(results))


if __name__ == "__main__":
    main()
