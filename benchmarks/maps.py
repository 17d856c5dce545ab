"""Maps beside fastersom, XPySom, MiniSom and FAISS: time, errors and memory. See maps.md.

    pip install ".[soms]"
    python -m benchmarks.maps SECTION... [--data MNIST_FOLDER] [--cells CSV]

Runs the named sections and replaces their entries in results/maps.json. `report` writes the tables from that
file, and `picture` draws the picture of docs/maps.md.
"""

import argparse
import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks import _map_peers as peers
from benchmarks import _map_report as report
from benchmarks._measure import IMAGES, RESULTS, machine, peak_mb, save
from somcaps import SOMRouting, datasets, maps, plots

RAW, CPU, SEEDS = RESULTS / "maps.json", torch.device("cpu"), range(3)
PEERS = ("faiss-cpu", "fastersom", "minisom", "xpysom")
#: Each large table's name, the side of its map, and the radius at which our errors are fastersom's.
TABLES = {
    "mnist": ("MNIST, 60,000 x 784", 20, 0.7),
    "cells": ("cells, 1,000,000 x 7", 30, 1.05),
    "blobs": ("blobs, 480,000 x 34", 30, 1.1),
}
Row = dict[str, Any]


def cytometry(args: argparse.Namespace) -> tuple[pd.DataFrame, pd.Series]:
    if args.cells is None:
        raise SystemExit("this needs the table of cells that benchmarks/maps.md describes; give --cells")
    cells = pd.read_csv(args.cells)
    return cells, cells.pop("gate")


def large(name: str, args: argparse.Namespace) -> np.ndarray:
    random = np.random.default_rng(0)
    if name == "mnist":
        images = datasets.load("mnist", args.data).train.images
        if len(images) != 60_000:
            raise SystemExit(f"this needs MNIST's 60,000 digits, got {len(images):,}; give --data")
        return (images.flatten(1) / 255).numpy()
    if name == "cells":
        centres, count, noise = cytometry(args)[0].to_numpy("f4"), 1_000_000, 0.1
    else:
        centres, count, noise = 1.5 * random.standard_normal((40, 34), "f4"), 480_000, 0.5
    drawn = centres[random.integers(len(centres), size=count)]
    return drawn + noise * random.standard_normal(drawn.shape, "f4")


def errors(nodes: Any, points: np.ndarray, side: int) -> Row:
    som = SOMRouting(side**2, points.shape[1], metric="euclidean", lattice=(side, side), dtype=torch.float64)
    som.parents.copy_(torch.as_tensor(nodes).reshape(side**2, -1))
    return {
        "quantization": round(maps.quantization_error(som, points), 6),
        "topographic": round(maps.topographic_error(som, points), 6),
    }


def ours(points: np.ndarray, side: int, seed: int, **setting: Any) -> np.ndarray:
    return maps.SelfOrganizingMap((side, side), random_state=seed, **setting).fit(points).nodes_


def tuned(points: np.ndarray, side: int, seed: int, setting: Row) -> np.ndarray:
    return ours(points, side, seed, **setting)


def timed(work: Callable[[], Any]) -> tuple[Any, Row]:
    began, used = time.perf_counter(), time.process_time()
    found = work()
    return found, {"s": round(time.perf_counter() - began, 3), "cpu_s": round(time.process_time() - used, 3)}


def fit(name: str, which: str, args: argparse.Namespace) -> Iterator[Row]:
    """The fast libraries take turns, over three seeds. A slow one runs once."""
    (title, side, radius), points = TABLES[name], large(name, args)
    libraries: dict[str, Callable[..., Any]] = {
        "fast": {
            "somcaps": partial(ours, radius=radius),
            "fastersom": peers.fastersom,
            "fastersom, 3 epochs": partial(peers.fastersom, n_epochs=3),
        },
        "xpysom": {"XPySom": peers.xpysom},
        "minisom": {"MiniSom, one batch pass": peers.minisom_batch},
    }[which]
    for run in libraries.values():  # so that no import or compiler is timed
        run(points[:100], 3, 0)
    for seed, (library, run) in product(SEEDS if which == "fast" else [0], libraries.items()):
        nodes, times = timed(partial(run, points, side, seed))
        yield {"data": title, "library": library, "seed": seed, **times, **errors(nodes, points, side)}


