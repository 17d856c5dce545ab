"""The normalisers in few PyTorch operators, with their gradients by hand. Nothing overflows; zero is safe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import threshold

from somcaps._precision import NO_FLOAT64
from somcaps.ops import dispatch


class Polar(NamedTuple):
    """Vectors, as their directions ``(..., D)`` and their lengths ``(..., 1)``, which may be in float64."""

    direction: Tensor
    size: Tensor


def split(x: Tensor) -> Polar:
    """Return the directions and the lengths of ``x``. Zero has the direction 0."""
    limits, few = torch.finfo(x.dtype), x.numel() <= dispatch.FEW_ENTRIES
    if few and x.dtype == torch.float32 and x.device.type not in (*NO_FLOAT64, "xpu"):
        size = vector_norm(x, 2, -1, keepdim=True, dtype=torch.float64)  # in which no square overflows
        return Polar(torch.div(x, threshold(size, limits.tiny, torch.inf), out=x.new_empty(x.shape)), size)
    scale = threshold(vector_norm(x, torch.inf, -1, keepdim=True), limits.tiny, 1.0)
    small = x / scale
    root = vector_norm(small, 2, -1, keepdim=True)
    return Polar(small / threshold(root, limits.eps, torch.inf), scale * root)


def curve(vectors: Polar, norm: str | None) -> Tensor:
    """Return the lengths that a norm gives to the vectors."""
    size = vectors.size.to(vectors.direction.dtype)
    if norm == "squash":
        return size.pow(-2).add_(1).reciprocal_()
    return size if norm is None else size.tanh() if norm == "tanh" else size.sign()


def join(vectors: Polar, norm: str) -> Tensor:
    """Return the normalised vectors."""
    return vectors.direction if norm == "unit" else vectors.direction * curve(vectors, norm)


def through(vectors: Polar, norm: str | None, grad: Any, by_size: Tensor | None = None) -> Tensor:
    """Return the vectors' gradient, given that of the normalised ones and that of their new lengths."""
    direction, size = vectors
    if by_size is not None:
        grad = direction * by_size if grad is None else torch.addcmul(grad, direction, by_size)
    if norm is None:
        return grad
    along, tiny = (direction * grad).sum(-1, keepdim=True), torch.finfo(direction.dtype).tiny
    if norm == "unit":
        return torch.addcmul(grad, direction, along, value=-1).div_(threshold(size, tiny, torch.inf))
    size = size.to(direction.dtype)
    # A change across the vector is scaled by the gain, and one along it by the slope of the curve.
    if norm == "squash":
        gain = size.reciprocal().add_(size).reciprocal_()
        slope = gain / size.square().add_(1) * 2
    else:
        size = size.clamp_min(tiny)
        gain, slope = size.tanh() / size, size.cosh().pow(-2)
    return torch.addcmul(gain * grad, direction, (slope - gain) * along)


def resize(x: Tensor, norm: str) -> tuple[Tensor, ...]:
    vectors = split(x)
    if norm == "length":
        return curve(vectors, None).squeeze(-1).detach(), vectors.direction
    # What is kept for the gradient is not handed out, where it may be changed.
    return vectors.direction.clone() if norm == "unit" and x.requires_grad else join(vectors, norm), *vectors


def resize_backward(
    grads: Sequence[Tensor], needs: Sequence[bool], kept: Sequence[Tensor], x: Tensor, norm: str
) -> list[Tensor]:
    return [kept[0] * grads[0].unsqueeze(-1) if norm == "length" else through(Polar(*kept), norm, grads[0])]
