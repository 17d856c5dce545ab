"""Do capsules cope with new viewpoints better than a CNN of equal size and equal accuracy on familiar ones?

    python -m benchmarks.viewpoints ETH80

ETH80 is the data set of Leibe and Schiele (2003): a folder of its pictures, named like car3-090-045.png, or
an .npz file as benchmarks/_eth80.py describes. Finished runs are kept in benchmarks/results/viewpoints.jsonl
and not run again. The tables go into benchmarks/viewpoints.md and docs/evidence.md.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import somcaps
from benchmarks._eth80 import CLASSES, OBJECTS, Views, read
from benchmarks._measure import RESULTS, ROOT, replace_block, table
from benchmarks._runs import Run, once, spread
from benchmarks._training import fit, predict
from somcaps import CapsuleConv2d, CapsuleLayer, CapsuleNorm, Routed, TiedVotes
from somcaps.models import ROUTERS, matrix_capsnet
from somcaps.training.augment import reframe

SIDE, STEPS, BATCH = 25, 600, 16
RATES = (3e-3, 1e-2, 3e-2)
FOLDS = 4
FAMILIAR_DEGREES = 45
# The other four classes look much the same from every azimuth.
TURNING = torch.tensor([CLASSES.index(name) for name in ("car", "cow", "dog", "horse")])
Errors = dict[str, float]


def block(channels: int, width: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(channels, width, size, stride, bias=False), nn.BatchNorm2d(width), nn.ReLU()]


class CNN(nn.Sequential):
    """The kernels, strides and widths of `vector_capsules`, with an average over positions in the head."""

    def __init__(self) -> None:
        body = [*block(3, 32, 5, 2), *block(32, 24, 1), *block(24, 24, 3, 2), *block(24, 32, 3)]
        super().__init__(*body, *block(32, 96, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.append(nn.Linear(96, len(CLASSES)))

    def forward(self, images: Tensor) -> Routed:
        scores = super().forward(images)
        return Routed(scores, scores.unsqueeze(-1))


def vector_capsules(routing: str) -> nn.Module:
    router = ROUTERS[routing]
    return nn.Sequential(
        *block(3, 32, 5, 2),
        somcaps.PrimaryCaps(32, 3, 8, 1, flatten=False),
        CapsuleConv2d(3, 8, router(3, 8), 3, stride=2),
        CapsuleNorm(),
        CapsuleConv2d(3, 8, router(4, 8), 3),
        CapsuleNorm(),
        CapsuleLayer(TiedVotes(8, len(CLASSES), 16, num_types=4), router(len(CLASSES), 16)),
        somcaps.ScoreScale(),
    )


def matrix_capsules() -> nn.Module:
    """Return `matrix_capsnet`, with the first block of the other nets."""
    net = matrix_capsnet(3, len(CLASSES), widths=(32, 4, 8, 8), iterations=2)
    net.backbone = nn.Sequential(*block(3, 32, 5, 2), net.backbone[-1])
    return net


class Net(NamedTuple):
    """A contestant. Those that take longer have fewer points at which to be stopped, or fewer runs."""

    build: Callable[[], nn.Module]
    stop_every: int
    runs: int = 2 * FOLDS


NETS = {
    "CNN": Net(CNN, 10),
    "SOM capsules": Net(partial(vector_capsules, "per-sample-som"), 20),
    "capsules without routing": Net(partial(vector_capsules, "sum"), 20),
    "matrix capsules": Net(matrix_capsules, 100, FOLDS),
}


def is_familiar(views: Views) -> Tensor:
    return torch.minimum(views.azimuth, 360 - views.azimuth) <= FAMILIAR_DEGREES


def split(views: Views, fold: int) -> tuple[Views, Views, Views]:
    """Return the views to train on, to choose settings on, and to test on. Only the last has new azimuths.

    Two objects of each class are for validation in every fold, so no test object ever chooses a setting.
    """
    views = views.where(views.polar > 0)  # from straight above there is no azimuth
    order = torch.randperm(OBJECTS, generator=torch.Generator().manual_seed(0))
    pair, familiar = order[views.objects] // 2, is_familiar(views)
    validation, test = pair == FOLDS, pair == fold
    return views.where(~validation & ~test & familiar), views.where(validation & familiar), views.where(test)


def shrink(images: Tensor) -> Tensor:
    return F.interpolate(images, size=SIDE, mode="bilinear", antialias=True) - 0.5


def errors(net: nn.Module, views: Views) -> Errors:
    """Return the error in per cent on each kind of view that ``views`` holds."""
    wrong, familiar = predict(net.eval(), views.images, 32) != views.labels, is_familiar(views)
    net.train()
    kinds = {"familiar": familiar, "new": ~familiar, "turning": ~familiar & torch.isin(views.labels, TURNING)}
    return {kind: round(100 * wrong[of].float().mean().item(), 2) for kind, of in kinds.items() if of.any()}


def train(name: str, known: Views, scored: Views, rate: float, seed: int, *, stops: bool) -> Run:
    """Train one net. Return its errors by step: at the end and, with ``stops``, on the way."""
    torch.manual_seed(seed)
    build, every, _ = NETS[name]
    net, scored = build(), scored._replace(images=shrink(scored.images))
    curve: list[Errors] = []

    def loss(step: int) -> Tensor:
        if stops and step and step % every == 0:
            curve.append({"step": step} | errors(net, scored))
        picked = torch.randint(len(known.labels), (BATCH,))
        routed = net(shrink(reframe(known.images[picked], zoom=0.15, light=0.2)))
        if build is matrix_capsules:
            return somcaps.SpreadLoss(margin=0.2 + 0.7 * step / STEPS)(routed, known.labels[picked])
        return F.cross_entropy(routed.scores, known.labels[picked])

    fit(net, loss, STEPS, rate)
    curve.append({"step": STEPS} | errors(net, scored))
    size = sum(parameter.numel() for parameter in net.parameters())
    return {"parameters": size, "rate": rate, "curve": curve}


def end(run: Run, kind: str = "familiar") -> float:
    return run["curve"][-1][kind]


def matched(first: Run, second: Run) -> tuple[Errors, Errors]:
    """Stop whichever net ends better on familiar views where it was nearest the other's end, and latest."""
    target = max(end(first), end(second))
    a, b = (min(run["curve"][::-1], key=lambda at: abs(at["familiar"] - target)) for run in (first, second))
    return a, b


