"""The normalisers and the length, as one operation."""

from torch import Tensor

from somcaps.ops import cpp, dispatch, norms, polar
from somcaps.ops.gpu import forms as gpu
from somcaps.ops.registration import Form, Operator

RESIZE = Operator(
    "resize",
    "Tensor x, str norm",
    1,
    norms.resize,
    {
        "triton": Form(gpu.resize, gpu.resize_backward, axes="bD"),
        "cpp": Form(cpp.resize, cpp.resize_backward),
        "torch": Form(polar.resize, polar.resize_backward),
    },
)


def resize(x: Tensor, norm: str, dim: int = -1) -> Tensor:
    """Return the vectors of ``x`` normalised or, for the ``norm`` "length", their lengths."""
    backend = dispatch.for_resize(x, norm) if dim in (-1, x.dim() - 1) else None
    return norms.resize(x, norm, dim) if backend is None else RESIZE(backend, x, norm)


def normed(x: Tensor, norm: str | None) -> Tensor:
    """Return the vectors of ``x`` under this norm, if there is one."""
    return x if norm is None else resize(x, norm)
