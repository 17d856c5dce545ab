"""Routing runs in float32 or wider, whatever the model around it uses."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

#: The kinds of device that have no float64.
NO_FLOAT64 = ("mps",)


def wide_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """Return float64 for float64, and float32 for every narrower type."""
    return torch.float64 if (dtype or torch.get_default_dtype()) == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    """Return ``x`` in float32 or wider."""
    return x if x.dtype in (torch.float32, torch.float64) else x.to(torch.float32)


def as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``x.to(dtype)``, without that call's cost where it would change nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def sent(x: Tensor, device: torch.device) -> Tensor:
    """Return ``x`` on a device, in float32 if it is float64 and the device has none."""
    return (x.float() if x.dtype == torch.float64 and device.type in NO_FLOAT64 else x).to(device)


def autocasting(device: torch.device) -> bool:
    """Return whether autocast is on for this kind of device."""
    return device.type not in ("meta", "lazy") and torch.is_autocast_enabled(device.type)


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which matrix products keep the type of their inputs."""
    return torch.autocast(device.type, enabled=False) if autocasting(device) else nullcontext()


def takes_tf32() -> bool:
    """Return whether torch may round the factors of a float32 matrix product to TF32 on a CUDA device."""
    matmul = torch.backends.cuda.matmul
    # The older flag refuses to answer once the newer, of torch 2.9, has been set.
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def rounds_products() -> bool:
    """Return whether torch may round those factors on any kind of device. A CPU may take bfloat16."""
    on_cpu = getattr(torch.backends.mkldnn, "matmul", None)
    return takes_tf32() or (on_cpu is not None and on_cpu.fp32_precision in ("tf32", "bf16"))
