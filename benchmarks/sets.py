"""Sets of any size: what tied votes cost, and whether a head trained on small bags can score large ones.

python -m benchmarks.sets speed              # wants a quiet machine
python -m benchmarks.sets bags --mnist DIR
python -m benchmarks.sets report             # the tables of benchmarks/sets.md, from benchmarks/results/
"""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks._measure import (
    RESULTS,
    ROOT,
    Step,
    interleaved_ms,
    machine,
    peak_mb,
    replace_block,
    save,
    table,
)
from somcaps import CapsuleLayer, MarginLoss, SOMRouting, TiedVotes, datasets, squash
from somcaps.models import ROUTERS

SPEED, BAGS = RESULTS / "sets-speed.json", RESULTS / "sets-bags.json"
CPU = torch.device("cpu")
BATCH, CHILD_DIM, DIM, CLASSES = 32, 16, 16, 10
# Tokens and classes.
SIZES = [(250, 10), (500, 10), (1000, 10), (2000, 10), (100, 250), (100, 500), (100, 1000)]
SMALL, LARGE, TOTAL_WEIGHT = (5, 20), (200, 400), 12.0
SEEDS, STEPS = (0, 1, 2), 400


def cost(routing: str, tokens: int, classes: int) -> dict[str, Any]:
    """Return the time and the peak memory of a training step, with the votes tied and stored."""
    children = squash(torch.randn(BATCH, tokens, CHILD_DIM)).requires_grad_()

    def stepper(fused: bool) -> Step:
        layer = CapsuleLayer(TiedVotes(CHILD_DIM, classes, DIM), ROUTERS[routing](classes, DIM), fused=fused)
        return lambda: torch.autograd.grad(layer(children).scores.sum(), [children, layer.votes.weight])

    steps = {"tied": stepper(True), "stored": stepper(False)}
    ms = interleaved_ms(steps, CPU, rounds=9 if classes == CLASSES else 3)
    mb = {name: peak_mb(step, CPU) for name, step in steps.items()}
    return {"routing": routing, "tokens": tokens, "classes": classes, "ms": ms, "mb": mb}


def speed() -> dict[str, Any]:
    rows = [cost("dynamic", *size) for size in SIZES]
    rows += [cost(name, 1000, CLASSES) for name in ROUTERS if name != "dynamic"]
    return {"machine": machine(CPU), "rows": rows}


class Bags:
    """Bags of digits of one to three classes. The task is to name those classes."""

    def __init__(self, split: datasets.Split) -> None:
        self.pixels = nn.functional.avg_pool2d(split.images / 255, 2).flatten(1)
        self.order, self.counts = split.labels.argsort(), split.labels.bincount()

    def draw(self, batch: int, sizes: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return each member's index among the digits, the mask, and the multi-hot classes."""
        width = sizes[1]
        classes = torch.rand(batch, CLASSES).argsort(1)
        labels = classes.gather(1, torch.arange(width) % torch.randint(1, 4, (batch, 1)))
        within = (torch.rand(batch, width) * self.counts[labels]).long()
        members = self.order[(self.counts.cumsum(0) - self.counts)[labels] + within]
        mask = torch.arange(width) < torch.randint(sizes[0], width + 1, (batch, 1))
        return members, mask, torch.zeros(batch, CLASSES).scatter(1, labels, 1.0)


class Pooling(nn.Module):
    """No capsules: a layer as large as the vote matrices, a mean or a maximum over the bag, and scores."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.each, self.out = kind, nn.Linear(CHILD_DIM, 96), nn.Linear(96, CLASSES)

    def forward(self, children: Tensor, mask: Tensor) -> tuple[Tensor]:
        hidden = self.each(children).relu() * mask.unsqueeze(-1)
        pooled = hidden.amax(1) if self.kind == "max" else hidden.sum(1) / mask.sum(1, keepdim=True)
        return (self.out(pooled).sigmoid(),)


def capsules(routing: str, total_weight: float | None) -> nn.Module:
    router: Any = ROUTERS[routing](CLASSES, DIM)
    router.total_weight = total_weight
    # It takes each vote whole, where the others start with a share of 1 / J.
    gain = 1 / CLASSES if routing == "sum" else 1.0
    return CapsuleLayer(TiedVotes(CHILD_DIM, CLASSES, DIM, gain=gain), router)


def presence(head: nn.Module, children: Tensor, mask: Tensor) -> Tensor:
    """Return scores from 0 to 1. Those of `SOMRouting` have no bound, so its capsules' lengths stand in."""
    routed = head(children, mask)
    unbounded = isinstance(getattr(head, "routing", None), SOMRouting)
    return routed.capsules.norm(dim=-1) if unbounded else routed[0]


def trial(make: Callable[[], nn.Module], train: Bags, test: Bags, seed: int) -> dict[str, float]:
    """Train on small bags. Return, in per cent, the bags named exactly and the classes scored above 0.5."""
    torch.manual_seed(seed)
    encoder, head = nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, CHILD_DIM)), make()
    adam, found = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 1e-2), {}
    for step in range(STEPS):
        adam.param_groups[0]["lr"] = 1e-2 * (1 - step / STEPS)
        members, mask, target = train.draw(BATCH, SMALL)
        adam.zero_grad()
        MarginLoss()(presence(head, squash(encoder(train.pixels[members])), mask), target).backward()
        adam.step()
    head.eval()
    torch.manual_seed(len(SEEDS))  # the same bags for every head
    with torch.no_grad():
        children = squash(encoder(test.pixels))
        for name, sizes in {"small": SMALL, "large": LARGE}.items():
            members, mask, target = test.draw(500, sizes)
            parts = zip(members.split(50), mask.split(50), strict=True)
            named = torch.cat([presence(head, children[part], present) for part, present in parts]) > 0.5
            found[name] = round(100 * (named == target.bool()).all(1).float().mean().item(), 2)
        found["named"] = round(100 * named.float().mean().item(), 2)
    return found


