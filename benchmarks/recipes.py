"""Run a recipe of `somcaps train` with three seeds, and put its test error in docs/training.md.

    python -m benchmarks.recipes best mnist --data DIR

Finished seeds are kept in benchmarks/results/recipes/, and an interrupted one is resumed.
"""

import argparse
import json
import statistics
import subprocess
import sys

import torch

from benchmarks._measure import RESULTS, ROOT, machine, replace_block, save, table

# The best variant in Barmperis's thesis that routes. On MultiMNIST one with no iterations scores 22.95.
THESIS = {"mnist": "0.52", "fashion-mnist": "9.45", "multimnist": "27.06", "cifar10": "34.6"}
RAW = RESULTS / "recipes"


def run(recipe: str, dataset: str, seed: int, data: str | None) -> None:
    """Train one seed, unless its result is there."""
    name = f"{recipe}-{dataset}-{seed}"
    if (RAW / f"{name}.json").exists():
        return
    out = ROOT / "runs" / name
    resumed = (out / "checkpoint.pt").exists()
    command = ["train", "--recipe", recipe, "--dataset", dataset, "--seed", str(seed), "--out", str(out)]
    command += [*(["--data", data] if data else []), *(["--resume"] if resumed else [])]
    subprocess.run([sys.executable, "-m", "somcaps", *command], check=True)
    metrics = json.loads((out / "metrics.json").read_text(encoding="utf-8"))
    if not metrics["data_is_canonical"]:
        sys.exit(f"{metrics['data_source']} is not the full {dataset}; pass --data")
    del metrics["data_source"]
    metrics["machine"] = machine(torch.device(metrics["device"]))["device"]
    save(RAW / f"{name}.json", metrics)


def report() -> None:
    """Write the table."""
    rows = []
    for recipe in ("quick", "best"):
        for dataset, thesis in THESIS.items():
            runs = [
                json.loads(path.read_text(encoding="utf-8"))
                for path in sorted(RAW.glob(f"{recipe}-{dataset}-*.json"))
            ]
            if not runs:
                continue
            errors = [100 * (1 - each["test_accuracy"]) for each in runs]
            by_image = [
                100 * (1 - each["test_image_accuracy"]) for each in runs if "test_image_accuracy" in each
            ]
            settings = runs[0]["recipe"]
            rows.append(
                [
                    f"`--dataset {dataset} --recipe {recipe}`",
                    settings["routing"],
                    f"{runs[0]['parameters']:,}",
                    str(settings["epochs"]),
                    ", ".join(f"{error:.2f}" for error in errors),
                    f"**{statistics.mean(errors):.2f}**",
                    f"{statistics.mean(by_image):.2f}" if by_image else "",
                    thesis,
                ]
            )
    header = ["flags", "head", "parameters", "epochs", "error %, by seed", "mean", "by image", "thesis"]
    replace_block(ROOT / "docs" / "training.md", "recipes", table(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe", choices=("quick", "best"))
    parser.add_argument("dataset", choices=THESIS)
    parser.add_argument("--data")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for seed in range(args.seeds):
        run(args.recipe, args.dataset, seed, args.data)
    report()


if __name__ == "__main__":
    main()
