"""Our quantisers beside vector-quantize-pytorch and scikit-learn's k-means. README.md has the method.

python -m benchmarks.codebook JOB PATH   # goes on where it stopped
python -m benchmarks.codebook speed      # wants a quiet machine
python -m benchmarks.codebook report     # the tables, from benchmarks/results/
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import _eth80
from benchmarks._measure import Step, interleaved_ms, machine, save
from benchmarks._runs import Run, kept, once
from benchmarks.codebook import stacks
from benchmarks.codebook.quantizers import SETTINGS, SINGLE, STACKS
from benchmarks.codebook.report import IMAGES, RUNS, SEEDS, SPEED, WIDE, report
from benchmarks.codebook.training import score, train
from somcaps import datasets

VALIDATION, TUNING_SEED = 4000, 100
#: Takes a quantiser's builder, whether to score on the test data, and a seed.
Trial = Callable[[Any, bool, int], Run]


def chosen(job: str, method: str) -> dict[str, Any]:
    """Return our defaults, or a peer's setting with the least validation error."""
    tuning = [run for name, run in kept(RUNS).items() if name.startswith(f"tune {job} {method} ")]
    return min(tuning, key=lambda run: run["error"])["setting"] if tuning else {}


def compare(job: str, methods: dict[str, Any], trial: Trial, tuned_on: str | None = None) -> None:
    def run(name: str, make: Any, setting: dict[str, Any], test: bool, seed: int) -> None:
        once(RUNS, name, lambda: {"setting": setting} | trial(partial(make, **setting), test, seed))

    for method, make in methods.items():
        for index, setting in enumerate([] if tuned_on else SETTINGS.get(method, [])):
            run(f"tune {job} {method} {index}", make, setting, False, TUNING_SEED)
        for seed in SEEDS:
            run(f"test {job} {method} {seed}", make, chosen(tuned_on or job, method), True, seed)


def images(job: str, path: Path) -> None:
    if job == "eth80":
        views = 255 * _eth80.read(path).images
        views = views[torch.randperm(len(views), generator=torch.Generator().manual_seed(0))]
        test, held, seen = views[:400], views[400:800], views[800:]
    else:
        dataset = datasets.load(job, path)
        if not dataset.canonical:
            raise SystemExit(f"{dataset.source} is not the full {dataset.name}")
        test, (held, seen) = dataset.test.images, dataset.train.images.tensor_split([VALIDATION])
    codes = IMAGES[job][1]

    def trial(make: Any, testing: bool, seed: int) -> Run:
        return score(train(partial(make, codes), seen, seed), test if testing else held, codes)

    compare(job, SINGLE, trial, "cifar10" if job == "eth80" else None)


def items(job: str, path: Path) -> None:
    rows = {True: stacks.embeddings(path, "beauty"), False: stacks.embeddings(path, "toys")}
    methods = STACKS | {WIDE: partial(STACKS["ResidualSOMQuantizer"], radius=0.5)}
    compare(job, methods, lambda make, test, seed: stacks.items(make, rows[test], seed))


def ecg(job: str, path: Path) -> None:
    seen, *held = stacks.heartbeats(path)
    compare(job, STACKS, lambda make, test, seed: stacks.beats(make, seen, held[test], seed))


def speed(device: torch.device) -> dict[str, Any]:
    """Time a stack's own forward and backward pass on 1,024 features."""
    torch.manual_seed(0)
    batches = torch.randn(32, 16, 64, stacks.ITEM_DIM, device=device)

    def stepper(method: str, codes: int) -> Step:
        layer = STACKS[method](stacks.ITEM_DIM, codes, **chosen("items", method)).to(device)
        stream = itertools.cycle([batch.clone().requires_grad_() for batch in batches])

        def step() -> object:
            features = next(stream)
            vectors, _, loss = layer(features)
            return torch.autograd.grad(vectors.sum() + loss, features)

        for _ in range(20):  # past our annealing, and their k-means
            step()
        return step

    ms = {}
    for codes in (256, 1024):
        steps = {method: stepper(method, codes) for method in ("ResidualSOMQuantizer", "ResidualVQ")}
        ms[codes] = [interleaved_ms(steps, device, rounds=15) for _ in range(3)]
    return {"machine": machine(device), "peer": version("vector-quantize-pytorch"), "ms": ms}


def main() -> None:
    jobs = dict.fromkeys(IMAGES, images) | {"items": items, "ecg": ecg}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=[*jobs, "speed", "report"])
    parser.add_argument("path", nargs="?", type=Path, default=Path(), help="where the job's data is")
    args = parser.parse_args()
    if args.part in jobs:
        jobs[args.part](args.part, args.path)
    elif args.part == "speed":
        save(SPEED, speed(torch.device("cpu")))
    else:
        report()


if __name__ == "__main__":
    main()
