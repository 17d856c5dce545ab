"""What inference returns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Fields(NamedTuple):
    objects: Tensor
    unexplained: Tensor
    responsibilities: Tensor
    poses: Tensor
    parts: Tensor
    presence: Tensor
    elbo: Tensor
    latents: Tensor | None


class ConstellationResult(_Fields):
    """An explanation of B scenes of M points by K objects with N parts in all.

    A scene given without a batch axis gets none here. As a tuple, the result is its first eight attributes.
    The others are read by name, and are None in a result that was rebuilt from those eight.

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

    matches: Tensor = None  # type: ignore[assignment]
    errors: Tensor = None  # type: ignore[assignment]
    surprise: Tensor = None  # type: ignore[assignment]
    mirrored: Tensor = None  # type: ignore[assignment]
    template_ids: Tensor = None  # type: ignore[assignment]
    sizes: tuple[int, ...] = None  # type: ignore[assignment]
    _built: Tensor | None = None

    @property
    def responsibilities(self) -> Tensor:
        stored = self._stored()[2]
        if stored is not None or self.matches is None:
            return stored
        if self._built is None:
            part = self.matches[..., None]
            blank = self.poses.new_zeros(*self.matches.shape, self.parts.shape[-2])
            self._built = blank.scatter_(-1, part.clamp_min(0), (part >= 0).to(blank))
        return self._built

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

    def _stored(self) -> tuple[Any, ...]:
        return tuple(tuple.__iter__(self))

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._fields)

    def __getitem__(self, index: Any) -> Any:
        names = self._fields[index]
        return getattr(self, names) if isinstance(names, str) else tuple(getattr(self, n) for n in names)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._stored()

    def __repr__(self) -> str:
        names = [name for name in self._fields if name != "responsibilities"] + ["errors", "surprise"]
        return f"ConstellationResult({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _replace(self, /, **changes: Any) -> "ConstellationResult":
        """Return a copy with other values for some of the eight fields. The other attributes are kept."""
        new = type(self)(*_Fields(*self._stored())._replace(**changes))
        vars(new).update(vars(self))
        return new


torch.serialization.add_safe_globals([ConstellationResult])
