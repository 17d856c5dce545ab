"""What `torch.compile` must ask once, as it traces, and not put in its graph."""

import torch

from somcaps.ops import modes


@torch.compiler.assume_constant_result
def transforming() -> bool:
    return modes.transforming()
