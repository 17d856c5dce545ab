"""The dispatcher: which back end takes an operation, and why the others do not.

Every threshold that decides between two ways of computing the same thing stands here.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from somcaps._checks import check_choice
from somcaps.ops import gpu, library, modes
from somcaps.ops.gpu import trust
from somcaps.ops.gpu.launching import padded

Backend = Literal["auto", "triton", "cpp", "torch", "reference"]
REQUESTS: tuple[Backend, ...] = get_args(Backend)
VARIABLE = "SOMCAPS_BACKEND"

Tensors = Sequence[Tensor | None]

_BACKENDS = ("triton", "cpp", "torch")
# The operations that each compiled back end has.
_KERNELS = {
    "triton": ("iterate", "compete", "normalized_sum", "similarity", "weighted_sum"),
    "cpp": ("iterate", "compete", "normalized_sum"),
}
_APART = "a rule that takes similarities and sums apart, as hard winners do, and not as soft steps"
# These are one matrix product, or two small ones. They are left to PyTorch even by a back end that is forced.
_PRODUCTS = ("sum", "total_similarity", "map_similarity", "pooled_sum", "tied_products")
# These do less work than materialising the votes would, at any size.
_FOLDED = (*_PRODUCTS, "compete")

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
# Up to this many floats, the C++ kernels hold the votes and the couplings, where they would form them again.
MOST_HELD = 2**20
# Up to this many entries, a normaliser saves launches by taking its lengths in float64.
FEW_ENTRIES = 2**18
# The GPU kernels hold a whole capsule in registers, and a competition holds all its parents there.
WIDEST_PARENT = 1024
MOST_COMPETING = 128
LARGEST_MAP = 4096
# Times the size of a child, padded, more parents would not fit in the shared memory of most GPUs.
LARGEST_CONTEST = 8192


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


def _obstacle(backend: str, forced: bool, dtype: torch.dtype, device: torch.device) -> str | None:
    """Return why a compiled back end cannot take tensors of this type and device, if it cannot."""
    if backend == "triton":
        why = modes.constant(gpu.obstacle, device, forced)
    elif library.current is None:
        why = library.missing
    else:
        why = None if device.type == "cpu" else f"the tensors are on {device.type}, not the CPU"
    if why is None and not forced and modes.exporting():
        return "an exported program is to hold PyTorch's operators only"
    return why or (None if dtype == torch.float32 else f"it takes float32, and got {dtype}")


@dataclass
class Plan:
    """Which back end takes each operation on votes of one signature. A choice is made once, and then kept."""

    request: str
    children: torch.Size  # (B, I, Di)
    weight: torch.Size  # (K, D, T, Di)
    dtype: torch.dtype
    device: torch.device
    odd: str | None  # why only PyTorch's own operators will do
    eager: bool  # whether these are plain tensors in eager code
    distrust: str | None  # why the GPU kernels are no longer used on the device
    kernels: object  # the C++ ones, so that others get another plan

    def __post_init__(self) -> None:
        self._choices: dict[tuple[str, str | None], Choice] = {}
        #: Whether PyTorch runs a whole rule, on votes that it materialises a few samples at a time.
        self.in_blocks = self.eager and _in_blocks(self.children, self.weight, self.device)

    def choose(self, operation: str, formed: str | None = None, others: Tensors = ()) -> str:
        """Return an operation's back end, given why the votes must be ``formed``, and its ``others``."""
        if not self.eager:
            return _note(self._decide(operation, formed))
        for tensor in others:
            if tensor is not None and type(tensor) not in modes.PLAIN:
                formed = f"a tensor is a {type(tensor).__name__}"
        choice = self._choices.get((operation, formed))
        if choice is None:
            choice = self._choices[operation, formed] = self._decide(operation, formed)
        if (log := _log.get()) is not None:
            log.append(choice)
        return choice.backend

    def _decide(self, operation: str, formed: str | None) -> Choice:
        passed: dict[str, str] = {}
        for backend in _BACKENDS:
            forced, compiled = self.request == backend, backend != "torch"
            if not (forced or self.request == "auto" or (not compiled and self.request in _KERNELS)):
                why: str | None = f"{self.request!r} was asked for"
            else:
                why = formed or (self._lacking(backend, operation) if compiled else None)
            if why and forced and operation not in (*_PRODUCTS, "distances") and 0 not in self.children:
                _refuse(backend, why)
            why = why or self._unfit(backend, operation)
            if why is None:
                return Choice(operation, backend, passed)
            passed[backend] = why
        return Choice(operation, "reference", passed)

    def _lacking(self, backend: str, operation: str) -> str | None:
        """Return why a compiled back end cannot serve an operation, if it cannot."""
        if operation in _PRODUCTS:
            return "it is a plain matrix product"
        why = _obstacle(backend, self.request == backend, self.dtype, self.device) or self.odd
        if why is None and operation not in _KERNELS[backend]:
            return f"it has no kernel for {operation if operation == 'distances' else _APART}"
        return why

    def _unfit(self, backend: str, operation: str) -> str | None:
        """Return why a back end that can serve is not taken for these votes, if it is not."""
        (batch, count, child_dim), (columns, dim, _, _) = self.children, self.weight
        if backend != "torch" and 0 in (batch, count):
            return "there are no votes"
        if backend == "triton":
            limit = f"it takes children up to size {WIDEST_CHILD[backend]}, and parents up to {WIDEST_PARENT}"
            return limit if child_dim > WIDEST_CHILD[backend] or dim > WIDEST_PARENT else self.distrust
        whole = backend == "torch" and operation == "iterate" and self.in_blocks
        if whole or self.request != "auto" or operation in _FOLDED:
            return None
        # PyTorch's products hold a child for each vote, so they still pay where the votes are far wider.
        if child_dim > WIDEST_CHILD[backend] and not (backend == "torch" and 2 * child_dim <= dim):
            return f"children of size {child_dim} are cheaper to multiply once, into materialised votes"
        if backend == "cpp" or modes.exporting():  # an exported program serves every batch size
            return None
        if batch < FEWEST_SAMPLES * child_dim:
            return "the batch is so small that materialising its votes is cheaper"
        narrow = self.device.type != "cpu" and dim <= NARROWEST_RATIO * child_dim
        if narrow and batch * count * columns * dim <= ACCELERATOR_BLOCK:
            return "on an accelerator, materialised votes of this size move fewer bytes"
        return None

    def for_tied(self) -> str:
        """Return the back end for tied votes. "cpp" takes them with a copy of the matrices for each child."""
        request, (columns, dim, types, child_dim) = self.request, self.weight
        if request == "auto" and columns > 1 and self._lacking("cpp", "iterate") is None:
            request = "cpp" if 0 < self.children[1] // types * child_dim * dim <= SMALL_TIED else request
        if request == "cpp" or (request == "triton" and columns > 1):
            return request
        shared = "shared votes are no larger than their products"
        return self.choose("tied_products", shared if columns == 1 else None)


