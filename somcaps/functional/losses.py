"""The losses of a capsule network, and the masking that feeds its decoder."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from somcaps._checks import check_choice, check_floats, check_int, check_number, check_shape
from somcaps._precision import widen
from somcaps.functional.norms import length
from somcaps.routed import Routed, capsules_of

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)


def _holds_labels(target: Tensor, shape: Sequence[int]) -> bool:
    """Return whether ``target`` is labels for scores of this shape, or else multi-hot."""
    hint = "; the scores of a grid have the classes last" if len(shape) > 2 else ""
    if isinstance(target, Tensor) and target.dim() == len(shape):
        check_shape("target", target, shape, f"; labels have that shape without the classes{hint}")
        return False
    check_shape("target", target, shape[:-1], f"; a multi-hot target has the shape of the scores{hint}")
    if target.dtype != torch.int64:
        raise TypeError(f"target must hold int64 labels, got {target.dtype}; pass target.long()")
    return True


def _multi_hot(target: Tensor, shape: Sequence[int]) -> Tensor:
    """Return labels ``(B, *grid)`` or a multi-hot ``(B, *grid, J)`` as the latter."""
    if not _holds_labels(target, shape):
        return target
    blank = target.new_zeros(shape, dtype=torch.bool)
    try:
        # The kernel checks the range itself. Checking first would make every step wait for the device.
        return blank.scatter(-1, target.unsqueeze(-1), True)
    except RuntimeError as error:
        if "out of bounds" not in str(error):
            raise
        raise ValueError(
            f"target must hold labels from 0 to {shape[-1] - 1}, "
            f"got {int(target.min())} to {int(target.max())}; ignore_index= leaves a label out"
        ) from None


def _reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    if check_choice("reduction", reduction, REDUCTIONS) == "none":
        return losses
    # Dividing first makes the mean of an empty batch 0, not NaN.
    return (losses if reduction == "sum" else losses / losses.numel()).sum()


def check_margins(positive: float, negative: float, absent_weight: float) -> tuple[float, float, float]:
    """Return the options of :func:`margin_loss` if they make sense together."""
    positive, negative = check_number("positive", positive), check_number("negative", negative)
    if positive < negative:
        raise ValueError(f"positive must be at least negative={negative}, got {positive}")
    return positive, negative, check_number("absent_weight", absent_weight, 0)


def check_ignore_index(name: str, value: Any) -> int | None:
    """Return ``value`` if it is None or an integer that a label can be."""
    return None if value is None else check_int(name, value, -(2**63))


def margin_loss(
    scores: Tensor | Routed,
    target: Tensor,
    *,
    positive: float = 0.9,
    negative: float = 0.1,
    absent_weight: float = 0.5,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Return the margin loss (Sabour et al. 2017), in float32 or wider.

    The loss of a sample, or of a pixel, is the sum over classes of
    ``t * relu(positive - score)² + absent_weight * (1 - t) * relu(score - negative)²``.

    Args:
        scores: Shape ``(B, J)`` or, with the classes last, ``(B, *grid, J)``; or a `Routed`.
        target: Labels, int64 ``(B,)`` or ``(B, *grid)``; or t itself, in the shape of the scores: multi-hot,
            or soft between 0 and 1.
        positive: The score that a present class should reach.
        negative: The score that an absent class should stay below.
        absent_weight: The weight of the absent classes.
        weight: Class weights ``(J,)``. As in cross-entropy, each loss is multiplied by the weight of its
            label. Given t, that is the mean weight of the classes present, or of all if none is.
        ignore_index: A label whose samples or pixels have no loss and no gradient.
        reduction: The "sum" over samples and pixels, their "mean", or "none". The mean divides by the
            total weight of those not ignored, and is 0 if there are none.

    Examples:
        >>> margin_loss(torch.tensor([[0.7, 0.3]]), torch.tensor([0]))
        tensor(0.0600)
    """
    positive, negative, absent_weight = check_margins(positive, negative, absent_weight)
    scores = scores.scores if isinstance(scores, Routed) else scores
    grid = ["size"] * (scores.dim() - 2) if isinstance(scores, Tensor) else []
    scores, counts = widen(check_floats("scores", scores, ("batch", *grid, "classes"))), None
    ignore_index = check_ignore_index("ignore_index", ignore_index)
    if ignore_index is not None:
        if not _holds_labels(target, scores.shape):
            raise ValueError(f"ignore_index={ignore_index} needs labels as target, got a multi-hot one")
        kept = target != ignore_index
        scores, target = torch.where(kept.unsqueeze(-1), scores, 0.0), torch.where(kept, target, 0)
        counts = kept.to(scores.dtype)
    present = _multi_hot(target, scores.shape).to(scores.dtype)
    if weight is not None:
        weight = check_floats("weight", weight, scores.shape[-1:], "; give one for each class").to(
            scores.dtype
        )
        mix = torch.where(present.sum(-1, keepdim=True) > 0, present, 1.0)
        weights = (mix * weight).sum(-1) / mix.sum(-1)
        counts = weights if counts is None else counts * weights
    # Not `positive - scores`, for which a compiled graph would fix the margin's value.
    missed, false = (scores - positive).neg().relu().square(), (scores - negative).relu().square()
    losses = (present * missed + absent_weight * (1 - present) * false).sum(-1)
    if counts is None:
        return _reduce(losses, reduction)
    if reduction == "mean":
        total = counts.sum()
        return (losses * counts).sum() / torch.where(total > 0, total, 1.0)
    return _reduce(losses * counts, reduction)


