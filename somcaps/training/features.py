"""Run a frozen backbone over the training images once, so that each epoch trains only what follows it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from somcaps.datasets._own.rows import Rows
from somcaps.training.loop import as_input, device_of
from somcaps.training.processes import on_all, world
from somcaps.training.task import Part, Task, batch_rows


@torch.no_grad()
def with_features(task: Task, backbone: nn.Module, *, flip: bool, progress: bool) -> Task:
    """Return the task with features, in float16, in place of its training images.

    With ``flip`` the mirrored images follow, with the same labels. Several processes share the work.
    """
    images, labels = task.train
    rank, ranks = world()
    runs = images.split(batch_rows(images.shape))
    jobs = [(run, mirrored) for mirrored in (False, True)[: 1 + flip] for run in runs]

    def compute(at: int) -> Tensor | None:
        if at >= len(jobs):
            return None
        batch = as_input(jobs[at][0], device_of(backbone))
        return backbone(batch.flip(3) if jobs[at][1] else batch).half().cpu()

    rows: list[Rows] = []

    def store(results: list[Tensor | None]) -> None:
        for features in results:
            if features is not None:
                rows[:] = rows or [Rows(tuple(features.shape[1:]), np.float16)]
                rows[0].append(features.numpy())

    total = len(labels) * (1 + flip)
    with tqdm(desc="features", total=total, unit="image", delay=1, disable=not progress) as bar:
        for start in range(0, len(jobs), ranks):
            on_all(store, on_all(compute, start + rank))
            bar.update(len(rows[0]) - bar.n)
    return replace(task, train=Part(rows[0], labels.repeat(1 + flip)))
