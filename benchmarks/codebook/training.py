"""The autoencoder that every quantiser sits in, its training, and its scores."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from benchmarks.codebook import order
from benchmarks.codebook.quantizers import DIM

WIDTH = 64
STEPS, BATCH, LR = 1000, 16, 3e-3


class Autoencoder(nn.Module):
    """One feature for each 4 x 4 pixels. The quantiser is built last, so that all start from the same net."""

    def __init__(self, channels: int, make: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(channels, WIDTH, 6, 4, 1),
            nn.ReLU(),
            nn.Conv2d(WIDTH, WIDTH, 1),
            nn.ReLU(),
            nn.Conv2d(WIDTH, DIM, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(DIM, WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(WIDTH, WIDTH, 1),
            nn.ReLU(),
            nn.Conv2d(WIDTH, 16 * channels, 1),
            nn.PixelShuffle(4),
        )
        self.quantizer = make()

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.quantizer(self.encoder(images).flatten(2).mT)

    def draw(self, vectors: Tensor) -> Tensor:
        return self.decoder(vectors.mT.unflatten(2, (round(vectors.shape[1] ** 0.5), -1)))


def centred(images: Tensor) -> Tensor:
    """Return bytes as numbers from -1 to 1."""
    return images / 127.5 - 1


def train(make: Callable[[], nn.Module], images: Tensor, seed: int) -> Autoencoder:
    torch.manual_seed(seed)
    epochs = [torch.randperm(len(images)) for _ in range(math.ceil(STEPS * BATCH / len(images)))]
    net = Autoencoder(images.shape[1], make).to(images.device)
    adam = torch.optim.Adam(net.parameters(), LR, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, LR, STEPS, pct_start=0.05, cycle_momentum=False)
    for rows in torch.cat(epochs)[: STEPS * BATCH].split(BATCH):
        batch = centred(images[rows])
        vectors, _, loss = net.encode(batch)
        adam.zero_grad()
        (mse_loss(net.draw(vectors), batch) + loss).backward()
        adam.step()
        schedule.step()
    return net.eval()


@torch.no_grad()
def score(net: Autoencoder, images: Tensor, codes: int) -> dict[str, float]:
    """Return the use of the codes, and the squared error of pixels from 0 to 1, also with wrong indices."""
    batches = centred(images).split(BATCH)
    indices = torch.cat([net.encode(batch)[1] for batch in batches]).long()

    def error(instead: Tensor) -> float:
        drawn = (net.draw(net.quantizer.decode(part)) for part in instead[indices].split(BATCH))
        return float(sum(map(lambda a, b: (a - b).square().sum(), drawn, batches))) / images.numel() / 4

    every = torch.arange(codes)
    found = {"error": error(every), "used": len(indices.unique()) / codes}
    return found | order.measure(net.quantizer.decode(every[None])[0], error)
