"""Compare classifiers fairly: each gets the same splits, steps, seeds and number of rates."""

from collections.abc import Callable, Mapping, Sequence
from statistics import mean

import torch
from torch import Tensor, nn
from torch.nn import functional as F

#: A model's inputs, and then the labels.
Data = Sequence[Tensor]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fit(model: nn.Module, data: Data, lr: float, steps: int, batch: int) -> nn.Module:
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        picked = torch.randint(len(data[-1]), (batch,))
        *inputs, labels = (x[picked] for x in data)
        optimizer.zero_grad()
        F.cross_entropy(model(*inputs), labels).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    return (model(*data[:-1]).argmax(1) == data[-1]).float().mean().item()


def compare(
    models: Mapping[str, Callable[[], nn.Module]],
    train: Data,
    test: Data,
    *,
    rates: Mapping[str, Sequence[float]],
    steps: int,
    batch: int,
    seeds: int,
) -> dict[str, list[float]]:
    """Print and return each model's test accuracy for each seed, at its best rate on a fifth of ``train``."""
    results: dict[str, list[float]] = {}
    train, test = ([x.to(DEVICE) for x in data] for data in (train, test))
    for name, build in models.items():
        scores, chosen = results.setdefault(name, []), []
        for seed in range(seeds):
            torch.manual_seed(seed)
            order = torch.randperm(len(train[-1]))
            held, rest = ([x[part] for x in train] for part in order.tensor_split([len(order) // 5]))
            trained = {lr: fit(build().to(DEVICE), rest, lr, steps, batch) for lr in rates[name]}
            validation = {lr: accuracy(model, held) for lr, model in trained.items()}
            chosen.append(max(validation, key=validation.__getitem__))
            scores.append(accuracy(trained[chosen[-1]], test))
        size = sum(parameter.numel() for parameter in build().parameters())
        runs = ", ".join(f"{score:.1%} at {lr:g}" for score, lr in zip(scores, chosen, strict=True))
        print(f"{name:24} {size:7,} parameters  {mean(scores):.1%}  ({runs})", flush=True)
    return results
