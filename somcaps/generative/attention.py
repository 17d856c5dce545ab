"""Routing read from the top down: children attend to what their parents predict."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from somcaps._checks import check_floats, check_int, check_mask, check_number
from somcaps._options import Option
from somcaps._precision import no_autocast, widen
from somcaps._saving import allow_saving
from somcaps.generative._top_down import TopDown
from somcaps.routed import Routed
from somcaps.votes.base import zero_absent


class Attended(NamedTuple):
    """Children after attention. Absent ones have zeros throughout.

    Attributes:
        children: The new children, ``(B, I, Di)``.
        couplings: The weights that made them, ``(B, I, J)``.
        energy: Each sample's energy at the start and after each step, ``(steps + 1, B)``.
    """

    children: Tensor
    couplings: Tensor
    energy: Tensor


allow_saving(Attended)


def top_down_attention(
    children: Tensor, predictions: Tensor, mask: Tensor | None = None, *, beta: float = 1.0, steps: int = 1
) -> Attended:
    """Replace each child by a blend of its parents' predictions of it (Kiefer et al. 2022).

    A step sets ``c[i, j] = softmax over j of beta * u[i] . m[i, j]`` and ``u[i] = sum over j of
    c[i, j] * m[i, j]``. It lowers ``sum over i of |u[i]|² / 2 - logsumexp over j of
    (beta * u[i] . m[i, j]) / beta``, or leaves it within rounding.

    Args:
        children: The children u, ``(B, I, Di)``.
        predictions: The predictions m, ``(B, I, J, Di)``.
        mask: True where a child is present, ``(B, I)``.
        beta: The inverse temperature. Squashed capsules need about 10 to single out one parent.
        steps: How often to attend.

    Examples:
        >>> predictions = torch.eye(2).view(1, 1, 2, 2)
        >>> top_down_attention(torch.tensor([[[0.6, 0.4]]]), predictions, beta=10.0, steps=3).children.round()
        tensor([[[1., 0.]]])
    """
    batch, count, dim = check_floats("children", children, ("batch", "children", "dim")).shape
    check_floats("predictions", predictions, (batch, count, "parents", dim))
    check_int("the number of parents in predictions", predictions.shape[2])
    beta, steps = check_number("beta", beta, 0, strict=True), check_int("steps", steps)
    if mask is not None:
        check_mask(mask, (batch, count))
    dtype = torch.promote_types(children.dtype, predictions.dtype)
    children, predictions = (widen(zero_absent(x, mask).to(dtype)) for x in (children, predictions))
    trace = []
    with no_autocast(children.device):
        for step in range(steps + 1):
            logits = beta * (predictions * children.unsqueeze(2)).sum(-1)
            energy = children.square().sum(-1) / 2 - logits.logsumexp(-1) / beta
            trace.append(zero_absent(energy, mask).sum(-1))
            if step < steps:
                couplings = zero_absent(logits.softmax(-1), mask)
                children = (couplings.unsqueeze(-1) * predictions).sum(2)
    return Attended(children.to(dtype), couplings.to(dtype), torch.stack(trace))


class TopDownAttention(TopDown):
    """`top_down_attention` on learned predictions, ``m[i, j] = parents[j] @ weight[j, :, i]``.

    Args:
        num_children: The number of children, I.
        child_dim: Their size, Di.
        num_parents: The number of parents, J.
        dim: Their size, D.
        beta: The inverse temperature.
        steps: How often to attend.

    Attributes:
        weight: Shape ``(J, D, I, Di)``, as in `ReducedVotes`, whose weight may be assigned to it.

    Shape:
        - children: ``(B, I, Di)``, or a `Routed`.
        - parents: ``(B, J, D)``, or a `Routed`.
        - mask: ``(B, I)``, True where a child is present.
        - output: `Attended`.

    Examples:
        >>> TopDownAttention(32, 8, 10, 16)(torch.randn(4, 32, 8), torch.randn(4, 10, 16)).couplings.shape
        torch.Size([4, 32, 10])
    """

    _options: ClassVar = {"beta": Option(check_number, 0, strict=True), "steps": Option(check_int)}

    def __init__(
        self,
        num_children: int,
        child_dim: int,
        num_parents: int,
        dim: int,
        *,
        beta: float = 1.0,
        steps: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_children, child_dim, num_parents, dim, device, dtype)
        self.beta = beta
        self.steps = steps
        self.reset_parameters()

    def forward(
        self, children: Tensor | Routed, parents: Tensor | Routed, mask: Tensor | None = None
    ) -> Attended:
        predictions = self.predict(parents)
        shape = (predictions.shape[0], self.num_children, self.child_dim)
        children = self._read("children", children, shape)
        return top_down_attention(children, predictions, mask, beta=self.beta, steps=self.steps)
