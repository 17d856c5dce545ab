"""A vote layer and a router, joined so that the votes need not be formed."""

import math
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from somcaps._checks import check_choice, check_flag, check_floats, check_mask, check_shape
from somcaps._modes import evaluating
from somcaps._options import Configured, Option
from somcaps._precision import no_autocast
from somcaps.layers.tied import TypedVoteLayer
from somcaps.layers.voting import VoteLayer
from somcaps.ops.dispatch import REQUESTS, Backend, without_plan
from somcaps.routed import Routed, capsules_of
from somcaps.routing.base import Router
from somcaps.routing.som import SOMRouting
from somcaps.routing.weighting import spare_weightless
from somcaps.votes import Votes
from somcaps.votes.base import repeat_mask, zero_absent
from somcaps.votes.factors import Factors


def is_plain(module: nn.Module, base: type[nn.Module]) -> bool:
    """Return whether calling ``module`` would run ``base.forward`` and nothing else."""
    return (
        isinstance(module, base)
        and type(module).forward is base.forward
        and type(module).__call__ is nn.Module.__call__
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
        and not (torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)
    )


def _lazy_owner(module: nn.Module) -> type | None:
    """Return the class that gives ``module`` its ``lazy_votes``, if any does."""
    for base in type(module).__mro__:  # torch 2.7 cannot compile this as a comprehension
        if "lazy_votes" in base.__dict__:
            return base
    return None


def _obstacle(votes: nn.Module, routing: nn.Module) -> str | None:
    """Return why the two modules must be called in turn, on materialised votes, if they must."""
    owner = _lazy_owner(votes)  # its `lazy_votes` must have been written for the `forward` that would run
    if owner is None or not issubclass(owner, nn.Module) or not is_plain(votes, owner):
        return "the vote layer has no lazy_votes, or has a hook or an overridden forward"
    if not is_plain(routing, Router):
        return "the router is no Router, or has a hook or an overridden forward"
    return None


def _reads_children(module: nn.Module) -> bool:
    """Return whether ``module`` is known to take capsules. One of the user's own might take images."""
    owner = _lazy_owner(module)
    return owner is not None and type(module).forward is getattr(owner, "forward", None)


def _handed_over(layer: nn.Module, votes: Any, backend: str) -> Votes:
    """Return what a ``lazy_votes`` gave in place of factors."""
    if not isinstance(votes, Votes):
        raise TypeError(f"{type(layer).__name__}.lazy_votes must return a Votes, got {type(votes).__name__}")
    without_plan(backend, "the vote layer hands over materialised votes")
    votes.backend = backend
    return votes


def weights_for(routing: nn.Module, x: Tensor | Routed, weights: Tensor | None) -> Tensor | None:
    """Return ``weights``. Poses carry no activation, so a router of poses takes a `Routed`'s scores."""
    if weights is None and isinstance(x, Routed) and getattr(routing, "poses", False) is True:
        return x.scores
    return weights


def _per_child(name: str, value: Tensor, children: Tensor) -> Tensor:
    """Return one value for each child as ``(B, I)``. A grid's may also be one for each position."""
    shape, hint = children.shape[:-1], ""
    if len(shape) > 2 and isinstance(value, Tensor):
        if value.shape == shape[:-1]:
            value = value.unsqueeze(-1).expand(shape)
        if value.dim() > 2:
            return check_shape(name, value, shape).flatten(1)
        hint = f"; or {tuple(shape[:-1])} by position, as a convolution's output_mask gives it"
    return check_shape(name, value, (shape[0], math.prod(shape[1:])), hint)


