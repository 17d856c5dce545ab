"""Routing as slots on DINOv2's tokens, and a bag with one rare member. slots.md has the method.

python -m benchmarks.slots slots --photos DIR   # both go on where they stopped
python -m benchmarks.slots rare --mnist DIR
python -m benchmarks.slots report               # the tables of slots.md
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from benchmarks._measure import RESULTS, replace_block, table
from benchmarks._runs import kept, once
from somcaps import CapsuleLayer, PerSampleSOMRouting, TiedVotes, datasets, squash
from somcaps.models import ROUTERS

RUNS = RESULTS / "slots.jsonl"
RATES, SEEDS, TUNING_SEED = (1e-3, 3e-3, 1e-2), (0, 1, 2), 100
SIDE, TOKEN, SLOTS, SLOT = 112, 384, 4, 64
BAGS, RARE, CHILD = (10, 50), 9, 16

Make = Callable[[], nn.Module]


def fit(net: nn.Module, loss: Callable[[], Tensor], rate: float, steps: int) -> None:
    adam = torch.optim.Adam(net.parameters(), rate, fused=True)
    for step in range(steps):
        adam.param_groups[0]["lr"] = rate * (1 - step / steps)
        adam.zero_grad()
        loss().backward()
        adam.step()
    net.eval()


def compare(task: str, heads: dict[str, Make], trial: Callable[..., float]) -> None:
    """Give each head the rate that scores highest on the validation split, and then test it."""

    def run(name: str, split: str, rate: float, seed: int) -> float:
        torch.manual_seed(seed)
        return once(
            RUNS,
            f"{task} {split} {name} {rate if split == 'validation' else seed}",
            lambda: {"rate": rate, "score": trial(heads[name], split, rate)},
        )["score"]

    for name in heads:
        rate = max(RATES, key=partial(run, name, "validation", seed=TUNING_SEED))
        for seed in SEEDS:
            run(name, "test", rate, seed)


class Routing(nn.Module):
    def __init__(self, grad: bool, learn_start: bool) -> None:
        super().__init__()
        routing = PerSampleSOMRouting(SLOTS, SLOT, iterations=3, learn_start=learn_start)
        self.layer, self.grad = CapsuleLayer(TiedVotes(TOKEN, SLOTS, SLOT, shared=True), routing), grad

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.layer(tokens).capsules, self.layer.assignments(tokens, grad=self.grad)


class SlotAttention(nn.Module):
    """Locatello et al. (2020), with three iterations and without the optional MLP."""

    def __init__(self, learn_start: bool) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.randn(SLOTS if learn_start else 1, SLOT))
        self.log_std = None if learn_start else nn.Parameter(torch.zeros(SLOT))
        self.keys_values = nn.Linear(TOKEN, 2 * SLOT, bias=False)
        self.query = nn.Sequential(nn.LayerNorm(SLOT), nn.Linear(SLOT, SLOT, bias=False))
        self.gru = nn.GRUCell(SLOT, SLOT)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.keys_values(tokens).chunk(2, -1)
        slots = self.mean.expand(len(tokens), SLOTS, SLOT)
        if self.log_std is not None:
            slots = slots + self.log_std.exp() * torch.randn_like(slots)
        for _ in range(3):
            shares = (keys @ self.query(slots).mT / SLOT**0.5).softmax(-1)
            updates = (shares / (shares.sum(1, keepdim=True) + 1e-8)).mT @ values
            slots = self.gru(updates.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
        return slots, shares


SLOT_HEADS: dict[str, Make] = {
    "per-sample SOM": partial(Routing, False, False),
    "per-sample SOM, `grad`": partial(Routing, True, False),
    "per-sample SOM, `grad` and `learn_start`": partial(Routing, True, True),
    "slot attention": partial(SlotAttention, False),
    "slot attention, learnt starts": partial(SlotAttention, True),
}


@torch.no_grad()
def dino_tokens(folder: Path) -> Tensor:
    """Return the patch tokens of every photo, shuffled, each with mean 0 and variance 1."""
    from transformers import AutoModel

    model, paths = AutoModel.from_pretrained("facebook/dinov2-small"), sorted(folder.glob("*/*.jpg"))
    if not paths:
        raise SystemExit(f"--photos must hold folders of .jpg files, got none in {folder}")
    pixels = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE)) for path in paths]) / 255
    pixels = torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().movedim(-1, 1)
    tokens = torch.cat([model(batch).last_hidden_state[:, 1:] for batch in pixels.split(25)])
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))
    return nn.functional.layer_norm(tokens, (TOKEN,))[order]


def slots(tokens: Tensor) -> None:
    fifth = len(tokens) // 5
    splits, train = {"test": tokens[:fifth], "validation": tokens[fifth : 2 * fifth]}, tokens[2 * fifth :]

    def trial(make: Make, split: str, rate: float) -> float:
        """Return the share of the tokens' variance that is reconstructed."""
        head = make()
        decoder = nn.Sequential(nn.LayerNorm(SLOT), nn.Linear(SLOT, 256), nn.ReLU(), nn.Linear(256, TOKEN))

        def error(x: Tensor) -> Tensor:
            found, shares = head(x)
            return (shares @ decoder(found) - x).square().mean()

        fit(nn.ModuleList([head, decoder]), lambda: error(train[torch.randint(len(train), (16,))]), rate, 600)
        with torch.no_grad():
            return float(1 - error(splits[split]) / splits[split].var((0, 1)).mean())

    compare("slots", SLOT_HEADS, trial)


