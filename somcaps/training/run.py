"""A whole run: start or resume it, train it, score it, and write its files."""

import json
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import somcaps
from somcaps import SOMRouting
from somcaps.datasets import SampleWarning
from somcaps.datasets._own.discovery import discover
from somcaps.models import CapsNet
from somcaps.training import backbone, checkpoint, folders, nets
from somcaps.training.checkpoint import Run
from somcaps.training.classifier import Classifier
from somcaps.training.data import Data, Source, absolute, load
from somcaps.training.defaults import adapted
from somcaps.training.error import TrainingError
from somcaps.training.evaluation import tally
from somcaps.training.features import with_features
from somcaps.training.folders import CHECKPOINT, CONFUSION, METRICS, WEIGHTS
from somcaps.training.loop import reseed, score, steps_per_epoch, train_epoch
from somcaps.training.optimizer import make_optimizer
from somcaps.training.processes import (
    fast_at_bfloat16,
    is_leader,
    layout,
    on_all,
    on_each,
    on_leader,
    say,
    world,
)
from somcaps.training.recipe import OWN, Recipe
from somcaps.training.task import Task

# The checkpoint of a large model can take longer to write than an epoch takes, so it is written less often.
LARGE_PARAMETERS, LARGE_SAVE_SECONDS = 5_000_000, 30


@dataclass(frozen=True)
class Job:
    """What a run needs besides its recipe: its data, its folder if any, and the user's own model if any."""

    source: Source
    out: Path | None
    device: torch.device
    verbose: bool = True
    model: nn.Module | None = None

    @property
    def shows_progress(self) -> bool:
        return self.verbose and is_leader()

    def say(self, message: str) -> None:
        if self.verbose:
            say(message)


def _load(
    recipe: Recipe, source: Source, job: Job, shape: tuple[int, ...] | None
) -> tuple[Data, tuple[int, int]]:
    """Return the data and its checksums, which all processes must agree on."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", SampleWarning)
        if not is_leader():
            warnings.simplefilter("ignore")
        data = on_each(lambda: load(recipe, source, shape, progress=job.shows_progress))
    # If one process's download failed, it has the sample, takes fewer steps, and leaves the others waiting.
    fingerprints = on_all(data.fingerprints)
    if len(set(fingerprints)) > 1:
        raise TrainingError(f"{data.source}: the processes found different data; give all the same path")
    return data, fingerprints[0]


def _check_free(out: Path) -> None:
    for name in (CHECKPOINT, WEIGHTS, METRICS):
        if os.path.lexists(out / name):
            raise TrainingError(
                f"{out / name}: a run is already there; add --resume to go on with it, "
                "--overwrite to replace it, or choose another --out (to fit: resume=, overwrite=, out=)"
            )


def _begin(run: Run, out: Path, overwrite: bool) -> None:
    """Write the first checkpoint, so that a full disk shows at once, then drop an old run's results."""
    if not overwrite:
        _check_free(out)  # again, since a somcaps that takes no lock may have started while the data loaded
    checkpoint.save_run(run, out)
    for path in (out / METRICS, out / WEIGHTS, out / CONFUSION):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise TrainingError(f"{path}: cannot replace it: {error.strerror}") from error


def start(settings: dict[str, Any], job: Job, *, overwrite: bool) -> Classifier:
    """Train a new run. For the user's own images, what ``settings`` leave open is adapted to them."""
    recipe = Recipe(**settings)
    with folders.locked(job.out):
        if job.out and not overwrite:
            on_leader(_check_free, job.out)
        reseed(recipe.seed, 0)
        source, base, shape = job.source, None, None
        if recipe.backbone is not None:
            if isinstance(source, str):  # a wrong path should not cost a download
                source = on_each(discover, source, recipe.label_column)
            base, side = on_each(backbone.download, recipe.backbone, recipe.image_size, not recipe.fine_tune)
            shape = 3, side, side
        data, fingerprints = _load(recipe, source, job, shape)
        if recipe.dataset == OWN:
            chosen = adapted(recipe, len(data.task.train.labels), data.image_shape, len(data.classes))
            if chosen.get("muon") and all(on_all(fast_at_bfloat16, job.device)):
                chosen["precision"] = "bfloat16"
            recipe = Recipe(**chosen | settings)
        reseed(recipe.seed, 0)
        try:
            model = nets.new(recipe, data.image_shape, data.classes, base, job.model)
        except nets.DoesNotFit as error:
            raise TrainingError(f"{data.source}: {error}") from error
        run = Run(recipe, absolute(job.source), *fingerprints, model, {}, [], 0.0)
        if job.out:
            on_leader(_begin, run, job.out, overwrite)
        return _finish(run, data, job)


