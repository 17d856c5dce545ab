"""Lengths of vectors, and new lengths for them, in plain PyTorch. Nothing overflows, and zero is safe."""

from typing import Literal, get_args

import torch
from torch import Tensor

Norm = Literal["squash", "tanh", "unit"]
NORMS: tuple[Norm, ...] = get_args(Norm)


def rescale(x: Tensor, dim: int | tuple[int, ...] = -1) -> tuple[Tensor, Tensor]:
    """Split ``x`` into a tensor whose largest entry is 1 (or 0) and a constant scale.

    Squares of the first part neither overflow nor underflow.
    """
    largest = x.detach().abs().amax(dim, keepdim=True)
    scale = torch.where(largest > torch.finfo(x.dtype).tiny, largest, 1.0)
    return x / scale, scale


def _root(squared: Tensor) -> tuple[Tensor, Tensor]:
    """Return a square root whose derivatives are finite at zero, and where it is not zero."""
    floor = torch.finfo(squared.dtype).eps ** 2
    return squared.clamp_min(floor).sqrt(), squared > floor


def gain(squared: Tensor, scale: Tensor, norm: str) -> Tensor:
    """Return the factor that turns ``u`` into ``normalize(scale * u)``, given ``squared`` = |u|²."""
    root, nonzero = _root(squared)
    if norm == "unit":
        return nonzero / root
    # Both curves have long since reached 1, and the square below stays finite.
    size = (scale * root).clamp_max(1e9)
    if norm == "tanh":
        return torch.tanh(size) / root
    power = size.square()
    return nonzero * power / ((1 + power) * root)


def normalize(x: Tensor, norm: str, dim: int = -1) -> Tensor:
    """Give each vector along ``dim`` the length that ``norm`` names."""
    small, scale = rescale(x, dim)
    return small * gain((small * small).sum(dim, keepdim=True), scale, norm)


def length(x: Tensor, dim: int = -1) -> Tensor:
    """Return the length of each vector along ``dim``."""
    small, scale = rescale(x, dim)
    root, nonzero = _root((small * small).sum(dim, keepdim=True))
    return (scale * root * nonzero).squeeze(dim)


def resize(x: Tensor, norm: str, dim: int = -1) -> Tensor:
    """Return `normalize` or, for the ``norm`` "length", `length`."""
    return length(x, dim) if norm == "length" else normalize(x, norm, dim)
