"""``somcaps check``: hold each back end against the reference on this machine, and time it."""

import argparse
import copy
import platform
import statistics
import time
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

import somcaps
from somcaps._precision import rounds_products, takes_tf32
from somcaps.ops import gpu, library
from somcaps.ops.gpu import trust
from somcaps.training.error import TrainingError
from somcaps.training.processes import pick_device

ROUTERS: dict[str, dict[str, Any]] = {
    "SOMRouting": {"winners": "softmax"},  # rounding could change a hard winner
    "PerSampleSOMRouting": {},
    "DynamicRouting": {},
    "KMeansRouting": {},
}
#: B, I, Di, J and D: a size that leaves each tile short, and the layer of Sabour et al.
CHECKED, TIMED = (37, 48, 8, 10, 16), (128, 1152, 8, 10, 16)
_SECONDS = 1.0


class Row(NamedTuple):
    """One router on one back end. The error is None if the back end stepped aside."""

    router: str
    backend: str
    error: float | None
    ms: float


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: CUDA if there is one)")


def _layer(router: str, size: tuple[int, ...]) -> tuple[somcaps.CapsuleLayer, Tensor]:
    routing = getattr(somcaps, router)(*size[3:], **ROUTERS[router])
    layer = somcaps.CapsuleLayer(somcaps.ReducedVotes(*size[1:], gain=3.0), routing, backend="reference")
    return layer, somcaps.squash(torch.randn(size[:3]))


def _step(layer: somcaps.CapsuleLayer, children: Tensor) -> list[Tensor]:
    children = children.detach().requires_grad_()
    scores, capsules = layer(children)
    return [scores, capsules, *torch.autograd.grad(scores.square().sum(), [children, *layer.parameters()])]


def _error(router: str, backend: Any, device: torch.device) -> float | None:
    """Return the worst relative error of a training step, against materialised votes in float64."""
    layer, children = _layer(router, CHECKED)
    expected = _step(copy.deepcopy(layer).double(), children.double())
    layer.backend = backend
    found = _step(layer.to(device), children.to(device))
    if backend not in somcaps.explain(layer, children.to(device)).backends:
        return None
    errors = [(x.cpu() - y).norm() / y.norm() for x, y in zip(found, expected, strict=True)]
    return float(torch.stack(errors).detach().max())


def _milliseconds(router: str, backend: Any, device: torch.device) -> float:
    layer, children = _layer(router, TIMED)
    layer.backend, children = backend, children.to(device)
    layer.to(device)
    times: list[float] = []
    while len(times) < 3 or (sum(times[1:]) < _SECONDS and len(times) < 100):
        began = time.perf_counter()
        _step(layer, children)[-1].flatten()[0].item()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times[1:])


def _kernels(device: torch.device) -> tuple[str, str | None]:
    """Return the compiled back end for this kind of device, and why it cannot run, if it cannot."""
    if device.type == "cpu":
        return "cpp", None if library.current else library.missing
    return "triton", gpu.obstacle(device, True) or trust.distrust(device)


def _versions(device: torch.device, kernels: str, missing: str | None) -> str:
    where = (
        f"{platform.machine()} CPU with {torch.get_num_threads()} threads" if device.type == "cpu" else device
    )
    if device.type == "cuda":
        where = torch.cuda.get_device_name(device) + (", with TF32" if takes_tf32() else "")
    if missing is None and kernels == "triton":
        kernels += f" {import_module('triton').__version__}"  # its distribution has several names
    elif missing is None and library.current is not None:
        kernels += f" for {library.current.instruction_set}"
    programs = f"somcaps {somcaps.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    return f"{programs}\n{where}; {kernels if missing is None else f'no {kernels}: {missing}'}"


def _advice(router: str, sound: list[Row], device: torch.device) -> str:
    layer, children = _layer(router, TIMED)
    layer.backend = "auto"
    taken = somcaps.explain(layer.to(device), children.to(device)).backends
    times = {row.backend: row.ms for row in sound if row.router == router}
    default = next(name for name in ("triton", "cpp", "reference", "torch") if name in taken)
    best = min(times, key=times.__getitem__, default=default)
    if default in times and times[default] < 1.2 * times[best]:
        return f"{router}: set nothing; the default takes {default!r}"
    return f"{router}: set backend={best!r} on the layer; the default takes {default!r}"


def check(args: argparse.Namespace) -> None:
    """Check each back end against the reference on this machine, time it, and say what to set."""
    device = pick_device(args.device)
    kernels, missing = _kernels(device)
    tolerance = 5e-2 if rounds_products() else 1e-3
    print(_versions(device, kernels, missing))
    print(f"Training at B, I, Di, J, D = {', '.join(map(str, TIMED))}, and its speed-up over stored votes:\n")
    print(f"{'router':22}{'back end':11}{'error':>10}{'ms':>10}{'speed-up':>10}")
    rows: list[Row] = []
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for router in ROUTERS:
            for backend in ("reference", "torch", *([] if missing else [kernels])):
                row = Row(
                    router, backend, _error(router, backend, device), _milliseconds(router, backend, device)
                )
                rows.append(row)
                stored = next(each.ms for each in rows if each.router == router)
                error = "unused" if row.error is None else f"{row.error:.1e}"
                print(f"{router:22}{backend:11}{error:>10}{row.ms:10.2f}{stored / row.ms:10.1f}", flush=True)
        sound = [row for row in rows if row.error is not None and row.error <= tolerance]
        print("", *[_advice(router, sound, device) for router in ROUTERS], sep="\n")
    if wrong := [f"{row.router} on {row.backend!r}" for row in rows if row not in sound]:
        raise TrainingError(f"the reference disagrees with {', '.join(wrong)}; please report this table")
