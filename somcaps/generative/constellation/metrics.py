"""Comparing two partitions of a scene's points, as wholes and object by object."""

from typing import Any

import torch
from torch import Tensor

from somcaps._checks import check_mask, check_number, check_shape
from somcaps.generative.constellation.inputs import read_array


def segmentation_metrics(predicted: Any, target: Any, mask: Any = None) -> dict[str, Tensor]:
    """Score each scene's grouping of points against the truth. The labels' own values do not matter.

    A point with a negative label, unexplained or clutter, is a group by itself. An empty scene is perfect.
    Time is cubic in a scene's groups, so score large scenes with `object_metrics`.

    Args:
        predicted: Integer labels, shape ``(B, M)``, or ``(M,)`` for one scene.
        target: The true labels, likewise.
        mask: True for the points to score.

    Returns:
        Tensors of shape ``(B,)``. ``"segmentation_accuracy"`` is the share of points labelled rightly under
        the best one-to-one relabelling, ``"adjusted_rand_index"`` is 1 at best and 0 by chance,
        ``"variation_of_information"`` is in nats and 0 at best, and ``"scene_accuracy"`` is 1 if the whole
        partition is right and otherwise 0.

    Examples:
        >>> metrics = segmentation_metrics(torch.tensor([[5, 5, 5, 2]]), torch.tensor([[0, 0, 1, 1]]))
        >>> metrics["segmentation_accuracy"], metrics["scene_accuracy"]
        (tensor([0.7500]), tensor([0.]))
    """
    predicted, target, mask, single = _read_labels(predicted, target, mask)
    rows, columns = _renumber(predicted, mask), _renumber(target, mask)
    size = 1 + int(rows.maximum(columns).max()) if mask.numel() else 1
    table = rows.new_zeros(len(mask), size * size).scatter_add_(1, rows * size + columns, mask.long())
    table = table.view(-1, size, size)
    count = mask.sum(1)
    groups = (table.flatten(1), table.sum(2), table.sum(1), count[:, None])

    both, left, right, pairs = ((group * (group - 1) // 2).sum(1) for group in groups)
    same = (both == left) & (both == right)
    # As pair counts, the index is a ratio without a difference of nearly equal terms below the line.
    only_left, only_right = left - both, right - both
    neither = (pairs - left - only_right).to(torch.get_default_dtype())
    above = 2 * (both * neither - only_left.to(neither) * only_right)
    rand = above / (left * (only_left + neither) + right * (only_right + neither))
    joint, first, second = (group.xlogy(group).sum(1) for group in groups[:3])
    metrics = {
        "segmentation_accuracy": (best_matching(table) / count).masked_fill(same, 1),
        "adjusted_rand_index": rand.masked_fill(same, 1),
        "variation_of_information": ((first + second - 2 * joint) / count).masked_fill(same, 0),
        "scene_accuracy": same.to(rand),
    }
    return {name: value[0] if single else value for name, value in metrics.items()}


def object_metrics(
    predicted: Any, target: Any, mask: Any = None, *, overlap: float = 1.0
) -> dict[str, float]:
    """Count the objects that were found, over all scenes. It takes time and memory linear in the points.

    Args:
        predicted: Integer labels, shape ``(B, M)`` or ``(M,)``; negative for a point of no object.
        target: The true labels, likewise. The labels' own values do not matter.
        mask: True for the points to score.
        overlap: An object is right if the points that it shares with a true one are at least this share of
            the points in either. It must be above one half, so that an object has one match at most.

    Returns:
        ``"precision"``, the share of predicted objects that are right, and ``"recall"``, the share of true
        objects that were found, each 1 if there are none; and the counts ``"predicted"``, ``"true"`` and
        ``"right"``.

    Examples:
        >>> object_metrics([3, 3, 3, -1, -1, -1], [0, 0, 0, 1, 1, 1])
        {'precision': 1.0, 'recall': 0.5, 'predicted': 1, 'true': 2, 'right': 1}
    """
    if check_number("overlap", overlap, 0.5, strict=True) > 1:
        raise ValueError(f"overlap must be at most 1, got {overlap}")
    predicted, target, mask, _ = _read_labels(predicted, target, mask)
    first = torch.arange(len(mask), device=mask.device)[:, None] * mask.shape[1]
    ours, theirs = mask & (predicted >= 0), mask & (target >= 0)
    rows, columns = first + _renumber(predicted, mask), first + _renumber(target, mask)
    row_sizes, column_sizes = rows[ours].bincount(), columns[theirs].bincount()
    stride = max(mask.numel(), 1)
    pairs, shared = (rows * stride + columns)[ours & theirs].unique(return_counts=True)
    either = row_sizes[pairs // stride] + column_sizes[pairs % stride] - shared
    right = int((shared / either >= overlap - 1e-6).sum())
    found, true = int(row_sizes.count_nonzero()), int(column_sizes.count_nonzero())
    shares = {"precision": right / found if found else 1.0, "recall": right / true if true else 1.0}
    return shares | {"predicted": found, "true": true, "right": right}


def _read_labels(predicted: Any, target: Any, mask: Any) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Return tensors ``(B, M)``, and whether they came without a batch axis."""
    device = next((x.device for x in (predicted, target) if isinstance(x, Tensor)), "cpu")

    def tensor(name: str, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else torch.from_numpy(read_array(name, value)).to(device)

    predicted, target = tensor("predicted", predicted), tensor("target", target)
    single = predicted.dim() == 1
    check_shape("predicted", predicted, ("points",) if single else ("batch", "points"))
    check_shape("target", target, predicted.shape)
    for name, labels in (("predicted", predicted), ("target", target)):
        if labels.is_floating_point() or labels.is_complex():
            raise TypeError(f"{name} must hold integer labels, got {labels.dtype}")
    mask = (
        torch.ones_like(target, dtype=torch.bool)
        if mask is None
        else check_mask(tensor("mask", mask), target.shape)
    )
    return (predicted[None], target[None], mask[None], True) if single else (predicted, target, mask, False)


def _renumber(labels: Tensor, mask: Tensor) -> Tensor:
    """Number each scene's groups from 0, with a group for each negative label."""
    labels, order = labels.long().masked_fill(~mask, torch.iinfo(torch.long).max).sort(dim=1)
    opens = (labels != labels.roll(1, 1)) | (labels < 0)
    opens[:, :1] = False
    return torch.empty_like(order).scatter_(1, order, opens.cumsum(1)).masked_fill(~mask, 0)


def best_matching(table: Tensor) -> Tensor:
    """Return the largest sum of entries of ``table`` ``(B, L, L)`` with no two in one row or column.

    This is the Hungarian method on integers: each row joins along a shortest augmenting path.
    """
    batch, size, _ = table.shape
    scenes, far = torch.arange(batch, device=table.device), 2**60
    # Column `size` is where each path begins. A column without a row points at the spare row `size`.
    cost = torch.nn.functional.pad(-table, (0, 1, 0, 1))
    row_of = torch.full_like(cost[:, 0], size)
    for row in range(size):
        row_of[:, size] = row
        column = torch.full_like(scenes, size)
        slack, came_from = torch.full_like(row_of, far), torch.full_like(row_of, size)
        reached = torch.zeros_like(row_of, dtype=torch.bool)
        while (searching := row_of[scenes, column] < size).any():
            reached[scenes, column] |= searching
            offer = cost[scenes, row_of[scenes, column]]
            better = (offer < slack) & ~reached & searching[:, None]
            slack, came_from = offer.where(better, slack), column[:, None].where(better, came_from)
            step, nearest = slack.masked_fill(reached, far).min(1)
            step = (step * searching)[:, None]
            row_step = torch.zeros_like(row_of).scatter_add_(1, row_of, step * reached)
            cost = cost - row_step[:, :, None] + (step * reached)[:, None]
            slack, column = slack - step * ~reached, nearest.where(searching, column)
        while (column < size).any():
            previous = came_from[scenes, column]
            row_of[scenes, column] = row_of[scenes, previous]
            column = previous
    return table.gather(1, row_of[:, None, :size]).sum((1, 2))
