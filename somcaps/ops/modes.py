"""Whether torch is running plain tensors, or is tracing or transforming the code."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

T = TypeVar("T")
#: The kinds of tensor whose memory a kernel may read.
PLAIN = (Tensor, nn.Parameter)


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


def needs_plain_code(tensors: Iterable[Tensor | None], compiling: bool | None = None) -> str | None:
    """Return why only PyTorch's own operators will do for these tensors, if that is so."""
    # torch has no public flag for the first and the last of these modes.
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if torch.compiler.is_compiling() if compiling is None else compiling:
        return None
    if torch.jit.is_tracing():
        return "torch.jit is tracing"
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN:
            return f"a tensor is a {type(tensor).__name__}"
    return "forward-mode differentiation is active" if forward_ad._current_level >= 0 else None


def free_to_read(x: Tensor) -> bool:
    """Return whether Python can branch on ``x`` with no wait for a device and no harm to a tracer."""
    return x.is_cpu and not torch.compiler.is_compiling() and not needs_plain_code((x,), False)
