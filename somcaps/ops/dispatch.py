"""The dispatcher: which back end takes an operation, and why the others do not.

Every threshold that decides between two ways of computing the same thing stands here.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from somcaps._checks import check_choice
from somcaps.ops import gpu, library, modes
from somcaps.ops.gpu import trust

if TYPE_CHECKING:
    from somcaps.ops.rule import SoftRule

Backend = Literal["auto", "triton", "cpp", "torch", "reference"]
REQUESTS: tuple[Backend, ...] = get_args(Backend)
VARIABLE = "SOMCAPS_BACKEND"

Tensors = Sequence[Tensor | None]

# The operations that each compiled back end has.
_KERNELS = {
    "triton": ("iterate", "compete", "normalized_sum", "similarity", "weighted_sum", "distances"),
    "cpp": ("iterate", "compete", "normalized_sum"),
}
_APART = "a rule that takes similarities and sums apart, as hard winners do, and not as soft steps"
# These are one matrix product, or two small ones. They are left to PyTorch even by a back end that is forced.
_PRODUCTS = ("sum", "sum_alone", "total_similarity", "map_similarity", "pooled_sum", "tied_products")
# These do less work than materialising the votes would, at any size.
_FOLDED = ("sum_alone", "total_similarity", "map_similarity", "pooled_sum", "compete", "tied_products")

# Entries in an intermediate of the PyTorch path. A CPU wants it in its cache. On an accelerator a launch
# costs more than a cache miss, and blocks are there only to bound the memory, at 256 MB.
CPU_BLOCK = 2**20
ACCELERATOR_BLOCK = 2**26
# A vote-free step multiplies about three times as much as one on materialised votes, and saves their trips
# through memory. Past these sizes of a child, that no longer pays.
WIDEST_CHILD = {"triton": 128, "cpp": 32, "torch": 16}
# PyTorch's products go over the matrices many times, which pays only with this many samples for each entry
# of a child. With fewer, the votes are little larger than the matrices.
FEWEST_SAMPLES = 4
# An accelerator's time goes to moving bytes. For each vote, a training step of two iterations moves 12 D
# floats on materialised votes and 36 Di in PyTorch's vote-free products. So those pay only if D > 3 Di.
NARROWEST_RATIO = 3
# Up to this many multiplications for one type's tied votes at one parent, their two products are too small to
# run well, and the C++ kernels are faster, on a copy of the matrices for each child.
SMALL_TIED = 2048
# The GPU kernels hold a whole capsule in registers, and a competition holds all its parents there.
WIDEST_PARENT = 1024
MOST_COMPETING = 128
LARGEST_MAP = 4096


class Choice(NamedTuple):
    """What ran one operation.

    Attributes:
        operation: Such as "iterate".
        backend: "triton", "cpp", "torch" or "reference".
        passed_over: Why each back end that comes before it in that order did not.
    """

    operation: str
    backend: str
    passed_over: Mapping[str, str]


_log: ContextVar[list[Choice] | None] = ContextVar("somcaps_choices", default=None)


@contextmanager
def record() -> Iterator[list[Choice]]:
    """Collect the choices that eager code makes for operations on votes."""
    outer, choices = _log.get(), list[Choice]()
    token = _log.set(choices)
    try:
        yield choices
    finally:
        _log.reset(token)
        if outer is not None:
            outer.extend(choices)


def requested(backend: str) -> str:
    """Return ``backend`` or, for "auto", what the environment asks for."""
    if backend != "auto":
        return backend
    asked = os.environ.get(VARIABLE)
    return check_choice(VARIABLE, asked, REQUESTS) if asked else "auto"


def _obstacle(backend: str, tensors: Tensors, forced: bool) -> str | None:
    """Return why a compiled back end cannot take these tensors, if it cannot. The first may be narrow."""
    first: Tensor = tensors[0]  # type: ignore[assignment]
    if backend == "triton":
        why = modes.constant(gpu.obstacle, first.device, forced)
    elif library.current is None:
        why = library.missing
    else:
        why = None if first.is_cpu else f"the tensors are on {first.device.type}, not the CPU"
    if why is not None:
        return why
    if modes.exporting() and not forced:
        return "an exported program is to hold PyTorch's operators only"
    device = first.device
    for tensor in tensors[first.element_size() == 2 :]:
        if tensor is not None and (tensor.dtype != torch.float32 or tensor.device != device):
            return f"it takes float32 on one device, and got {tensor.dtype} on {tensor.device}"
    return modes.needs_plain_code(tensors)


def _lacking(backend: str, operation: str, tensors: Tensors, forced: bool) -> str | None:
    """Return why a compiled back end cannot serve an operation on votes, if it cannot."""
    if operation in _PRODUCTS:
        return "it is a plain matrix product"
    why = _obstacle(backend, tensors, forced)
    if why is None and operation not in _KERNELS[backend]:
        return f"it has no kernel for {operation if operation == 'distances' else _APART}"
    return why


def _unfit(backend: str, operation: str, children: Tensor, weight: Tensor, forced: bool) -> str | None:
    """Return why a back end that can serve is not taken for these votes, if it is not."""
    (batch, count, child_dim), (columns, dim) = children.shape, weight.shape[:2]
    if backend != "torch" and 0 in (batch, count):
        return "there are no votes"
    if backend == "triton":
        if child_dim > WIDEST_CHILD[backend] or dim > WIDEST_PARENT:
            return f"it takes children up to size {WIDEST_CHILD[backend]}, and parents up to {WIDEST_PARENT}"
        return modes.constant(trust.distrust, children.device)
    if forced or operation in _FOLDED:
        return None
    if backend == "torch" and operation == "iterate" and _in_blocks(children, weight):
        return None
    # PyTorch's products hold a child for each vote, so they still pay where the votes are far wider.
    if child_dim > WIDEST_CHILD[backend] and not (backend == "torch" and 2 * child_dim <= dim):
        return f"children of size {child_dim} are cheaper to multiply once, into materialised votes"
    if backend == "cpp" or modes.exporting():  # an exported program serves every batch size
        return None
    if batch < FEWEST_SAMPLES * child_dim:
        return "the batch is so small that materialising its votes is cheaper"
    if (
        not children.is_cpu
        and dim <= NARROWEST_RATIO * child_dim
        and batch * count * columns * dim <= ACCELERATOR_BLOCK
    ):
        return "on an accelerator, materialised votes of this size move fewer bytes"
    return None


def _in_blocks(children: Tensor, weight: Tensor) -> bool:
    """Return whether PyTorch is to run a whole rule on votes that it materialises a few samples at a time."""
    if children.is_cpu or not may_cut((children, weight)) or weight.shape[2] != children.shape[1]:
        return False
    return weight.shape[1] <= NARROWEST_RATIO * children.shape[2] and children.numel() > 0


def _note(operation: str, backend: str, passed: Mapping[str, str]) -> str:
    if not torch.compiler.is_compiling() and (log := _log.get()) is not None:
        log.append(Choice(operation, backend, passed))
    return backend


def choose(operation: str, request: str, tensors: Tensors, formed: str | None = None) -> str:
    """Return the back end that takes an operation on votes.

    Args:
        operation: Its name.
        request: A layer's ``backend``.
        tensors: Its tensors, starting with the children and the matrices.
        formed: Why the votes must be materialised, if they must.

    Raises:
        RuntimeError: If a compiled back end is forced, and cannot serve.
    """
    request = requested(request)
    passed: dict[str, str] = {}
    for backend in ("triton", "cpp", "torch"):
        forced, compiled = request == backend, backend != "torch"
        if not (forced or request == "auto" or (not compiled and request in _KERNELS)):
            why: str | None = f"{request!r} was asked for"
        else:
            why = formed or (_lacking(backend, operation, tensors, forced) if compiled else None)
        empty = len(tensors) > 0 and 0 in tensors[0].shape  # type: ignore[union-attr]
        if why and forced and compiled and operation not in (*_PRODUCTS, "distances") and not empty:
            raise RuntimeError(
                f"the back end {backend!r} was asked for, by backend= or {VARIABLE}, and cannot serve "
                f"this layer: {why}. With 'auto', the best that can is taken."
            )
        why = why or _unfit(backend, operation, tensors[0], tensors[1], request != "auto")  # type: ignore[arg-type]
        if why is None:
            return _note(operation, backend, passed)
        passed[backend] = why
    return _note(operation, "reference", passed)


def takes_whole(backend: str, rule: "SoftRule", vote_norm: str | None, tensors: Tensors) -> bool:
    """Return whether the back end that was chosen for "iterate" takes this rule as one operation."""
    children, weight, start, weights, bias = tensors
    if backend in ("cpp", "reference") or children is None or weight is None:
        return backend == "cpp"
    plain = (
        rule.metric == "dot" and not rule.cosine and vote_norm is None and weights is None and bias is None
    )
    if not plain or (start is not None and start.requires_grad and torch.is_grad_enabled()):
        return False
    return backend == "triton" or _in_blocks(children, weight)


def takes_contest(backend: str, num_parents: int, vote_norm: str | None, euclidean: bool) -> bool:
    """Return whether the back end that was chosen for "compete" takes this competition as one operation."""
    plain = vote_norm is None and not euclidean and num_parents <= MOST_COMPETING
    return backend == "cpp" or (backend == "triton" and plain)


def _takes_small(request: str, tensors: Tensors) -> bool:
    """Return whether Triton takes a small operation, which has no votes to materialise."""
    if request != "triton" or _obstacle("triton", tensors, True) is not None:
        return False
    return modes.constant(trust.distrust, tensors[0].device) is None  # type: ignore[union-attr]


def fuses(request: str, parents: Tensor, start: Tensor) -> bool:
    """Return whether one GPU kernel takes a shared map's update. A compiler fuses the plain code itself."""
    if modes.watched() or parents.numel() > LARGEST_MAP or not parents.is_contiguous():
        return False
    return _takes_small(requested(request), (start, parents))


