"""Two jobs for a residual stack: semantic IDs of a shop's items, and an autoencoder of heartbeats."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

from benchmarks.codebook import order
from benchmarks.codebook.quantizers import DIM, ResidualKMeans
from benchmarks.interests import data

Make = Callable[[int, int], nn.Module]
ITEM_DIM, ITEM_CODES, ITEM_STEPS, ITEM_BATCH, LATE = 32, 256, 1500, 512, 100
BEAT_CODES, BEAT_STEPS, BEAT_BATCH = 64, 600, 32


def embeddings(folder: Path, name: str) -> Tensor:
    """Return each item's unit vector, from the singular vectors of who bought what."""
    shop = data.load(folder, name)
    users = [*shop.train, *shop.validation, *shop.test]
    items, buyers = torch.tensor([(item - 1, user) for user, row in enumerate(users) for item in row]).T
    weights = (items.bincount()[items] * buyers.bincount()[buyers]) ** -0.5
    torch.manual_seed(0)
    matrix = torch.sparse_coo_tensor(torch.stack([items, buyers]), weights, check_invariants=True)
    vectors, values, _ = torch.svd_lowrank(matrix, 48, 6)
    return normalize((vectors * values)[:, 1 : 1 + ITEM_DIM])  # the first only tells popularity


@torch.no_grad()
def items(make: Make, rows: Tensor, seed: int) -> dict[str, float]:
    """Return the error, the share of items with a colliding ID, and that of IDs which late steps keep."""
    torch.manual_seed(seed)
    batches, stack, found = torch.randint(len(rows), (ITEM_STEPS, ITEM_BATCH)), make(ITEM_DIM, ITEM_CODES), []
    if isinstance(stack, ResidualKMeans):
        stack.fit(rows, seed)
        batches = batches[:0]
    for part in batches[:-LATE], batches[-LATE:]:
        for batch in part:
            stack.train()(rows[batch][None])
        found.append(stack.eval()(rows[None])[1][0])
    earlier, ids = found
    counts = ids.unique(dim=0, return_counts=True)[1]

    def error(first: Tensor) -> float:
        return float(mse_loss(stack.decode(torch.cat([first[ids[:, :1]], ids[:, 1:]], 1)), rows))

    every = torch.arange(ITEM_CODES)
    # With the later indices held, these differ as the first level's codes do.
    codes = stack.decode(torch.nn.functional.pad(every[:, None], (0, ids.shape[1] - 1)))
    return {
        "error": error(every),
        "colliding": float(counts[counts > 1].sum() / len(rows)),
        "kept": float((earlier == ids).all(1).float().mean()),
    } | order.measure(codes, error)


def heartbeats(folder: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Return ECG5000's beats to train, validate and test on: 4,000, 500, and the small file's 500."""
    large, small = (
        torch.from_numpy(np.loadtxt(next(folder.glob(f"ECG5000_{part}.tsv*")), np.float32))[:, None, 1:]
        for part in ("TEST", "TRAIN")
    )
    large = large[torch.randperm(len(large), generator=torch.Generator().manual_seed(0))]
    return large[500:], large[:500], small


def beats(make: Make, seen: Tensor, held: Tensor, seed: int) -> dict[str, float]:
    """Train an autoencoder with a feature for every ten samples, and return its error on ``held``."""
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Conv1d(1, 64, 20, 10, 5), nn.ReLU(), nn.Conv1d(64, DIM, 1))
    decoder = nn.Sequential(nn.Conv1d(DIM, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, 10, 1))
    batches, stack = torch.randint(len(seen), (BEAT_STEPS, BEAT_BATCH)), make(DIM, BEAT_CODES)
    adam = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        adam, 3e-3, BEAT_STEPS, pct_start=0.05, cycle_momentum=False
    )

    def losses(x: Tensor) -> tuple[Tensor, Tensor]:
        vectors, _, commitment = stack(encoder(x).mT)
        return mse_loss(decoder(vectors.mT).mT.reshape(x.shape), x), commitment

    for batch in batches:
        adam.zero_grad()
        sum(losses(seen[batch])).backward()
        adam.step()
        schedule.step()
    with torch.no_grad():
        if isinstance(stack, ResidualKMeans):
            stack.fit(encoder(seen).mT.flatten(0, 1), seed)
        stack.eval()
        return {"error": float(losses(held)[0])}
