"""What the processes of a group work out together."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist


class Ranks:
    """The processes of the default group, or this one alone. ``device`` is where this one works."""

    def __init__(self, sync: bool, device: torch.device | None = None) -> None:
        joined = sync and dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._device = device

    def _own_gpu(self) -> AbstractContextManager[object]:
        """NCCL carries whatever is on the CPU by way of the current GPU."""
        on_gpu = self._device is not None and self._device.type == "cuda"
        return torch.cuda.device(self._device) if on_gpu else nullcontext()

    def add(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's ``x``, on its device."""
        if self.count == 1:
            return x
        carrier = "cuda" if x.is_cpu and "cpu" not in dist.get_backend_config() else x.device
        with self._own_gpu():
            total = x.to(carrier, memory_format=torch.contiguous_format, copy=True)
            dist.all_reduce(total)
        return total.to(x.device)

    def first(self, x: Tensor) -> Tensor:
        """Return rank 0's ``x``."""
        return self.add(x if self.rank == 0 else torch.zeros_like(x))

    def gather(self, own: Any) -> list[Any]:
        """Return every rank's small Python object."""
        found = [own] * self.count
        if self.count > 1:
            with self._own_gpu():
                dist.all_gather_object(found, own)
        return found

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every rank if the block, which must not communicate, does on any. None is left waiting."""
        try:
            yield
        except Exception as error:
            self.gather(str(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise ValueError(f"on rank {rank}, {message}")
