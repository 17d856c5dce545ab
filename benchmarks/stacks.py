"""Train stacks of capsule layers on MNIST, and write the tables of benchmarks/stacks.md.

python -m benchmarks.stacks [--data FOLDER] [--routers dynamic sum] [--stacks residual]
"""

import argparse
from collections.abc import Callable
from statistics import mean

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import somcaps
from benchmarks._measure import RESULTS, ROOT, replace_block, table
from benchmarks._training import accuracy, fit, record
from somcaps import CapsuleConv2d, CapsuleLayer, CapsuleNorm, ReducedVotes, ResidualCapsules, Router
from somcaps.datasets import load

#: Every router, with its default options.
ROUTERS: dict[str, Callable[[int, int], Router]] = {
    "som": somcaps.SOMRouting,
    "per-sample-som": somcaps.PerSampleSOMRouting,
    "dynamic": somcaps.DynamicRouting,
    "sum": somcaps.SumRouting,
    "kmeans": somcaps.KMeansRouting,
    "em": somcaps.EMRouting,
    "self-attention": somcaps.SelfAttentionRouting,
    "vmf": somcaps.VMFRouting,
    "inverted-dot": somcaps.InvertedDotRouting,
}
#: What becomes of each hidden layer.
STACKS: dict[str, Callable[[nn.Module], list[nn.Module]]] = {
    "head alone": lambda layer: [],
    "plain": lambda layer: [layer],
    "norm": lambda layer: [layer, CapsuleNorm()],
    "residual": lambda layer: [ResidualCapsules(layer)],
}
STEPS = {"dense": 300, "conv": 150, "conv-long": 300}
#: The columns of each table, and how many seeds each takes.
COLUMNS = {
    "dense": {"head alone": 3, "residual": 3, "norm": 1, "plain": 1},
    "conv": {"head alone": 1, "residual": 1},
    "conv-long": {"head alone": 1, "residual": 1},
}


def build(kind: str, router: Callable[[int, int], Router], stack: str, depth: int = 8) -> nn.Sequential:
    """Return one convolution, 16 children or a 3 x 3 grid of 4 types, the hidden layers, and a head."""
    kernel, stride, children = (8, 4, 16) if kind == "dense" else (6, 3, 36)
    primary = somcaps.PrimaryCaps(16, 4, 8, kernel, stride, flatten=kind == "dense")
    net = nn.Sequential(nn.Conv2d(1, 16, 5, 2), nn.ReLU(), primary)
    head = CapsuleLayer(ReducedVotes(children, 8, 10, 16), router(10, 16))
    for _ in range(depth):
        if kind == "dense":
            net.extend(STACKS[stack](CapsuleLayer(ReducedVotes(16, 8, 16, 8), router(16, 8))))
        else:
            net.extend(STACKS[stack](CapsuleConv2d(4, 8, router(4, 8), 3, padding=1)))
    return net.extend([head, somcaps.ScoreScale()])


def train(net: nn.Module, images: Tensor, labels: Tensor, steps: int, batch: int, seed: int) -> float:
    """Train on uint8 images, and return the CPU seconds."""
    picks = torch.randint(len(images), (steps, batch), generator=torch.Generator().manual_seed(seed))
    return fit(
        net, lambda at: F.cross_entropy(net(images[picks[at]] / 255).scores, labels[picks[at]]), steps, 5e-3
    )


def cell(found: list[float] | None) -> str:
    if not found:
        return ""
    return f"{mean(found):.1f}" + (f" ± {(max(found) - min(found)) / 2:.1f}" if len(found) > 1 else "")


def report(results: dict[str, list[float]]) -> None:
    for kind, stacks in COLUMNS.items():
        rows = []
        for router in ROUTERS:
            found = [results.get(f"{kind}, {router}, {stack}") for stack in stacks]
            if any(found):
                rows.append([router, *map(cell, found)])
        replace_block(ROOT / "benchmarks" / "stacks.md", kind, table(["router", *stacks], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with the full MNIST")
    parser.add_argument("--kinds", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=list(STACKS))
    arguments = parser.parse_args()
    mnist = load("mnist", arguments.data)
    if mnist.is_sample:
        parser.error("the full MNIST is needed; give its folder as --data")
    for kind in arguments.kinds:
        for router in arguments.routers:
            for stack in [each for each in COLUMNS[kind] if each in arguments.stacks]:
                found = []
                for seed in range(COLUMNS[kind][stack]):
                    torch.manual_seed(seed)
                    net = build(kind, ROUTERS[router], stack)
                    train(net, *mnist.train, STEPS[kind], 64, seed)
                    found.append(accuracy(net, mnist.test.images / 255, mnist.test.labels))
                report(record(RESULTS / "stacks.json", f"{kind}, {router}, {stack}", found))


if __name__ == "__main__":
    main()
