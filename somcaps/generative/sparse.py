"""Sparse iterative inference over a trained stack of capsule layers."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from somcaps._checks import check_int, check_number, check_shape
from somcaps._modes import evaluating
from somcaps._saving import allow_saving
from somcaps.generative._descent import Slope, descend
from somcaps.generative._stack import Stack, modules_of, top_capsules, top_lengths
from somcaps.layers.primary import PrimaryCaps
from somcaps.routed import Routed
from somcaps.routing.base import Router


class SparseResult(NamedTuple):
    """What `sparse_inference` settled on. Nothing in it carries a gradient.

    Attributes:
        activities: The capsules ``(B, N, D)`` of each layer, from the lowest to the top.
        lengths: The lengths of the top capsules, ``(B, J)``; exactly zero for an idle one.
        energy: Each sample's energy at the forward pass and after each step, ``(steps + 1, B)``.
        converged: Which samples converged within ``max_steps``, ``(B,)``.
    """

    activities: tuple[Tensor, ...]
    lengths: Tensor
    energy: Tensor
    converged: Tensor


allow_saving(SparseResult)


def sparse_inference(
    layers: nn.Module | Sequence[nn.Module],
    x: Tensor | Routed,
    target: Tensor | None = None,
    *,
    penalty: float = 1.0,
    max_steps: int = 500,
    tol: float = 1e-6,
    mask: Tensor | None = None,
) -> SparseResult:
    """Let a trained network's activities settle under a sparsity prior (after Kiefer et al. 2022).

    With the input clamped, the activities z start at their forward values and descend::

        E = sum over l of |z[l] - f[l](z[l-1])|²  +  sum over j of (|z[j]| - y[j])² + penalty * |z[j]|

    where l runs over the layers and j over the top capsules; without a target the term in y is dropped.
    A step moves the hidden layers' errors ``z[l] - f[l](z[l-1])`` down the gradient, then shrinks each
    top capsule to its best length. A step that would raise a sample's E is dropped and tried again at
    half the size, so E never rises. For a predicted length p, the best one is
    ``max(0, (p + y - penalty / 2) / 2)``, or ``max(0, p - penalty / 2)`` without a target.

    The layers run in eval mode. Their weights, gradients, buffers and modes are left as they were.
    They must treat each sample by itself, since samples leave the batch as they converge.

    A top layer with ``capsules="map"`` has the same capsules for every sample, so its prediction is taken
    to be the direction of each parent with the length ``max(score, 0)``.

    Args:
        layers: A `torch.nn.Sequential`, a sequence of modules, or one module. A layer ends at each module
            that returns a `Routed` or capsules ``(B, N, D)``. Nest modules to make one layer of them.
        x: The input of the first module.
        target: Class indices ``(B,)``, or the lengths y ``(B, J)``.
        penalty: The weight of the prior, lambda. The default is the paper's, meant for use with a target.
            Without one it may leave every top capsule idle; start from 0.25 or less.
        max_steps: The most steps to take, dropped ones included.
        tol: A sample stops once a full step promises less than this fraction of its energy, or
            the step has shrunk until it promises less than rounding error.
        mask: Passed to the first module, if given.

    Examples:
        >>> predicted = torch.tensor([1.0, 1.0, 0.9, 0.6, 0.3, 0.05]).view(1, 6, 1)
        >>> sparse_inference(nn.Identity(), predicted, torch.tensor([0])).lengths
        tensor([[0.7500, 0.2500, 0.2000, 0.0500, 0.0000, 0.0000]])
    """
    modules = modules_of(layers)
    penalty = check_number("penalty", penalty, 0)
    max_steps, tol = check_int("max_steps", max_steps), check_number("tol", tol, 0)
    with evaluating(*modules), torch.inference_mode(False), torch.no_grad():
        stack = Stack(modules, x, mask)
        inner = sum(isinstance(part, PrimaryCaps | Router) for each in modules for part in each.modules())
        if len(stack.outputs) == 1 and inner > 1:
            warnings.warn(
                "layers is read as one layer, so the capsules inside it cannot move. To free them, pass its "
                "parts as a flat list, such as [model.backbone, model.primary, model.head].",
                stacklevel=2,
            )
        forward = top_lengths(stack.outputs[-1])
        wanted = None if target is None else _wanted_lengths(target, forward)

        def evaluate(errors: Tensor, rows: Tensor) -> Slope:
            aim = None if wanted is None else wanted[rows]
            with torch.enable_grad():
                errors = errors.detach().requires_grad_()
                predicted = top_lengths(stack.run(errors, rows)[1])
                # These lengths minimise E, so E does not change with them to first order.
                lengths = _shrink(predicted.detach(), aim, penalty)
                energy = errors.square().sum(-1) + _top_energy(lengths, predicted, aim, penalty)
                (gradient,) = torch.autograd.grad(energy.sum(), errors)
            return Slope(energy.detach(), gradient, gradient / 2)

        # The first step only shrinks the top capsules.
        errors, trace, converged = descend(evaluate, stack.start, max_steps - 1, tol)
        # Where that changes next to nothing, rounding must not show as a rise.
        first = torch.maximum(_top_energy(forward, forward, wanted, penalty), trace[0])
        hidden, top = stack.run(errors)
        lengths = _shrink(top_lengths(top), wanted, penalty)
        activities = (*hidden, top_capsules(top, lengths))
        return SparseResult(activities, lengths, torch.cat([first[None], trace]), converged)


def _top_energy(lengths: Tensor, predicted: Tensor, wanted: Tensor | None, penalty: float) -> Tensor:
    """Return the top layer's part of E. Its best capsules point along their predictions."""
    energy = (lengths - predicted).square() + penalty * lengths
    return (energy if wanted is None else energy + (lengths - wanted).square()).sum(-1)


def _shrink(predicted: Tensor, wanted: Tensor | None, penalty: float) -> Tensor:
    """Return the lengths that minimise `_top_energy`: the proximal step."""
    return (predicted - penalty / 2 if wanted is None else (predicted + wanted - penalty / 2) / 2).relu()


def _wanted_lengths(target: Any, like: Tensor) -> Tensor:
    """Return ``target`` as lengths with the shape, type and device of ``like``."""
    batch, count = like.shape
    if isinstance(target, Tensor) and target.dim() == 1:
        if target.is_floating_point() or target.dtype == torch.bool:
            raise TypeError(f"a target with one axis must hold integer class indices, got {target.dtype}")
        labels = check_shape("target", target, (batch,)).to(like.device, torch.int64)
        wrong = labels[(labels < 0) | (labels >= count)]
        if len(wrong):
            raise ValueError(f"target must hold class indices from 0 to {count - 1}, got {int(wrong[0])}")
        return nn.functional.one_hot(labels, count).to(like.dtype)
    wanted = check_shape("target", target, (batch, count), "; or give class indices").to(like, copy=True)
    wrong = wanted[~(wanted.isfinite() & (wanted >= 0))]
    if len(wrong):
        raise ValueError(f"target must hold finite lengths of at least 0, got {float(wrong[0])}")
    return wanted
