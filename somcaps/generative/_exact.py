"""Apple's MPS has no float64, `eigh` or Beta sampler, so the work that needs them moves to the CPU."""

import torch
from torch import Tensor

_LIMITED = ("mps",)


def able_device(device: torch.device) -> torch.device:
    """Return ``device``, or the CPU in place of one that lacks double precision."""
    return torch.device("cpu") if device.type in _LIMITED else device


def exact(x: Tensor) -> Tensor:
    """Return ``x`` in float64, on the CPU if need be. Gradients flow back."""
    return x.to(able_device(x.device)).double()


def back(x: Tensor, like: Tensor) -> Tensor:
    """Return ``x`` with the type and device of ``like``. The type changes first, as the device may need."""
    return x.to(like.dtype).to(like.device)