def tables(tuning: dict[str, list[Run]], runs: dict[str, list[Run]]) -> dict[str, str]:
    kinds = {"familiar": "familiar views", "new": "new views", "turning": "new views of cars and animals"}
    whole, stopped = [], []
    for name, each in runs.items():
        ends = [spread([end(run, kind) for run in each]) for kind in kinds]
        whole.append([name, *ends, str(len(each)), f"{each[0]['parameters']:,}"])
        if name != "CNN":
            pairs = [matched(ours, cnn) for ours, cnn in zip(each, runs["CNN"], strict=False)]
            means = [
                " / ".join(f"{sum(pair[side][kind] for pair in pairs) / len(pairs):.1f}" for side in (0, 1))
                for kind in ("familiar", "new")
            ]
            gaps = [ours["new"] - cnn["new"] for ours, cnn in pairs]
            stopped.append([name, *means, spread(gaps), f"{sum(gap < 0 for gap in gaps)} of {len(gaps)}"])
    both = [f"{kinds[kind]}, capsules / CNN" for kind in ("familiar", "new")]
    return {
        "viewpoints": table(["net", *kinds.values(), "runs", "parameters"], whole),
        "viewpoints-matched": table(["net", *both, "difference on new views", "runs won"], stopped),
        "viewpoints-tuning": table(
            ["validation error at a rate of", *map(str, RATES)],
            [[name, *(f"{end(run):.1f}" for run in each)] for name, each in tuning.items()],
        ),
    }


def run_all(views: Views, out: Path) -> dict[str, str]:
    """Make the runs that ``out`` lacks, and return the tables."""
    known, validation, _ = split(views, 0)
    tuning: dict[str, list[Run]] = {name: [] for name in NETS}
    for name in NETS:
        for rate in RATES:
            run = partial(train, name, known, validation, rate, 0, stops=False)
            tuning[name].append(once(out, f"{name}, rate {rate}", run))
    runs: dict[str, list[Run]] = {name: [] for name in NETS}
    for name, net in NETS.items():
        rate = min(tuning[name], key=end)["rate"]
        for seed in range(net.runs):
            known, _, test = split(views, seed % FOLDS)
            run = partial(train, name, known, test, rate, seed, stops=True)
            runs[name].append(once(out, f"{name}, fold {seed % FOLDS}, seed {seed}", run))
    return tables(tuning, runs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="ETH80")
    try:
        views = read(parser.parse_args().data)
    except (OSError, KeyError, ValueError) as error:
        parser.error(str(error))
    for name, text in run_all(views, RESULTS / "viewpoints.jsonl").items():
        page = "docs/evidence.md" if name == "viewpoints-matched" else "benchmarks/viewpoints.md"
        replace_block(ROOT / page, name, text)


if __name__ == "__main__":
    main()
