"""The losses as modules."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from somcaps._checks import check_choice, check_floats, check_number
from somcaps._options import Configured, Option
from somcaps.functional.losses import (
    REDUCTIONS,
    Reduction,
    check_ignore_index,
    check_margins,
    margin_loss,
    reconstruction_loss,
)
from somcaps.routed import Routed


def _class_weights(weight: Any) -> Tensor:
    """Return a checked copy of class weights, as a tensor."""
    try:
        found = torch.as_tensor(weight).detach().clone()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"weight must be a tensor or a list of numbers, got {weight!r}") from None
    found = check_floats("weight", found if found.is_floating_point() else found.float(), ("classes",))
    if not (found.is_meta or (found.isfinite() & (found >= 0)).all()):
        raise ValueError(f"weight must hold finite numbers of at least 0, got {found.tolist()}")
    return found


class MarginLoss(Configured):
    """`somcaps.functional.margin_loss`, which describes the options, as a module.

    ``weight`` may also be a list. It is a buffer, and moves with the module.

    Examples:
        >>> MarginLoss()(torch.tensor([[0.7, 0.3]]), torch.tensor([0]))
        tensor(0.0600)
    """

    weight: Tensor | None
    ignore_index: int | None = None

    _options: ClassVar = {
        "ignore_index": Option(check_ignore_index),
        "positive": Option(check_number),
        "negative": Option(check_number),
        "absent_weight": Option(check_number, 0),
        "reduction": Option(check_choice, REDUCTIONS),
    }

    def __init__(
        self,
        *,
        positive: float = 0.9,
        negative: float = 0.1,
        absent_weight: float = 0.5,
        weight: Tensor | Sequence[float] | None = None,
        ignore_index: int | None = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__()
        self.positive, self.negative, self.absent_weight = check_margins(positive, negative, absent_weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.register_buffer("weight", None if weight is None else _class_weights(weight))

    def forward(self, scores: Tensor | Routed, target: Tensor) -> Tensor:
        options = {name: getattr(self, name) for name in MarginLoss._options}
        return margin_loss(scores, target, weight=self.weight, **options)


class ReconstructionLoss(Configured):
    """`somcaps.functional.reconstruction_loss`, which describes the option, as a module.

    Examples:
        >>> ReconstructionLoss()(torch.zeros(2, 1, 3, 3), torch.ones(2, 1, 3, 3))
        tensor(9.)
    """

    _options: ClassVar = {"reduction": Option(check_choice, REDUCTIONS)}

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def forward(self, reconstructions: Tensor, images: Tensor) -> Tensor:
        return reconstruction_loss(reconstructions, images, reduction=self.reduction)
