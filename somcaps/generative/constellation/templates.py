"""Templates: checking, normalising, and which object owns which part."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from somcaps._checks import check_shape

Array = TypeVar("Array", Tensor, np.ndarray)


def abs2(z: Array) -> Array:
    """Return the squared length of complex numbers, without the square root that ``abs`` pays for."""
    real, imag = z.real, z.imag
    return real * real + imag * imag


def to_complex(xy: Tensor) -> Tensor:
    """Turn coordinates ``(..., 2)`` into complex numbers ``(...)``."""
    return torch.complex(xy[..., 0], xy[..., 1])


def check_tensors(name: str, values: Any, shape: Sequence[int | str]) -> list[Tensor]:
    """Return one finite floating-point tensor of this shape for each object, given tensors or lists."""
    if isinstance(values, (str, dict)) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a list with one entry for each object, got {type(values).__name__}")
    if len(values) == 0:
        raise ValueError(f"{name} must hold at least one object, got none")
    tensors = []
    for k, value in enumerate(values):
        if isinstance(value, np.ndarray):
            value = value.copy()  # torch refuses the negative strides of a flip such as [:, ::-1]
        try:
            tensor = value.detach() if isinstance(value, Tensor) else torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name}[{k}] must be an array of numbers, got {value!r}") from error
        check_shape(f"{name}[{k}]", tensor, shape, f"; {name} is a list with one entry for each object")
        if tensor.is_complex() or not tensor.isfinite().all():
            raise ValueError(f"{name}[{k}] must hold finite real numbers, got {tensor.tolist()}")
        tensors.append(tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype()))
    return tensors


def check_templates(templates: Any) -> list[Tensor]:
    """Return the templates as tensors, if each has the two distinct parts that fix a pose."""
    tensors = check_tensors("templates", templates, ("parts", 2))
    for k, template in enumerate(tensors):
        if (template == template[:1]).all():
            raise ValueError(f"templates[{k}] must have at least two distinct parts, got {template.tolist()}")
    return tensors


def normalise(template: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Centre a template ``(parts, 2)`` and scale it to a root-mean-square radius of 1."""
    # Double precision spares templates given far from the origin; not every device has it.
    exact = template.cpu().double()
    exact = exact - exact.mean(0)
    return (exact / exact.square().sum(1).mean().sqrt()).to(dtype or template.dtype).to(template.device)


class Layout:
    """Every part of every object, in one row.

    Args:
        parts: Normalised templates laid end to end, complex, shape ``(N,)``.
        sizes: Parts in each object.
        looks: Anything else that tells parts apart, shape ``(N, any)``.

    Attributes:
        owner: Each part's object, shape ``(N,)``.
        spans: Each object's slice of the parts.
        kinds: Groups of interchangeable objects. The search looks for each group once.
    """

    def __init__(self, parts: Tensor, sizes: Sequence[int], looks: Tensor | None = None) -> None:
        self.parts = parts
        self.sizes = torch.tensor(sizes, device=parts.device)
        self.owner = torch.repeat_interleave(self.sizes)
        self.spans = [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

        traits = torch.view_as_real(parts).round(decimals=5)
        if looks is not None:
            traits = torch.cat([traits, looks], dim=1)
        rows = [tuple(row) for row in traits.tolist()]
        kinds: dict[tuple, list[int]] = {}
        for k, span in enumerate(self.spans):
            kinds.setdefault(tuple(rows[span]), []).append(k)
        self.kinds = list(kinds.values())

    def with_parts(self, parts: Tensor) -> "Layout":
        """Return this layout with other ``parts``: ``(N,)``, or ``(B, N)`` where scenes differ."""
        layout = copy(self)
        layout.parts = parts
        layout.sizes, layout.owner = self.sizes.to(parts.device), self.owner.to(parts.device)
        return layout

    def per_object(self, values: Tensor, dim: int = -1) -> Tensor:
        """Sum over each object's parts, so that axis ``dim`` goes from N to K."""
        shape = list(values.shape)
        shape[dim] = len(self.spans)
        return values.new_zeros(shape).index_add_(dim, self.owner, values)

    def place(self, shift: Tensor, turn: Tensor) -> Tensor:
        """Return where the parts lie, ``(B, N)``, under translations and scaled rotations ``(B, K)``."""
        return shift[:, self.owner] + turn[:, self.owner] * self.parts
