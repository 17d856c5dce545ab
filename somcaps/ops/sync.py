"""Add up a map's update over the processes of the default group."""

import torch
from torch import Tensor
from torch import distributed as dist


def several_ranks() -> bool:
    """Return whether this process is one of several in a group."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def add_across_ranks(parents: Tensor, sums: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return rank 0's parents and each of ``sums`` added over all ranks, with one all-reduce.

    Outside a process group they come back as they are.
    """
    if not several_ranks():
        return parents, sums
    # The others add zeros to rank 0's map: a broadcast that costs no second collective, and compiles.
    parts = [parents if dist.get_rank() == 0 else torch.zeros_like(parents), *sums]
    packed = torch.cat([part.flatten() for part in parts])
    dist.all_reduce(packed)
    pieces = packed.split([part.numel() for part in parts])
    parts = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
    return parts[0], parts[1:]
