"""Hold each compiled form against its reference on a small input, before its first use on a device."""

import operator
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from somcaps.ops import modes
from somcaps.ops.gpu.launching import precision

# The largest relative error that passes.
_TOLERANCES = {"tf32x3": 2e-4, "tf32": 2e-2}
# At least two tiles, of which the last is short.
_SAMPLES, _CHILDREN = 70, 18

_passed: set[tuple[Any, ...]] = set()
_failed: dict[torch.device, str] = {}


def distrust(device: torch.device) -> str | None:
    """Return why the kernels are not used on this device, even if they are asked for."""
    return "its kernels do not compile for ROCm" if torch.version.hip else _failed.get(device)


def trusted(forms: tuple[Any, Any, Any], axes: str, arguments: Sequence[Any]) -> bool:
    """Return whether the code that these arguments compile to has passed, checking it if it is new.

    Args:
        forms: The kernels' forward form, their backward form or None, and the reference.
        axes: A word for each tensor argument, with a letter for each of its axes. Those in capitals keep
            their size. The check has few samples (b), children (i), types (t) and parents (j).
        arguments: The operation's.
    """
    words, tensors, sizes = axes.split(), [], {}
    for word, x in zip(words, arguments, strict=False):
        word = "" if x is None or x.dim() == 0 else word[-x.dim() :]
        tensors.append(None if x is None else (word, x.dtype))
        for at in range(1, len(word) + 1):
            sizes[word[-at]] = x.shape[-at]
    tied = bool(sizes.get("i", 0) != sizes.get("t", 0))
    kept = tuple([(axis, operator.index(sizes[axis])) for axis in sizes if axis not in "bitj"])
    options = tuple([_with_usual_numbers(option) for option in arguments[len(words) :]])
    return modes.constant(_trusted, *forms, arguments[0].device, tuple(tensors), kept, tied, options)


def _with_usual_numbers(option: Any) -> Any:
    """Replace the real numbers among some options, which change no code, and may follow a schedule."""
    if not hasattr(option, "_fields"):
        return option
    return type(option)(*[0.75 if isinstance(each, float) else each for each in option])


def _trusted(*call: Any) -> bool:
    key, device = (*call, precision()), call[3]
    if device in _failed or key in _passed:
        return device not in _failed
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False  # a check has to read its results, so this graph gets PyTorch's operators
    try:
        # A new thread has none of the caller's modes: no autocast, no tracer, no hooks on saved tensors.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(_error, *call).result()
        why = None if error <= 1 else f"is off by {error:.3g} times what rounding allows"
    except Exception as cause:  # a compiler fails in many ways
        why = f"could not run ({type(cause).__name__}: {str(cause).strip()[-300:]})"
    if why is None:
        _passed.add(key)
        return True
    _failed[device] = f"its kernel for {call[0].__name__} {why}"
    message = f"somcaps takes PyTorch's operators on {device}, not Triton, since {_failed[device]}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False


def _small(tensors: Sequence[Any], kept: Sequence[tuple[str, int]], tied: bool) -> list[Any]:
    """Draw small tensors. Their entries have few bits, so that no rounding decides a competition."""
    sizes = {"b": _SAMPLES, "i": _CHILDREN, "t": 3 if tied else _CHILDREN, "j": 5, **dict(kept)}
    generator = torch.Generator().manual_seed(0)

    def draw(word: str, dtype: torch.dtype) -> Tensor:
        values = torch.tensor([2.0, 1.0, -1.0, -2.0] if len(word) > 1 else [2.0, 1.0], device="cpu")
        picks = torch.randint(len(values), [sizes[axis] for axis in word], generator=generator, device="cpu")
        shrink = (sizes["i"] * sizes["K"] * sizes["D"]).bit_length() // 2 + 1 if "t" in word else 1
        return (values[picks] / 2**shrink).to(dtype)

    return [None if described is None else draw(*described) for described in tensors]


def _error(forward: Any, backward: Any, reference: Any, device: torch.device, *described: Any) -> float:
    """Return the worst error of the values and the gradients, as a multiple of what is allowed."""
    drawn, options = _small(*described[:3]), described[3]
    given = [None if x is None else x.to(device, copy=True) for x in drawn]
    exact = [x.double() if x is not None and x.is_floating_point() else x for x in drawn]
    leaves = [] if backward is None else [x.requires_grad_() for x in exact[:3] if x is not None]
    expected = reference(*exact, *options)
    expected = [expected] if isinstance(expected, Tensor) else list(expected)
    found = list(forward(*given, *options))
    found, kept = found[: len(expected)], found[len(expected) :]
    pairs = list(zip(found, expected, strict=True))
    if backward is None:  # it may write to its arguments
        pairs += [(x, y) for x, y in zip(given, exact, strict=True) if x is not None]
    else:
        grads = [torch.arange(x.numel(), device="cpu").cos().view(x.shape).float() for x in expected]
        needs = [at < len(leaves) for at in range(len(given))]
        # An output that has no gradient compiles to other code.
        for used in [range(len(grads))] + [[at] for at in range(len(grads)) if len(grads) > 1]:
            sent = [grad.to(device) if at in used else None for at, grad in enumerate(grads)]
            totals = [(expected[at] * grads[at]).sum() for at in used]
            by_reference = torch.autograd.grad(totals, leaves, retain_graph=True, allow_unused=True)
            by_kernels = backward(sent, needs, kept, *given, *options)
            pairs += [(x, y) for x, y in zip(by_kernels, by_reference, strict=False) if x is not None]
    return float(torch.stack([_apart(x, y.detach().double()) for x, y in pairs]).max())


def _apart(found: Tensor, exact: Tensor) -> Tensor:
    allowed = {torch.float32: _TOLERANCES[precision()], torch.int64: 1e-9}.get(found.dtype, 2e-2)
    return (found.cpu().double() - exact).norm() / (allowed * exact.norm() + 1e-5)
