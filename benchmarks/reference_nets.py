"""Train each reference net far enough to show that it learns, and write the table of reference_nets.md.

python -m benchmarks.reference_nets [--nets NET ...] [--data FOLDER] [--fashion FOLDER]
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import somcaps
from benchmarks._measure import RESULTS, ROOT, replace_block, table
from benchmarks._training import accuracy, fit, predict, record
from somcaps import models
from somcaps.datasets import Dataset, load
from somcaps.functional import margin_loss, reconstruction_loss

Result = dict[str, Any]


def draw(data: Dataset, batch: int) -> tuple[Tensor, Tensor]:
    picked = torch.randint(len(data.train.labels), (batch,))
    return data.train.images[picked] / 255, data.train.labels[picked]


def summary(net: nn.Module, data: str, steps: int, batch: int, seconds: float, **scores: float) -> Result:
    size = sum(parameter.numel() for parameter in net.parameters())
    return {
        "parameters": size,
        "data": data,
        "steps": steps,
        "batch": batch,
        "seconds": seconds,
        "scores": scores,
    }


def sabour(mnist: Dataset, steps: int = 200, batch: int = 32) -> Result:
    net = models.sabour_capsnet()

    def loss(step: int) -> Tensor:
        images, labels = draw(mnist, batch)
        routed = net(images)
        return margin_loss(routed, labels) + 0.0005 * reconstruction_loss(
            net.reconstruct(routed, labels), images
        )

    seconds = fit(net, loss, steps, 1e-3)
    found = accuracy(net, mnist.test.images / 255, mnist.test.labels, 100)
    return summary(net, "MNIST", steps, batch, seconds, accuracy=found)


def shrink(images: Tensor) -> Tensor:
    """Return the middle of each digit at the smallest size that matrix capsules take, to save two thirds."""
    return F.interpolate(images[..., 3:25, 3:25], size=17, mode="bilinear", antialias=True)


def matrix(mnist: Dataset, steps: int = 200, batch: int = 8) -> Result:
    net = models.matrix_capsnet(1, 10)

    def loss(step: int) -> Tensor:
        images, labels = draw(mnist, batch)
        return somcaps.SpreadLoss(margin=0.2 + 0.7 * step / steps)(net(shrink(images)), labels)

    seconds = fit(net, loss, steps, 1e-2)
    found = accuracy(net, shrink(mnist.test.images[:1000] / 255), mnist.test.labels[:1000], 2)
    return summary(
        net, "MNIST at 17 x 17; the first 1,000 test digits", steps, batch, seconds, accuracy=found
    )


def residual(fashion: Dataset, depth: int, steps: int = 600, batch: int = 64) -> Result:
    net = models.residual_capsnet(depth=depth)

    def loss(step: int) -> Tensor:
        images, labels = draw(fashion, batch)
        return F.cross_entropy(net(images).scores, labels)

    seconds = fit(net, loss, steps, 5e-3)
    found = accuracy(net, fashion.test.images / 255, fashion.test.labels)
    return summary(net, "Fashion-MNIST", steps, batch, seconds, accuracy=found)


def scenes(garments: Tensor, digits: Tensor, count: int, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return images of a digit drawn over a garment, and labels: 0 for neither, 1 garment and 2 digit."""
    images, labels = (
        torch.zeros(count, 1, height, width),
        torch.zeros(count, height, width, dtype=torch.int64),
    )
    for image, label in zip(images, labels, strict=True):
        for kind, source in ((1, garments), (2, digits)):
            top, left, index = (int(torch.randint(n, ())) for n in (height - 27, width - 27, len(source)))
            ink, box = source[index, 0] / 255, (slice(top, top + 28), slice(left, left + 28))
            image[0][box] = torch.maximum(image[0][box], ink)
            label[box][ink > 0.25] = kind
    return images, labels


def overlap(found: Tensor, labels: Tensor) -> float:
    """Return the intersection over union, in percent, averaged over garments and digits."""
    ratios = [((found == k) & (labels == k)).sum() / ((found == k) | (labels == k)).sum() for k in (1, 2)]
    return round(50 * float(sum(ratios)), 1)


def segmenter(mnist: Dataset, fashion: Dataset, steps: int = 600, batch: int = 4) -> Result:
    net, criterion = models.capsule_segmenter(1, 3), somcaps.MarginLoss(weight=[1, 1, 2])
    sources = fashion.train.images, mnist.train.images

    def loss(step: int) -> Tensor:
        images, labels = scenes(*sources, batch, 40, 40)
        return criterion(net(images), labels)

    seconds = fit(net, loss, steps, 1e-2)
    # What needs no shape: the commonest class of each grey level.
    images, labels = scenes(*sources, 1000, 40, 40)
    pairs = 3 * (255 * images[:, 0]).round().long() + labels
    by_grey, found = pairs.flatten().bincount(minlength=768).view(256, 3).argmax(1), {}
    for size in ((40, 40), (57, 75)):
        images, labels = scenes(fashion.test.images, mnist.test.images, 300, *size)
        name = f"IoU at {size[0]} x {size[1]}"
        found[name] = overlap(predict(net, images, 4), labels)
        found[f"{name} by grey level alone"] = overlap(by_grey[(255 * images[:, 0]).round().long()], labels)
    return summary(net, "a digit over a garment, 40 x 40", steps, batch, seconds, **found)


def report(results: dict[str, Result]) -> None:
    rows = [
        [
            f"`{name}`",
            f"{each['parameters']:,}",
            each["data"],
            f"{each['steps']:,} x {each['batch']}",
            f"{each['seconds']:.0f}",
            "<br>".join(f"{what} {score:.1f}" for what, score in each["scores"].items()),
        ]
        for name, each in sorted(results.items())
    ]
    header = ["net", "parameters", "data", "steps x batch", "CPU seconds", "test, %"]
    replace_block(ROOT / "benchmarks" / "reference_nets.md", "results", table(header, rows))


def main() -> None:
    runs = {
        "sabour": ("sabour_capsnet()", lambda: sabour(mnist)),
        "matrix": ("matrix_capsnet(1, 10)", lambda: matrix(mnist)),
        "residual": ("residual_capsnet(depth=8)", lambda: residual(fashion, 8)),
        "shallow": ("residual_capsnet(depth=0)", lambda: residual(fashion, 0)),
        "segmenter": ("capsule_segmenter(1, 3)", lambda: segmenter(mnist, fashion)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=runs, default=list(runs))
    parser.add_argument("--data", help="a folder with the full MNIST")
    parser.add_argument("--fashion", help="a folder with Fashion-MNIST")
    arguments = parser.parse_args()
    mnist, fashion = load("mnist", arguments.data), load("fashion-mnist", arguments.fashion)
    if mnist.is_sample:
        parser.error("the full MNIST is needed; give its folder as --data")
    for name, run in (runs[each] for each in arguments.nets):
        torch.manual_seed(0)
        report(record(RESULTS / "reference-nets.json", name, run()))


if __name__ == "__main__":
    main()
