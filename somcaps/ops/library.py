"""Load the compiled kernels, and call them. They link neither libtorch nor Python nor OpenMP."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from somcaps.ops import toolchain

FOLDER = Path(__file__).parent
KERNELS = ("rule_forward", "rule_backward", "compete", "map_step", "nearest", "norm_forward", "norm_backward")

_NUMBERS = """batch children child_dim columns parents dim norm euclidean
    steps move_norm capsule_norm accumulate summed cosine detach own_parents
    shared winners ranks use_similarity radical use_win_ratio skipped gaps wide threads"""
_POINTERS = """fork workspace x w c bias weights thetas grad_out grad_mass
    out mass trail held grad_x grad_w grad_c grad_weights map win_counts updates"""
_COUNTERS = ("win_counts", "updates")

#: An array of a call, or None, and the shape that the kernel will take it to have.
Array = tuple[Tensor | None, tuple[int, ...]]


class Call(ctypes.Structure):
    """The struct of csrc/call.h."""

    _fields_ = (
        *[(name, ctypes.c_int64) for name in _NUMBERS.split()],
        *[(name, ctypes.c_double) for name in ("rate", "sharpness", "reach")],
        *[(name, ctypes.c_void_p) for name in _POINTERS.split()],
    )


def _torchs_fork() -> int | None:
    """Return the address at which torch's own OpenMP runtime starts a parallel region, if it can be had.

    Threads of our own would fight torch's, which spin between operators, and a second runtime can abort.
    """
    if not torch.backends.openmp.is_available():
        return None
    own = [str(Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{kind}") for kind in ("so", "dylib")]
    # On Linux a preloaded runtime, such as Intel's, serves torch in place of the one that it links.
    names = [None, *own] if sys.platform == "linux" else own
    for name in names:
        with suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(name, os.RTLD_NOLOAD).GOMP_parallel, ctypes.c_void_p).value
    return None


_fork = _torchs_fork()


def _leave_openmp() -> None:
    # A forked child has the runtime's records of its threads, but not the threads, and would wait for ever.
    global _fork
    _fork = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


#: Makes an array for a kernel to write, whatever torch's default type and device are.
empty = partial(torch.empty, dtype=torch.float32, device=torch.device("cpu"))


class Library:
    """The kernels of one instruction set.

    Raises:
        OSError: If they cannot be loaded, or were built from other sources.
    """

    def __init__(self, instruction_set: str, folder: Path = FOLDER) -> None:
        self.instruction_set = instruction_set
        loaded = ctypes.CDLL(str(folder / toolchain.library_name(instruction_set)))
        loaded.somcaps_fingerprint.restype = ctypes.c_char_p
        if loaded.somcaps_fingerprint().decode() != toolchain.fingerprint():
            raise OSError("they were built from other sources; install somcaps again")
        self._kernels: dict[str, Any] = {name: getattr(loaded, f"somcaps_{name}") for name in KERNELS}
        for kernel in self._kernels.values():
            kernel.argtypes, kernel.restype = [ctypes.POINTER(Call)], ctypes.c_int64

    def run(self, kernel: str, arrays: dict[str, Array], **numbers: float) -> Call:
        """Check the arrays, and run a kernel with torch's number of threads. A strided array is copied."""
        call, copies = Call(threads=torch.get_num_threads(), fork=_fork, **numbers), []
        for name, (tensor, shape) in arrays.items():
            if tensor is None:
                continue
            dtype = torch.int64 if name in _COUNTERS else torch.float32
            if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and 0 not in shape):
                raise ValueError(
                    f"{name} must be a CPU tensor of {dtype} and shape {tuple(shape)} that is not empty, got "
                    f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
                )
            if tensor.is_neg() or not tensor.is_contiguous():
                copies.append(tensor := tensor.resolve_neg().contiguous())
            setattr(call, name, tensor.data_ptr())
        if needed := self._kernels[kernel](call):
            # From torch's allocator, so that it shows in a profile, and a lack of memory is an exception.
            workspace = empty(needed)
            call.workspace = workspace.data_ptr()
            self._kernels[kernel](call)
        return call


def instruction_sets() -> list[str]:
    """Return those that this processor runs, the fastest first. ``ATEN_CPU_CAPABILITY`` can lower them."""
    names, best = list(toolchain.INSTRUCTION_SETS), torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(best) if best in names else -1 :]


def load(folder: Path = FOLDER) -> tuple[Library | None, str | None]:
    """Return the best library that loads, or else why none does."""
    why = "the C++ kernels were not built; install somcaps with pip and a C++ compiler"
    with suppress(OSError):
        note = (folder / toolchain.NOTE).read_text(encoding="utf-8").splitlines()[0]
        why = f"the C++ kernels were not built: {note}"
    for name in instruction_sets():
        if (folder / toolchain.library_name(name)).exists():
            try:
                return Library(name, folder), None
            except (OSError, AttributeError) as error:
                why = f"the C++ kernels did not load: {error}"
    return None, why


current, missing = load()
