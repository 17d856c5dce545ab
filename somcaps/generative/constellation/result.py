"""What inference returns."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False, kw_only=True)
class ConstellationResult:
    """An explanation of B scenes of M points by K objects with N parts in all.

    A scene given without a batch axis gets none here.

    Poses refer to the model's ``templates``. RANSAC numbers identical templates in the order of their first
    points. Of exact duplicates it uses the first, and a later one only for another object.

    Attributes:
        objects: ``(B, M)``, each point's object; -1 where it is masked or unexplained.
        unexplained: ``(B, M)``, True where a point is present but belongs to no object.
        responsibilities: ``(B, M, N)``, the probability that a point is a part, with the parts in the order
            of the templates. A row sums to 1, or to 0 where ``objects`` is -1. After RANSAC it is built from
            ``matches`` when it is first read.
        poses: ``(B, K, 4)``, ``(x, y, r cos(angle), -r sin(angle))`` in the units of the points: an object's
            centre, root-mean-square radius and rotation from the x axis towards the y axis. Zero if absent.
        parts: ``(B, N, 2)``, where the poses put every part, seen or not. Zero if the object is absent.
        presence: ``(B, K)``, the share of an object's parts that were seen; 0 if it is absent.
        elbo: ``(B,)``, the evidence lower bound of the points that the method took in, in the model's units.
        latents: ``(B, K, Q)``, the posterior mean of the appearance latents; None without features.
        matches: ``(B, M)``, each point's part, counted through all N; -1 where ``objects`` is.
        errors: ``(B, K)``, the root-mean-square distance from an object's points to its parts, in the units
            of the points. Zero if absent.
        surprise: ``(B, K)``. Clutter of the same local density gives an object with a surprise of ``s`` or
            more in at most one scene of ``10 ** s``. Minus infinity if absent.
        mirrored: ``(B, K)``, True where the template's y axis was reversed before it was posed.
        template_ids: ``(K,)``, each object's place in the list of templates that the model was given.
        sizes: Each object's number of parts, by which ``parts`` splits.
    """

    objects: Tensor
    unexplained: Tensor
    _responsibilities: Tensor | None = field(repr=False)
    poses: Tensor
    parts: Tensor
    presence: Tensor
    elbo: Tensor
    latents: Tensor | None
    matches: Tensor
    errors: Tensor
    surprise: Tensor
    mirrored: Tensor
    template_ids: Tensor
    sizes: tuple[int, ...]

    def __new__(cls, *stored: Any, **_: Any) -> "ConstellationResult":
        # A file of 0.1 to 0.3 passes the first eight fields here. What its release lacked stays None.
        result = super().__new__(cls)
        vars(result).update(zip_longest(cls.__dataclass_fields__, stored))
        return result

    @property
    def responsibilities(self) -> Tensor:
        if self._responsibilities is None:
            part = self.matches[..., None]
            blank = self.poses.new_zeros(*self.matches.shape, self.parts.shape[-2])
            self._responsibilities = blank.scatter_(-1, part.clamp_min(0), (part >= 0).to(blank))
        return self._responsibilities

    @property
    def centres(self) -> Tensor:
        """``(B, K, 2)``, the mean of each object's parts, seen or not."""
        return self.poses[..., :2]

    @property
    def scales(self) -> Tensor:
        """``(B, K)``, each object's root-mean-square radius, in the units of the points."""
        return torch.hypot(self.poses[..., 2], self.poses[..., 3])

    @property
    def angles(self) -> Tensor:
        """``(B, K)``, each template's turn from the x axis towards the y axis, in radians from -pi to pi."""
        return torch.atan2(0 - self.poses[..., 3], self.poses[..., 2])


torch.serialization.add_safe_globals([ConstellationResult])
