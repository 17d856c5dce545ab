"""Join an operation's forms to autograd, and register it with `torch.library` so that tracers see it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from somcaps._precision import no_autocast
from somcaps.ops.modes import watched

_LIBRARY = torch.library.Library("somcaps", "FRAGMENT")


class Form(NamedTuple):
    """One back end's kernels. Both return new contiguous tensors, keep nothing and ignore autocast.

    Attributes:
        forward: Takes the operation's arguments to a tuple of tensors.
        backward: Takes ``(grads, needs, *arguments)`` to a gradient, or None, for each tensor argument.
            Of ``grads``, only the first is never None.
        chained: Like ``backward``, for calls that share their first two arguments. It takes
            ``(carry, last, grads, needs, *arguments)`` and returns the gradients and a new carry. Only the
            ``last`` to run gives those two gradients, for itself and for all that the carry holds.
    """

    forward: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    chained: Callable[..., tuple[Sequence[Tensor | None], Any]] | None = None


class Chain:
    """Links calls of one operation on the same first two arguments, which then find their gradients together.

    Each call hands the next a token, so autograd runs them backward in turn, and the token's gradient bears
    the form's carry.
    """

    token: Tensor | None = None


class Operator:
    """An operation with several forms, called as ``operator(backend, *arguments)``.

    Args:
        name: It is registered as ``torch.ops.somcaps.<name>``, and its gradient as ``<name>_backward``.
        signature: The arguments, as `torch.library` spells them, with the tensors first.
        outputs: How many tensors it returns.
        reference: The plain PyTorch form. It gives the shapes to a tracer, and the higher derivatives.
        forms: By back end.
    """

    def __init__(
        self,
        name: str,
        signature: str,
        outputs: int,
        reference: Callable[..., Any],
        forms: Mapping[str, Form],
    ) -> None:
        self.reference, self.forms = reference, forms
        self.outputs, self.num_tensors = outputs, signature.count("Tensor")
        self.differentiable = all(form.backward for form in forms.values())
        results = ", ".join(["Tensor"] * outputs)
        self.forward = _define(
            name, f"(str backend, {signature}) -> ({results})", self._forward, self._shapes
        )
        if self.differentiable:
            schema = f"(str backend, Tensor?[] grads, bool[] needs, {signature}) -> Tensor[]"
            self.backward = _define(f"{name}_backward", schema, self._backward, _like_needed)
            torch.library.register_autograd(self.forward, self._traced_gradients, setup_context=self._keep)

    def __call__(self, backend: str, *arguments: Any) -> Any:
        if self._recorded(arguments):
            return _Eager.apply(None, self, False, backend, *arguments)
        return self._unrecorded(backend, *arguments)

    def _unrecorded(self, *inputs: Any) -> Any:
        """Run the forward form. The way through torch's dispatcher costs more than a small kernel."""
        return self.forward(*inputs) if watched() else self._forward(*inputs)

    def chained(self, chain: Chain, backend: str, *arguments: Any) -> Any:
        """Call the operation as the next of a chain."""
        if self.forms[backend].chained is None or not self._recorded(arguments) or watched():
            return self(backend, *arguments)
        if not (arguments[0].requires_grad or arguments[1].requires_grad):
            return self(backend, *arguments)
        *found, chain.token = _Eager.apply(chain.token, self, True, backend, *arguments)
        return found

    def _recorded(self, arguments: Sequence[Any]) -> bool:
        """Return whether eager autograd records this call. Its own function is quicker than the library's."""
        if torch.compiler.is_compiling() or not (self.differentiable and torch.is_grad_enabled()):
            return False
        return any(x is not None and x.requires_grad for x in arguments[: self.num_tensors])

    def _forward(self, backend: str, *arguments: Any) -> Any:
        found = self.forms[backend].forward(*arguments)
        return tuple(found) if self.outputs > 1 else found[0]

    def _shapes(self, backend: str, *arguments: Any) -> Any:
        with no_autocast(arguments[0].device):
            found = self.reference(*arguments)
        return (
            tuple(x.new_empty(x.shape) for x in found) if self.outputs > 1 else found.new_empty(found.shape)
        )

    def _backward(self, backend: str, grads: Any, needs: list[bool], *arguments: Any) -> list[Tensor]:
        kernel: Any = self.forms[backend].backward
        return [grad for grad, needed in zip(kernel(grads, needs, *arguments), needs, strict=True) if needed]

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Any = None) -> None:
        ctx.backend, ctx.options = inputs[0], inputs[1 + self.num_tensors :]
        ctx.save_for_backward(*inputs[1 : 1 + self.num_tensors])

    def _traced_gradients(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs = list(ctx.needs_input_grad[1 : 1 + self.num_tensors])
        if torch.is_grad_enabled():
            found = self.by_reference(ctx, grads, needs)
        else:
            found = self.backward(ctx.backend, list(grads), needs, *ctx.saved_tensors, *ctx.options)
        return None, *_spread(found, needs), *[None] * len(ctx.options)

    def by_reference(self, ctx: Any, grads: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor]:
        """Return the needed gradients by plain PyTorch, which can be differentiated or batched in turn."""
        again, saved = torch.is_grad_enabled(), ctx.saved_tensors
        with torch.enable_grad(), no_autocast(saved[0].device):
            # Fresh views, since one argument may have been computed from another.
            tensors = [None if x is None else x.view_as(x) for x in saved]
            found = self.reference(*tensors, *ctx.options)
            pairs = zip(found if self.outputs > 1 else [found], grads, strict=True)
            live = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
            wanted = [x for x, needed in zip(tensors, needs, strict=True) if needed and x is not None]
            outs, seeds = [out for out, _ in live], [grad for _, grad in live]
            parts = (
                torch.autograd.grad(outs, wanted, seeds, create_graph=again, allow_unused=True)
                if live
                else ()
            )
        return [
            torch.zeros_like(x) if not parts or parts[index] is None else parts[index]
            for index, x in enumerate(wanted)
        ]


def _define(
    name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any] | None = None
) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    if fake is not None:
        torch.library.register_fake(f"somcaps::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.somcaps, name).default


def _like_needed(backend: str, grads: Any, needs: Sequence[bool], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, needed in zip(arguments, needs, strict=False) if needed]


def _spread(found: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    each = iter(found)
    return [next(each) if needed else None for needed in needs]


def _added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None or b is None:
        return b if a is None else a
    return a + b


def _has_memory(tensor: Tensor) -> bool:
    """Return False for the gradients of ``is_grads_batched``, ``vmap`` or a vectorised Jacobian."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor | None, operator: Operator, chained: bool, *inputs: Any) -> Any:
        ctx.operator, ctx.chained, ctx.follows = operator, chained, token is not None
        ctx.set_materialize_grads(False)
        operator._keep(ctx, inputs)
        found = operator._unrecorded(*inputs)
        ctx.shape = (found[0] if operator.outputs > 1 else found).shape
        return (*found, found[0].new_empty(0)) if chained else found

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        operator: Operator = ctx.operator
        form: Any = operator.forms[ctx.backend]
        grads, token = list(given[: operator.outputs]), given[-1] if ctx.chained else None
        carry = None if token is None else token.__dict__.pop("carry")
        needs = list(ctx.needs_input_grad[4 : 4 + operator.num_tensors])
        present = [grad for grad in grads if grad is not None]
        plain = torch.is_grad_enabled() or not all(map(_has_memory, present))
        found: Sequence[Tensor | None] = [None] * len(needs)
        if present and plain:
            found, grads = _spread(operator.by_reference(ctx, grads, needs), needs), [None] * len(grads)
        token = None
        if carry is not None or (present and not plain):
            saved = ctx.saved_tensors
            grads[0] = saved[0].new_zeros(ctx.shape) if grads[0] is None else grads[0]
            arguments = grads, needs, *saved, *ctx.options
            if watched() and carry is None:
                more = _spread(operator.backward(ctx.backend, *arguments), needs)
            elif ctx.chained:
                more, carry = form.chained(carry, not ctx.follows, *arguments)
                if ctx.follows:
                    token = saved[0].new_empty(0)
                    token.carry = carry
            else:
                more = form.backward(*arguments)
            found = [_added(a, b) for a, b in zip(found, more, strict=True)]
        return token, None, None, None, *found, *[None] * len(ctx.options)
