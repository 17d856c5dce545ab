"""Argument checks. Each error names the argument, what was expected and what came."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def check_int(name: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` if it is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_number(name: str, value: Any, minimum: float = -math.inf, *, strict: bool = False) -> float:
    """Return ``value`` if it is a finite number of at least ``minimum`` (above it, if ``strict``)."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    if number < minimum or (strict and number == minimum):
        raise ValueError(f"{name} must be {'above' if strict else 'at least'} {minimum:g}, got {value}")
    return number


def check_flag(name: str, value: Any) -> bool:
    """Return ``value`` if it is ``True`` or ``False``."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def check_choice(name: str, value: T, choices: Collection[Any]) -> T:
    """Return ``value`` if it is one of ``choices``."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def check_dtype(value: Any) -> torch.dtype | None:
    """Return ``value`` if it is a floating-point type or None."""
    if not (value is None or (isinstance(value, torch.dtype) and value.is_floating_point)):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {value!r}")
    return value


def check_pair(name: str, value: Any, minimum: int = 1) -> tuple[int, int]:
    """Return a (height, width) pair, given one integer or two."""
    pair = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be an integer or a (height, width) pair, got {value!r}")
    return check_int(name, pair[0], minimum), check_int(name, pair[1], minimum)


def check_shape(
    name: str, value: Any, shape: Sequence[int | str], hint: str = "", *, floats: bool = False
) -> Tensor:
    """Return ``value`` if it is a tensor of this shape, in which a string names an axis of any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    fits = value.dim() == len(shape)
    for got, wanted in zip(value.shape, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or got == wanted)
    if not fits:
        expected = ", ".join([str(size) for size in shape])
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(value.shape)}{hint}")
    if floats and not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {value.dtype}")
    return value


check_floats = partial(check_shape, floats=True)


def check_vectors(name: str, value: Any) -> Tensor:
    """Return ``value`` if it is a floating-point tensor, of any shape."""
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {got}")
    return value


def check_mask(mask: Any, shape: Sequence[int]) -> Tensor:
    """Return ``mask`` if it is a boolean tensor of this shape."""
    if check_shape("mask", mask, shape).dtype != torch.bool:
        hint = "pass mask.bool()" + ", or give a router activations as weights=" * mask.is_floating_point()
        raise TypeError(f"mask must be a bool tensor (True = present), got {mask.dtype}; {hint}")
    return mask


def one_line(message: str) -> str:
    """Escape the line breaks and terminal codes that file names and server replies can hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
