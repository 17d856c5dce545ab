"""What lets capsule layers be stacked deep."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_floats, check_mask, check_number, check_shape
from somcaps._options import Configured, Option
from somcaps._precision import autocasting, widen
from somcaps.functional import length, normalize
from somcaps.routed import Routed, capsules_of
from somcaps.routing.base import Router


def _read(x: Tensor | Routed, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the checked capsules, zero where absent, and the mask as ``(B, ..., 1)``."""
    capsules = capsules_of(x)
    grid = ["size"] * (capsules.dim() - 3) if isinstance(capsules, Tensor) else []
    check_floats("children", capsules, ("batch", *grid, "children", "dim"))
    if mask is None:
        return capsules, None
    by_position = bool(grid) and isinstance(mask, Tensor) and mask.dim() == capsules.dim() - 2
    check_mask(mask, capsules.shape[: -2 if by_position else -1])
    present = (mask.unsqueeze(-1) if by_position else mask).expand(capsules.shape[:-1]).unsqueeze(-1)
    return torch.where(present, capsules, 0.0), present


def _normalized(capsules: Tensor, present: Tensor | None) -> Tensor:
    """Return each sample at a root-mean-square length of 1, in float32 or wider."""
    wide = widen(capsules)
    if 0 in capsules.shape[1:]:
        return wide
    unit = normalize(wide.flatten(1), "unit")
    if present is None:
        root = torch.sym_sqrt(math.prod(capsules.shape[1:-1]))
    else:
        root = present.flatten(1).sum(1, keepdim=True).to(unit.dtype).sqrt()
    return (unit * root).view(capsules.shape)


class CapsuleNorm(nn.Module):
    """Scale each sample's capsules together, to a root-mean-square length of 1.

    Directions and the ratios of lengths stay, so a short capsule is still a weak one. There is no state,
    and no sample affects another. Capsules that are all zero stay so.

    Shape:
        - children: ``(B, I, D)`` or a grid ``(B, *grid, types, D)``, or the `Routed` of either.
        - mask: ``(B, I)``, ``(B, *grid, types)`` or ``(B, *grid)``. Absent capsules are left out of the
          mean, and come out as zeros.
        - output: the same as the children. A `Routed` has the new lengths as its scores.

    Examples:
        >>> CapsuleNorm()(torch.tensor([[[0.0, 0.7], [0.1, 0.0]]]))
        tensor([[[0.0000, 1.4000],
                 [0.2000, 0.0000]]])
    """

    def forward(self, children: Tensor | Routed, mask: Tensor | None = None) -> Any:
        capsules, present = _read(children, mask)
        capsules = _normalized(capsules, present).to(capsules.dtype)
        return Routed(length(capsules), capsules) if isinstance(children, Routed) else capsules


class ResidualCapsules(Configured):
    """A skip connection around a capsule layer: ``norm(c) + share * norm(layer(norm(c)))``.

    ``norm`` is `CapsuleNorm`. Whatever lengths the router gives, the layer starts as a small change to its
    input, so neither capsules nor gradients fade or grow through a stack.

    Args:
        layer: Takes capsules to a `Routed` or a tensor of the same shape: a `CapsuleLayer` with as many
            parents as children, or a capsule convolution that keeps its grid and types. It is passed
            ``mask=`` only when this module is, and any other keywords.
        initial_share: Where the learnt share starts.
        device: If given, ``layer`` is moved there too.
        dtype: If given, ``layer`` is converted too.

    Attributes:
        share: The learnt share, a scalar.

    Shape:
        - children, mask: As in `CapsuleNorm`. An absent capsule, or one whose ``weights`` entry is 0,
          stays absent, as zeros. Other weights act in ``layer`` alone.
        - output: `Routed` capsules in the shape of the children, and their lengths as scores.

    Examples:
        >>> from somcaps import CapsuleLayer, DynamicRouting, ReducedVotes
        >>> block = ResidualCapsules(CapsuleLayer(ReducedVotes(16, 8, 16, 8), DynamicRouting(16, 8)))
        >>> block(block(torch.randn(4, 16, 8))).capsules.shape
        torch.Size([4, 16, 8])
    """

    _options: ClassVar = {"initial_share": Option(check_number)}

    def __init__(
        self,
        layer: nn.Module,
        *,
        initial_share: float = 0.1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(layer, nn.Module) or isinstance(layer, Router):
            raise TypeError(
                f"layer must be a module from capsules to capsules, such as a CapsuleLayer, "
                f"got {type(layer).__name__}"
            )
        self.initial_share = initial_share
        self.layer = layer
        # Unless told otherwise, the share goes where the layer already is.
        like = next((each for each in layer.parameters() if each.is_floating_point()), torch.empty(0))
        self.share = nn.Parameter(like.new_full((), self.initial_share))
        if device is not None or dtype is not None:
            self.to(device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.share, self.initial_share)
        super().reset_parameters()

    def forward(self, children: Tensor | Routed, mask: Tensor | None = None, **keywords: Any) -> Routed:
        given, present = _read(children, mask)
        if isinstance(weights := keywords.get("weights"), Tensor):
            by_position = given.dim() > 3 and weights.dim() == given.dim() - 2
            check_shape("weights", weights, given.shape[: -2 if by_position else -1])
            given, counted = _read(given, weights != 0)
            present = counted if present is None or counted is None else present & counted
        kept = _normalized(given, present)
        dtype = kept.dtype if autocasting(given.device) else given.dtype
        keywords = keywords if mask is None else {"mask": mask, **keywords}
        change = capsules_of(self.layer(kept.to(dtype), **keywords))
        hint = "; give it as many parents as children or types, of the same size, and keep any grid's size"
        check_floats("the output of layer", change, given.shape, hint)
        change = change if present is None else torch.where(present, change, 0.0)
        capsules = (kept + self.share * _normalized(change, present)).to(dtype)
        return Routed(length(capsules), capsules)
