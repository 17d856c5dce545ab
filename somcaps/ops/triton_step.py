"""`reference.soft_step` and its gradients on a GPU: the launchers of `triton_kernels`.

This module imports without Triton. Work is split by the shapes alone, never by timing or by the device, and
partial sums are added by `Tensor.sum`, so results repeat bit for bit.
"""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from somcaps._checks import check_choice, check_shape
from somcaps.ops.norms import NORMS

_INSTALLED = find_spec("triton") is not None
# Triton reads this as it is imported, so setting it later does nothing.
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# `tl.dot` wants every side to be at least this long.
_SIDE = 16
# A sample's votes in one tile: more would not fit in registers. A vote's dims are never split.
_WIDTH = 256
# Several programs for each multiprocessor of the largest GPUs.
_PROGRAMS = 512
# The most entries in the partial sums of one result, unless the result alone has more.
_SCRATCH = 2**22

_OPTIONS = {
    # With more stages, a load might be moved ahead of the store whose value it adds to.
    "num_stages": 1,
    # With fused multiply-adds outside `tl.dot`, the threads that share a logit might round it differently.
    "enable_fp_fusion": False,
    # Left to itself, ptxas spills to stay within 128 registers. ROCm has no such option.
    **({} if torch.version.hip else {"maxnreg": 255}),
}


def obstacle(children: Tensor, weight: Tensor) -> str | None:
    """Return why the kernels cannot serve these tensors, or None if they can."""
    if not _INSTALLED:
        return "triton is not installed; pip install triton"
    if children.device.type == "cpu":
        if not _INTERPRETED:
            return "the tensors are on the cpu, and Python was not started with TRITON_INTERPRET=1"
    elif children.device.type != "cuda":
        return f"the tensors are on {children.device.type}, not on a cuda device"
    if weight.shape[1] > _WIDTH:
        return f"it takes parents of up to {_WIDTH} dims, and got {weight.shape[1]}"
    return None


def forward(
    children: Tensor,
    weight: Tensor,
    parents: Tensor | None,
    bias: Tensor | None,
    weights: Tensor | None,
    norm: str | None,
    raw_sum: bool,
    detach: bool,
) -> tuple[Tensor, Tensor]:
    """Return ``won`` and ``mass`` of `reference.soft_step`."""
    step = _Step(children, weight, parents, bias, weights, norm, raw_sum, detach)
    if step.empty:
        return children.new_zeros(step.won_shape), children.new_zeros(step.won_shape[:2])
    parts, span = _split(step.count, step.tiles * step.blocks, step.won_shape.numel())
    won = children.new_empty(parts, *step.won_shape)
    mass = children.new_empty(parts, *step.won_shape[:2])
    step.summarise()
    step.launch("forward_kernel", parts * step.tiles * step.blocks, span=span, won=won, mass=mass)
    return _total(won), _total(mass)


def backward(
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    children: Tensor,
    weight: Tensor,
    parents: Tensor | None,
    bias: Tensor | None,
    weights: Tensor | None,
    norm: str | None,
    raw_sum: bool,
    detach: bool,
) -> list[Tensor | None]:
    """Return the gradient of each tensor argument that ``needs`` marks, and None for the others.

    ``grads`` holds the gradients of ``won`` and of ``mass``; the second may be None.
    """
    step = _Step(children, weight, parents, bias, weights, norm, raw_sum, detach, grads)
    inputs = (children, weight, parents, bias, weights)
    wanted = [x if need else None for x, need in zip(inputs, needs, strict=True)]
    if step.empty:
        return [None if x is None else x.new_zeros(x.shape) for x in wanted]
    results: list[Tensor | None] = [None] * len(inputs)
    if parents is None or detach:
        # No gradient passes through the softmax, which is all that the parents and the bias touch.
        results[2:4] = [None if x is None else x.new_zeros(x.shape) for x in wanted[2:4]]
        wanted[2:4] = None, None
    live = [x is not None for x in wanted]
    if any(live):
        step.summarise()

    if live[0] or any(live[2:]):
        parts, span = _split(step.count, step.tiles, step.won_shape.numel() if any(live[2:4]) else 1)
        results[0] = children.new_empty(children.shape) if live[0] else None
        results[4] = children.new_empty(children.shape[:2]) if live[4] else None
        grad_parents = children.new_empty(parts, *step.won_shape) if live[2] else None
        grad_bias = children.new_empty(parts, *step.won_shape[:2]) if live[3] else None
        step.launch(
            "backward_kernel",
            parts * step.tiles,
            span=span,
            grad_children=results[0],
            grad_parents=grad_parents,
            grad_bias=grad_bias,
            grad_weights=results[4],
        )
        if grad_parents is not None:
            results[2] = _total(grad_parents.flatten(0, 1) if step.shared else grad_parents)
        if grad_bias is not None:
            results[3] = _total(grad_bias)

    if live[1]:
        programs = step.count * step.blocks * _ceil_div(children.shape[2], _SIDE)
        parts, span = _split(step.tiles, programs, weight.numel())
        grad_weight = weight.new_empty(parts, *weight.shape)
        step.launch("backward_weight_kernel", parts * programs, span=span, grad_weight=grad_weight)
        results[1] = _total(grad_weight)
    return results


