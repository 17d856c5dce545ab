"""Time each GPU product on many tiles, to choose those of somcaps/ops/gpu/plans.py.

    python -m benchmarks.tiles

A tile is scored by the geometric mean of its times at the usual size and on the large layer.
"""

import argparse
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from benchmarks._measure import RESULTS, machine, save
from benchmarks.gpu import CUDA, NAMED
from benchmarks.speed import Size
from somcaps.ops.gpu import plans
from somcaps.ops.gpu.plans import Plan, Tile

# Samples, columns, warps and stages.
SHAPES = [
    *[(64, 64, 4, stages) for stages in (1, 2, 3)],
    *[(16, 64, 1, 2), (32, 64, 2, 2), (32, 64, 4, 3), (128, 64, 4, 2), (128, 64, 8, 2)],
    *[(64, 32, 4, 2), (128, 32, 4, 3), (16, 128, 4, 2), (32, 128, 4, 2), (64, 128, 4, 2)],
]


@cache
def tensors(size: Size) -> list[torch.Tensor]:
    batch, count, child_dim, parents, dim = size
    shapes = size[:3], (parents, dim, count, child_dim), (2, batch, parents, dim), (2, count, parents, batch)
    return [torch.randn(shape, device=CUDA) for shape in shapes]


def product(name: str, tile: Tile, size: Size) -> Callable[[], None]:
    """Return one product as per-sample SOM routing launches it."""
    (x, w, c, a), (batch, count, child_dim, parents, dim) = tensors(size), size
    options = {"similarity": (True,), "gather": ()}.get(name, (2, 0))
    with mock.patch.dict(plans.TILES, {name: tile}):
        launch = Plan((batch, count, child_dim, parents, dim, count), "tf32x3", CUDA).launch(name, *options)
    out = w.new_empty(
        launch.grid[1], {"similarity": a[0], "gather": c[0], "scatter": x, "outer": w}[name].numel()
    )
    given = {"similarity": (x, w, c, None, out, 0, 0), "gather": (x, w, a, 0, out)}
    return lambda: launch(*given.get(name, (w if name == "scatter" else x, a, c, a, c, out)))


def compile_one(job: tuple[str, Tile, Size]) -> bool:
    name, tile, size = job
    try:
        product(name, tile, size._replace(batch=2, children=16))()
    except Exception as error:  # a tile may need more of the chip than there is
        print(f"{name} {tile}: {type(error).__name__}")
        return False
    return True


def microseconds(launch: Callable[[], None], count: int) -> float:
    launch()
    begin, end = torch.cuda.Event(True), torch.cuda.Event(True)
    torch.cuda._sleep(10**6)  # so that the host is ahead
    begin.record()
    for _ in range(count):
        launch()
    end.record()
    end.synchronize()
    return round(1e3 * begin.elapsed_time(end) / count, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--out", type=Path, default=RESULTS / "tiles.json")
    args = parser.parse_args()
    jobs = [
        (name, Tile(*shape, 256), size)
        for name, shape, size in itertools.product(plans.TILES, SHAPES, NAMED.values())
    ]
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        failed = {job[:2] for job, done in zip(jobs, pool.map(compile_one, jobs, 1), strict=True) if not done}
    rows = {}
    for name in plans.TILES:
        counts = (264, 528, 1056, 2112) if name == "gather" else (plans.TILES[name].programs,)
        tiles = [
            Tile(*shape, count)
            for shape in SHAPES
            for count in counts
            if (name, Tile(*shape, 256)) not in failed
        ]
        times = {
            tile: [microseconds(product(name, tile, size), 5) for size in NAMED.values()] for tile in tiles
        }
        rows[name] = {
            str(tuple(tile)): times[tile] for tile in sorted(times, key=lambda x: math.prod(times[x]))
        }
        print(name, *list(rows[name].items())[:4], sep="\n  ", flush=True)
        save(args.out, {"machine": machine(CUDA), "sizes": list(NAMED.values()), "microseconds": rows})


if __name__ == "__main__":
    main()
