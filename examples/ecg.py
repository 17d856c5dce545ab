"""Sort heartbeats with 1-D capsules, and compare them with a convolutional net of the same shape.

    python examples/ecg.py ECG5000_TRAIN.tsv ECG5000_TEST.tsv

ECG5000 is in the UCR Time Series Classification Archive (Dau et al. 2018).
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tuning import compare

from somcaps import CapsuleConv1d, CapsuleLayer, DynamicRouting, PrimaryCaps1d, ReducedVotes, ScoreScale

CLASSES, LENGTH, POSITIONS = 5, 140, 18  # three strides of 2 leave 18 positions


def read(path: Path) -> tuple[Tensor, Tensor]:
    """Return the beats ``(N, 1, 140)`` and labels of a table, gzipped or not, with the label first."""
    table = torch.from_numpy(np.loadtxt(path, dtype=np.float32, encoding="utf-8-sig", ndmin=2))
    if table.shape[1] != 1 + LENGTH or not torch.isin(table[:, 0], torch.arange(1.0, CLASSES + 1)).all():
        raise ValueError(f"{path}: each row must hold a label from 1 to {CLASSES} and {LENGTH} samples")
    return table[:, None, 1:], table[:, 0].long() - 1


def convolution(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(inputs, outputs, kernel, 2, kernel // 2), nn.BatchNorm1d(outputs), nn.ReLU()
    )


class Capsules(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            convolution(1, 16, 7),
            PrimaryCaps1d(16, num_types=4, dim=8, kernel_size=5, stride=2, padding=2),
            CapsuleConv1d(4, 8, DynamicRouting(4, 8), kernel_size=5, stride=2, padding=2),
            CapsuleLayer(ReducedVotes(POSITIONS * 4, 8, CLASSES, 8), DynamicRouting(CLASSES, 8)),
            ScoreScale(),
        )

    def forward(self, beats: Tensor) -> Tensor:
        return super().forward(beats).scores


def baseline() -> nn.Module:
    """Return the same kernels and widths, with ReLUs in place of squashing and routing."""
    layers = [convolution(1, 16, 7), convolution(16, 32, 5), convolution(32, 32, 5), nn.Flatten()]
    return nn.Sequential(
        *layers, nn.Linear(POSITIONS * 32, CLASSES * 8), nn.ReLU(), nn.Linear(CLASSES * 8, CLASSES)
    )


MODELS = {"1-D capsules": Capsules, "convolutions": baseline}
run = partial(
    compare, MODELS, rates=dict.fromkeys(MODELS, (3e-4, 1e-3, 3e-3, 1e-2)), steps=200, batch=32, seeds=5
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    arguments = parser.parse_args()
    try:
        train, test = read(arguments.train), read(arguments.test)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Test accuracy. The commonest class has {test[1].bincount().max() / len(test[1]):.1%}.")
    run(train, test)
