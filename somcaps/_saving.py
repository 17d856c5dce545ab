"""What lets results and modules pass through `torch.save`, `torch.load` and `torch.export.save`."""

from functools import singledispatch
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree


def allow_saving(kind: type) -> None:
    """Register the named tuple ``kind``. Saved files hold its module and name, so neither may change."""
    _pytree._register_namedtuple(kind, serialized_type_name=f"somcaps.{kind.__name__}")
    torch.serialization.add_safe_globals([kind])


@singledispatch
def upgrade_module(module: nn.Module) -> None:
    """Give an unpickled module what its release lacked. `somcaps._released` says what that is."""


@singledispatch
def upgrade_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Add to a state dict what its release lacked for this module, likewise."""
