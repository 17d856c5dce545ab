"""One of two processes, which run the command many times for the price of one start."""

import gc
import json
import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch.distributed.nn  # noqa: F401 (before the group exists; see `processes.process_group`)
from torch import distributed as dist

from somcaps.models import ROUTERS
from somcaps.training import epochs, loop
from tests.training.support import flags, train


def scenarios(data, rank):
    """Return each scenario's flags, by the name of its output folder."""
    return {
        "unbroken": (),
        "stopped": ("--resume",),
        "uneven": ("--batch-size", 3, "--epochs", 1),
        **{routing: ("--routing", routing, "--epochs", 1) for routing in ROUTERS},
        "decoder": ("--recipe", "sabour", "--data", "large", "--epochs", 1),
        "usage": ("--epochs", "many"),
        "value": ("--epochs", 0),
        "device": ("--device", ("cpu", "gpu")[rank]),
        "taken": ("--out", "unbroken"),
        "unwritable": ("--out", "unbroken/metrics.json"),
        "no-checkpoint": ("--resume",),
        "no-data": ("--data", "nowhere"),
        "no-data-in-one": ("--data", (data, "nowhere")[rank]),
        "different-data": ("--data", (data, "other")[rank]),
        "diverged": ("--lr", "1e6", "--epochs", 10),
    }


def own_scenarios():
    pretrained = {"frozen": ("--backbone", "vit", "--flip"), "tuned": ("--backbone", "vit", "--fine-tune")}
    return {"scratch": ("--balance",)} | (pretrained if os.path.isdir("vit") else {})


def first_epoch_only(*arguments):
    if arguments[-1] > 0:
        raise KeyboardInterrupt
    return loop.train_epoch(*arguments)


def main(folder, data, rank):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    store = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=300), world_size=2, rank=rank)
    # Ctrl-C reaches both processes, here at the start of the second epoch.
    with mock.patch.object(epochs, "train_epoch", first_epoch_only):
        train(*flags(data, "stopped"))
    results = {name: train(*flags(data, name, *more)) for name, more in scenarios(data, rank).items()}
    for name, more in own_scenarios().items():
        given = ("photos", "--epochs", 2, "--batch-size", 6, "--device", "cpu", *more)
        results[name] = train(*given, "--out", name)
        with mock.patch.object(epochs, "train_epoch", first_epoch_only):
            train(*given, "--out", f"{name}-stopped")
        results[f"{name}-stopped"] = train("--resume", "--device", "cpu", "--out", f"{name}-stopped")
    # Only the leader validates, so the other process has to learn from it when to stop.
    losses = [{"validation_loss": loss, "validation_accuracy": 0.5} for loss in (2.0, 1.0, 3.0)]
    with mock.patch.object(epochs, "validate", side_effect=losses if rank == 0 else []):
        watched = ("--validation-share", 0.25, "--keep-best", "--patience", 1, "--epochs", 9)
        results["watched"] = train(*flags(data, "watched", *watched))
    results["unreadable"] = train("broken", "--out", "unreadable")
    Path(f"{rank}.json").write_text(json.dumps(results), encoding="utf-8")
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
