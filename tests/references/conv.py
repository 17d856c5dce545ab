"""A convolutional capsule layer, one window of one sample at a time. Absent children are left out."""

from itertools import product

import torch


def route(children, mask, weight, router, grid, kernel, stride, padding):
    """Return the scores, the capsules, the assignments and which outputs saw a child, all flat."""
    types = children.shape[1] // (grid[0] * grid[1])
    starts = [range(-padding[k], grid[k] + padding[k] - kernel[k] + 1, stride[k]) for k in (0, 1)]
    windows = []
    for b, top, left in product(range(len(children)), *starts):
        slots, votes = [], [weight.new_zeros(0, *weight.shape[:2])]
        places = product(range(top, top + kernel[0]), range(left, left + kernel[1]), range(types))
        for slot, (row, column, kind) in enumerate(places):
            child = (row * grid[1] + column) * types + kind
            if 0 <= row < grid[0] and 0 <= column < grid[1] and (mask is None or mask[b, child]):
                slots.append(slot)
                votes.append((weight[:, :, slot] @ children[b, child])[None])
        votes = torch.cat(votes)[None]
        assignments = weight.new_zeros(weight.shape[2], weight.shape[0])
        assignments[slots] = router.assignments(votes)[0]
        scores, capsules = router(votes)
        windows.append((scores[0], capsules[0], assignments, torch.full(weight.shape[:1], bool(slots))))
    return [torch.cat(part).unflatten(0, (len(children), -1)) for part in zip(*windows, strict=True)]


def route_grid(children, mask, vote, router, out_grid, source):
    """Return the scores and capsules ``(B, *out_grid, ...)`` and which positions saw a child.

    ``source(position)`` lists, place by place, the input position that votes there or None, and
    ``vote(slot, child)`` gives a child's votes ``(J or 1, D)``.
    """
    types, found = children.shape[-2], []
    for b, *position in product(range(len(children)), *map(range, out_grid)):
        votes = [vote(0, children.new_zeros(children.shape[-1]))[None][:0]]
        for place, at in enumerate(source(position)):
            inside = at is not None and all(
                0 <= i < size for i, size in zip(at, children.shape[1:], strict=False)
            )
            for kind in range(types):
                if inside and (mask is None or mask[(b, *at, kind)]):
                    votes.append(vote(place * types + kind, children[(b, *at, kind)])[None])
        scores, capsules = router(torch.cat(votes)[None])
        found.append((scores[0], capsules[0], torch.tensor(len(votes) > 1)))
    return [torch.stack(part).unflatten(0, (len(children), *out_grid)) for part in zip(*found, strict=True)]


def sources(kernel, stride, padding, dilation, transposed=False):
    """Return the ``source`` of a convolution, or of its transpose."""

    def one(position, place):
        axes = list(zip(position, place, stride, padding, dilation, strict=True))
        if not transposed:
            return [o * s - p + k * d for o, k, s, p, d in axes]
        if all((o + p - k * d) % s == 0 for o, k, s, p, d in axes):
            return [(o + p - k * d) // s for o, k, s, p, d in axes]
        return None

    return lambda position: [one(position, place) for place in product(*map(range, kernel))]
