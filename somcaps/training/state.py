"""What a run knows between two epochs, all of which its checkpoint stores."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from somcaps.training.classifier import Classifier, CustomClassifier
from somcaps.training.recipe import Recipe


@dataclass
class Run:
    """A run between two epochs.

    Attributes:
        data: The path of its data, if it was given one.
        fingerprint: A checksum of its training data.
        held_out_fingerprint: A checksum of what it is scored on. Format 1 had none.
        history: An entry for each finished epoch.
        seconds: The time that those epochs took to train.
        best: With ``keep_best``, the weights after the epoch of lowest validation loss.
        stopped: Whether a callback has ended it.
    """

    recipe: Recipe
    data: str | None
    fingerprint: int
    held_out_fingerprint: int | None
    model: Classifier
    optimizer_state: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    best: dict[str, Tensor] | None = None
    stopped: bool = False

    @property
    def best_epoch(self) -> int | None:
        """The first epoch of lowest validation loss, counted from 1."""
        scored = [entry for entry in self.history if "validation_loss" in entry]
        return min(scored, key=lambda entry: entry["validation_loss"])["epoch"] if scored else None

    @property
    def kept_epoch(self) -> int | None:
        """The epoch of the weights in ``best``."""
        return self.best_epoch if self.recipe.keep_best else None

    @property
    def finished(self) -> bool:
        """Whether it has run all its epochs, was stopped, or has run out of patience."""
        done, patience, best = len(self.history), self.recipe.patience, self.best_epoch
        return (
            self.stopped or done == self.recipe.epochs or bool(patience and best and done - best >= patience)
        )

    def record(self, entry: dict[str, Any]) -> None:
        """Add the epoch that the model has just finished."""
        self.history.append({"epoch": len(self.history) + 1} | entry)
        if self.kept_epoch == len(self.history):
            self.best = {name: tensor.clone() for name, tensor in weights_of(self.model).items()}

    def take_best(self) -> None:
        """Put the kept weights, if any, in the model. The run cannot be saved after this."""
        if self.best is not None:
            stored_part(self.model).load_state_dict(self.best)


def stored_part(model: Classifier) -> nn.Module:
    """Return the module whose state dict is stored: the user's own, without our wrapper."""
    return model.model if isinstance(model, CustomClassifier) else model


def weights_of(model: Classifier) -> dict[str, Tensor]:
    """Return its state dict, as contiguous CPU tensors."""
    return {name: tensor.cpu().contiguous() for name, tensor in stored_part(model).state_dict().items()}