def resume(settings: Callable[[Recipe], dict[str, Any]], job: Job) -> Classifier:
    """Finish the run in ``job.out``. What ``settings`` returns for its recipe may only repeat that."""
    if (out := job.out) is None:
        raise ValueError("out must be the folder of a run, got None")
    on_leader(checkpoint.find, out)
    with folders.locked(out):
        run = checkpoint.load_run(out, job.model)
        _check_same(settings(run.recipe), run.recipe, out)
        try:
            checkpoint.check_optimizer(run.optimizer_state, run.model, run.recipe, stepped=bool(run.losses))
        except ValueError as error:
            raise TrainingError(
                f"{out / CHECKPOINT}: {error}; train the same parts of it as before"
            ) from error
        source = run.data if job.source is None else job.source
        data, (trained, scored) = _load(run.recipe, source, job, run.model.image_shape)
        flag = "its path" if run.recipe.dataset == OWN else "its --data"
        same_form = (data.image_shape, data.classes) == (run.model.image_shape, run.model.classes)
        if trained != run.fingerprint or not same_form:
            raise TrainingError(
                f"{out / CHECKPOINT}: was trained on other data than {data.source}; pass {flag}"
            )
        if run.held_out_fingerprint not in (None, scored):  # format 1 has none
            raise TrainingError(
                f"{out / CHECKPOINT}: was started with other held-out images than those of {data.source}; "
                f"pass {flag}, or score these with somcaps evaluate"
            )
        run.data, run.held_out_fingerprint = absolute(job.source) or run.data, scored
        on_leader(checkpoint.save_run, run, out)  # so that a folder that cannot be written shows at once
        job.say(f"Resuming after epoch {len(run.losses)} of {run.recipe.epochs}.")
        return _finish(run, data, job)


def _check_same(settings: dict[str, Any], recipe: Recipe, out: Path) -> None:
    """Refuse settings that contradict those of a stored run."""
    for name, value in settings.items():
        if value != getattr(recipe, name):
            raise TrainingError(
                f"{out / CHECKPOINT}: was started with {name}={getattr(recipe, name)!r}, "
                f"and cannot be resumed with {value!r}; leave the flag out, or start a new run"
            )


def _backends(model: nn.Module, batch: Tensor, job: Job) -> dict[str, list[str]]:
    """Say which back end each capsule layer takes, and why not the compiled one if it could have."""
    found = {}
    for layer, choices in somcaps.explain(model, batch).layers.items():
        if names := sorted({choice.backend for choice in choices}):
            slow = job.device.type == "cpu" and "cpp" not in names
            why = f" (not cpp: {choices[0].passed_over['cpp']})" if slow else ""
            job.say(f"Routing back end: {', '.join(names)} in {layer}{why}")
            found[layer] = names
    return found


