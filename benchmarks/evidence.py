"""What routing buys: every head on one backbone and one budget, with three seeds.

    python -m benchmarks.evidence --mnist DIR --fashion DIR [--only SECTION ...]

Each finished run is a line of benchmarks/results/evidence.jsonl, and is not run again: stop the script at
any time, and delete lines to repeat them. The section "timing" wants a quiet machine.
`python -m benchmarks.evidence_report` writes the tables and the chart; see benchmarks/evidence.md.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from benchmarks import heads
from benchmarks._measure import RESULTS, Step, interleaved_ms, machine, save
from somcaps import datasets
from somcaps.training.augment import distort
from somcaps.training.error import TrainingError
from somcaps.training.loop import reseed, train_epoch, validate
from somcaps.training.objective import Objective
from somcaps.training.optimizer import make_optimizer
from somcaps.training.recipe import Recipe
from somcaps.training.task import Task, make_task

RAW, TIMING = RESULTS / "evidence.jsonl", RESULTS / "evidence-timing.json"
SEEDS = (0, 1, 2)
BASE = Recipe(stages=((16,), (32, 32)), num_types=4, epochs=3, lr=1e-2, precision="bfloat16")
RECIPES = {
    "mnist": replace(BASE, shift=2),
    "fashion-mnist": replace(BASE, dataset="fashion-mnist", flip=True),
    "multimnist": replace(BASE, dataset="multimnist", label_smoothing=0.0),
}
SECTIONS: dict[str, tuple[Recipe, dict[str, heads.Head], tuple[int, ...]]] = {
    "tuning": (replace(RECIPES["multimnist"], validation=True), heads.TUNING, (0,)),
    **{name: (recipe, heads.MAIN, SEEDS) for name, recipe in RECIPES.items()},
    "others": (RECIPES["multimnist"], heads.OTHERS, SEEDS),
    "options": (replace(RECIPES["mnist"], epochs=1), heads.OPTIONS, SEEDS),
}


def finished() -> list[dict[str, Any]]:
    """Return the runs on file."""
    return [json.loads(line) for line in RAW.read_text(encoding="utf-8").splitlines()] if RAW.exists() else []


def build(recipe: Recipe, task: Task, head: heads.Head) -> nn.Module:
    """Return the recipe's net with this head. For one seed, all heads start from the same backbone."""
    reseed(recipe.seed, 0)
    model = recipe.build(tuple(task.held_out.images.shape[1:]), task.num_classes)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.head = head(model.head.votes.num_children)  # type: ignore[arg-type,union-attr]
    return model


def warped(split: datasets.Split) -> datasets.Split:
    """Return the digits under the same random affine maps each time."""
    reseed(0)
    return datasets.Split((255 * distort(split.images / 255, shift=2, warp=1.5)).round().byte(), split.labels)


def errors(recipe: Recipe, task: Task, head: heads.Head) -> dict[str, Any]:
    """Train one model, and return its size and its errors in per cent."""
    model = build(recipe, task, head)
    optimizer = make_optimizer(model, recipe)

    def per_cent_wrong(scored: Task) -> float:
        return round(100 * (1 - validate(Objective(model, recipe), scored)["validation_accuracy"]), 3)

    result: dict[str, Any] = {"parameters": sum(p.numel() for p in model.parameters() if p.requires_grad)}
    try:
        for epoch in range(recipe.epochs):
            for _ in train_epoch(model, optimizer, task, recipe, epoch):
                pass
        result["error"] = per_cent_wrong(task)
    except TrainingError as error:
        return result | {"failed": str(error)}
    if recipe.dataset == "mnist":
        result["affine_error"] = per_cent_wrong(replace(task, held_out=warped(task.held_out)))
    return result


def time_steps(task: Task) -> dict[str, Any]:
    """Time a whole training step of every head on MultiMNIST, in one interleaved run."""
    recipe = replace(RECIPES["multimnist"], epochs=1, precision="float32")  # some CPUs emulate bfloat16

    def stepper(head: heads.Head) -> Step:
        model = build(recipe, task, head)
        steps: Iterator[float] = train_epoch(model, make_optimizer(model, recipe), task, recipe, 0)
        return lambda: next(steps)

    cpu = torch.device("cpu")
    steps = {name: stepper(head) for name, head in (heads.MAIN | heads.OTHERS).items()}
    return {"machine": machine(cpu), "step_ms": interleaved_ms(steps, cpu, rounds=15)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mnist", metavar="DIR")
    parser.add_argument("--fashion", metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=[*SECTIONS, "timing"], default=[*SECTIONS, "timing"])
    args = parser.parse_args()

    @cache
    def task_of(recipe: Recipe) -> Task:
        fashion = recipe.dataset == "fashion-mnist"
        dataset = (
            datasets.load("fashion-mnist", args.fashion) if fashion else datasets.load("mnist", args.mnist)
        )
        if not dataset.canonical:
            parser.error(f"{dataset.source} is not the full {dataset.name}")
        return make_task(dataset, recipe)

    for section in args.only:
        if section == "timing":
            save(TIMING, time_steps(task_of(replace(RECIPES["multimnist"], limit=5000))))
            continue
        recipe, contestants, seeds = SECTIONS[section]
        for seed in seeds:
            for name, head in contestants.items():
                key = {"section": section, "head": name, "seed": seed}
                if not any(key.items() <= run.items() for run in finished()):
                    line = json.dumps(key | errors(replace(recipe, seed=seed), task_of(recipe), head))
                    with RAW.open("a", encoding="utf-8") as file:
                        file.write(line + "\n")
                    print(line, flush=True)


if __name__ == "__main__":
    main()
