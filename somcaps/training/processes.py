"""The device, and the other processes of a `torchrun` launch."""

import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO, TypeVar

import torch
from torch import distributed as dist

from somcaps._checks import one_line
from somcaps.datasets import DataError
from somcaps.training.error import TrainingError

T = TypeVar("T")


def world() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def is_leader() -> bool:
    """Return whether this is the process that prints and writes."""
    return world()[0] == 0


def say(message: str, stream: TextIO | None = None) -> None:
    """Print one line, however many processes there are and whatever characters a path in it has."""
    if is_leader():
        stream = stream or sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(
            one_line(message).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
        )


def _launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ


def pick_device(name: str | None) -> torch.device:
    """Return the device of this name, if it works. By default that is CUDA if there is one, else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None and _launched():
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.ones(1, device=device).item()
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
    except Exception as error:  # each backend has its own way of being absent
        cause = str(error).partition("\n")[0][:120]
        raise TrainingError(
            f"--device must be one that works here, such as cpu, got {name!r}: {cause}"
        ) from error
    return device


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor on the device. CUDA finishes its work before a copy, unless the memory is pinned."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def room_for_data(device: torch.device) -> int:
    """Return how many bytes of images may stay on an accelerator. Shuffling them takes as much again."""
    return torch.cuda.mem_get_info(device)[0] // 5 if device.type == "cuda" else 1 << 30


def layout(device: torch.device) -> torch.memory_format:
    """Return the faster layout for convolutions. On MPS, BatchNorm's channels-last backward pass is wrong.

    See https://github.com/pytorch/pytorch/issues/175189.
    """
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def fast_at_bfloat16(device: torch.device) -> bool:
    """Return whether the device has bfloat16 arithmetic of its own. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other processes, if `torchrun` started any and the caller has not joined them already."""
    if not _launched() or dist.is_initialized():
        yield
        return
    # Imported later, as the optimiser would have it, this keeps the group in its default arguments. Gloo's
    # threads would then outlive the interpreter, and now and then abort a finished run.
    importlib.import_module("torch.distributed.nn")
    # Errors travel by gloo, which works even when the error is about the device.
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
    try:
        yield
    finally:
        gc.collect()  # a model in a reference cycle holds the group too
        dist.destroy_process_group()


def on_all(action: Callable[..., T], *arguments: Any) -> list[T]:
    """Run ``action`` on every rank, and give each the results of all, or the first error of any."""
    rank, ranks = world()
    if ranks == 1:
        return [action(*arguments)]
    outcomes: list[Any] = [None] * ranks
    try:
        outcome: tuple[T | None, Exception | None] = action(*arguments), None
    except (DataError, TrainingError) as error:
        outcome = None, type(error)(error.args[0] + f" (in process {rank})" * bool(rank), error.details)
    dist.all_gather_object(outcomes, outcome)
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_each(action: Callable[..., T], *arguments: Any) -> T:
    """Run ``action`` on every rank, and give each its own result, or the first error of any."""
    results: list[T] = []
    on_all(lambda: results.append(action(*arguments)))
    return results[0]


def on_leader(action: Callable[..., T], *arguments: Any) -> T:
    """Run ``action`` on rank 0 alone, and give every rank its result or its error."""
    results: list[Any] = on_all(lambda: action(*arguments) if is_leader() else None)
    return results[0]


def wait_for_all() -> None:
    """Return once every rank has come this far."""
    on_all(lambda: None)
