"""Join an operation's forms to autograd, and register it with `torch.library` so that tracers see it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from somcaps._precision import no_autocast, widen
from somcaps.ops import modes
from somcaps.ops.gpu.trust import trusted

_LIBRARY = torch.library.Library("somcaps", "FRAGMENT")


class Form(NamedTuple):
    """One back end's kernels.

    Attributes:
        forward: Takes the operation's arguments to its outputs, followed by any tensors to keep.
        backward: Takes ``(grads, needs, kept, *arguments)`` to a gradient, or None, for each tensor argument.
            Of several ``grads``, all but one may be None.
        kept: Takes the arguments to the shapes of the kept tensors, for a tracer.
        axes: For GPU kernels, the tensors' axes, with which `somcaps.ops.gpu.trust` checks them first.
    """

    forward: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    kept: Callable[..., Sequence[Sequence[int]]] = lambda *arguments: ()
    axes: str | None = None


class Operator:
    """An operation with several forms, called as ``operator(backend, *arguments)``.

    Args:
        name: It is registered as ``torch.ops.somcaps.<name>``, and its gradient as ``<name>_backward``.
        signature: The arguments, as `torch.library` spells them, with the tensors first.
        outputs: How many tensors it returns.
        reference: The plain PyTorch form. It gives the shapes to a tracer, and the higher derivatives.
        forms: By back end.
        kept: How many tensors a form keeps when a tracer sees it.
        options: A named tuple that is the last argument. The signature spells out its fields.
    """

    def __init__(
        self,
        name: str,
        signature: str,
        outputs: int,
        reference: Callable[..., Any],
        forms: Mapping[str, Form],
        kept: int = 0,
        options: Any = None,
    ) -> None:
        self.reference, self.forms, self.options = reference, forms, options
        self.outputs, self.num_tensors = outputs, signature.count("Tensor")
        self.differentiable = all(form.backward for form in forms.values())
        schema = f"(str backend, {signature}) -> ({', '.join(['Tensor'] * (outputs + kept))})"
        self.forward = _define(name, schema, self._forward, self._shapes)
        if self.differentiable:
            schema = f"(str backend, Tensor?[] grads, bool[] needs, Tensor[] kept, {signature}) -> Tensor[]"
            self.backward = _define(f"{name}_backward", schema, self._backward, _like_needed)
            torch.library.register_autograd(self.forward, self._traced_gradients, setup_context=self._traced)

    def __call__(self, backend: str, *arguments: Any) -> Any:
        form = self.forms[backend]
        if form.axes and not self._trusts(form, arguments):
            return self.reference(*_widened(arguments))
        tensors, learning = arguments[: self.num_tensors], False
        for x in tensors:
            learning = learning or (x is not None and x.requires_grad)
        if torch.compiler.is_compiling():
            found = _several(self.forward(backend, *self._flat(arguments)))
        elif learning and self.differentiable and torch.is_grad_enabled():
            found = _Eager.apply((self, backend, arguments), *tensors)  # quicker than the library's function
        else:
            found = self.run(backend, arguments)
        return found[0] if self.outputs == 1 else found[: self.outputs]

    def _trusts(self, form: Form, arguments: Sequence[Any]) -> bool:
        return not form.axes or trusted((form.forward, form.backward, self.reference), form.axes, arguments)

    def run(self, backend: str, arguments: Sequence[Any]) -> Sequence[Tensor]:
        """Run a forward form. The way through torch's dispatcher costs more than a small kernel."""
        if backend != "torch" and modes.is_in_torch_dispatch_mode():
            return _several(self.forward(backend, *self._flat(arguments)))
        if backend == "cpp":
            return self.forms[backend].forward(*arguments)
        with no_autocast(arguments[0].device):
            return self.forms[backend].forward(*arguments)

    def keep(self, ctx: Any, backend: str, arguments: Sequence[Any], found: Sequence[Tensor]) -> None:
        """Save what `gradients` needs."""
        ctx.backend, ctx.options = backend, arguments[self.num_tensors :]
        ctx.save_for_backward(*arguments[: self.num_tensors], *found[self.outputs :])

    def gradients(self, ctx: Any, grads: Sequence[Tensor | None], needs: Sequence[bool]) -> Sequence[Any]:
        """Return a gradient, or None, for each tensor argument."""
        saved, present = ctx.saved_tensors, [grad for grad in grads if grad is not None]
        arguments, kept = (*saved[: self.num_tensors], *ctx.options), list(saved[self.num_tensors :])
        if not present:
            return [None] * len(needs)
        watched, form = modes.watched(), self.forms[ctx.backend]
        # Torch's precision may have changed since the forward pass, which makes for other GPU kernels.
        usable = watched or (all(map(_has_memory, present)) and self._trusts(form, arguments))
        if torch.is_grad_enabled() or not usable:
            return _spread(self._by_reference(arguments, grads, needs), needs)
        if watched and (ctx.backend != "torch" or torch.compiler.is_compiling()):
            return _spread(
                self.backward(ctx.backend, list(grads), needs, kept, *self._flat(arguments)), needs
            )
        with no_autocast(saved[0].device):
            return form.backward(grads, needs, kept, *arguments)  # type: ignore[misc]

    def _by_reference(
        self, arguments: Sequence[Any], grads: Sequence[Tensor | None], needs: Sequence[bool]
    ) -> Sequence[Tensor]:
        """Return the needed gradients by plain PyTorch, which can be differentiated or batched in turn."""
        again = torch.is_grad_enabled()
        with torch.enable_grad(), no_autocast(arguments[0].device):
            # Fresh views, since one argument may have been computed from another.
            arguments = [x.view_as(x) if isinstance(x, Tensor) else x for x in arguments]
            pairs = zip(_several(self.reference(*_widened(arguments))), grads, strict=True)
            live = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
            wanted = [x for x, needed in zip(arguments, needs, strict=False) if needed]
            outs, seeds = [out for out, _ in live], [grad for _, grad in live]
            if not live:
                return [torch.zeros_like(x) for x in wanted]
            return torch.autograd.grad(outs, wanted, seeds, create_graph=again, materialize_grads=True)

    # What follows serves `torch.ops`, whose arguments are flat and whose results are contiguous.

    def _flat(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments if self.options is None else (*arguments[:-1], *arguments[-1])

    def _nested(self, flat: Sequence[Any]) -> Sequence[Any]:
        if self.options is None:
            return flat
        count = len(self.options._fields)
        return *flat[:-count], self.options(*flat[-count:])

    def _forward(self, backend: str, *flat: Any) -> Any:
        with no_autocast(flat[0].device):
            found = self.forms[backend].forward(*self._nested(flat))
        found = [x.clone() if x.storage_offset() else x for x in map(Tensor.contiguous, found)]
        return tuple(found) if len(found) > 1 else found[0]

    def _shapes(self, backend: str, *flat: Any) -> Any:
        arguments = self._nested(flat)
        with no_autocast(flat[0].device):
            found = [x.new_empty(x.shape) for x in _several(self.reference(*_widened(arguments)))]
        found += [found[0].new_empty(shape) for shape in self.forms[backend].kept(*arguments)]
        return tuple(found) if len(found) > 1 else found[0]

    def _backward(self, backend: str, grads: Any, needs: list[bool], kept: Any, *flat: Any) -> list[Tensor]:
        kernel: Any = self.forms[backend].backward
        with no_autocast(flat[0].device):
            found = kernel(grads, needs, kept, *self._nested(flat))
        return [grad.contiguous() for grad, needed in zip(found, needs, strict=True) if needed]

    def _traced(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self.keep(ctx, inputs[0], self._nested(inputs[1:]), _several(output))

    def _traced_gradients(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = self.gradients(ctx, grads[: self.outputs], list(ctx.needs_input_grad[1:][: self.num_tensors]))
        return None, *found, *[None] * len(self._flat(ctx.options))


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"somcaps::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.somcaps, name).default


def _several(found: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (found,) if isinstance(found, Tensor) else found


def _widened(arguments: Sequence[Any]) -> Sequence[Any]:
    return widen(arguments[0]), *arguments[1:]  # the GPU kernels take children in half precision


def _like_needed(backend: str, grads: Any, needs: Sequence[bool], kept: Any, *flat: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, needed in zip(flat, needs, strict=False) if needed]


def _spread(found: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    each = iter(found)
    return [next(each) if needed else None for needed in needs]


def _has_memory(tensor: Tensor) -> bool:
    """Return False for the gradients of ``is_grads_batched``, ``vmap`` or a vectorised Jacobian."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Operator, str, Sequence[Any]], *tensors: Tensor | None) -> Any:
        operator, backend, arguments = call
        ctx.operator, found = operator, operator.run(backend, arguments)
        ctx.set_materialize_grads(False)
        operator.keep(ctx, backend, arguments, found)
        return tuple(found[: operator.outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.operator.gradients(ctx, grads, list(ctx.needs_input_grad[1:]))
