"""`SOMQuantizer` beside vector-quantize-pytorch, which must be installed. README.md has the method.

python -m benchmarks.codebook train --mnist DIR --cifar10 DIR   # goes on where it stopped
python -m benchmarks.codebook speed                             # wants a quiet machine
python -m benchmarks.codebook report                            # the tables, from benchmarks/results/
"""

import argparse
import itertools
import os
import time
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from benchmarks._measure import Step, interleaved_ms, machine, save
from benchmarks._runs import Run, kept, once
from benchmarks.codebook.quantizers import KINDS, OURS, SETTINGS
from benchmarks.codebook.report import DATA, RUNS, SEEDS, SIZES, SPEED, report
from benchmarks.codebook.training import DIM, score, train
from somcaps import datasets

VALIDATION, TUNING_SEED, TUNING_CODES = 4000, 100, 1024


def chosen(method: str, data: str) -> dict[str, Any]:
    """Return our defaults, or a peer's setting with the least validation error on this data."""
    if method == OURS:
        return SETTINGS[OURS][0]
    tuning = [run for name, run in kept(RUNS).items() if name.startswith(f"tune {data} {method} ")]
    return min(tuning, key=lambda run: run["error"])["setting"]


def trial(method: str, setting: dict[str, Any], codes: int, seed: int, seen: Tensor, held: Tensor) -> Run:
    net = train(partial(KINDS[method], codes, **setting), seen, seed)
    return {"setting": setting} | score(net, held, codes)


def runs(folders: dict[str, str | None]) -> Iterator[Run]:
    """Tune on the first training images, which no net trains on. Then score on the test images."""
    for data in DATA:
        if sum(name.startswith(f"test {data} ") for name in kept(RUNS)) == len(KINDS) * len(SIZES) * len(
            SEEDS
        ):
            continue
        dataset = datasets.load(data, folders[data])
        if not dataset.canonical:
            raise SystemExit(f"{dataset.source} is not the full {dataset.name}")
        images, test = dataset.train.images, dataset.test.images
        held, seen = images[:VALIDATION], images[VALIDATION:]
        for method, settings in SETTINGS.items():
            for index, setting in enumerate(settings):
                make = partial(trial, method, setting, TUNING_CODES, TUNING_SEED, seen, held)
                yield once(RUNS, f"tune {data} {method} {index}", make)
        for codes, method, seed in itertools.product(SIZES, KINDS, SEEDS):
            make = partial(trial, method, chosen(method, data), codes, seed, seen, test)
            yield once(RUNS, f"test {data} {method} {codes} {seed}", make)


def speed(device: torch.device) -> dict[str, Any]:
    """Time the layer's own forward and backward pass, on as many features as 16 CIFAR-10 images have."""
    torch.manual_seed(0)
    batches = torch.randn(32, 16, 64, DIM, device=device)

    def stepper(method: str, codes: int) -> Step:
        layer = KINDS[method](codes, **chosen(method, "cifar10")).to(device)
        stream = itertools.cycle([batch.clone().requires_grad_() for batch in batches])

        def step() -> object:
            features = next(stream)
            vectors, _, loss = layer(features)
            return torch.autograd.grad(vectors.sum() + loss, features)

        for _ in range(60 if method == OURS else 5):  # past our schedule, and their k-means
            step()
        return step

    ms = {}
    for codes in SIZES:
        steps = {method: stepper(method, codes) for method in KINDS}
        ms[codes] = [interleaved_ms(steps, device, rounds=15) for _ in range(3)]
    return {"machine": machine(device), "peer": version("vector-quantize-pytorch"), "ms": ms}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["train", "speed", "report"])
    for data in DATA:
        parser.add_argument(f"--{data}", metavar="DIR")
    parser.add_argument("--seconds", type=float, default=torch.inf, help="start no run after this long")
    args, began = parser.parse_args(), time.monotonic()
    if args.part == "train":
        for _ in runs(vars(args)):
            if time.monotonic() - began > args.seconds:
                raise SystemExit("out of time; run again to go on")
    elif args.part == "speed":
        save(SPEED["MALLOC_TRIM_THRESHOLD_" in os.environ], speed(torch.device("cpu")))
    else:
        report()


if __name__ == "__main__":
    main()
