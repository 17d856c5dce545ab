"""Training steps on a CUDA GPU, timed by device events: eager, compiled and in a CUDA graph.

    python -m benchmarks.gpu [--only usual large sizes maps]
    python -m benchmarks.gpu --only host     # needs no GPU

Kernels are compiled first, in several processes that share Triton's cache, and then timed in one.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import somcaps
from benchmarks import speed
from benchmarks._measure import RESULTS, Step, interleaved_ms, machine, peak_mb, save
from benchmarks.speed import Baseline, Build, Size
from somcaps.ops import gpu
from somcaps.ops.gpu import trust
from somcaps.ops.gpu.launching import Launch
from somcaps.ops.nearest import nearest

CUDA, RUNS = torch.device("cuda"), 3
ROUTERS: dict[str, Any] = {
    "SOM": somcaps.SOMRouting,
    "per-sample SOM": somcaps.PerSampleSOMRouting,
    "dynamic": somcaps.DynamicRouting,
    "dynamic, detach": partial(somcaps.DynamicRouting, detach=True),
    "k-means": somcaps.KMeansRouting,
    "literal SOM": partial(somcaps.PerSampleSOMRouting, rule="literal"),
}
BACKENDS = ("triton", "torch", "reference")
NAMED = {"usual": Size(), "large": Size(512, 4608, 8, 10, 32)}
# The corners of the range of sizes in which "auto" may take Triton, and some sizes between them.
SIZES = [
    Size(batch, children, child_dim, parents, dim)
    for child_dim, dim in ((4, 4), (8, 16), (16, 16), (7, 15), (32, 32), (16, 64))
    for batch, children, parents in (
        (1, 16, 2),
        (1, 1152, 10),
        (64, 64, 10),
        (128, 1152, 10),
        (8192, 32, 16),
        (32, 288, 100),
    )
]
# Points, their size, and nodes.
MAPS = [(60_000, 784, 400), (1_000_000, 7, 900), (480_000, 34, 900), (16_384, 32, 65_536)]


@contextmanager
def without_launches(stub: bool = True) -> Iterator[list[str]]:
    """Let CPU tensors take the Triton back end. Yield the kernels that would have been launched.

    Each call still asks whether its kernels have been checked. Only that first comparison is left out.
    """
    launches: list[str] = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(gpu, INTERPRETED=True, _INSTALLED=True))
        stack.enter_context(mock.patch.dict(os.environ, SOMCAPS_BACKEND="triton"))
        stack.enter_context(mock.patch.multiple(trust, _error=lambda *_: 0.0, _passed=set()))
        if stub:
            stack.enter_context(
                mock.patch.object(Launch, "__call__", lambda self, *_: launches.append(self.kernel))
            )
        yield launches


def as_if_on_gpu() -> AbstractContextManager[object]:
    """Return a context in which CPU tensors take the branches that are meant for a GPU."""
    import_module("torch._dynamo")  # which notes the attributes of a tensor as it is imported
    return mock.patch.object(torch.Tensor, "is_cpu", False)


def compiled_baseline(size: Size) -> nn.Module:
    module = Baseline(size)
    module.compile(fullgraph=True, dynamic=False)
    return module


def builds(section: str) -> dict[str, Build]:
    routers = (
        ROUTERS
        if section in NAMED
        else {name: ROUTERS[name] for name in ("SOM", "per-sample SOM", "k-means")}
    )
    ours = {
        f"{name}: {backend}": partial(speed.layer, router=router, backend=backend)
        for name, router in routers.items()
        for backend in BACKENDS
    }
    peers = {"baseline, compiled": compiled_baseline, "nn.Linear": speed.linear} if section in NAMED else {}
    return {"baseline": Baseline, **peers, **ours}


def event_ms(step: Step, seconds: float) -> float:
    """Return a step's mean time, over about this long. The host may run ahead, as it does in training."""
    count = 1
    for _ in range(2):
        begin, end = torch.cuda.Event(True), torch.cuda.Event(True)
        begin.record()
        for _ in range(count):
            step()
        end.record()
        end.synchronize()
        ms = begin.elapsed_time(end) / count
        count = min(max(int(1e3 * seconds / ms), 1), 500)
    return ms