def _finish(run: Run, data: Data, job: Job) -> Classifier:
    recipe, task = run.recipe, data.task
    parameters = sum(p.numel() for p in run.model.parameters() if p.requires_grad)
    what = f"{recipe.dataset} images"
    if recipe.dataset == OWN:
        what = f"images of {len(data.classes):,} classes at {data.image_shape[1]} x {data.image_shape[2]}"
    head = "your own model" if job.model is not None else f"{recipe.routing} routing"
    job.say(
        f"Training {parameters:,} parameters ({head}, {job.device}) on {len(task.train.labels):,} {what} "
        f"from {data.source}." + (f" Output: {job.out}" if job.out else "")
    )
    model: nn.Module = run.model.to(job.device)
    blank = torch.zeros(1, *data.image_shape, device=job.device)
    if isinstance(model, CapsNet) and recipe.backbone is not None and not recipe.fine_tune:
        if len(run.losses) < recipe.epochs:
            task = with_features(task, model.backbone, flip=recipe.flip, progress=job.shows_progress)
        blank, model = model.backbone(blank), CapsNet(nn.Identity(), model.primary, model.head, model.scale)
    # The choice of a back end depends on the size of a process's batch.
    share = max(2, min(recipe.batch_size, len(task.train.labels)) // world()[1])
    backends = _backends(model.train(), blank.repeat(share, 1, 1, 1), job)
    _train(run, model, task, job)

    metrics = on_leader(_scores, run, data) | {
        "train_samples": len(data.task.train.labels),
        "classes": list(data.classes),
        "image_shape": list(data.image_shape),
        "data_source": data.source,
        "data_is_sample": data.is_sample,
        "data_is_canonical": data.canonical,
        "skipped": data.skipped,
        "parameters": parameters,
        "train_losses": run.losses,
        "train_seconds": round(run.seconds, 1),
        "device": str(job.device),
        "backends": sorted({name for names in backends.values() for name in names}),
        "layer_backends": backends,
        "processes": world()[1],
        "threads": torch.get_num_threads(),
        "recipe": asdict(recipe),
        "versions": {"somcaps": somcaps.__version__, "torch": str(torch.__version__)},
    }
    if job.out:
        on_leader(checkpoint.save_weights, run.model, job.out)
        on_leader(folders.write, job.out / METRICS, (json.dumps(metrics, indent=2) + "\n").encode())
    lines = [_summary(split, metrics) for split in data.scored]
    job.say(" ".join(lines) + (f" Wrote {job.out / METRICS}" if job.out else ""))
    run.model.metrics = metrics
    return run.model.cpu().eval()


def _scores(run: Run, data: Data) -> dict[str, Any]:
    # The user's model will predict in float32, so it is scored that way.
    precision = "float32" if run.recipe.dataset == OWN else run.recipe.precision
    metrics: dict[str, Any] = {}
    for split, (images, labels) in data.scored.items():
        found = tally(score(run.model.eval(), images, precision), labels, data.classes)
        metrics |= {f"{split}_accuracy": found.accuracy, f"{split}_samples": found.samples}
        metrics[f"{split}_balanced_accuracy"] = found.balanced_accuracy
        if labels.shape[1] > 1:
            metrics[f"{split}_image_accuracy"] = found.image_accuracy
    return metrics


def _summary(split: str, metrics: dict[str, Any]) -> str:
    figure = f"{metrics[f'{split}_accuracy']:.2%}"
    if f"{split}_image_accuracy" in metrics:
        figure += f" by digit and {metrics[f'{split}_image_accuracy']:.2%} by image"
    caveat = " from the bundled sample, not the full MNIST" if metrics["data_is_sample"] else ""
    return f"{split.capitalize()} accuracy {figure} on {metrics[f'{split}_samples']:,} images{caveat}."


def _train(run: Run, model: nn.Module, task: Task, job: Job) -> None:
    recipe = run.recipe
    if len(run.losses) == recipe.epochs:
        return
    if isinstance(model, CapsNet):
        for part in (model.primary,) if recipe.backbone else (model.backbone, model.primary):
            part.to(memory_format=layout(job.device))  # type: ignore[call-overload]
    optimizer = make_optimizer(model, recipe)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": run.optimizer_state})
    maps = [module for module in model.modules() if isinstance(module, SOMRouting) and not module.sync]
    if world()[1] > 1:
        for module in maps:
            module.sync = True
        # A pretrained model has parts, such as a pooler, that its features do not pass through.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=recipe.borrows_weights)

    steps, done = steps_per_epoch(task, recipe), len(run.losses)
    large = sum(p.numel() for p in run.model.parameters()) > LARGE_PARAMETERS
    saved = time.monotonic()
    total = recipe.epochs * steps
    with tqdm(
        total=total, initial=done * steps, unit="step", mininterval=0.5, disable=not job.shows_progress
    ) as bar:
        for epoch in range(done, recipe.epochs):
            bar.set_description(f"epoch {epoch + 1}/{recipe.epochs}", refresh=False)
            began, summed = time.perf_counter(), 0.0
            for step, loss in enumerate(train_epoch(model, optimizer, task, recipe, epoch), 1):
                summed += loss
                bar.set_postfix_str(f"loss {summed / step:.3f}", refresh=False)
                bar.update()
            run.losses.append(summed / steps)
            run.seconds += time.perf_counter() - began
            run.optimizer_state = optimizer.state_dict()["state"]
            # The leader's clock decides for all.
            waits = large and on_leader(float, time.monotonic() - saved) < LARGE_SAVE_SECONDS
            if job.out and (not waits or epoch + 1 == recipe.epochs):
                on_leader(checkpoint.save_run, run, job.out)
                saved = time.monotonic()
    for module in maps:
        module.sync = False