def for_nearest(request: str, points: Tensor, ranks: int, plain: bool) -> str:
    """Return the back end of a search, which is ``plain`` if it is Euclidean and has no gaps."""
    request = requested(request)
    if plain and ranks <= 2 and points.shape[0] > 0 and _takes_small(request, (points,)):
        return "triton"
    if request in ("auto", "cpp") and points.is_cpu and library.current is not None:
        return "cpp"
    return request if request == "reference" else "torch"


def for_tied(request: str, children: Tensor, weight: Tensor) -> str:
    """Return the back end for tied votes. "cpp" takes them with a copy of the matrices for each child."""
    request, (columns, dim, types, child_dim) = requested(request), weight.shape
    if request == "auto" and columns > 1 and _obstacle("cpp", (children, weight), False) is None:
        request = "cpp" if 0 < children.shape[1] // types * child_dim * dim <= SMALL_TIED else request
    if request == "cpp" or (request == "triton" and columns > 1):
        return request
    formed = "shared votes are no larger than their products" if columns == 1 else None
    return choose("tied_products", request, (children, weight), formed)


def ties_moments(children: Tensor, weight: Tensor) -> bool:
    """Return whether tied votes' squares are cheaper to take from the products of a child's entries."""
    parents, dim, types, size = weight.shape
    features, positions = size * (size // 2 + 2), children.shape[1] // types
    # A multiplication inside a matrix product costs about an eighth of a pass over a materialised entry.
    return (
        not modes.exporting()
        and features <= parents * dim
        and features * (positions + 2 * dim) < 16 * positions * dim
    )


def for_resize(x: Tensor, norm: str) -> str | None:
    """Return the back end for a normaliser of ``x``, or None for plain code, which a compiler fuses."""
    request = "reference" if torch.compiler.is_compiling() else requested("auto")
    if request == "reference" or x.dim() == 0 or x.numel() == 0:
        return None
    if request in ("auto", "cpp") and x.is_cpu and _obstacle("cpp", (x,), False) is None:
        return "cpp"
    if x.shape[-1] <= WIDEST_PARENT and _takes_small(request, (x,)):
        return "triton"
    return None if x.is_cpu or modes.needs_plain_code((x,)) else "torch"


def may_cut(tensors: Tensors) -> bool:
    """Return whether this is eager code on plain tensors, which may loop over blocks."""
    return not torch.compiler.is_compiling() and modes.needs_plain_code(tensors) is None


def block(entries: int, device: torch.device) -> int:
    """Return how many things make a block, if each adds this many entries to an intermediate."""
    return max(1, (CPU_BLOCK if device.type == "cpu" else ACCELERATOR_BLOCK) // max(1, entries))


def cut(count: int, entries: int, device: torch.device) -> list[slice]:
    """Return the blocks of ``count`` such things."""
    step = block(entries, device)
    return [slice(start, start + step) for start in range(0, count, step)]


def fits(entries: int, tensors: Tensors) -> bool:
    """Return whether to take an intermediate of this many entries whole, as plain tensor code."""
    on_cpu = tensors[0].is_cpu  # type: ignore[union-attr]
    # On an accelerator the compiler fuses the plain code, which leaves it nothing to gain from blocks.
    if modes.exporting() or (torch.compiler.is_compiling() and not on_cpu):
        return True
    return modes.needs_plain_code(tensors) is not None or entries <= (
        CPU_BLOCK if on_cpu else ACCELERATOR_BLOCK
    )
