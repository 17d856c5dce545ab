"""The Triton back end, and where it can run. Only its `kernels` import Triton."""

import os
from importlib.util import find_spec

import torch

_INSTALLED = find_spec("triton") is not None
# Triton reads this as it is imported, so setting it later does nothing.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def obstacle(device: torch.device, forced: bool) -> str | None:
    """Return why the kernels do not run on this device, if they do not."""
    if device.type != "cuda" and not (INTERPRETED and forced and device.type == "cpu"):
        return f"the tensors are on {device.type}, not on a CUDA device"
    if not _INSTALLED:
        return "triton is not installed; pip install triton"
    return None if forced else "it has not been measured on a GPU; `somcaps check` says whether to ask for it"
