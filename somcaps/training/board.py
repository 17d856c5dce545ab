"""A run's history, as a log for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from somcaps._extras import need
from somcaps.training.error import TrainingError
from somcaps.training.folders import BOARD, remove
from somcaps.training.processes import is_leader

Entry = dict[str, Any]
FILES = "events.out.tfevents.*"


def check_installed() -> None:
    """Say what to install, if anything."""
    need("tensorboard", "tensorboard", "--tensorboard", TrainingError)


def clear(out: Path) -> None:
    """Remove the log of the run in ``out``."""
    for path in (out / BOARD).glob(FILES):
        remove(path)


def _add(writer: Any, entry: Entry) -> None:
    scalars = {name.replace("_", "/"): entry[name] for name in entry.keys() - {"epoch", "win_shares"}}
    for router, shares in entry.get("win_shares", {}).items():
        scalars |= {f"wins of {router}/parent {at}": share for at, share in enumerate(shares)}
    for name, value in scalars.items():
        writer.add_scalar(name, value, entry["epoch"])
    writer.flush()


@contextmanager
def writing(out: Path | None, history: list[Entry]) -> Iterator[Callable[[Entry], None]]:
    """Yield a function that logs an epoch of the run in ``out``, or without one does nothing.

    The log starts again from ``history``, so that a resumed run has each epoch in it once.
    """
    if out is None or not is_leader():
        yield lambda entry: None
        return
    from torch.utils.tensorboard import SummaryWriter

    clear(out)
    try:
        writer = SummaryWriter(str(out / BOARD))
    except OSError as error:
        raise TrainingError(f"{out / BOARD}: cannot write: {error.strerror}") from error
    with closing(writer):
        for entry in history:
            _add(writer, entry)
        yield lambda entry: _add(writer, entry)
