"""The folder of a run: its name, its lock, and writing to it."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from somcaps._files import write_atomically
from somcaps.training.error import TrainingError
from somcaps.training.processes import is_leader, on_leader

RUNS = Path("runs")
CHECKPOINT, WEIGHTS, METRICS, BOARD = "checkpoint.pt", "weights.pt", "metrics.json", "tensorboard"
PICTURES = ("curves.png", "confusion.png", "reconstructions.png", "dimensions.png")
CURVES, CONFUSION, RECONSTRUCTIONS, DIMENSIONS = PICTURES
LOCK = ".lock"


def _cannot_write(path: Path, error: OSError) -> TrainingError:
    cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
    return TrainingError(f"{path}: cannot write: {cause}; choose another place")


def write(path: Path, data: bytes) -> None:
    """Write a file whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        raise _cannot_write(path, error) from error


def remove(path: Path) -> None:
    """Remove a file of an earlier run, if it is there."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise TrainingError(f"{path}: cannot replace it: {error.strerror}") from error


def write_result(path: Path, suffix: str, make: Callable[[], bytes]) -> None:
    """Write a file that the user named. Its suffix must fit, so that a slip cannot replace a checkpoint."""
    if path.suffix.lower() != suffix:
        raise TrainingError(f"{path}: the name of the file must end in {suffix}")
    write(path, make())


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _release(lock: FileLock) -> None:
    # Removed while still held: filelock notices that the file which it has just locked is gone, and retries.
    with suppress(OSError):
        os.unlink(lock.lock_file)
    lock.release()


def _take(folder: Path, stack: ExitStack) -> None:
    for each in reversed([folder, *folder.parents]):
        if not os.path.lexists(each):
            stack.callback(_remove_if_empty, each)
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise TrainingError(
            f"{folder}: another run is using this folder; wait for it or stop it, or choose another --out"
        ) from None
    except OSError as error:
        raise _cannot_write(folder / CHECKPOINT, error) from error
    stack.callback(_release, lock)


@contextmanager
def locked(folder: Path | None) -> Iterator[None]:
    """Keep other runs out of the folder. The system drops the lock of a process that is killed.

    Folders that had to be made are removed again if they stay empty.
    """
    with ExitStack() as stack:
        if folder is not None:
            on_leader(_take, folder, stack)
        yield


def name_for(path: str) -> str:
    """Return what to call the runs on the data at ``path``."""
    name = os.path.basename(os.path.abspath(os.path.expanduser(path))).partition(".")[0]
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:60] or "images"


def _numbers(dataset: str, inside: str = "") -> list[int]:
    names = (path.parts[1] for path in RUNS.glob(f"{dataset}-*{inside}"))
    return [int(match[1]) for name in names if (match := re.fullmatch(f"{dataset}-([1-9][0-9]*)", name))]


def newest(dataset: str) -> Path:
    """Return the highest-numbered folder that holds a checkpoint, or else the first."""
    return RUNS / f"{dataset}-{max(_numbers(dataset, f'/{CHECKPOINT}'), default=1)}"


def _claim(dataset: str) -> Path:
    try:
        RUNS.mkdir(exist_ok=True)
        for number in itertools.count(max(_numbers(dataset), default=0) + 1):
            # Only one of several runs that start together can make the folder.
            with suppress(FileExistsError):
                (RUNS / f"{dataset}-{number}").mkdir()
                break
    except OSError as error:
        raise TrainingError(f"{RUNS}: cannot make a folder there: {error.strerror}; pass --out") from error
    return RUNS / f"{dataset}-{number}"


@contextmanager
def new(dataset: str) -> Iterator[Path]:
    """Make the next folder ``runs/DATASET-NUMBER``, and remove it afterwards if it stays empty."""
    folder = on_leader(_claim, dataset)
    try:
        yield folder
    finally:
        if is_leader():
            _remove_if_empty(folder)