def search(args: argparse.Namespace) -> Iterator[Row]:
    import faiss
    from fastersom import SOM

    for name, (title, side, radius) in TABLES.items():
        points = large(name, args)
        som = maps.SelfOrganizingMap((side, side), radius=radius, random_state=0).fit(points).to_router()
        index = faiss.IndexFlatL2(points.shape[1])
        index.add(som.parents.numpy())
        libraries = {
            "somcaps": partial(maps.best_nodes, som),
            "FAISS": lambda points, index=index: index.search(points, 1)[1][:, 0],
            "fastersom": SOM.from_weights(
                som.parents.numpy(), n_rows=side, n_cols=side, device="cpu"
            ).predict,
        }
        expected = maps.best_nodes(som, points).numpy()
        for _, (library, run) in product(range(5), libraries.items()):
            time.sleep(0.3)  # until the last library's threads have stopped spinning
            found, times = timed(partial(run, points))
            yield {"data": title, "library": library, **times, "same": (np.asarray(found) == expected).mean()}


def quality(_: argparse.Namespace) -> Iterator[Row]:
    from sklearn.datasets import load_digits, load_iris

    for name, points, side in [
        ("unit square", np.random.default_rng(0).random((4000, 2)), 8),
        ("iris", load_iris().data, 3),
        ("8 x 8 digits", load_digits().data, 10),
    ]:
        # Six settings each, over the same range of final widths.
        radii = [{"radius": round(radius, 2)} for radius in np.geomspace(side / 15, side / 6, 6).tolist()]
        sigmas = [{"side / sigma": n, "decay": decay} for n, decay in product((5, 3, 2), ("epoch", "step"))]
        for library, run, settings in [("somcaps", tuned, [{}, *radii]), ("MiniSom", peers.minisom, sigmas)]:
            for setting in settings:
                runs = [errors(run(points, side, seed, setting), points, side) for seed in SEEDS]
                scores = {key: [each[key] for each in runs] for key in runs[0]}
                yield {"data": name, "side": side, "library": library, "setting": setting, **scores}


def memory(args: argparse.Namespace) -> Iterator[Row]:
    """The peaks of what torch and NumPy allocate, added up, for a 20 x 20 map of a file of cells."""
    million = large("cells", args)
    ours(million[:5000], 20, 0, n_clusters=8)  # so that no import is counted
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "cells"), "wb") as file:
            file.writelines([million.tobytes()] * 20)
        for count in (1_000_000, 5_000_000, 20_000_000):
            points, row = np.memmap(path, "f4", "r", shape=(count, 7)), {"rows": count}
            for key, labels in (("mb", False), ("labelled_mb", True)):
                tracemalloc.start()
                work = partial(ours, points, 20, 0, n_clusters=8, compute_labels=labels)
                work()
                arrays = tracemalloc.get_traced_memory()[1] / 1e6
                tracemalloc.stop()
                row[key] = round(arrays + peak_mb(work, CPU), 1)
            yield row


def picture(args: argparse.Namespace) -> None:
    from matplotlib import pyplot

    cells, gates = cytometry(args)
    som = maps.SelfOrganizingMap(topology="hexagonal", n_clusters=10, random_state=0).fit(cells)
    figure = pyplot.figure(figsize=(10.5, 3.9), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(4, 6))
    plots.clusters(som, names=pd.crosstab(som.labels_, gates).idxmax(axis=1), ax=left.subplots())
    plots.component_planes(som, ["CD19", "CD3", "CD4", "CD8", "TCRgd", "NK1.1"], ax=right.subplots(2, 3))
    figure.savefig(IMAGES / "maps.png", dpi=100)


def main() -> None:
    sections: dict[str, Any] = {run.__name__: run for run in (search, quality, memory)}
    for name, which in product(TABLES, ("fast", "xpysom", "minisom")):
        sections[f"fit-{name}-{which}"] = partial(fit, name, which)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="+", choices=[*sections, "report", "picture"])
    for flag in ("--data", "--cells"):
        parser.add_argument(flag)
    args = parser.parse_args()
    results = json.loads(RAW.read_text(encoding="utf-8")) if RAW.exists() else {}
    for name in args.sections:
        if name == "picture":
            picture(args)
        elif name == "report":
            report.write(results)
        else:
            rows = []
            versions = {
                peer: version(peer) for peer in {"memory": (), "quality": ["minisom"]}.get(name, PEERS)
            }
            for row in sections[name](args):
                print(row, flush=True)
                rows.append(row)
            results[name] = {"machine": machine(CPU) | versions, "rows": rows}
            save(RAW, {name: results[name] for name in sections if name in results})


if __name__ == "__main__":
    main()
