"""A stack of codebooks, each of which quantises what those before it have left."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from somcaps._checks import check_flag, check_floats, check_int, check_number
from somcaps._options import Option
from somcaps.layers._quantizing import Quantizing
from somcaps.layers.quantizer import Quantized, SOMQuantizer
from somcaps.ops.norms import normalize

#: The options that the stack hands on to each codebook.
_HANDED_ON = ("radius", "anneal_steps", "decay", "topology", "wrap", "frozen", "sync")


def _check_dropout(name: str, value: Any) -> float:
    if check_number(name, value, 0) > 1:
        raise ValueError(f"{name} must be at most 1, got {value}")
    return float(value)


class ResidualSOMQuantizer(Quantizing):
    """Replace each feature by a sum of codes, one from each level, as audio codecs and semantic IDs do.

    It takes `SOMQuantizer`'s input and returns `Quantized`. The indices are ``(..., levels)``, or
    ``(..., groups, levels)`` with several groups, and the loss is the mean over the levels.

    Args:
        dim: The size of a feature.
        lattice: ``(rows, columns)`` of each codebook.
        levels: The number of codes that add up to a feature.
        groups: Split each feature into this many parts, each with a stack of its own.
        shared: The levels of a group share one codebook.
        dropout: The share of training batches that stop at a random level. Later levels get the index -1.
        metric: "cosine" gives each part unit length, and the first level's codes too, unless ``shared``.
        codebook_dim: The size of a code, if the stacks are to lie between two learnt linear projections.
        channels_first: The features lie along axis 1, as a convolution gives them.
        **options: `SOMQuantizer`'s options from ``radius`` on. Setting one later reaches every codebook.

    Attributes:
        layers: The codebooks, as `SOMQuantizer`: the levels of the first group, then those of the next.

    Examples:
        >>> stack = ResidualSOMQuantizer(16, (16, 16), levels=3)
        >>> vectors, indices, loss = stack(torch.randn(100, 16))
        >>> indices.shape, stack.decode(indices[:, :2]).shape
        (torch.Size([100, 3]), torch.Size([100, 16]))
    """

    levels: int
    groups: int
    shared: bool
    dropout: float
    layers: Any

    _options: ClassVar = {
        "levels": Option(check_int, fixed=True),
        "groups": Option(check_int, fixed=True),
        "shared": Option(check_flag, fixed=True),
        "dropout": Option(_check_dropout),
        **{name: SOMQuantizer._known[name] for name in _HANDED_ON},
    }

    def __init__(
        self,
        dim: int,
        lattice: tuple[int, int],
        levels: int,
        *,
        groups: int = 1,
        shared: bool = False,
        dropout: float = 0.0,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        codebook_dim: int | None = None,
        channels_first: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._configure(dim=dim, lattice=lattice, levels=levels, groups=groups, shared=shared, metric=metric)
        self._configure(dropout=dropout, codebook_dim=codebook_dim, channels_first=channels_first)
        if codebook_dim is None and dim % groups:
            raise ValueError(f"groups must divide dim={dim}, got {groups}")
        self._build_projections(groups, options.get("device"), options.get("dtype"))
        metrics: list[Any] = ["euclidean"] if shared else [metric] + ["euclidean"] * (levels - 1)
        size = codebook_dim or dim // groups
        layers = [SOMQuantizer(size, lattice, metric=each, **options) for each in metrics * groups]
        self.layers = nn.ModuleList(layers)
        self._configure(**{name: getattr(self.layers[0], name) for name in _HANDED_ON})

    def _admit(self, name: str, value: Any) -> None:
        for layer in self.layers if name in _HANDED_ON else ():
            setattr(layer, name, value)

    def _layer(self, group: int, level: int) -> SOMQuantizer:
        return self.layers[group if self.shared else group * self.levels + level]

    def start(self, codes: Tensor) -> None:
        """Go on from ``codes``, ``(groups, levels, codes, size)``. One group or ``shared`` drops an axis."""
        axes = [self.groups] * (self.groups > 1) + [self.levels] * (not self.shared)
        shape = self.layers[0].codebook.shape
        if not check_floats("codes", codes, (*axes, *shape)).isfinite().all():
            raise ValueError("codes must be finite, got NaN or infinity")
        for layer, each in zip(self.layers, codes.reshape(-1, *shape), strict=True):
            layer.start(each)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Quantized:
        return Quantized(*self._answer(features, mask))

    def _depth(self) -> Tensor:
        """Draw the number of levels that a training batch may use."""
        first = self.layers[0]
        if first.moves:  # a hash of the clock is the same in every process, and in a run that is resumed
            draw = first.clock
            for _ in range(3):
                draw = (draw % 1_000_003 + 12_345).square() % 1_000_003
            chance = draw / 1_000_003
        else:
            chance = torch.rand((), device=first.clock.device)
        # Scaled by the dropout, a chance below it picks a level evenly, and any other passes the last.
        return (chance / self.dropout * self.levels).long() + 1

    def _quantize(self, x: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        parts = x.unflatten(1, (self.groups, -1))
        parts = normalize(parts, "unit") if self.metric == "cosine" else parts
        masks, used = [present] * self.levels, x.new_ones(self.levels)
        if self.training and self.dropout > 0:
            used = torch.arange(self.levels, device=x.device) < self._depth()
            masks = [each.expand(x.shape[0]) if present is None else each & present for each in used]
        found = [self._descend(group, rows, masks) for group, rows in enumerate(parts.unbind(1))]
        vectors, indices, errors = zip(*found, strict=True)
        error = (torch.stack(errors) * used).sum() / used.sum()
        return torch.cat(vectors, 1), torch.stack(indices, 1) if self.groups > 1 else indices[0], error

    def _descend(self, group: int, rows: Tensor, masks: list[Tensor | None]) -> tuple[Tensor, Tensor, Tensor]:
        """Return a group's vectors, its indices ``(N, levels)``, and the squared error after each level."""
        total, indices, errors, residuals = torch.zeros_like(rows), [], [], [rows.detach()]
        for level, mask in enumerate(masks):
            codes, winners = self._layer(group, level).match(residuals[-1], mask)
            total = total + codes.to(rows.dtype)
            indices.append(winners)
            errors.append(mse_loss(rows, total, reduction="sum"))
            residuals.append(residuals[-1] - codes)
            if not self.shared:
                self._layer(group, level).learn(winners, residuals[-1])
        if self.shared:  # one step, or the levels would pull the codes to and fro
            self.layers[group].learn(torch.cat(indices), torch.cat(residuals[1:]))
        return total + (rows - residuals[0]), torch.stack(indices, 1), torch.stack(errors)

    def decode(self, indices: Tensor) -> Tensor:
        """Return the vectors of these indices, which may be of only the first levels. -1 adds nothing."""
        indices = self._checked(indices)
        axes = (self.groups,) if self.groups > 1 else ()
        depth = indices.shape[-1] if indices.dim() > len(axes) else 0
        if not 0 < depth <= self.levels or indices.shape[-1 - len(axes) : -1] != axes:
            wanted = ", ".join(["...", *map(str, axes), f"1 to {self.levels}"])
            raise ValueError(f"indices must have shape ({wanted}), got {tuple(indices.shape)}")
        parts: list[Any] = []
        for group, own in enumerate(indices.unbind(-2) if axes else [indices]):
            parts.append(sum(self._layer(group, level).look_up(x) for level, x in enumerate(own.unbind(-1))))
        return self._as_features(torch.cat(parts, -1), self._dtype)