def bags(folder: str | None) -> dict[str, Any]:
    dataset = datasets.load("mnist", folder)
    if not dataset.canonical:
        raise SystemExit(f"{dataset.source} is not the full {dataset.name}")
    train, test, results = Bags(dataset.train), Bags(dataset.test), {}
    heads: dict[str, Callable[[], nn.Module]] = {}
    for name in ROUTERS:
        heads[name] = partial(capsules, name, None)
        if name != "em":  # which it would not change
            heads[f"{name}, `total_weight={TOTAL_WEIGHT:g}`"] = partial(capsules, name, TOTAL_WEIGHT)
    heads |= {f"no capsules, {kind} pooling": partial(Pooling, kind) for kind in ("mean", "max")}
    for name, make in heads.items():
        results[name] = [trial(make, train, test, seed) for seed in SEEDS]
        print(name, results[name], flush=True)
    return results


def report() -> None:
    def costs(row: dict[str, Any]) -> list[str]:
        ms, mb = row["ms"], row["mb"]
        times = [f"{ms['tied']:.1f}", f"{ms['stored']:.1f}", f"{ms['stored'] / ms['tied']:.1f}"]
        return [
            row["routing"],
            f"{row['tokens']:,}",
            f"{row['classes']:,}",
            *times,
            *[f"{mb[k]:.1f}" for k in ms],
        ]

    def spread(runs: list[dict[str, float]], key: str) -> str:
        values = [run[key] for run in runs]
        return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"

    page = ROOT / "benchmarks" / "sets.md"
    header = ["router", "tokens", "classes", "tied, ms", "stored, ms", "ratio", "tied, MB", "stored, MB"]
    timings = json.loads(SPEED.read_text(encoding="utf-8"))["rows"]
    replace_block(page, "speed", table(header, [costs(row) for row in timings]))
    header = ["head", "right, bags of 5-20", "right, bags of 200-400", "classes named, bags of 200-400"]
    results = json.loads(BAGS.read_text(encoding="utf-8")).items()
    rows = [[name, *[spread(runs, key) for key in ("small", "large", "named")]] for name, runs in results]
    replace_block(page, "bags", table(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["speed", "bags", "report"])
    parser.add_argument("--mnist", metavar="DIR")
    args = parser.parse_args()
    if args.part == "speed":
        save(SPEED, speed())
    elif args.part == "bags":
        save(BAGS, bags(args.mnist))
    else:
        report()


if __name__ == "__main__":
    main()
