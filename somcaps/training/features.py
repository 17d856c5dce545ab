"""Run a frozen backbone over the images once, so that each epoch trains only what follows it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

from somcaps.training.loop import as_input, device_of
from somcaps.training.processes import on_all, world
from somcaps.training.rows import Rows
from somcaps.training.task import Part, Task, batch_rows


@torch.no_grad()
def _features(images: Tensor | Rows, backbone: nn.Module, dtype: type, flip: bool, bar: "tqdm[Any]") -> Rows:
    """Return the features of the images, then with ``flip`` of their mirrors. Processes share the work."""
    rank, ranks = world()
    runs = images.split(batch_rows(images.shape))
    jobs = [(run, mirrored) for mirrored in (False, True)[: 1 + flip] for run in runs]

    def compute(at: int) -> NDArray[Any] | None:
        if at >= len(jobs):
            return None
        batch = as_input(jobs[at][0], device_of(backbone))
        return backbone(batch.flip(3) if jobs[at][1] else batch).numpy(force=True).astype(dtype)

    rows: list[Rows] = []

    def store(results: list[NDArray[Any] | None]) -> None:
        for features in results:
            if features is not None:
                rows[:] = rows or [Rows(features.shape[1:], dtype)]
                rows[0].append(features)
                bar.update(len(features))

    for start in range(0, len(jobs), ranks):
        on_all(store, on_all(compute, start + rank))
    return rows[0]


def with_features(task: Task, backbone: nn.Module, *, flip: bool, progress: bool) -> Task:
    """Return the task with features in place of its images: float16 to train on, and float32 to score.

    With ``flip`` the mirrored training images follow, with the same labels.
    """
    labels = task.train.labels.repeat(1 + flip)
    total = len(labels) + len(task.held_out.labels)
    with tqdm(desc="features", total=total, unit="image", delay=1, disable=not progress) as bar:
        train = _features(task.train.images, backbone, np.float16, flip, bar)
        held_out = _features(task.held_out.images, backbone, np.float32, False, bar)
    return replace(task, train=Part(train, labels), held_out=Part(held_out, task.held_out.labels))
