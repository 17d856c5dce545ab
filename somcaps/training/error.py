"""The error that ends a run."""

from somcaps.datasets.own import Message


class TrainingError(Message):
    """A run cannot go on, or cannot be used. The message is one line that says why."""
