"""The losses as modules."""

from typing import ClassVar

from torch import Tensor

from somcaps._checks import check_choice, check_number
from somcaps._options import Configured, Option
from somcaps.functional.losses import REDUCTIONS, Reduction, check_margins, margin_loss, reconstruction_loss
from somcaps.routed import Routed


class MarginLoss(Configured):
    """`somcaps.functional.margin_loss`, which describes the options, as a module.

    Examples:
        >>> import torch
        >>> MarginLoss()(torch.tensor([[0.7, 0.3]]), torch.tensor([0]))
        tensor(0.0600)
    """

    _options: ClassVar = {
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
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__()
        self.positive, self.negative, self.absent_weight = check_margins(positive, negative, absent_weight)
        self.reduction = reduction

    def forward(self, scores: Tensor | Routed, target: Tensor) -> Tensor:
        return margin_loss(
            scores,
            target,
            positive=self.positive,
            negative=self.negative,
            absent_weight=self.absent_weight,
            reduction=self.reduction,
        )

    def extra_repr(self) -> str:
        return (
            f"positive={self.positive}, negative={self.negative}, absent_weight={self.absent_weight}, "
            f"reduction={self.reduction!r}"
        )


class ReconstructionLoss(Configured):
    """`somcaps.functional.reconstruction_loss`, which describes the option, as a module.

    Examples:
        >>> import torch
        >>> ReconstructionLoss()(torch.zeros(2, 1, 3, 3), torch.ones(2, 1, 3, 3))
        tensor(9.)
    """

    _options: ClassVar = {"reduction": Option(check_choice, REDUCTIONS)}

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def forward(self, reconstructions: Tensor, images: Tensor) -> Tensor:
        return reconstruction_loss(reconstructions, images, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"
