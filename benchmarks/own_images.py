"""Measure `somcaps train PATH`, and put the figures in docs/your-images.md.

    python -m benchmarks.own_images scratch FLOWERS     # a whole command; run it on an idle machine
    python -m benchmarks.own_images pretrained FLOWERS  # likewise, with a backbone
    python -m benchmarks.own_images heads FLOWERS       # the capsule head beside linear probes
    python -m benchmarks.own_images memory              # peak memory at 10,000 and 100,000 images

FLOWERS is a folder for each class. The published figures use every third photo of TensorFlow's flower_photos
(https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz), shrunk to
224 pixels.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarks._measure import RESULTS, ROOT, machine, replace_block, save, table
from somcaps import Routed
from somcaps.datasets import Split
from somcaps.datasets.own import labelled
from somcaps.training import backbone
from somcaps.training.data import stratified
from somcaps.training.decoding import decode
from somcaps.training.defaults import adapted
from somcaps.training.loop import reseed, train_epoch, validate
from somcaps.training.objective import Objective
from somcaps.training.optimizer import make_optimizer
from somcaps.training.recipe import OWN, Recipe
from somcaps.training.task import Task, batches

RAW, PAGE = RESULTS / "own-images.json", ROOT / "docs" / "your-images.md"
METHOD = ROOT / "benchmarks" / "own_images.md"
BACKBONE = "facebook/dinov2-small"
RATES, SEEDS = (1e-3, 3e-3, 1e-2), (0, 1, 2)


def _run(*arguments: str) -> tuple[float, float]:
    """Return the seconds and the peak memory, in MB, of a new Python process."""
    began = time.perf_counter()
    _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, *arguments]), 0)
    if status:
        raise subprocess.CalledProcessError(status, arguments)
    return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def command(flowers: str, *flags: str) -> dict[str, Any]:
    """Time the command from its start to its end, with any backbone already downloaded."""
    with tempfile.TemporaryDirectory() as out:
        seconds, _ = _run("-m", "somcaps", "train", flowers, *flags, "--out", out)
        metrics = json.loads(Path(out, "metrics.json").read_text(encoding="utf-8"))
    kept = ("validation_accuracy", "validation_samples", "parameters", "image_shape", "threads", "recipe")
    return {"flags": " ".join(flags), "seconds": round(seconds)} | {key: metrics[key] for key in kept}


class Probe(nn.Linear):
    """A linear layer on one vector for each image."""

    def forward(self, features: Tensor) -> Routed:  # type: ignore[override]
        return Routed(super().forward(features.flatten(1)), features)


def _trained(features: Tensor, labels: Tensor, kept: list[int], held: list[int], recipe: Recipe) -> float:
    classes, width = int(labels.max()) + 1, features.shape[1]
    task = Task(Split(features[kept], labels[kept]), Split(features[held], labels[held, None]), classes)
    reseed(recipe.seed, 0)
    probe = features.shape[2] == 1
    model = (
        Probe(width, classes) if probe else recipe.build(features.shape[1:], classes, (nn.Identity(), width))
    )
    optimizer = make_optimizer(model, recipe)
    for epoch in range(recipe.epochs):
        list(train_epoch(model, optimizer, task, recipe, epoch))
    return validate(Objective(model, recipe), task)["validation_accuracy"]


def heads(flowers: str) -> dict[str, Any]:
    """Train each head on the same features and splits. Each picks its rate inside the training part."""
    base, size = backbone.download(BACKBONE, None, True)
    found = decode(labelled(flowers).parts["train"], (3, *size))
    tokens: list[Tensor] = []
    base.model.register_forward_hook(lambda *call: tokens.append(call[2].last_hidden_state[:, 0].clone()))
    with torch.no_grad():
        maps = torch.cat([base(images / 255).half() for images in batches(found.images)])
    labels = torch.tensor(np.unique(found.labels, return_inverse=True)[1])
    inputs = {
        "capsule head, SOM routing": maps,
        "linear probe on the class token": torch.cat(tokens)[:, :, None, None],
        "linear probe on the mean of the same feature map": maps.float().mean((2, 3), keepdim=True),
    }
    results: dict[str, Any] = {name: {"accuracies": [], "rates": []} for name in inputs}
    for seed in SEEDS:
        kept, held = stratified(found.labels, 0.2, seed)
        inner = [
            [kept[at] for at in part] for part in stratified([found.labels[at] for at in kept], 0.2, seed)
        ]
        recipe = Recipe(dataset=OWN, backbone=BACKBONE, seed=seed)
        recipe = replace(recipe, **adapted(recipe, len(kept), (3, *size), int(labels.max()) + 1))
        for name, features in inputs.items():
            scores = [_trained(features, labels, *inner, replace(recipe, lr=lr)) for lr in RATES]
            rate = RATES[scores.index(max(scores))]
            results[name]["rates"].append(rate)
            results[name]["accuracies"].append(
                _trained(features, labels, kept, held, replace(recipe, lr=rate))
            )
    return results


def memory() -> list[dict[str, Any]]:
    """Train a one-layer net for an epoch, so that the data's share of the memory is as large as it can be."""
    rows, generator = [], np.random.default_rng(0)
    script = "import sys; from somcaps.training import fit; "
    script += "fit(sys.argv[1], epochs=1, image_size=48, stages=[[4]], pool=False, num_types=1)"
    with tempfile.TemporaryDirectory() as folder:
        made = 0
        for count in (10_000, 100_000):
            for at in range(made, count):
                Path(folder, str(at % 10)).mkdir(exist_ok=True)
                image = Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8))
                image.save(Path(folder, str(at % 10), f"{at}.bmp"))
            made = count
            peak = _run("-c", script, folder)[1]
            rows.append(
                {"images": count, "pixels_mb": round(count * 3 * 48 * 48 / 1e6), "peak_mb": round(peak)}
            )
    return rows


