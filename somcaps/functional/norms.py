"""Normalisers that change a vector's length and keep its direction."""

import torch  # noqa: F401 (the examples use it)
from torch import Tensor

from somcaps._checks import check_choice, check_vectors
from somcaps._precision import as_type, widen
from somcaps.ops.norms import NORMS, Norm, gain, rescale
from somcaps.ops.resizing import resize

__all__ = ["NORMS", "Norm", "gain", "length", "normalize", "rescale", "squash"]


def normalize(x: Tensor, norm: Norm, dim: int = -1) -> Tensor:
    """Give each vector of length n the length n²/(1+n²) ("squash"), tanh n ("tanh") or 1 ("unit").

    Zero maps to zero. Values and gradients are finite there, in half precision, and for huge entries.

    Examples:
        >>> normalize(torch.tensor([[3.0, 4.0], [0.0, 0.0]]), "unit")
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """
    check_vectors("x", x)
    check_choice("norm", norm, NORMS)
    return as_type(resize(widen(x), norm, dim), x.dtype)


def squash(x: Tensor, dim: int = -1) -> Tensor:
    """Shrink each vector of length n to length n²/(1+n²) (Sabour et al. 2017).

    Examples:
        >>> squash(torch.tensor([0.0, 3.0]))
        tensor([0.0000, 0.9000])
    """
    return normalize(x, "squash", dim)


def length(x: Tensor, dim: int = -1) -> Tensor:
    """Return each vector's length, without overflow and with finite derivatives of any order at zero.

    Examples:
        >>> length(torch.tensor([[3.0, 4.0], [0.0, 0.0]]))
        tensor([5., 0.])
    """
    check_vectors("x", x)
    return as_type(resize(widen(x), "length", dim), x.dtype)
