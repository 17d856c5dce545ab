"""Train a SOM capsule net on MNIST for one epoch, with Lightning in bfloat16 mixed precision."""

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from somcaps import CapsuleLayer, PrimaryCaps, ReducedVotes, SOMRouting
from somcaps.datasets import Split, load


class Digits(lightning.LightningModule):
    """The map is a buffer that moves in `training_step`, so it needs no hook and no optimiser."""

    def __init__(self) -> None:
        super().__init__()
        primary = PrimaryCaps(32, num_types=4, dim=8, kernel_size=5, stride=2)
        self.features = nn.Sequential(nn.Conv2d(1, 32, 5, stride=2), nn.ReLU(), primary)
        self.head = CapsuleLayer(
            ReducedVotes(primary.num_children(12, 12), 8, 10, 16),
            # `sync` keeps one map across the processes of strategy="ddp", and does nothing in one process.
            SOMRouting(10, 16),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images)).scores

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def test_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def batches(split: Split, *, shuffle: bool) -> DataLoader:
    return DataLoader(TensorDataset(split.images / 255, split.labels), batch_size=32, shuffle=shuffle)


def main() -> lightning.Trainer:
    torch.manual_seed(0)
    mnist, model = load("mnist"), Digits()
    trainer = lightning.Trainer(
        precision="bf16-mixed", max_epochs=1, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, batches(mnist.train, shuffle=True))
    trainer.test(model, batches(mnist.test, shuffle=False))
    return trainer


if __name__ == "__main__":
    main()
