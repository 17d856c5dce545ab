"""What a run needs besides its recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from somcaps.training.classifier import Classifier
from somcaps.training.data import Source
from somcaps.training.processes import is_leader, say

#: Takes an epoch's entry of the history, and the model. True ends the run.
Callback = Callable[[dict[str, Any], Classifier], bool | None]


@dataclass(frozen=True)
class Job:
    """A run's data, its folder if any, the user's own model if any, and who watches it."""

    source: Source
    out: Path | None
    device: torch.device
    verbose: bool = True
    model: nn.Module | None = None
    tensorboard: bool = False
    callback: Callback | None = None

    @property
    def shows_progress(self) -> bool:
        return self.verbose and is_leader()

    def say(self, message: str) -> None:
        if self.verbose:
            say(message)
