"""Whether torch is running plain tensors, or is tracing or transforming the code."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

T = TypeVar("T")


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


def constant(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function of plain values. `torch.compile` does so as it traces, and keeps the answer."""
    if not torch.compiler.is_compiling():
        return function(*arguments)
    from somcaps.ops import _compiling  # it loads the compiler, which takes seconds

    return _compiling.constant(function, *arguments)


def needs_plain_code(tensors: Iterable[Tensor | None]) -> str | None:
    """Return why only PyTorch's own operators will do for these tensors, if that is so."""
    if constant(transforming):
        return "a torch.func transform is active"
    if torch.compiler.is_compiling():
        return None
    if torch.jit.is_tracing():
        return "torch.jit is tracing"
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in (Tensor, nn.Parameter):
                return f"a tensor is a {type(tensor).__name__}"
            if forward_ad.unpack_dual(tensor).tangent is not None:
                return "a tensor carries a forward-mode tangent"
    return None


def free_to_read(x: Tensor) -> bool:
    """Return whether Python can branch on ``x`` with no wait for a device and no harm to a tracer."""
    return x.is_cpu and not torch.compiler.is_compiling() and not needs_plain_code((x,))
