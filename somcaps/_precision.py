"""Routing runs in float32 or wider, whatever the model around it uses."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """Return float64 for float64, and float32 for every narrower type."""
    return torch.float64 if (dtype or torch.get_default_dtype()) == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    """Return ``x`` in float32 or wider."""
    return x if x.dtype in (torch.float32, torch.float64) else x.to(torch.float32)


def as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``x.to(dtype)``, without that call's cost where it would change nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def autocasting(device: torch.device) -> bool:
    """Return whether autocast is on for this kind of device."""
    return device.type not in ("meta", "lazy") and torch.is_autocast_enabled(device.type)


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which matrix products keep the type of their inputs."""
    return torch.autocast(device.type, enabled=False) if autocasting(device) else nullcontext()