def report(results: dict[str, Any]) -> None:
    """Write the tables of whatever has been measured."""
    if timed := [results[name] for name in ("scratch", "pretrained") if name in results]:
        rows = [
            [
                f"`{' '.join(['somcaps train flowers', *each['flags'].split()])}`",
                str(each["image_shape"][1]),
                f"{each['parameters']:,}",
                str(each["recipe"]["epochs"]),
                str(each["seconds"]),
                f"**{100 * each['validation_accuracy']:.1f}**",
            ]
            for each in timed
        ]
        header = ["command", "image size", "trained parameters", "epochs", "seconds", "accuracy %"]
        replace_block(PAGE, "commands", table(header, rows))
    if "heads" in results:
        rows = [
            [
                name,
                ", ".join(f"{100 * value:.1f}" for value in each["accuracies"]),
                f"**{100 * statistics.mean(each['accuracies']):.1f}**",
            ]
            for name, each in results["heads"].items()
        ]
        replace_block(METHOD, "heads", table(["on frozen dinov2-small", "accuracy %, by seed", "mean"], rows))
    if "memory" in results:
        rows = [[f"{value:,}" for value in each.values()] for each in results["memory"]]
        header = ["images", "decoded pixels, MB", "peak memory, MB"]
        replace_block(METHOD, "memory", table(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("scratch", "pretrained", "heads", "memory"))
    parser.add_argument("flowers", nargs="?")
    args = parser.parse_args()
    if args.what != "memory" and args.flowers is None:
        parser.error(f"{args.what} needs the folder of the flowers")
    measures: dict[str, Callable[[], Any]] = {
        "scratch": lambda: command(args.flowers),
        "pretrained": lambda: command(args.flowers, "--backbone", BACKBONE),
        "heads": lambda: heads(args.flowers),
        "memory": memory,
    }
    found = measures[args.what]()
    results = json.loads(RAW.read_text(encoding="utf-8")) if RAW.exists() else {}
    about = machine(torch.device("cpu"))
    save(
        RAW,
        results := results | {args.what: found, "machine": {key: about[key] for key in ("device", "torch")}},
    )
    report(results)


if __name__ == "__main__":
    main()
