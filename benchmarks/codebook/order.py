"""How alike consecutive indices are, in a codebook as it is and after sorting it."""

from collections.abc import Callable

import torch
from torch import Tensor


def sort(codes: Tensor) -> Tensor:
    """Return an order for the codes: halve them along their principal axis, and then each half likewise."""
    if len(codes) < 2:
        return torch.arange(len(codes))
    centred = codes - codes.mean(0)
    halves = (centred @ torch.linalg.svd(centred, full_matrices=False).Vh[0]).argsort().chunk(2)
    return torch.cat([half[sort(codes[half])] for half in halves])


def measure(codes: Tensor, error: Callable[[Tensor], float]) -> dict[str, float]:
    """Return how far apart consecutive codes are, against any two, and the error with each index one off.

    ``error`` takes the index that stands in for each index.
    """
    found = {}
    for name, order in ("", torch.arange(len(codes))), (" sorted", sort(codes)):
        found[f"gap{name}"] = float(codes[order].diff(dim=0).norm(dim=1).mean() / torch.pdist(codes).mean())
        found[f"one off{name}"] = error(order.roll(-1)[order.argsort()])
    return found
