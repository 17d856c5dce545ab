"""How well does distance from a map tell novel images from familiar ones, beside the usual scores?

    python -m benchmarks.novelty --mnist DIR --fashion DIR

MNIST is by LeCun, Cortes and Burges, and Fashion-MNIST by Zalando Research. It needs scikit-learn. Finished
runs are kept in benchmarks/results/novelty.jsonl and not run again. The table goes into docs/evidence.md.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import functional as F

from benchmarks._measure import RESULTS, ROOT, replace_block, table
from benchmarks._runs import Run, once, spread
from benchmarks._training import fit
from somcaps.datasets import Dataset, Split, load
from somcaps.maps import SelfOrganizingMap, novelty
from somcaps.models import CapsNet, conv_capsnet

FOLDS = 5
KNOWN, STEPS, BATCH, RATE = 6, 500, 64, 1e-2
# The training images that the map and the neighbours see, and the most images in a group that is scored.
REFERENCE, SCORED = 5_000, 1_000
LATTICE = (20, 20)
FEATURES = ("primary capsules", "class capsules")
TESTS = ("new classes", "other data")
Score = Callable[[Tensor], Tensor]  # takes features to a number that is high for a novel image


def softmax_score(reference: Tensor, seed: int, *, temperature: float) -> Score:
    return lambda logits: -(logits.double() / temperature).log_softmax(1).amax(1)


def scaled(points: Tensor, unit: bool) -> Tensor:
    return F.normalize(points) if unit else points


def neighbour_score(reference: Tensor, seed: int, *, k: int, unit: bool) -> Score:
    """Return the distance to the k-th nearest reference point."""
    reference = scaled(reference, unit)
    return lambda points: torch.cdist(scaled(points, unit), reference).topk(k, largest=False).values[:, -1]


def map_score(reference: Tensor, seed: int, *, radius: float | None, unit: bool) -> Score:
    radius = 2.0 if radius is None else radius
    som = SelfOrganizingMap(LATTICE, radius=radius, epochs=2, random_state=seed).fit(scaled(reference, unit))
    return lambda points: novelty(som, scaled(points, unit))


class Method(NamedTuple):
    features: str
    build: Callable[..., Score]
    settings: list[dict[str, Any]]


def methods() -> dict[str, Method]:
    """Return each score with its six settings, and the map at a wide radius."""
    found = {
        "maximum softmax": Method(
            "logits", softmax_score, [{"temperature": t} for t in (0.5, 1, 2, 4, 10, 100)]
        )
    }
    neighbours = [{"k": k, "unit": unit} for unit in (False, True) for k in (1, 10, 50)]
    maps = [{"radius": radius, "unit": unit} for unit in (False, True) for radius in (None, 0.8, 0.3)]
    for features in FEATURES:
        found[f"{features}: nearest neighbours"] = Method(features, neighbour_score, neighbours)
        found[f"{features}: map"] = Method(features, map_score, maps)
        found[f"{features}: map, not tuned"] = Method(features, map_score, maps[:1])
    return found


def auroc(familiar: Tensor, novel: Tensor) -> float:
    """Return the chance, in per cent, that a novel image scores above a familiar one."""
    truth = [False] * len(familiar) + [True] * len(novel)
    return round(100 * float(roc_auc_score(truth, torch.cat([familiar, novel]))), 2)


def order(fold: int) -> Tensor:
    """Return the classes in an order for `groups`. Over the folds, each is a new class once."""
    return torch.randperm(10, generator=torch.Generator().manual_seed(0)).roll(2 * fold)


def groups(data: Dataset, other: Dataset, classes: Tensor) -> dict[str, Split]:
    """Split by ``classes``: the first are known, two more choose the settings, and the last two test them."""

    def of(split: Split, wanted: Tensor, part: slice = slice(None), most: int | None = SCORED) -> Split:
        images, labels = split.images[part], split.labels[part]
        rows = torch.isin(labels, wanted).nonzero()[:most, 0]
        return Split(images[rows], classes.argsort()[labels[rows]])

    known, tuning, new = classes.split([KNOWN, 2, 2])
    cut = len(data.train.labels) * 5 // 6
    return {
        "train": of(data.train, known, slice(cut), None),
        "validation": of(data.train, known, slice(cut, None)),
        "validation, novel": of(data.train, tuning, slice(cut, None)),
        "test": of(data.test, known),
        "new classes": of(data.test, new),
        "other data": of(other.test, classes),
    }


def trained(train: Split) -> CapsNet:
    shape = tuple(train.images.shape[1:])
    net = conv_capsnet(shape, KNOWN, routing="per-sample-som", stages=((16,), (32, 32)), num_types=4)

    def loss(step: int) -> Tensor:
        picked = torch.randint(len(train.labels), (BATCH,))
        return F.cross_entropy(net(train.images[picked] / 255).scores, train.labels[picked])

    fit(net, loss, STEPS, RATE)
    return net


@torch.no_grad()
def features_of(net: CapsNet, images: Tensor) -> dict[str, Tensor]:
    children = torch.cat([net.primary_capsules(part / 255) for part in images.split(250)])
    scores, capsules = net.head(children)
    flat = dict(zip(FEATURES, (children.flatten(1), capsules.flatten(1)), strict=True))
    return {"logits": net.scale(scores)} | flat


def judge(method: Method, seen: dict[str, Tensor], seed: int) -> Run:
    """Choose a setting on the validation groups, and return its AUROC on the test groups."""
    scores = [method.build(seen["train"], seed, **setting) for setting in method.settings]
    tried = [auroc(score(seen["validation"]), score(seen["validation, novel"])) for score in scores]
    best = tried.index(max(tried))
    familiar = scores[best](seen["test"])
    tests = {name: auroc(familiar, scores[best](seen[name])) for name in TESTS}
    return {"validation": tried, "setting": method.settings[best]} | tests


def measure(data: Dataset, other: Dataset, fold: int) -> Run:
    torch.manual_seed(fold)
    classes = order(fold)
    splits = groups(data, other, classes)
    net = trained(splits["train"])
    seen = {name: features_of(net, split.images[:REFERENCE]) for name, split in splits.items()}
    right = seen["test"]["logits"].argmax(1) == splits["test"].labels
    found = {
        name: judge(method, {group: each[method.features] for group, each in seen.items()}, fold)
        for name, method in methods().items()
    }
    return {"classes": classes.tolist(), "accuracy": round(100 * right.float().mean().item(), 2)} | found


def run_all(mnist: Dataset, fashion: Dataset, out: Path) -> str:
    """Make the runs that ``out`` lacks, and return the table."""
    pairs = {"digits": (mnist, fashion), "garments": (fashion, mnist)}
    runs = {
        name: [once(out, f"{name}, fold {fold}", partial(measure, *pair, fold)) for fold in range(FOLDS)]
        for name, pair in pairs.items()
    }
    rows = [
        [method, *(spread([run[method][test] for run in each]) for each in runs.values() for test in TESTS)]
        for method in methods()
    ]
    header = ["digits: new digits", "digits: garments", "garments: new garments", "garments: digits"]
    return table(["score", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mnist", metavar="DIR")
    parser.add_argument("--fashion", metavar="DIR")
    args = parser.parse_args()
    both = load("mnist", args.mnist), load("fashion-mnist", args.fashion)
    for dataset in both:
        if not dataset.canonical:
            parser.error(f"{dataset.source} is not the full {dataset.name}")
    replace_block(ROOT / "docs" / "evidence.md", "novelty", run_all(*both, RESULTS / "novelty.jsonl"))


if __name__ == "__main__":
    main()
