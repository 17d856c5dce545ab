"""`SOMRouting` with no options, in a CapsNet with the margin loss and a masked decoder.

    python -m benchmarks.drop_in MNIST_FOLDER FASHION_FOLDER [--only short survival long]

Runs are kept in benchmarks/results/drop-in.jsonl, so the command can be stopped and started again. It ends
by writing the tables of docs/evidence.md and benchmarks/drop_in.md.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks._measure import RESULTS, ROOT, replace_block, table
from benchmarks._runs import Run, kept, once
from somcaps import CapsuleLayer, DynamicRouting, PrimaryCaps, ReducedVotes, SharedVotes, SOMRouting, datasets

PATH = RESULTS / "drop-in.jsonl"
DATA = ("mnist", "fashion-mnist")
BATCH, TRAINING, SHORT, EPOCHS = 32, 55_000, 600, 3
RATES, SEEDS = (0.0003, 0.005), 10
#: For each number of children: the types, and the kernel, stride and padding on a map of 12 x 12.
GRIDS = {32: (2, 3, 3, 0), 576: (16, 3, 2, 1), 4608: (32, 3, 1, 1)}


class OwnVotes(nn.Module):
    """Votes as tutorials make them, which reach the router as a tensor."""

    def __init__(self, children: int, router: type[nn.Module]) -> None:
        super().__init__()
        self.weight, self.routing = nn.Parameter(0.01 * torch.randn(children, 10, 16, 8)), router(10, 16)

    def forward(self, children: Tensor) -> tuple[Tensor, Tensor]:
        return self.routing(torch.einsum("ijdc,bic->bijd", self.weight, children))


def layer(children: int, router: type[nn.Module], parents: int = 10, dim: int = 16) -> nn.Module:
    return CapsuleLayer(ReducedVotes(children, 8, parents, dim), router(parents, dim))


HEADS: dict[str, Callable[[int], nn.Module]] = {
    "DynamicRouting": partial(layer, router=DynamicRouting),
    "SOMRouting": partial(layer, router=SOMRouting),
    "DynamicRouting, own votes": partial(OwnVotes, router=DynamicRouting),
    "SOMRouting, own votes": partial(OwnVotes, router=SOMRouting),
    "SOMRouting, shared votes": lambda n: CapsuleLayer(SharedVotes(n, 8, 2, 16), SOMRouting(10, 16)),
    "SOMRouting, two layers": lambda n: nn.Sequential(layer(n, SOMRouting, 24, 8), layer(24, SOMRouting)),
    "SOMRouting, margin loss on the scores": partial(layer, router=SOMRouting),
    "SOMRouting, cross-entropy": partial(layer, router=SOMRouting),
}
PAIR = list(HEADS)[:2]


def stem(children: int | None) -> tuple[list[nn.Module], int]:
    """Return the usual stem or, for a given number of children, a lighter one."""
    if children is None:
        return [nn.Conv2d(1, 24, 9), nn.ReLU(), PrimaryCaps(24, 8, 8, kernel_size=9, stride=2)], 288
    types, kernel, stride, padding = GRIDS[children]
    primary = PrimaryCaps(16, types, 8, kernel_size=kernel, stride=stride, padding=padding)
    return [nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), primary], children


def train(
    data: tuple[Tensor, Tensor],
    head: str,
    seed: int,
    steps: int,
    rate: float = 0.002,
    children: int | None = None,
) -> Run:
    """Return the accuracy on held-out training images, and their squared reconstruction error a pixel."""
    torch.manual_seed(seed)
    (images, labels), (layers, count) = data, stem(children)
    net = nn.Sequential(*layers, HEADS[head](count))
    decoder = nn.Sequential(nn.Linear(160, 256), nn.ReLU(), nn.Linear(256, 784), nn.Sigmoid())
    optimizer = torch.optim.Adam([*net.parameters(), *decoder.parameters()], fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min(1, 3 * (1 - step / steps))
        batch = torch.randint(TRAINING, (BATCH,))
        x, hot = images[batch], F.one_hot(labels[batch], 10).float()
        scores, capsules = net(x)
        lengths = scores if head.endswith("scores") else capsules.norm(dim=-1)
        loss = (hot * F.relu(0.9 - lengths) ** 2 + 0.5 * (1 - hot) * F.relu(lengths - 0.1) ** 2).sum(1)
        if head.endswith("cross-entropy"):
            loss = F.cross_entropy(scores, labels[batch])
        error = (decoder((capsules * hot[..., None]).flatten(1)) - x.flatten(1)).square().sum(1)
        optimizer.zero_grad()
        (loss + 0.0005 * error).mean().backward()
        optimizer.step()
    held = slice(TRAINING, None if children is None else TRAINING + 500)
    with torch.no_grad():
        capsules = torch.cat([net.eval()(x)[1] for x in images[held].split(250)])
        guesses = capsules.norm(dim=-1).argmax(1)
        drawn = decoder((capsules * F.one_hot(guesses, 10)[..., None]).flatten(1))
    accuracy = 100 * float((guesses == labels[held]).float().mean())
    return {
        "accuracy": round(accuracy, 2),
        "error": round(float(F.mse_loss(drawn, images[held].flatten(1))), 5),
    }


def report() -> None:
    runs = kept(PATH)

    def column(start: str, key: str) -> list[float]:
        return [run[key] for name, run in runs.items() if name.startswith(start)]

    def figures(start: str) -> list[str]:
        accuracy, error = (
            statistics.median(column(start, key) or [math.nan]) for key in ("accuracy", "error")
        )
        return [f"{accuracy:.1f}", f"{error:.3f}"]

    rows = []
    for (part, length), head in product(
        {"short": f"{SHORT} steps", "long": f"{EPOCHS} epochs"}.items(), PAIR
    ):
        cells = [cell for name in DATA for cell in figures(f"{part}/{name}/{head}/")]
        seeds = min(len(column(f"{part}/{name}/{each}/", "error")) for name, each in product(DATA, PAIR))
        rows.append([f"`{head}`, {length}", str(seeds), *cells])
    header = ["router", "seeds", "MNIST", "its decoder", "Fashion-MNIST", "its decoder"]
    replace_block(ROOT / "docs" / "evidence.md", "drop-in", table(header, rows))
    page = ROOT / "benchmarks" / "drop_in.md"
    rows = [[head, *figures(f"short/mnist/{head}/")] for head in HEADS if head not in PAIR]
    replace_block(page, "uses", table(["head", "accuracy", "decoder's error"], rows))
    rows = []
    for children, rate in product(GRIDS, RATES):
        columns = [column(f"survival/{children}/{rate}/{head}/", "accuracy") or [math.nan] for head in PAIR]
        rows.append([f"{children}, {rate}", *[f"{statistics.median(x):.1f} ({min(x):.1f})" for x in columns]])
    replace_block(page, "survival", table(["children, rate", *PAIR], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs=2)
    parser.add_argument("--only", nargs="*", default=["short", "survival", "long"])
    args = parser.parse_args()
    data = {}
    for name, folder in zip(DATA, args.folders, strict=True):
        split = datasets.load(name, folder).train
        data[name] = split.images / 255, split.labels
    if "short" in args.only:
        for head, name, seed in product(HEADS, data, range(3)):
            if name == "mnist" or head in PAIR:
                once(PATH, f"short/{name}/{head}/{seed}", partial(train, data[name], head, seed, SHORT))
    if "survival" in args.only:
        for head, children, rate, seed in product(PAIR[::-1], GRIDS, RATES, range(SEEDS)):
            run = partial(train, data["fashion-mnist"], head, seed, 100, rate, children)
            once(PATH, f"survival/{children}/{rate}/{head}/{seed}", run)
    if "long" in args.only:
        for seed, name, head in product(range(3), data, PAIR):
            run = partial(train, data[name], head, seed, EPOCHS * TRAINING // BATCH)
            once(PATH, f"long/{name}/{head}/{seed}", run)
    report()


if __name__ == "__main__":
    main()
