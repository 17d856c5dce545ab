"""Refuse activation checkpointing around a map that moves, which would give wrong gradients silently."""

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from somcaps.ops.modes import exporting

_TRACKER = ModuleTracker()


def _read(parents: Tensor, updates: Tensor, updating: bool, copy: bool = True) -> Tensor:
    # `updates` is read on the host only inside a backward pass.
    if _TRACKER.is_bw and (updating or bool(updates)):
        raise RuntimeError(
            "SOMRouting or SOMQuantizer ran again during the backward pass, as under torch.utils.checkpoint, "
            "but its map moves, so the gradients would be wrong. Keep it (and a router's CapsuleLayer) "
            "outside the checkpoint and checkpoint the layers before it."
        )
    return parents.clone() if copy else parents


# An operator of its own survives compilation, and is run, not traced, in each pass.
_read_op = torch.library.custom_op("somcaps::read_map", _read, mutates_args=())
_read_op.register_fake(lambda parents, updates, updating, copy=True: torch.empty_like(parents))


def read_map(parents: Tensor, updates: Tensor, updating: bool, copy: bool = True) -> Tensor:
    """Return a copy of the map, which later updates leave alone.

    Args:
        parents: The map.
        updates: How often it has moved. A map that never has is safe to read twice.
        updating: Whether this call will move it.
        copy: Without it, eager code gets the map itself.
    """
    if not torch.compiler.is_compiling():
        return _read(parents, updates, updating, copy)
    return parents.clone() if exporting() else _read_op(parents, updates, updating)
