"""Torch's settings for matrix products, with the rounding that they permit on hardware that is not here."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addmm_, aten.baddbmm_)


class Rounding(TorchDispatchMode):
    """Keep only so many bits of each float32 factor: 11 for TF32, and 8 for bfloat16."""

    def __init__(self, bits):
        super().__init__()
        self.unit = 2 ** (24 - bits)

    def rounded(self, x):
        return ((x.view(torch.int32) + self.unit // 2) & -self.unit).view(torch.float32)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in PRODUCTS and args[-1].dtype == torch.float32:
            args = *args[:-2], *map(self.rounded, args[-2:])
        return function(*args, **(kwargs or {}))


@contextmanager
def precision(setting):
    torch.set_float32_matmul_precision(setting)
    try:
        yield
        assert torch.get_float32_matmul_precision() == setting
    finally:
        torch.set_float32_matmul_precision("highest")


@contextmanager
def rounding(setting, device):
    """Under "medium", a CPU may take bfloat16, and a GPU takes TF32."""
    with precision(setting), Rounding(8 if setting == "medium" and device.type == "cpu" else 11):
        yield
