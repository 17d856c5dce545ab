"""A run's epochs: train each one, score it on the validation split, record it, and save it."""

import copy
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from tqdm import tqdm

from somcaps import SOMRouting
from somcaps.models import CapsNet
from somcaps.training import board, checkpoint, drawing
from somcaps.training.folders import CURVES
from somcaps.training.job import Callback, Job
from somcaps.training.loop import steps_per_epoch, train_epoch, validate
from somcaps.training.objective import Objective
from somcaps.training.optimizer import make_optimizer
from somcaps.training.processes import is_leader, layout, on_leader, world
from somcaps.training.state import Run
from somcaps.training.task import Part, Task

# The checkpoint of a large model can take longer to write than an epoch takes, so it is written less often.
LARGE_PARAMETERS, LARGE_SAVE_SECONDS = 5_000_000, 30


def _across_processes(objective: Objective) -> nn.Module:
    """Return the module to train, which shares its gradients with any other processes."""
    if world()[1] == 1:
        return objective
    # A pretrained model has parts, such as a pooler, that its features do not pass through.
    unused = objective.recipe.borrows_weights
    return nn.parallel.DistributedDataParallel(objective, find_unused_parameters=unused)


def _wins(model: nn.Module) -> dict[str, Tensor]:
    """Return the votes that each map's parents have won so far."""
    maps = {name: module for name, module in model.named_modules() if isinstance(module, SOMRouting)}
    return {name: module.win_counts.to("cpu", copy=True) for name, module in maps.items()}


def _shares(before: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, Any]:
    won = {name: (after[name] - before[name]).double() for name in after}
    shares = {
        name: (each / each.sum()).round(decimals=5).tolist() for name, each in won.items() if each.any()
    }
    return {"win_shares": shares} if shares else {}


def _postfix(loss: float, history: list[dict[str, Any]]) -> str:
    accuracy = history[-1].get("validation_accuracy") if history else None
    return f"loss {loss:.3f}" + ("" if accuracy is None else f", validation {accuracy:.2%}")


def _save(run: Run, job: Job) -> None:
    if job.out:
        checkpoint.save_run(run, job.out)
        drawing.save(drawing.curves(run.history, run.kept_epoch), job.out / CURVES)


def _asks_to_stop(callback: Callback, run: Run) -> bool:
    answer = callback(copy.deepcopy(run.history[-1]), run.model)
    return isinstance(answer, bool | np.bool_) and bool(answer)  # a logger may return anything


def train(run: Run, model: nn.Module, task: Task, job: Job, *, validates: bool) -> None:
    """Train ``model``, which is the run's or the part of it that learns, until the run has finished.

    With ``validates``, the task's held-out images are a validation split. A test split is never scored here.
    """
    recipe, task = run.recipe, task.on(job.device)
    if validates and is_leader():
        task = replace(task, held_out=Part(*task.held_out).on(job.device))
    if isinstance(model, CapsNet):
        for part in (model.primary,) if recipe.backbone else (model.backbone, model.primary):
            part.to(memory_format=layout(job.device))  # type: ignore[call-overload]
    optimizer = make_optimizer(model, recipe)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": run.optimizer_state})
    objective, steps = Objective(model, recipe), steps_per_epoch(task, recipe)
    large = sum(p.numel() for p in run.model.parameters()) > LARGE_PARAMETERS
    saved = time.monotonic()

    shared = _across_processes(objective)
    with ExitStack() as stack:
        log = stack.enter_context(board.writing(job.out if job.tensorboard else None, run.history))
        progress = {"total": recipe.epochs * steps, "initial": len(run.history) * steps, "unit": "step"}
        bar = stack.enter_context(tqdm(**progress, mininterval=0.5, disable=not job.shows_progress))  # type: ignore[call-overload]
        while not run.finished:
            epoch, wins = len(run.history), _wins(model)
            bar.set_description(f"epoch {epoch + 1}/{recipe.epochs}", refresh=False)
            began, summed = time.perf_counter(), 0.0
            for step, loss in enumerate(train_epoch(shared, optimizer, task, recipe, epoch), 1):
                summed += loss
                bar.set_postfix_str(_postfix(summed / step, run.history), refresh=False)
                bar.update()
            run.seconds += time.perf_counter() - began
            run.optimizer_state = optimizer.state_dict()["state"]

            # The leader's scores, clock and callback decide for all.
            scores = on_leader(validate, objective, task) if validates else {}
            run.record({"train_loss": summed / steps} | scores | _shares(wins, _wins(model)))
            bar.set_postfix_str(_postfix(summed / steps, run.history), refresh=False)
            waits = large and on_leader(float, time.monotonic() - saved) < LARGE_SAVE_SECONDS
            if run.finished or not waits:
                on_leader(_save, run, job)
                saved = time.monotonic()
            log(run.history[-1])
            if job.callback and on_leader(_asks_to_stop, job.callback, run):
                run.stopped = True
                on_leader(_save, run, job)
