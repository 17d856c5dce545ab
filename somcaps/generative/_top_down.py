"""Matrices with which parents predict their children."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_floats, check_int
from somcaps._options import Configured, Option
from somcaps._precision import autocasting
from somcaps.routed import Routed, capsules_of


def predict(weight: Tensor, parents: Tensor) -> Tensor:
    """Multiply parents ``(B, J, D)`` by matrices ``(J, D, I, Di)``, giving ``(B, I, J, Di)``."""
    return torch.einsum("bjd,jdie->bije", parents, weight)


class TopDown(Configured):
    """Parent j predicts child i as ``parents[j] @ weight[j, :, i]``.

    The weight has the layout of `ReducedVotes.weight`, so one can be tied to the other.
    """

    num_children: int
    child_dim: int
    num_parents: int
    dim: int

    _options: ClassVar = {
        name: Option(check_int, fixed=True) for name in ("num_children", "child_dim", "num_parents", "dim")
    }

    def __init__(
        self,
        num_children: int,
        child_dim: int,
        num_parents: int,
        dim: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._configure(num_children=num_children, child_dim=child_dim, num_parents=num_parents, dim=dim)
        shape = (num_parents, dim, num_children, child_dim)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Draw the matrices so that a prediction is about as long as its parent."""
        nn.init.normal_(self.weight, std=self.child_dim**-0.5)

    def predict(self, parents: Tensor | Routed) -> Tensor:
        """Return each parent's prediction of each child, ``(B, I, J, Di)``, for parents ``(B, J, D)``."""
        parents = self._read("parents", parents, ("batch", self.num_parents, self.dim))
        return predict(self.weight, parents)

    def _read(self, name: str, x: Tensor | Routed, shape: tuple[int | str, ...]) -> Tensor:
        capsules = check_floats(name, capsules_of(x), shape)
        if capsules.dtype != self.weight.dtype and not autocasting(capsules.device):
            raise TypeError(f"{name} must have the module's dtype, {self.weight.dtype}, got {capsules.dtype}")
        return capsules