def captured(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def kernels(step: Step) -> dict[str, list[float]]:
    """Return the microseconds of each kernel that a step launches."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    found: dict[str, list[float]] = {}
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            found.setdefault(event.name[:40], []).append(round(event.device_time, 1))
    return found


def training_step(name: str, build: Build, size: Size) -> Step:
    """Return a warm step. The variable keeps the other back ends from borrowing Triton's normalisers."""
    backend, step = name.partition(": ")[2], speed.steps(build, size, CUDA)[0]

    def run() -> None:
        os.environ["SOMCAPS_BACKEND"] = backend if backend in ("torch", "reference") else "auto"
        step()

    run(), run()
    return run


def measure(section: str, size: Size) -> dict[str, Any]:
    """Return each layer's times in each of three runs, in which the layers take turns."""
    steps = {name: training_step(name, build, size) for name, build in builds(section).items()}
    rows: dict[str, Any] = {name: {"eager_ms": [], "graph_ms": []} for name in steps}
    for _ in range(RUNS):
        for name, step in steps.items():
            rows[name]["eager_ms"].append(round(event_ms(step, 0.04 if section in NAMED else 0.004), 4))
    for name, step in steps.items():
        if section in NAMED or name.endswith(("SOM: triton", "baseline")):
            replay = captured(step)
            rows[name]["graph_ms"] = [round(event_ms(replay, 0.003), 4) for _ in range(RUNS)]
            del replay
        if section in NAMED:
            each = kernels(step)
            rows[name] |= {"launches": sum(map(len, each.values())), "peak_mb": peak_mb(step, CUDA)}
            rows[name] |= {"kernels_us": each} if name.endswith("triton") else {}
    return rows


def search(backend: Any, size: tuple[int, int, int]) -> Step:
    points, nodes = torch.randn(size[:2], device=CUDA), torch.randn(size[2], size[1], device=CUDA)
    if backend == "cdist":
        return lambda: [torch.cdist(part, nodes).argmin(1) for part in points.split(2**28 // size[2])]
    return partial(nearest, points, nodes, backend=backend)


def searches() -> dict[str, Any]:
    steps = {(size, name): search(name, size) for size in MAPS for name in ("torch", "cdist")}
    return {
        f"{name}: {size}": [round(event_ms(step, 0.005), 4) for _ in range(RUNS)]
        for (size, name), step in steps.items()
    }


def host() -> dict[str, Any]:
    """Return the host's own time for a step on the Triton back end, on a layer too small to add any."""
    size, names = Size(2, 16, 8, 10, 16), ("SOM", "per-sample SOM", "dynamic")
    layers = {name: partial(speed.layer, router=ROUTERS[name], backend="triton") for name in names}
    cpu = torch.device("cpu")
    with without_launches(), as_if_on_gpu():
        steps = {
            name: speed.steps(build, size, cpu)[0]
            for name, build in (layers | {"nn.Linear": speed.linear}).items()
        }
        runs = [interleaved_ms(steps, cpu, 300) for _ in range(RUNS)]
    return {name: [run[name] for run in runs] for name in steps}


def warm(job: tuple[str, str, Any]) -> None:
    section, name, size = job
    training_step(name, builds(section)[name], size)


def compile_all(sections: list[str], workers: int) -> None:
    jobs: list[tuple[str, str, Any]] = []
    for section in sections:
        sizes = {"sizes": SIZES[2::6], "maps": [], "host": []}.get(section, [NAMED.get(section)])
        names = [x for x in builds(section) if x.endswith(("triton", "compiled"))]
        jobs += [(section, name, size) for name in names for size in sizes]
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        pool.map(warm, jobs, 1)


def main() -> None:
    sections: dict[str, Callable[[], Any]] = {
        name: partial(measure, name, size) for name, size in NAMED.items()
    }
    sections |= {"sizes": lambda: {str(tuple(size)): measure("sizes", size) for size in SIZES}}
    sections |= {"maps": searches, "host": host}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument(
        "--workers", type=int, default=min(os.cpu_count() or 1, 12), help="0 compiles as it goes"
    )
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu.json")
    args = parser.parse_args()
    if args.only != ["host"]:
        if not torch.cuda.is_available():
            parser.error(f"it needs a CUDA GPU, and torch {torch.__version__} finds none")
        if args.workers:
            compile_all(args.only, args.workers)
    results = json.loads(args.out.read_text(encoding="utf-8")) if args.out.exists() else {}
    for section in args.only:
        began, described = time.monotonic(), machine(torch.device("cpu"))
        if section != "host":
            described = machine(CUDA) | {
                "host": described["device"],
                "triton": import_module("triton").__version__,
            }
        results[section] = {"machine": described, "rows": (rows := sections[section]())}
        save(args.out, results)
        print(f"{section}: {time.monotonic() - began:.0f} s", flush=True)
        for name, row in rows.items() if section in NAMED else ():
            eager, graph = (statistics.median(row[key]) for key in ("eager_ms", "graph_ms"))
            others = f"{row['launches']:5} launches{row['peak_mb']:9.0f} MB"
            print(f"  {name:32}{eager:9.3f} ms{graph:9.3f} in a graph{others}")


if __name__ == "__main__":
    main()