def _per_vote(needs: str, value: Tensor, num_votes: int) -> Tensor:
    """Repeat each child's value ``(B, I)`` for each of its votes."""
    if value.shape[1] in (0, num_votes):
        return value
    if num_votes % value.shape[1] != 0:
        raise ValueError(
            f"{needs} the same number of votes from each child, got {num_votes} votes "
            f"from {value.shape[1]} children"
        )
    return repeat_mask(value, num_votes // value.shape[1])


class CapsuleLayer(Configured):
    """``routing(votes(children))``, without materialising the votes where nobody could tell.

    The votes can be skipped when ``votes`` has a method ``lazy_votes``, as ours do, ``routing`` is a
    `Router`, and neither has hooks or an overridden ``forward``. They are materialised where that is cheaper,
    or the rule needs them. Any other two modules are simply called in turn. `somcaps.explain` tells what a
    layer does, and why.

    Args:
        votes: Takes children ``(B, I, Di)`` to votes.
        routing: Takes votes to a `Routed`. It is passed ``mask=``, ``weights=`` or ``parent_mask=`` only
            when this layer is.
        fused: False always materialises the votes.
        backend: "auto" chooses by device, type and size, unless ``SOMCAPS_BACKEND`` names one. "cpp" and
            "triton" are compiled kernels, and raise an error where they cannot serve; "auto" never takes
            "triton". "torch" is the vote-free path in PyTorch, and "reference" materialises the votes.
        device: If given, both modules are moved there.
        dtype: If given, both modules are converted to it.

    Shape:
        - children: ``(B, I, Di)``; a grid ``(B, *grid, types, Di)``, which is flattened by position, then
          type; or an earlier layer's `Routed`.
        - mask: ``(B, I)``, True where a child is present. For a grid, also ``(B, *grid, types)`` or
          ``(B, *grid)``.
        - weights: Shaped like the mask, at least 0 and differentiable: 0 is absent, 1 is as usual, and 2
          counts the child twice.
        - parent_mask: ``(B, J)``, False where a parent takes no votes. Its score and capsule are then 0.
        - output: `Routed` scores ``(B, J)`` and capsules ``(B, J, D)``.

    Examples:
        >>> from somcaps import ReducedVotes, SOMRouting
        >>> layer = CapsuleLayer(ReducedVotes(32, 8, 10, 16), SOMRouting(10, 16))
        >>> layer(torch.randn(4, 32, 8)).scores.shape
        torch.Size([4, 10])
    """

    backend: Backend = "auto"
    _modules: dict[str, Any]

    _options: ClassVar = {"fused": Option(check_flag), "backend": Option(check_choice, REQUESTS)}

    def __init__(
        self,
        votes: nn.Module,
        routing: nn.Module,
        *,
        fused: bool = True,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, module in (("votes", votes), ("routing", routing)):
            if not isinstance(module, nn.Module):
                raise TypeError(f"{name} must be a torch.nn.Module, got {type(module).__name__}")
        if isinstance(votes, Router):
            raise TypeError(
                f"votes must be a vote layer, got the router {type(votes).__name__}; swap the two"
            )
        self.votes: Any = votes
        self.routing: Any = routing
        self.fused = fused
        self.backend = backend
        if hasattr(votes, "vote_shape") and _obstacle(votes, routing) is None:
            cast(Router, routing).check_fit(*cast(VoteLayer, votes).vote_shape)
        if device is not None or dtype is not None:
            self.to(device=device, dtype=dtype)

    def forward(
        self,
        children: Tensor | Routed,
        mask: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        parent_mask: Tensor | None = None,
    ) -> Routed:
        layer, routing = self._modules["votes"], self._modules["routing"]
        why = _obstacle(layer, routing) if self.fused else "fused=False materialises the votes"
        if why is not None:
            without_plan(self.backend, why)
        backend = None if why else self.backend
        votes, keywords = self._cast(layer, children, mask, weights, parent_mask, backend)
        return routing(votes, **keywords) if why else routing.forward(votes, **keywords)

    def assignments(
        self,
        children: Tensor | Routed,
        mask: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        parent_mask: Tensor | None = None,
        grad: bool = False,
    ) -> Tensor:
        """Return each vote's final weight for each parent, ``(B, N, J)``; see `Router.assignments`."""
        lazy = self.fused and _obstacle(self.votes, self.routing) is None
        lazy = lazy and type(self.routing).assignments is Router.assignments
        backend = "torch" if lazy else None  # no kernel keeps them
        with torch.set_grad_enabled(check_flag("grad", grad) and torch.is_grad_enabled()):
            votes, keywords = self._cast(self.votes, children, mask, weights, parent_mask, backend)
            return self.routing.assignments(votes, **keywords, grad=grad)

    @torch.inference_mode(False)
    def to_linear(self) -> nn.Linear:
        """Return an `nn.Linear` that takes ``children.flatten(1)`` to this layer's eval scores, unmasked.

        Raises:
            ValueError: If the scores are not linear in the children. The message says why.
        """
        if (why := self._why_not_linear()) is not None:
            raise ValueError(f"this layer has no equal nn.Linear: {why}")
        weight = self.votes.weight
        children = weight.new_zeros(self.routing.num_parents, *weight.shape[2:], requires_grad=True)
        with evaluating(self), no_autocast(weight.device), torch.enable_grad():
            (rows,) = torch.autograd.grad(self(children).scores.diagonal().sum(), children)
        linear = nn.Linear(rows[0].numel(), len(rows), bias=False, device="meta")
        linear.weight = nn.Parameter(rows.flatten(1))
        return linear

    def _why_not_linear(self) -> str | None:
        votes, routing = self.votes, self.routing
        if is_plain(votes, TypedVoteLayer):
            return f"{type(votes).__name__} takes any number of children"
        if not isinstance(routing, SOMRouting):
            return f"only SOMRouting's scores are linear in the votes, and this is {type(routing).__name__}"
        plain = is_plain(self, CapsuleLayer) and is_plain(votes, VoteLayer) and is_plain(routing, Router)
        if not plain or type(routing).route is not SOMRouting.route:
            return "a hook, an overridden method or a module of your own could compute anything"
        if routing.vote_norm is not None:
            return f"vote_norm={routing.vote_norm!r} makes the scores non-linear in the children"
        return None if routing.metric == "dot" else "its metric makes the scores quadratic in the children"

    def _cast(
        self,
        layer: Any,
        x: Any,
        mask: Tensor | None,
        weights: Tensor | None,
        parent_mask: Tensor | None,
        backend: str | None,
    ) -> tuple[Tensor | Votes, dict[str, Tensor]]:
        """Return the votes, stored unless a ``backend`` is given, and the router's keywords for them."""
        children, keywords = x, {}
        if isinstance(x, Routed):
            children, weights = capsules_of(x), weights_for(self.routing, x, weights)
        grid = isinstance(children, Tensor) and children.dim() > 3 and _reads_children(layer)
        if not grid and (mask is not None or weights is not None):
            check_floats("children", children, ("batch", "children", "dim"))
        # Absent children are zeroed before any product, or a NaN would reach the matrices' gradient.
        if mask is not None:
            mask = _per_child("mask", mask, children)
            children = zero_absent(children, check_mask(mask, mask.shape).reshape(children.shape[:-1]))
        if weights is not None:
            weights = _per_child("weights", weights, children)
            children = spare_weightless(children, weights.reshape(children.shape[:-1]))
        if grid and not getattr(layer, "takes_grid", False):
            children = children.flatten(1, -2)
        votes = layer(children) if backend is None else layer.lazy_votes(children, mask)
        if backend is not None:
            votes = (
                votes.using(backend) if isinstance(votes, Factors) else _handed_over(layer, votes, backend)
            )
        if mask is not None and backend is None:
            keywords["mask"] = _per_vote("a mask needs", mask, votes.shape[1])
        if weights is not None:
            keywords["weights"] = _per_vote("weights need", weights, votes.shape[1])
        if parent_mask is not None:
            keywords["parent_mask"] = parent_mask
        return votes, keywords