class _Step:
    """The tiling of one call, and the arguments that its kernels have in common."""

    def __init__(
        self,
        children: Tensor,
        weight: Tensor,
        parents: Tensor | None,
        bias: Tensor | None,
        weights: Tensor | None,
        norm: str | None,
        raw_sum: bool,
        detach: bool,
        grads: Sequence[Tensor | None] = (None, None),
    ) -> None:
        tensors = _checked(children, weight, parents, bias, weights, *grads)
        samples, self.count, in_dims = children.shape
        outputs, dims = weight.shape[:2]
        padded = _power_of_two(dims)
        width = min(max(_power_of_two(outputs) * padded, _SIDE), _WIDTH)
        self.device = children.device
        self.won_shape = torch.Size((samples, outputs, dims))
        # The dispatcher keeps empty calls away, but a traced graph no longer asks it.
        self.empty = 0 in (samples, self.count, outputs)
        self.shared = parents is not None and parents.dim() == 2
        self.tiles = _ceil_div(samples, _SIDE)
        self.blocks = _ceil_div(outputs, width // padded)
        # Each thread holds at most 16 entries of a tile.
        self.warps = max(width // 32, 2)
        self.arguments: dict[str, Any] = {
            **tensors,
            "summaries": None,
            "samples": samples,
            "count": self.count,
            "J": outputs,
            "D": dims,
            "DI": in_dims,
            "PARENT_STRIDE": 0 if self.shared else outputs * dims,
            "BT": _SIDE,
            "JT": width // padded,
            "DT": padded,
            "KT": _SIDE,
            "NORM": check_choice("norm", norm, (None, *NORMS)),
            "RAW_SUM": raw_sum,
            "DETACH": detach,
        }

    def summarise(self) -> None:
        """Take a first pass over the parents, if their softmax spans more than one block."""
        if self.blocks == 1 or self.arguments["parents"] is None:
            return
        # Only a gradient that passes through the softmax needs the last two fields.
        grads = {"grad_won": None, "grad_mass": None} if self.arguments["DETACH"] else {}
        fields = 3 if (self.arguments | grads)["grad_won"] is None else 5
        self.arguments["summaries"] = self.arguments["children"].new_empty(
            fields, self.count, self.won_shape[0]
        )
        parts, span = _split(self.count, self.tiles, 1)
        self.launch("summary_kernel", parts * self.tiles, span=span, **grads)

    def launch(self, name: str, programs: int, **own: Any) -> None:
        """Run a kernel with its ``own`` arguments and those of the common ones that it names."""
        from somcaps.ops import triton_kernels

        kernel = getattr(triton_kernels, name)
        known = self.arguments | own
        arguments = {key: known[key] for key in kernel.arg_names}
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            kernel[(programs,)](**arguments, num_warps=self.warps, **_OPTIONS)


def _checked(
    children: Tensor,
    weight: Tensor,
    parents: Tensor | None,
    bias: Tensor | None,
    weights: Tensor | None,
    grad_won: Tensor | None,
    grad_mass: Tensor | None,
) -> dict[str, Tensor | None]:
    """Return the tensors by name, contiguous, if they fit one another. A kernel sees only their addresses."""
    samples, count, in_dims = check_shape("children", children, ("batch", "children", "child_dim")).shape
    won = (samples, *check_shape("weight", weight, ("parents", "dim", count, in_dims)).shape[:2])
    if (why := obstacle(children, weight)) is not None:
        raise RuntimeError(f"the back end 'triton' cannot serve soft_step: {why}")
    expected = {
        "children": (children, children.shape),
        "weight": (weight, weight.shape),
        "parents": (parents, won[1:] if parents is not None and parents.dim() == 2 else won),
        "bias": (bias, won[:2]),
        "weights": (weights, (samples, count)),
        "grad_won": (grad_won, won),
        "grad_mass": (grad_mass, won[:2]),
    }
    tensors: dict[str, Tensor | None] = dict.fromkeys(expected)
    for name, (x, shape) in expected.items():
        if x is not None:
            if x.dtype != torch.float32 or x.device != children.device:
                raise TypeError(f"{name} must be float32 on {children.device}, got {x.dtype} on {x.device}")
            tensors[name] = check_shape(name, x, shape).resolve_neg().contiguous()
    return tensors


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _split(length: int, programs: int, entries: int) -> tuple[int, int]:
    """Cut ``length`` into ranges that each cost ``programs`` and ``entries`` of scratch memory.

    Returns:
        The number of ranges, and the length of all but the last.
    """
    most = max(min(_ceil_div(_PROGRAMS, programs), _SCRATCH // entries), 1)
    span = _ceil_div(length, most)
    return _ceil_div(length, span), span


def _total(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)