# Plans hold no tensors and belong to no module, so none is pickled, copied or left stale.
kept_plans = lru_cache(512)(Plan)


def plan(request: str, children: Tensor, weight: Tensor) -> Plan:
    """Return the plan for the votes of these children and matrices, given a layer's ``backend``."""
    request, compiling, device = requested(request), torch.compiler.is_compiling(), weight.device
    odd = modes.needs_plain_code((children, weight), compiling)
    eager = odd is None and not compiling  # a tracer's sizes cannot be looked up
    distrust = modes.constant(trust.distrust, device) if request == "triton" else None
    signature = request, children.shape, weight.shape, weight.dtype, device, odd, eager, distrust
    return kept_plans(*signature, library.current) if eager else Plan(*signature, None)


def _in_blocks(children: torch.Size, weight: torch.Size, device: torch.device) -> bool:
    untied = device.type != "cpu" and weight[2] == children[1]
    return untied and weight[1] <= NARROWEST_RATIO * children[2] and 0 not in children


def _refuse(backend: str, why: str) -> None:
    if backend in _KERNELS:
        raise RuntimeError(
            f"the back end {backend!r} was asked for, by backend= or {VARIABLE}, and cannot serve "
            f"this layer: {why}. With 'auto', the best that can is taken."
        )


def _note(choice: Choice) -> str:
    if not torch.compiler.is_compiling() and (log := _log.get()) is not None:
        log.append(choice)
    return choice.backend


def without_plan(request: str, why: str) -> None:
    """Note that a layer routes materialised votes, or refuse that if a compiled back end is forced."""
    _refuse(requested(request), why)
    _note(Choice("routing", "reference", dict.fromkeys(_BACKENDS, why)))


def _takes_small(request: str, x: Tensor) -> bool:
    """Return whether Triton takes a small operation, which has no votes to materialise."""
    if request != "triton" or _obstacle("triton", True, x.dtype, x.device) or modes.needs_plain_code((x,)):
        return False
    return modes.constant(trust.distrust, x.device) is None


def fuses(request: str, parents: Tensor, start: Tensor) -> bool:
    """Return whether one GPU kernel takes a shared map's update. A compiler fuses the plain code itself."""
    fit = parents.numel() <= LARGEST_MAP and parents.is_contiguous() and start.dtype == parents.dtype
    return fit and not modes.watched() and _takes_small(requested(request), parents)


def holds_contest(parents: int, child_dim: int) -> bool:
    """Return whether one GPU kernel can hold a competition of this many parents."""
    return parents <= MOST_COMPETING and padded(parents) * padded(child_dim) <= LARGEST_CONTEST


def for_nearest(request: str, points: Tensor) -> str:
    """Return the back end of a search."""
    request = requested(request)
    if request in ("auto", "cpp") and points.is_cpu and library.current is not None:
        return "cpp"
    return request if request == "reference" else "torch"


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
    if request == "reference" or x.dim() == 0 or x.numel() == 0 or modes.needs_plain_code((x,), False):
        return None
    if request in ("auto", "cpp") and x.is_cpu and x.dtype == torch.float32 and library.current is not None:
        return "cpp"
    if x.shape[-1] <= WIDEST_PARENT and _takes_small(request, x):
        return "triton"
    return None if x.is_cpu else "torch"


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
    most = CPU_BLOCK if on_cpu else ACCELERATOR_BLOCK
    return modes.needs_plain_code(tensors) is not None or entries <= most
