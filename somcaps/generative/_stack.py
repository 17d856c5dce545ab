"""A user's modules, read as layers whose activities can be set by hand."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from somcaps._precision import widen
from somcaps.functional import length, normalize
from somcaps.routed import MapRouted, Routed, capsules_of


def modules_of(layers: Any) -> list[nn.Module]:
    """Return the modules in a Sequential, a ModuleList or a sequence; any other module stands alone."""
    chained = isinstance(layers, nn.Sequential) and type(layers).forward is nn.Sequential.forward
    modules = list(layers) if chained or isinstance(layers, (nn.ModuleList, Sequence)) else [layers]
    if not modules:
        raise ValueError("layers must hold at least one module, got none")
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"layers must be a module or a sequence of modules, got {type(module).__name__}")
    return modules


def top_lengths(top: Tensor | Routed) -> Tensor:
    """Return the lengths ``(B, J)`` that the last layer predicts."""
    # A shared map says the same of every sample. Its evidence is in the scores, and none is negative.
    return widen(top.scores).relu() if isinstance(top, MapRouted) else length(widen(capsules_of(top)))


def top_capsules(top: Tensor | Routed, lengths: Tensor) -> Tensor:
    """Return the last layer's capsules with these lengths; one without a direction takes the first axis."""
    capsules = top.capsules if isinstance(top, Routed) else top
    directions = normalize(widen(capsules), "unit")
    directions[..., 0] += (directions == 0).all(-1)
    return (lengths.unsqueeze(-1) * directions).to(capsules.dtype)


class Stack:
    """Modules cut into layers, each ending where capsules come out, and their forward pass on ``x``.

    A state of the stack is the prediction errors of all layers but the last, flattened and joined,
    ``(B, K)``. Steps in the errors reach every layer at once, where steps in the activities pass the
    news down one layer at a time and crawl along stiff layers.

    Attributes:
        outputs: The forward output of each layer.
        start: The state of the forward pass, all zeros.
    """

    def __init__(self, modules: Sequence[nn.Module], x: Any, mask: Tensor | None) -> None:
        self._layers: list[list[nn.Module]] = [[]]
        self.outputs: list[Tensor | Routed] = []
        for index, module in enumerate(modules):
            x = module(x, mask=mask) if index == 0 and mask is not None else module(x)
            self._layers[-1].append(module)
            if isinstance(x, Routed) or (isinstance(x, Tensor) and x.dim() == 3 and x.is_floating_point()):
                self.outputs.append(x.clone() if isinstance(x, Tensor) else x)  # the next may work in place
                self._layers.append([])
        if self._layers.pop():
            got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                "the last of layers must return a Routed or floating-point capsules (batch, capsules, dim), "
                f"got {got} from {type(modules[-1]).__name__}"
            )
        hidden, lengths = [capsules_of(output) for output in self.outputs[:-1]], top_lengths(x)
        if not all(tensor.isfinite().all() for tensor in (*hidden, lengths)):
            raise ValueError("the forward pass of layers on x must be finite, got inf or NaN")
        self.start = lengths.new_zeros(len(lengths), sum(z.shape[1:].numel() for z in hidden))

    def run(self, errors: Tensor, rows: Tensor | slice = slice(None)) -> tuple[list[Tensor], Tensor | Routed]:
        """Return the hidden activities of the samples ``rows``, and the last layer's prediction."""
        activities = []
        # The input is clamped, so the first layer, with any backbone in it, never has to run again.
        first = self.outputs[0]
        x: Any = type(first)(*(part[rows] for part in first)) if isinstance(first, Routed) else first[rows]
        for layer in self._layers[1:]:
            predicted = capsules_of(x)
            size = predicted.shape[1:].numel()
            error, errors = errors[:, :size].reshape_as(predicted), errors[:, size:]
            activities.append((predicted + error).to(predicted.dtype))
            x = Routed(x.scores, activities[-1]) if isinstance(x, Routed) else activities[-1].clone()
            for module in layer:
                x = module(x)
        return activities, x
