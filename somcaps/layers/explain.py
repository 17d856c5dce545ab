"""Ask a model which back end each of its capsule layers takes."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from somcaps.layers.capsule import CapsuleLayer
from somcaps.layers.conv_transpose import CapsuleConvTransposeNd
from somcaps.ops import library
from somcaps.ops.dispatch import Choice, record


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Printed, it is a short report.

    Attributes:
        layers: For each capsule layer that ran, by its name in the model, the choice for each of its
            operations: ``operation``, ``backend``, and in ``passed_over`` the reason against each other.
    """

    layers: dict[str, list[Choice]]

    @property
    def backends(self) -> set[str]:
        """The back ends that ran anything."""
        return {choice.backend for choices in self.layers.values() for choice in choices}

    def __str__(self) -> str:
        lines = []
        for name, choices in self.layers.items():
            lines.append(name or "(the layer)")
            for backend in dict.fromkeys(choice.backend for choice in choices):
                taken = [choice for choice in choices if choice.backend == backend]
                kernels = (
                    f" ({library.current.instruction_set})" if backend == "cpp" and library.current else ""
                )
                lines.append(
                    f"  {', '.join(dict.fromkeys(each.operation for each in taken))}: {backend}{kernels}"
                )
                # The first operation's reasons stand for those that follow from it.
                reasons: dict[str, list[str]] = {}
                for other, why in taken[0].passed_over.items():
                    reasons.setdefault(why, []).append(other)
                lines += [f"    not {' or '.join(others)}: {why}" for why, others in reasons.items()]
        return "\n".join(lines) or "no CapsuleLayer ran"

    __repr__ = __str__


def explain(model: nn.Module, *args: Any, **kwargs: Any) -> Explanation:
    """Run ``model(*args, **kwargs)`` once, and return which back end each capsule layer took, and why.

    The model runs eagerly, in the mode that it is in, on copies of its buffers. Neither it nor the random
    generators change. A map with ``sync=True`` still communicates in training mode, so every rank must call.

    Returns:
        A report to print. Its ``backends`` is the set of those that ran anything, and its ``layers`` has, for
        each layer's name, every operation's ``backend`` and the reasons in ``passed_over``.

    Examples:
        >>> from somcaps import DynamicRouting, ReducedVotes
        >>> layer = CapsuleLayer(ReducedVotes(32, 8, 10, 16), DynamicRouting(10, 16)).double()
        >>> explain(layer, torch.randn(64, 32, 8).double()).backends
        {'torch'}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers: dict[str, list[Choice]] = {}
    with ExitStack() as stack:
        choices = stack.enter_context(record())

        def watch(name: str, layer: nn.Module) -> None:
            def note(*_: object) -> None:
                found = layers.setdefault(name, [])
                found += [each for at, each in enumerate(choices) if each not in [*found, *choices[:at]]]

            stack.enter_context(layer.register_forward_pre_hook(lambda *_: choices.clear()))
            stack.enter_context(layer.register_forward_hook(note))

        # A hook on the window of a transposed layer would change its path, so the layer itself is watched.
        windows = [each.window for each in model.modules() if isinstance(each, CapsuleConvTransposeNd)]
        for name, module in model.named_modules():
            if isinstance(module, (CapsuleLayer, CapsuleConvTransposeNd)) and module not in windows:
                watch(name, module)
        gpus = {x.device for x in model.parameters() if x.device.type == "cuda"}
        stack.enter_context(torch.random.fork_rng(list(gpus)))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        torch.func.functional_call(model, buffers, args, kwargs)
    return Explanation(layers)
