"""A whole run: start or resume it, train it, score it, and write its files."""

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import somcaps
from somcaps.datasets import SampleWarning, Split
from somcaps.datasets.own import VALIDATION, labelled
from somcaps.models import CapsNet
from somcaps.models.reference import DecodingCapsNet
from somcaps.training import backbone, board, checkpoint, epochs, folders, nets, options
from somcaps.training.classifier import Classifier
from somcaps.training.data import Data, Source, absolute, load
from somcaps.training.defaults import WITH_DECODER, adapted
from somcaps.training.error import TrainingError
from somcaps.training.evaluation import tally
from somcaps.training.features import with_features
from somcaps.training.folders import BOARD, CHECKPOINT, METRICS, PICTURES, WEIGHTS
from somcaps.training.job import Job
from somcaps.training.loop import reseed, score
from somcaps.training.processes import fast_at_bfloat16, is_leader, on_all, on_each, on_leader, world
from somcaps.training.recipe import OWN, Recipe
from somcaps.training.state import Run
from somcaps.training.task import Part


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


def _begin(run: Run, out: Path) -> None:
    """Write the first checkpoint, so that a full disk shows at once, then drop an old run's results."""
    checkpoint.save_run(run, out)
    for name in (METRICS, WEIGHTS, *PICTURES):
        folders.remove(out / name)
    board.clear(out)


def start(settings: dict[str, Any], job: Job, *, overwrite: bool) -> Classifier:
    """Train a new run. For the user's own images, what ``settings`` leave open is adapted to them."""
    recipe = Recipe(**settings)
    if job.tensorboard:
        on_leader(board.check_installed)
    with folders.locked(job.out):
        if job.out and not overwrite:
            on_leader(_check_free, job.out)
        reseed(recipe.seed, 0)
        source, base, shape = job.source, None, None
        if recipe.backbone is not None:
            if isinstance(source, str):  # a wrong path should not cost a download
                source = on_each(labelled, source, None, recipe.label_column)
            base, size = on_each(backbone.download, recipe.backbone, recipe.size, not recipe.fine_tune)
            shape = 3, *size
        data, fingerprints = _load(recipe, source, job, shape)
        if recipe.dataset == OWN:
            chosen = adapted(recipe, len(data.task.train.labels), data.image_shape, len(data.classes))
            if chosen.get("muon") and all(on_all(fast_at_bfloat16, job.device)):
                chosen["precision"] = "bfloat16"
            chosen |= WITH_DECODER if isinstance(job.model, DecodingCapsNet) else {}
            recipe = Recipe(**chosen | settings)
        reseed(recipe.seed, 0)
        try:
            model = nets.new(recipe, data.image_shape, data.classes, base, job.model)
        except ValueError as error:
            raise TrainingError(f"{data.source}: {error}") from error
        run = Run(recipe, absolute(job.source), *fingerprints, model)
        if job.out:
            on_leader(_begin, run, job.out)
        return _finish(run, data, job)


def resume(settings: Callable[[Recipe], dict[str, Any]], job: Job) -> Classifier:
    """Finish the run in ``job.out``. What ``settings`` returns for its recipe may only repeat that."""
    if (out := job.out) is None:
        raise ValueError("out must be the folder of a run, got None")
    on_leader(checkpoint.find, out)
    with folders.locked(out):
        run = checkpoint.load_run(out, job.model)
        run.recipe = _continued(run, settings(run.recipe), out)
        if job.tensorboard or on_leader(lambda: any((out / BOARD).glob(board.FILES))):
            on_leader(board.check_installed)
            job = replace(job, tensorboard=True)
        try:
            checkpoint.check_optimizer(run.optimizer_state, run.model, run.recipe, stepped=bool(run.history))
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
        job.say(f"Resuming after epoch {len(run.history)} of {run.recipe.epochs}.")
        return _finish(run, data, job)


def _means_the_same(recipe: Recipe, name: str, value: Any) -> bool:
    """Tell, say, a list of two sides from the pair that it was stored as."""
    try:
        return replace(recipe, **{name: value}) == recipe
    except (TypeError, ValueError):
        return False


