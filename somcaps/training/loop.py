"""One epoch of training, and scoring."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from somcaps.training.augment import distort, reframe
from somcaps.training.error import TrainingError
from somcaps.training.objective import Objective, run_model
from somcaps.training.optimizer import learning_rate
from somcaps.training.processes import send, world
from somcaps.training.recipe import CUSTOM, Recipe
from somcaps.training.rows import Rows
from somcaps.training.task import Task, batch_rows, batches, in_memory

# Warping blurs. A net that has seen no sharp image makes several times the errors on them.
UNWARPED = 0.3


def reseed(*key: int) -> None:
    """Seed torch from ``key`` alone, so that a resumed run needs no stored generator."""
    torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def steps_per_epoch(task: Task, recipe: Recipe) -> int:
    """Return the number of whole batches. A data set smaller than one batch is one step."""
    return max(1, len(task.train.labels) // recipe.batch_size)


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's parameters."""
    return next(model.parameters()).device


def steps_between_reads(device: torch.device) -> int:
    """Return how many losses to read at a time. Each read makes the processor wait for an accelerator."""
    return 1 if device.type == "cpu" else 50


def as_input(rows: Tensor | Rows, device: torch.device) -> Tensor:
    """Return stored pixels as floats from 0 to 1, or stored features as floats."""
    batch = send(in_memory(rows), device)
    return batch / 255 if batch.dtype == torch.uint8 else batch.float()


def _augmented(images: Tensor, recipe: Recipe) -> Tensor:
    names = ("shift", "warp", "flip", "erase", "seamless")
    options: dict[str, Any] = {name: getattr(recipe, name) for name in names}
    return distort(reframe(images, zoom=recipe.zoom, light=recipe.light), **options, spared=UNWARPED)


def _checked(losses: list[Tensor], step: int, epoch: int) -> list[float]:
    """Return the losses of the steps up to ``step``, averaged over the ranks, so that all stop together."""
    total, ranks = torch.stack(losses), world()[1]
    if ranks > 1:
        dist.all_reduce(total)
    values = [value / ranks for value in total.tolist()]
    for at, value in enumerate(values, step + 2 - len(values)):
        if not math.isfinite(value):
            raise TrainingError(f"the loss is {value} at step {at} of epoch {epoch + 1}; try a lower --lr")
    return values


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, task: Task, recipe: Recipe, epoch: int
) -> Iterator[float]:
    """Train for epoch number ``epoch``, counted from 0, and yield each step's loss.

    In a process group, ``model`` is an `Objective` inside DistributedDataParallel, and every rank takes its
    share of each batch.
    """
    objective = model if isinstance(model, Objective | DistributedDataParallel) else Objective(model, recipe)
    device = device_of(model)
    rank, ranks = world()
    steps = steps_per_epoch(task, recipe)
    reseed(recipe.seed, 1, epoch)
    data = task.epoch().on(device)
    reseed(recipe.seed, 2, epoch, rank)
    weights = send(task.class_weights(), device) if recipe.balance else None
    model.train()
    kinds = nn.BatchNorm1d | nn.BatchNorm2d
    norms = [module for module in model.modules() if isinstance(module, kinds) and recipe.model != CUSTOM]
    unread: list[Tensor] = []
    for step in range(steps):
        for norm in norms:
            # Forget the starting statistics at once, or they spoil the scores of a run of a few steps.
            norm.momentum = max(0.1, 2 / (epoch * steps + step + 2))
        rate = learning_rate(recipe, epoch * steps + step, recipe.epochs * steps)
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("lr_share", 1)

        batch = slice(step * recipe.batch_size, (step + 1) * recipe.batch_size)
        labels = data.labels[batch]
        share = len(labels) / ranks
        stored, labels = in_memory(data.images[batch][rank::ranks]), labels[rank::ranks]
        images = as_input(stored, device)
        if stored.dtype == torch.uint8:  # features cannot be distorted
            images = _augmented(images, recipe)
        loss = objective(images, labels, weights)[0] / share
        optimizer.zero_grad()
        loss.backward()

        unread.append(loss.detach())
        due = len(unread) == steps_between_reads(device) or step + 1 == steps
        values, unread = (_checked(unread, step, epoch), []) if due else ([], unread)
        optimizer.step()
        yield from values


@torch.no_grad()
def score(model: nn.Module, images: Tensor | Rows, precision: str = "float32") -> Iterator[Tensor]:
    """Yield the logits of the images, a batch at a time."""
    for batch in batches(images):
        scores = run_model(model, as_input(batch, device_of(model)), precision).scores.float()
        if not scores.isfinite().all():
            raise TrainingError("the model's scores are not finite; try a lower --lr")
        yield scores * getattr(model, "logit_scale", 1)


@torch.no_grad()
def validate(objective: Objective, task: Task) -> dict[str, float]:
    """Return the loss that training minimises, and the accuracy, on the held-out images in eval mode."""
    device, split, losses, hits = device_of(objective.eval()), task.held_out, [], []
    weights = send(task.class_weights(), device) if objective.recipe.balance else None
    labels = send(split.labels, device)
    for batch, truth in zip(batches(split.images), labels.split(batch_rows(split.images.shape)), strict=True):
        loss, scores = objective(as_input(batch, device), truth, weights)
        losses.append(loss)
        hits.append((scores.topk(truth.shape[1]).indices[:, :, None] == truth[:, None]).sum())
    if not math.isfinite(mean := float(torch.stack(losses).sum()) / len(labels)):
        raise TrainingError(f"the validation loss is {mean}; try a lower --lr")
    return {"validation_loss": mean, "validation_accuracy": int(torch.stack(hits).sum()) / labels.numel()}