class Pooling(nn.Module):
    """A mean over the bag, plain or weighted by attention (Ilse et al. 2018)."""

    def __init__(self, attend: bool) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.Linear(CHILD, 32), nn.Tanh(), nn.Linear(32, 1)) if attend else None
        self.out = nn.Linear(CHILD, 1)

    def forward(self, children: Tensor) -> Tensor:
        weights = 1 / children.shape[1] if self.attention is None else self.attention(children).softmax(1)
        return self.out((weights * children).sum(1))[:, 0]


class TwoParents(nn.Module):
    """A parent for each answer. The logit is a learnt multiple of the difference of their scores."""

    def __init__(self, routing: str) -> None:
        super().__init__()
        self.layer = CapsuleLayer(TiedVotes(CHILD, 2, CHILD), ROUTERS[routing](2, CHILD))
        self.scale = nn.Parameter(torch.tensor(5.0))

    def forward(self, children: Tensor) -> Tensor:
        return self.scale * self.layer(squash(children)).scores.diff()[:, 0]


RARE_HEADS: dict[str, Make] = {
    **{name: partial(TwoParents, name) for name in ("per-sample-som", "dynamic", "kmeans")},
    "mean pooling": partial(Pooling, False),
    "attention pooling": partial(Pooling, True),
}


def rare(folder: str | None, size: int) -> None:
    mnist = datasets.load("mnist", folder)
    if not mnist.canonical:
        raise SystemExit(f"{mnist.source} is not the full {mnist.name}")

    def digits(split: datasets.Split, rows: slice) -> tuple[Tensor, Tensor]:
        pixels = nn.functional.avg_pool2d(split.images[rows] / 255, 2).flatten(1)
        return pixels[split.labels[rows] != RARE], pixels[split.labels[rows] == RARE]

    def bags(common: Tensor, nines: Tensor, count: int) -> Tensor:
        """Return bags of which the first half hold one 9, and the others none."""
        drawn = common[torch.randint(len(common), (count, size))]
        drawn[: count // 2, 0] = nines[torch.randint(len(nines), (count // 2,))]
        return drawn

    torch.manual_seed(0)
    train = digits(mnist.train, slice(10_000, None))
    held = {"validation": digits(mnist.train, slice(10_000)), "test": digits(mnist.test, slice(None))}
    splits = {name: bags(*each, 2000) for name, each in held.items()}

    def trial(make: Make, split: str, rate: float) -> float:
        """Return the area under the ROC curve."""
        net = nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, CHILD), make())
        targets, loss = (torch.arange(32) < 16).float(), nn.BCEWithLogitsLoss()
        fit(net, lambda: loss(net(bags(*train, 32)), targets), rate, 400)
        with torch.no_grad():
            with_nine, without = net(splits[split]).chunk(2)
        return float(((with_nine[:, None] - without).sign().mean() + 1) / 2)

    compare(f"rare-{size}", RARE_HEADS, trial)


def report() -> None:
    runs = kept(RUNS)

    def cell(task: str, name: str) -> str:
        tests = [runs[f"{task} test {name} {seed}"] for seed in SEEDS]
        scores = [run["score"] for run in tests]
        return f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f} (rate {tests[0]['rate']:g})"

    page, rows = Path(__file__).with_suffix(".md"), [[name, cell("slots", name)] for name in SLOT_HEADS]
    replace_block(page, "slots", table(["head", "variance reconstructed"], rows))
    rows = [[name, *[cell(f"rare-{size}", name) for size in BAGS]] for name in RARE_HEADS]
    replace_block(page, "rare", table(["head", *[f"AUC, bags of {size}" for size in BAGS]], rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["slots", "rare", "report"])
    parser.add_argument("--photos", metavar="DIR", type=Path, default=Path("flower_photos"))
    parser.add_argument("--mnist", metavar="DIR")
    args = parser.parse_args()
    if args.part == "slots":
        slots(dino_tokens(args.photos))
    elif args.part == "rare":
        for size in BAGS:
            rare(args.mnist, size)
    else:
        report()


if __name__ == "__main__":
    main()