def _continued(run: Run, settings: dict[str, Any], out: Path) -> Recipe:
    """Return the run's recipe, unless the settings contradict it."""
    recipe = run.recipe
    # Only the triangle's rates depend on the number of epochs.
    if recipe.schedule != "triangle" and settings.get("epochs", 0) >= max(1, len(run.history)):
        recipe = replace(recipe, epochs=settings["epochs"])
    if "options" in settings:  # those that are not repeated stay as they were
        stored = options.defaults(recipe.routing) | recipe.options
        try:
            given = options.checked(recipe.routing, settings["options"])
        except (TypeError, ValueError) as error:
            raise TrainingError(f"{out / CHECKPOINT}: {error}") from error
        settings = settings | {"options": recipe.options if stored == stored | given else given}
    for name, value in settings.items():
        if not _means_the_same(recipe, name, value):
            raise TrainingError(
                f"{out / CHECKPOINT}: was started with {name}={getattr(recipe, name)!r}, "
                f"and cannot be resumed with {value!r}; leave the flag out, or start a new run"
            )
    return recipe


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
    scored = {split: (model, part) for split, part in data.scored.items()}
    if isinstance(model, CapsNet) and recipe.backbone is not None and not recipe.fine_tune:
        base, model = model.backbone, CapsNet(nn.Identity(), model.primary, model.head, model.scale)
        blank = base(blank)
        if not run.finished:
            task = with_features(task, base, flip=recipe.flip, progress=job.shows_progress)
            scored[next(iter(scored))] = model, task.held_out
    # The choice of a back end depends on the size of a process's batch.
    share = max(2, min(recipe.batch_size, len(task.train.labels)) // world()[1])
    backends = _backends(model.train(), blank.repeat(share, 1, 1, 1), job)
    if not run.finished:
        epochs.train(run, model, task, job, validates=VALIDATION in scored)
    if len(run.history) < recipe.epochs:
        job.say(f"Stopped after epoch {len(run.history)} of {recipe.epochs}.")
    if run.kept_epoch:
        job.say(f"Kept epoch {run.kept_epoch}, which had the lowest validation loss.")
    elif recipe.patience and run.best_epoch != len(run.history):
        job.say(f"Kept the last epoch. With --keep-best, a run would keep epoch {run.best_epoch}.")
    run.take_best()

    metrics = on_leader(_scores, recipe, scored, data.classes) | {
        "train_samples": len(data.task.train.labels),
        "classes": list(data.classes),
        "image_shape": list(data.image_shape),
        "data_source": data.source,
        "data_is_sample": data.is_sample,
        "data_is_canonical": data.canonical,
        "skipped": data.skipped,
        "parameters": parameters,
        "train_losses": [entry["train_loss"] for entry in run.history],
        "history": run.history,
        "kept_epoch": run.kept_epoch or len(run.history),
        "train_seconds": round(run.seconds, 1),
        "device": str(job.device),
        "backends": sorted({name for names in backends.values() for name in names}),
        "layer_backends": backends,
        "processes": world()[1],
        "threads": torch.get_num_threads(),
        "recipe": recipe.described(),
        "versions": {"somcaps": somcaps.__version__, "torch": str(torch.__version__)},
    }
    if job.out:
        on_leader(checkpoint.save_weights, run.model, job.out)
        on_leader(folders.write, job.out / METRICS, (json.dumps(metrics, indent=2) + "\n").encode())
    lines = [_summary(split, metrics) for split in data.scored]
    job.say(" ".join(lines) + (f" Wrote {job.out / METRICS}" if job.out else ""))
    run.model.metrics = metrics
    return run.model.cpu().eval()


def _scores(
    recipe: Recipe, scored: dict[str, tuple[nn.Module, Split | Part]], classes: tuple[str, ...]
) -> dict[str, Any]:
    # The user's model will predict in float32, so it is scored that way.
    precision = "float32" if recipe.dataset == OWN else recipe.precision
    metrics: dict[str, Any] = {}
    for split, (model, (images, labels)) in scored.items():
        found = tally(score(model.eval(), images, precision), labels, classes)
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
