"""The spread loss of matrix capsules."""

from typing import ClassVar

import torch  # noqa: F401 (the example uses it)
from torch import Tensor

from somcaps._checks import check_choice, check_floats, check_number, check_shape
from somcaps._options import Configured, Option
from somcaps._precision import widen
from somcaps.functional.losses import REDUCTIONS, Reduction, _multi_hot, _reduce
from somcaps.routed import Routed


class SpreadLoss(Configured):
    """The spread loss (Hinton, Sabour and Frosst 2018), in float32 or wider.

    A sample's loss is the sum over the wrong classes j of ``relu(margin - (score[target] - score[j]))²``.

    Args:
        margin: How far the target's score should lie above each other. The paper raises it from 0.2 to 0.9
            in the course of training; set the attribute between steps to do so.
        reduction: The "mean" (0 for an empty batch) or "sum" over samples, or "none".

    Shape:
        - scores: ``(B, J)``, or a `Routed`.
        - target: int64 labels ``(B,)``.

    Examples:
        >>> SpreadLoss(margin=0.9)(torch.tensor([[0.7, 0.3]]), torch.tensor([0]))
        tensor(0.2500)
    """

    _options: ClassVar = {"margin": Option(check_number, 0), "reduction": Option(check_choice, REDUCTIONS)}

    def __init__(self, margin: float = 0.2, *, reduction: Reduction = "mean") -> None:
        super().__init__()
        self.margin = margin
        self.reduction = reduction

    def forward(self, scores: Tensor | Routed, target: Tensor) -> Tensor:
        scores = scores.scores if isinstance(scores, Routed) else scores
        scores = widen(check_floats("scores", scores, ("batch", "classes")))
        right = _multi_hot(check_shape("target", target, scores.shape[:1]), scores.shape).to(scores.dtype)
        shortfall = scores - (scores * right).sum(1, keepdim=True) + self.margin
        return _reduce((shortfall.relu().square() * (1 - right)).sum(1), self.reduction)
