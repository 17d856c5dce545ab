"""A whole run: start or resume it, train it, score it, and write its files."""

import json
import os
import time
import warnings
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

import somcaps
from somcaps import SOMRouting, datasets
from somcaps.training import checkpoint
from somcaps.training.checkpoint import CHECKPOINT, METRICS, WEIGHTS, Run
from somcaps.training.error import TrainingError
from somcaps.training.loop import (
    accuracy,
    reseed,
    steps_per_epoch,
    train_epoch,
)
from somcaps.training.optimizer import make_optimizer
from somcaps.training.processes import is_leader, on_all, on_leader, say, world
from somcaps.training.recipe import Recipe
from somcaps.training.task import Task, make_task


def _load(recipe: Recipe, data: str | None) -> tuple[datasets.Dataset, Task, int]:
    """Return the data, the task made of it, and a checksum of what is trained on."""
    loaded = []

    def load() -> int:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", datasets.SampleWarning)
            dataset = datasets.load("mnist" if recipe.dataset == "multimnist" else recipe.dataset, data)
        for warning in caught:
            say(f"Note: {warning.message}")
        task = make_task(dataset, recipe)
        loaded.append((dataset, task))
        images, labels = (tensor.contiguous().numpy().data for tensor in task.train)
        return zlib.crc32(labels, zlib.crc32(images))

    # If one process's download failed, it has the sample, takes fewer steps, and leaves the others waiting.
    fingerprints = on_all(load)
    dataset, task = loaded[0]
    if len(set(fingerprints)) > 1:
        raise TrainingError(f"{dataset.source}: the processes found different data; give all the same --data")
    return dataset, task, fingerprints[0]


def _absolute(data: str | None) -> str | None:
    return None if data is None else str(Path(os.path.expanduser(data)).absolute())


def _check_free(out: Path) -> None:
    for name in (CHECKPOINT, WEIGHTS, METRICS):
        if os.path.lexists(out / name):
            raise TrainingError(
                f"{out / name}: a run is already there; add --resume to go on with it, "
                "--overwrite to replace it, or choose another --out"
            )


def _begin(run: Run, out: Path, overwrite: bool) -> None:
    """Write the first checkpoint, so that a bad folder shows at once, then drop an old run's results."""
    if not overwrite:
        _check_free(out)  # again, since another run may have started while the data loaded
    checkpoint.save_run(run, out)
    for path in (out / METRICS, out / WEIGHTS):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise TrainingError(f"{path}: cannot replace it: {error.strerror}") from error


def start(recipe: Recipe, data: str | None, out: Path, device: torch.device, *, overwrite: bool) -> None:
    """Train a new run in ``out``."""
    if not overwrite:
        on_leader(_check_free, out)
    dataset, task, fingerprint = _load(recipe, data)
    shape = tuple(task.held_out.images.shape[1:])
    try:
        checkpoint.outline(recipe, shape, task.num_classes)
    except ValueError as error:
        raise TrainingError(f"{dataset.source}: {error}") from error
    reseed(recipe.seed, 0)
    model = recipe.build(shape, task.num_classes)
    run = Run(recipe, shape, task.num_classes, _absolute(data), fingerprint, model, {}, [], 0.0)
    on_leader(_begin, run, out, overwrite)
    _finish(run, dataset, task, out, device)


def resume(run: Run, data: str | None, out: Path, device: torch.device) -> None:
    """Train the epochs that ``run`` has left."""
    dataset, task, fingerprint = _load(run.recipe, run.data if data is None else data)
    if fingerprint != run.fingerprint or task.held_out.images.shape[1:] != run.image_shape:
        raise TrainingError(
            f"{out / CHECKPOINT}: was trained on other data than {dataset.source}; pass its --data"
        )
    run.data = _absolute(data) or run.data
    on_leader(checkpoint.save_run, run, out)  # so that a folder that cannot be written shows at once
    say(f"Resuming after epoch {len(run.losses)} of {run.recipe.epochs}.")
    _finish(run, dataset, task, out, device)


def _backends(run: Run, device: torch.device) -> list[str]:
    """Say which back end routes, and why the compiled one does not if it could have."""
    images = torch.zeros(run.recipe.batch_size, *run.image_shape, device=device)
    choices = [
        each for found in somcaps.explain(run.model.to(device), images).layers.values() for each in found
    ]
    names = sorted({choice.backend for choice in choices})
    if names:
        slow = device.type == "cpu" and "cpp" not in names
        why = f" (not cpp: {choices[0].passed_over['cpp']})" if slow else ""
        say(f"Routing back end: {', '.join(names)}{why}")
    return names


def _finish(run: Run, dataset: datasets.Dataset, task: Task, out: Path, device: torch.device) -> None:
    recipe = run.recipe
    parameters = sum(p.numel() for p in run.model.parameters())
    say(
        f"Training {parameters:,} parameters ({recipe.routing} routing, {device}) on "
        f"{len(task.train.labels):,} {recipe.dataset} images from {dataset.source}. Output: {out}"
    )
    backends = _backends(run, device)
    _train(run, task, out, device)
    split = "validation" if recipe.validation else "test"
    score, samples = on_leader(accuracy, run.model, task.held_out, recipe), len(task.held_out.labels)
    metrics: dict[str, Any] = {
        f"{split}_accuracy": score,
        f"{split}_samples": samples,
        "train_samples": len(task.train.labels),
        "data_source": dataset.source,
        "data_is_sample": dataset.is_sample,
        "data_is_canonical": dataset.canonical,
        "parameters": parameters,
        "train_losses": run.losses,
        "train_seconds": round(run.seconds, 1),
        "device": str(device),
        "backends": backends,
        "processes": world()[1],
        "threads": torch.get_num_threads(),
        "recipe": asdict(recipe),
        "versions": {"somcaps": somcaps.__version__, "torch": str(torch.__version__)},
    }
    on_leader(checkpoint.save_weights, run.model, out)
    on_leader(checkpoint.write, out / METRICS, (json.dumps(metrics, indent=2) + "\n").encode())
    caveat = " from the bundled sample, not the full MNIST" if dataset.is_sample else ""
    say(f"{split.capitalize()} accuracy {score:.2%} on {samples:,} images{caveat}. Wrote {out / METRICS}")


def _train(run: Run, task: Task, out: Path, device: torch.device) -> None:
    recipe = run.recipe
    model: nn.Module = run.model.to(device)
    for part in (run.model.backbone, run.model.primary):
        part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = make_optimizer(model, recipe)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": run.optimizer_state})
    if world()[1] > 1:
        for module in model.modules():
            if isinstance(module, SOMRouting):
                module.sync = True
        model = nn.parallel.DistributedDataParallel(model)

    steps, done = steps_per_epoch(task, recipe), len(run.losses)
    with tqdm(
        total=recipe.epochs * steps,
        initial=done * steps,
        unit="step",
        mininterval=0.5,
        disable=not is_leader(),
    ) as bar:
        for epoch in range(done, recipe.epochs):
            bar.set_description(f"epoch {epoch + 1}/{recipe.epochs}", refresh=False)
            began, total = time.perf_counter(), 0.0
            for step, loss in enumerate(train_epoch(model, optimizer, task, recipe, epoch), 1):
                total += loss
                bar.set_postfix_str(f"loss {total / step:.3f}", refresh=False)
                bar.update()
            run.losses.append(total / steps)
            run.seconds += time.perf_counter() - began
            run.optimizer_state = optimizer.state_dict()["state"]
            on_leader(checkpoint.save_run, run, out)
