"""Whether torch is running plain tensors, or is tracing or transforming the code."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


class _Probe(torch.autograd.Function):
    """Lacking ``setup_context``, this raises under `torch.func`'s transforms, which have no public flag."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def transforming() -> bool:
    """Return whether this runs inside ``vmap``, ``grad`` or another transform of `torch.func`."""
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False


def watched() -> bool:
    """Return whether a compiler, a tracer or a `TorchDispatchMode` must see each operator."""
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode()


def exporting() -> bool:
    """Return whether `torch.export` is tracing, as it does for ONNX."""
    # Under torch 2.7, `is_exporting` says True to torch.compile as well; the flag behind it does not.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def needs_plain_code(tensors: Iterable[Tensor | None]) -> str | None:
    """Return why only PyTorch's own operators will do for these tensors, if that is so."""
    if torch.compiler.is_compiling():
        from somcaps.ops import _compiling  # it loads the compiler, which takes seconds

        return "a torch.func transform is active" if _compiling.transforming() else None
    if torch.jit.is_tracing():
        return "torch.jit is tracing"
    if transforming():
        return "a torch.func transform is active"
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in (Tensor, nn.Parameter):
                return f"a tensor is a {type(tensor).__name__}"
            if forward_ad.unpack_dual(tensor).tangent is not None:
                return "a tensor carries a forward-mode tangent"
    return None