def reconstruction_loss(reconstructions: Tensor, images: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """Return the squared error, added up over each sample's pixels, in float32 or wider.

    Sabour et al. (2017) add 0.0005 times this to the margin loss.

    Args:
        reconstructions: Shape ``(B, ...)``.
        images: The same shape; between 0 and 1 for our decoders.
        reduction: The "mean" (0 for an empty batch) or "sum" over samples, or "none".

    Examples:
        >>> reconstruction_loss(torch.zeros(2, 1, 3, 3), torch.ones(2, 1, 3, 3))
        tensor(9.)
    """
    axes = max(reconstructions.dim() - 1, 1) if isinstance(reconstructions, Tensor) else 1
    check_floats("reconstructions", reconstructions, ("batch", *["size"] * axes))
    check_floats("images", images, reconstructions.shape, "; they must match the reconstructions")
    return _reduce((widen(reconstructions) - widen(images)).square().flatten(1).sum(1), reduction)


def mask_capsules(routed: Routed | Tensor, target: Tensor | None = None) -> Tensor:
    """Return the capsules ``(B, J, D)`` with all but the chosen ones set to zero, for a decoder.

    Args:
        routed: A router's output; or capsules ``(B, J, D)``, whose lengths are their scores.
        target: Labels, int64 ``(B,)``, or multi-hot ``(B, J)``. Without it the best-scoring capsule is
            kept, the first among equals.

    Raises:
        ValueError: For a `SOMRouting` with ``capsules="map"``, whose capsules are the same for every sample.

    Examples:
        >>> mask_capsules(Routed(torch.tensor([[0.2, 0.8]]), torch.ones(1, 2, 3)))
        tensor([[[0., 0., 0.],
                 [1., 1., 1.]]])
    """
    capsules = check_floats("capsules", capsules_of(routed), ("batch", "parents", "dim"))
    batch, num_parents, _ = capsules.shape
    if target is None:
        scores = routed.scores if isinstance(routed, Routed) else length(capsules.detach())
        target = check_shape("scores", scores, (batch, num_parents)).argmax(1)
    return torch.where(_multi_hot(target, (batch, num_parents)).bool().unsqueeze(-1), capsules, 0.0)
