"""Both SOM routers with a metric and a lattice, by loops. It shares no code with the package."""

import math

import torch

from tests.references.norms import normalized


def place(node, lattice, topology):
    row, column = divmod(node, lattice[1])
    return (row, column) if topology == "rectangular" else (row * math.sqrt(3) / 2, column + row % 2 / 2)


def apart(one, other, lattice, topology, wrap=False):
    """Return the distance between two nodes or, with wrap, from one to the nearest copy of the other."""
    height = lattice[0] * (1 if topology == "rectangular" else math.sqrt(3) / 2)
    (down, across), shifts = place(other, lattice, topology), (-1, 0, 1) if wrap else (0,)
    copies = [(down + a * height, across + b * lattice[1]) for a in shifts for b in shifts]
    return min(math.dist(place(one, lattice, topology), copy) for copy in copies)


def influence(count, lattice=None, topology="rectangular", radius=1.0, wrap=False):
    """Return how much of what node k wins reaches node j."""
    if lattice is None or radius == 0:
        return torch.eye(count, dtype=torch.float64)
    rows = [[apart(a, b, lattice, topology, wrap) for b in range(count)] for a in range(count)]
    return torch.exp(-(torch.tensor(rows, dtype=torch.float64) ** 2) / (2 * radius**2))


def _similarities(ballot, parents, metric):
    return (ballot * parents).sum(1) if metric == "dot" else -(ballot - parents).square().sum(1) / 2


def _pull(logits, present, thetas, winners):
    """Return one vote's weight for each parent."""
    if winners == "softmax":
        return sum(thetas) * logits.masked_fill(~present, -math.inf).softmax(0)
    pull = torch.zeros_like(logits)
    board = sorted(present.nonzero()[:, 0].tolist(), key=lambda j: (-logits[j].item(), j))
    for j, theta in zip(board, thetas, strict=False):
        pull[j] = theta
    return pull


def _won(sample, parents, reach, metric, sharpness=1.0, thetas=(1.0,), winners="hard"):
    """Return one sample's sums and masses. A neighbour moves toward the vote that the winner won."""
    ballots, weights, present = sample
    won, mass = torch.zeros_like(parents), parents.new_zeros(len(parents))
    for ballot, weight in zip(ballots, weights, strict=True):
        pull = weight * _pull(sharpness * _similarities(ballot, parents, metric), present, thetas, winners)
        for k in range(len(parents)):
            share = reach[:, k] * pull[k] * present
            won, mass = won + share[:, None] * ballot[k], mass + share
    return won, mass


def _each(vectors, norm):
    return torch.stack([normalized(vector, norm) for vector in vectors])


def _moved(samples, parents, reach, metric, lr=1.0, iterations=1, parent_norm=None, **options):
    count = sum(weights.sum() for _, weights, _ in samples)
    present = torch.stack([present for _, _, present in samples]).any(0)
    for _ in range(iterations):
        sums = [_won(sample, parents, reach, metric, **options) for sample in samples]
        step = sum(won - mass[:, None] * parents for won, mass in sums)
        parents = torch.where(present[:, None], _each(parents + lr * step / count, parent_norm), parents)
    return parents


def _scores(sample, parents, metric):
    ballots, weights, _ = sample
    pairs = zip(ballots, weights, strict=True)
    return sum(weight * _similarities(ballot, parents, metric) for ballot, weight in pairs) / weights.sum()


def _batch(sample, start, reach, metric, sharpness=2.0, lr=1.0, iterations=2, winners="softmax", **options):
    start = parents = _each(start, "unit" if metric == "dot" else None)
    for _ in range(iterations - 1):
        won, mass = _won(sample, parents, reach, metric, sharpness, winners=winners, **options)
        parents = start + lr * won
        parents = _each(parents, "unit") if metric == "dot" else parents / (1 + lr * mass[:, None])
    return _won(sample, parents, influence(len(start)), metric, sharpness, winners=winners, **options)[0]


def route(rule, votes, parents, mask, weights, present, *, metric="dot", vote_norm=None, **options):
    """Return scores ``(B, J)`` and capsules ``(B, J, D)`` under the rule "shared", "literal" or "batch"."""
    layout = {
        name: options.pop(name) for name in ("lattice", "topology", "radius", "wrap") if name in options
    }
    reach, votes = influence(len(parents), **layout), votes.expand(-1, -1, len(parents), -1)
    samples = [
        ([_each(ballot, vote_norm) for ballot in votes[b, mask[b]]], weights[b, mask[b]], present[b])
        for b in range(len(votes))
    ]
    if rule == "batch":
        capsules = torch.stack([_batch(sample, parents, reach, metric, **options) for sample in samples])
        return capsules.norm(dim=2), capsules
    if rule == "shared":
        maps = [_moved(samples, parents, reach, metric, **options).detach()] * len(samples)
    else:
        maps = [_moved([sample], parents, reach, metric, **options) for sample in samples]
    scores = torch.stack([_scores(*pair, metric) for pair in zip(samples, maps, strict=True)])
    return scores * present, torch.stack(maps) * present[..., None]
