"""Time a whole epoch of the MultiMNIST recipe on each back end, and put the table in benchmarks/speed.md.

python -m benchmarks.epoch --data MNIST_FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks._measure import RESULTS, ROOT, machine, replace_block, save, table


def epoch(backend: str, data: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        flags = ["--dataset", "multimnist", "--epochs", "1", "--device", "cpu", "--data", data, "--out", out]
        environment = os.environ | {"SOMCAPS_BACKEND": backend}
        subprocess.run([sys.executable, "-m", "somcaps", "train", *flags], env=environment, check=True)
        metrics = json.loads(Path(out, "metrics.json").read_text(encoding="utf-8"))
    if metrics["backends"] != [backend]:
        sys.exit(f"expected the run to take {backend}, and it took {metrics['backends']}")
    return {key: metrics[key] for key in ("train_samples", "train_seconds", "train_losses")}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", required=True)
    data = parser.parse_args().data
    runs = {backend: epoch(backend, data) for backend in ("cpp", "torch", "reference")}
    save(RESULTS / "epoch.json", {"machine": machine(torch.device("cpu")), "runs": runs})
    fastest = runs["cpp"]["train_seconds"]
    rows = [
        [
            name,
            f"{run['train_seconds']:.0f}",
            f"{run['train_seconds'] / fastest:.2f}",
            f"{run['train_losses'][0]:.3f}",
        ]
        for name, run in runs.items()
    ]
    header = ["back end", "seconds", "multiple of cpp's", "mean loss"]
    replace_block(ROOT / "benchmarks" / "speed.md", "epoch", table(header, rows))


if __name__ == "__main__":
    main()
