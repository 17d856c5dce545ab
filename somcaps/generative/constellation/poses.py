"""The Gaussian posterior over poses, given which point is which part."""

from typing import NamedTuple

import torch
from torch import Tensor

from somcaps.generative.constellation.templates import Layout, abs2


class Poses(NamedTuple):
    """A posterior over each object's ``(t, a)``; every field has shape ``(B, K)``.

    About the pivot, the paper's 4 x 4 precision matrix is diagonal: ``t + a * pivot`` and ``a`` are
    independent. That needs no solver, and loses nothing to cancellation in single precision.
    """

    shift: Tensor  # the mean of t
    turn: Tensor  # the mean of a
    pivot: Tensor
    shift_variance: Tensor  # of t + a * pivot, summed over both coordinates
    turn_variance: Tensor  # of a, likewise

    @classmethod
    def given(cls, resp: Tensor, points: Tensor, layout: Layout, precision: Tensor | float) -> "Poses":
        """Condition the standard normal prior on ``points`` ``(B, M)`` with ``resp`` ``(B, M, N)``."""
        weight = precision * resp.sum(1)
        target = precision * torch.complex(
            *((resp * x[..., None]).sum(1) for x in (points.real, points.imag))
        )
        return cls.from_sums(weight, target, layout)

    @classmethod
    def from_sums(cls, weight: Tensor, target: Tensor, layout: Layout) -> "Poses":
        """Condition it on each part's summed precision, and its points weighted by that; both ``(B, N)``."""
        mass = 1 + layout.per_object(weight)
        pivot = layout.per_object(weight * layout.parts) / mass
        arms = layout.parts - pivot[:, layout.owner]
        inertia = 1 + abs2(pivot) + layout.per_object(weight * abs2(arms))
        turn = layout.per_object(arms.conj() * target) / inertia
        return cls(layout.per_object(target) / mass - pivot * turn, turn, pivot, 2 / mass, 2 / inertia)

    def errors(self, points: Tensor, layout: Layout) -> Tensor:
        """Return the expected squared distance from each point to each part, ``(B, M, N)``."""
        places = layout.place(self.shift, self.turn)
        return abs2(points[..., None] - places[:, None]) + self.spread(layout)[:, None]

    def spread(self, layout: Layout) -> Tensor:
        """Return the variance of each part's place, ``(B, N)``."""
        arms = layout.parts - self.pivot[:, layout.owner]
        return self.shift_variance[:, layout.owner] + self.turn_variance[:, layout.owner] * abs2(arms)

    def divergence(self) -> Tensor:
        """Return the Kullback-Leibler divergence from the prior, summed over objects, ``(B,)``."""
        trace = self.shift_variance + self.turn_variance * (1 + abs2(self.pivot))
        volume = (self.shift_variance / 2).log() + (self.turn_variance / 2).log()
        return ((trace + abs2(self.shift) + abs2(self.turn)) / 2 - 2 - volume).sum(1)
