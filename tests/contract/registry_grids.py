"""The registry's lines for grids, stacks and the score scale."""

from torch import Tensor, nn

import somcaps
from somcaps._checks import check_shape
from tests.contract.cases import module


class RunningScale(nn.Sequential):
    """A `ScoreScale` held in eval mode. In training, as in any batch norm, the samples affect each other."""

    def __init__(self, **factory):
        super().__init__(somcaps.ScoreScale(**factory).eval())

    def train(self, mode=True):
        self.training = mode
        return self

    def forward(self, scores):
        if isinstance(scores, Tensor):  # the scale itself takes any shape
            check_shape("scores", scores, ("batch", "classes"))
        return self[0](scores)

    def reset_parameters(self):
        self[0].reset_parameters()


# fmt: off
GRID_CASES = [
    *module("tests.contract.registry_grids.RunningScale", example=(4,)),
]
# fmt: on
