"""Bring the capsule weights of a net that was trained with other code into these layers."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from somcaps._checks import check_choice, check_floats, check_vectors
from somcaps._modes import evaluating
from somcaps.functional import squash
from somcaps.layers.capsule import CapsuleLayer
from somcaps.layers.primary import PrimaryCaps
from somcaps.layers.voting import ReducedVotes
from somcaps.routing.base import Router

Layout = Literal["position", "type", "component", "view"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

# The axes of `ReducedVotes.weight`.
_OURS = ("J", "D", "I", "Di")


class ViewedPrimaryCaps(PrimaryCaps):
    """The primary capsules of nets that cut their convolution's output with ``.view(B, -1, dim)``.

    A capsule is then a run of neighbouring pixels, and no reordering of `PrimaryCaps` gives it. This is for
    trained weights only, and has no grid.
    """

    def forward(self, features: Tensor) -> Tensor:
        maps = self._convolve(features).flatten(1)
        return squash(maps.unflatten(1, (maps.shape[1] // self.dim, self.dim)))


def port_capsules(
    weight: Tensor,
    conv: nn.Conv2d | Sequence[nn.Conv2d] | None,
    routing: Router,
    *,
    layout: Layout | None = None,
    axes: str = "I J D Di",
    check: tuple[Tensor, Tensor] | None = None,
) -> nn.Sequential:
    """Return primary capsules and a capsule layer that compute what those of a trained net do.

    A net's vote matrices only suit the order in which its own code lists the children. In another order
    they load without complaint, and the net is left at chance. So say which ``layout`` that code has, or
    let ``check`` find it. For T types of size Di on an H x W grid, the layouts cut the convolution's output
    thus:

    - "position": ``permute(0, 2, 3, 1).reshape(B, -1, Di)``, as `PrimaryCaps` and Keras do.
    - "type": ``view(B, T, Di, H * W).transpose(2, 3).reshape(B, -1, Di)``; or one convolution for each type.
    - "component": ``view(B, Di, -1).transpose(1, 2)``; or Di convolutions, one for each entry of a capsule.
    - "view": ``view(B, -1, Di)``.

    Args:
        weight: The net's vote matrices, usually named ``W``. They are copied.
        conv: Its primary convolution, or its list of them. With None, keep the net's own primary capsules
            and give their output to the result; the children then stay in their order.
        routing: A router with the net's rule, such as ``DynamicRouting(10, 16)``.
        layout: See above. It is needed unless ``check`` is given or ``conv`` is None.
        axes: The axes of ``weight``: I children of size Di, and J parents of size D. Join two that share an
            axis, as in ``"I Di J*D"``. Spare axes of size 1 are ignored, so the default reads
            ``(1, I, J, D, Di)``.
        check: A batch of the input to ``conv`` (or of children), and the class capsules that the net made
            of it. The result must give the same, or nothing is returned.

    Returns:
        A `torch.nn.Sequential` of ``primary``, unless ``conv`` is None, and ``head``, a `CapsuleLayer`.

    Raises:
        ValueError: If the shapes disagree, or ``check`` fails.

    Examples:
        >>> from somcaps import DynamicRouting
        >>> W, conv = torch.randn(1, 72, 10, 16, 8), nn.Conv2d(4, 16, 9, 2)
        >>> ported = port_capsules(W, conv, DynamicRouting(10, 16), layout="type")
        >>> ported(torch.randn(2, 4, 20, 20)).capsules.shape
        torch.Size([2, 10, 16])
    """
    if not isinstance(routing, Router):
        raise TypeError(f"routing must be a somcaps.Router, got {type(routing).__name__}")
    matrices = _read_axes(check_vectors("weight", weight).detach(), axes, routing)
    convs = _read_convs(conv)
    layouts: Sequence[Layout] = LAYOUTS
    if not convs:
        if layout is not None:
            raise ValueError(f"layout must be None without a conv, whose children it orders, got {layout!r}")
        layouts = ["position"]
    elif layout is not None:
        layouts = [check_choice("layout", layout, LAYOUTS)]
    elif check is None:
        raise ValueError(
            f"layout must be one of {', '.join(map(repr, LAYOUTS))}, or found by check; got neither"
        )
    if check is None:
        return _assemble(matrices, convs, routing, layouts[0])
    inputs, expected = _read_check(check, routing)
    ported = {each: _assemble(matrices, convs, routing, each) for each in layouts}
    errors = {each: _error(net, inputs, expected) for each, net in ported.items()}
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= max(1e-3, 8 * torch.finfo(expected.dtype).eps):
        found = ", ".join(
            f"{error:.2g}" + (f" for {each!r}" if convs else "") for each, error in errors.items()
        )
        raise ValueError(
            f"check failed: relative to the largest entry, the capsules are off by {found}. Look at layout "
            "and axes, at the number of iterations, and at whether the net's softmax runs over the children, "
            "or it adds a bias or learnt logits"
        )
    return ported[best]


def _read_axes(weight: Tensor, axes: str, routing: Router) -> Tensor:
    """Return the matrices as ``(J, D, I, Di)``."""
    groups = [group.split("*") for group in axes.replace(",", " ").split()] if isinstance(axes, str) else []
    names = [name for group in groups for name in group]
    if sorted(names) != sorted(_OURS) or any("I" in group and "Di" in group for group in groups):
        raise ValueError(
            f"axes must name I, J, D and Di once each, with I and Di apart, such as 'J I Di D'; got {axes!r}"
        )
    shape = list(weight.shape)
    while len(shape) > len(groups) and 1 in shape:
        shape.remove(1)
    sizes, fits = {"J": routing.num_parents, "D": routing.dim}, len(shape) == len(groups)
    for group, size in zip(groups, shape, strict=False):
        known = sizes["J"] ** ("J" in group) * sizes["D"] ** ("D" in group)
        sizes |= {name: size // known for name in group if name in ("I", "Di")}
        fits = fits and (size == known if set(group) <= {"J", "D"} else size > 0 and size % known == 0)
    if not fits:
        raise ValueError(
            f"weight must have the axes {axes!r} with the router's J={routing.num_parents} and "
            f"D={routing.dim}, got shape {tuple(weight.shape)}; give its own order as axes"
        )
    return weight.reshape([sizes[name] for name in names]).permute([names.index(name) for name in _OURS])


def _read_convs(conv: Any) -> list[nn.Conv2d]:
    """Return the convolutions as a list, if together they are one that `PrimaryCaps` can hold."""
    if conv is None:
        return []
    convs: list[Any] = list(conv) if isinstance(conv, (list, tuple, nn.ModuleList)) else [conv]
    if not (convs and all(isinstance(each, nn.Conv2d) for each in convs)):
        got = ", ".join(sorted({type(each).__name__ for each in convs})) or "none"
        raise TypeError(f"conv must be an nn.Conv2d, a list of them or None, got {got}")
    for each in convs:
        plain = each.dilation == (1, 1) and each.groups == 1 and each.padding_mode == "zeros"
        if not plain or each.padding == "same":
            raise ValueError(
                f"conv must have no dilation or groups, and zero padding given as numbers, got {each}; "
                "keep the net's own primary capsules, and pass conv=None"
            )
        if len({(c.weight.shape, c.stride, c.padding) for c in (each, convs[0])}) > 1:
            raise ValueError(f"conv must list convolutions of one shape, got {convs[0]} and {each}")
    return convs


def _read_check(check: Any, routing: Router) -> tuple[Tensor, Tensor]:
    if not (isinstance(check, (tuple, list)) and len(check) == 2):
        raise TypeError(f"check must be a pair of inputs and capsules, got {type(check).__name__}")
    inputs, capsules = check_vectors("check[0]", check[0]), check_vectors("check[1]", check[1])
    shape = (len(inputs), routing.num_parents, routing.dim)
    # Much public code returns (B, J, D, 1) or (B, 1, J, D, 1).
    if [size for size in capsules.shape if size != 1] == [size for size in shape if size != 1]:
        capsules = capsules.reshape(shape)
    if not check_floats("check[1]", capsules, shape).any():
        raise ValueError("check[1] must hold capsules that are not all zero, got only zeros")
    return inputs, capsules


@torch.no_grad()
def _assemble(matrices: Tensor, convs: list[nn.Conv2d], routing: Router, layout: Layout) -> nn.Sequential:
    parents, dim, children, child_dim = matrices.shape
    factory: dict[str, Any] = {"device": matrices.device, "dtype": matrices.dtype}
    parts: OrderedDict[str, nn.Module] = OrderedDict()
    if convs:
        filters = torch.cat([each.weight for each in convs])
        bias = torch.cat([c.weight.new_zeros(c.out_channels) if c.bias is None else c.bias for c in convs])
        types = len(filters) // child_dim
        if len(filters) % child_dim != 0 or children % types != 0:
            raise ValueError(
                f"conv must have types * Di channels, for a number of types that divides I; "
                f"got {len(filters)} channels, and a weight with I={children} and Di={child_dim}"
            )
        if layout == "component":
            filters, bias = (
                x.unflatten(0, (child_dim, types)).transpose(0, 1).flatten(0, 1) for x in (filters, bias)
            )
        if layout in ("type", "component"):
            matrices = matrices.unflatten(2, (types, -1)).transpose(2, 3).flatten(2, 3)
        first: Any = convs[0]
        geometry = first.kernel_size, first.stride, 0 if first.padding == "valid" else first.padding
        kind = ViewedPrimaryCaps if layout == "view" else PrimaryCaps
        parts["primary"] = kind(first.in_channels, types, child_dim, *geometry, **factory)
        parts["primary"].load_state_dict({"conv.weight": filters, "conv.bias": bias})
    votes = ReducedVotes(children, child_dim, parents, dim, **factory)
    votes.weight.copy_(matrices)
    parts["head"] = CapsuleLayer(votes, routing, **factory)
    return nn.Sequential(parts)


@torch.no_grad()
def _error(net: nn.Sequential, inputs: Tensor, expected: Tensor) -> float:
    """Return how far the net's capsules are from those expected, without moving any map."""
    with evaluating(net):
        return float((net(inputs).capsules - expected).abs().max() / expected.abs().max())
