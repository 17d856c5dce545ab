"""SOM routing, one vote and one parent at a time. It shares no code with the package."""

import math

import torch

from tests.references.norms import normalized


def softmax(values):
    powers = [math.exp(value - max(values)) for value in values]
    return [power / sum(powers) for power in powers]


def won_at_rank(similarities, rank, winners):
    if winners == "hard":
        leaderboard = sorted(range(len(similarities)), key=lambda j: (-similarities[j], j))
        return [float(j == leaderboard[rank]) for j in range(len(similarities))]
    return [share if winners == "softmax" else 2 * share - 1 for share in softmax(similarities)]


def moved(
    ballots,
    parents,
    *,
    lr=1.0,
    iterations=1,
    thetas=(1.0,),
    winners="hard",
    radical=False,
    use_similarity=False,
    use_win_ratio=False,
    parent_norm=None,
):
    """Return the map after one training pass. A ballot is the list of what each parent sees of a vote."""
    parents, indices = list(parents), range(len(parents))
    wins = [0.0 for _ in indices]
    for _ in range(iterations if ballots else 0):
        steps = [torch.zeros_like(parent) for parent in parents]
        for ballot in ballots:
            similarities = [float(ballot[j] @ parents[j]) for j in indices]
            for rank, theta in enumerate(thetas):
                for j, won in enumerate(won_at_rank(similarities, rank, winners)):
                    wins[j] += won
                    weight = won * (similarities[j] if use_similarity else theta)
                    steps[j] += (
                        lr * weight * (ballot[j] if radical else ballot[j] - parents[j]) / len(ballots)
                    )
        ratios = softmax([won / len(ballots) for won in wins])
        for j in indices:
            step = steps[j] * ratios[j] if use_win_ratio else steps[j]
            parent = (parents[j] * (iterations - 1) + step) / iterations if radical else parents[j] + step
            parents[j] = normalized(parent, parent_norm)
    return torch.stack(parents)


def som_routing(votes, parents, mask=None, *, training=True, vote_norm=None, reduction="mean", **options):
    """Return the scores ``(B, J)`` and the new map ``(J, D)`` for votes ``(B, N, J or 1, D)``."""
    batch, num_votes, columns, _ = votes.shape
    samples = [
        [
            [normalized(votes[b, n, j % columns], vote_norm) for j in range(len(parents))]
            for n in range(num_votes)
            if mask is None or mask[b, n]
        ]
        for b in range(batch)
    ]
    if training:
        with torch.no_grad():
            parents = moved([ballot for sample in samples for ballot in sample], parents, **options)
    scores = votes.new_zeros(batch, len(parents))
    for b, sample in enumerate(samples):
        for ballot in sample:
            for j, parent in enumerate(parents):
                scores[b, j] += ballot[j] @ parent / (len(sample) if reduction == "mean" else 1)
    return scores, parents


def poses(votes, parents, counts):
    """Return the capsules ``(B, J, D)`` of votes that count ``counts`` ``(B, N)`` times, given the map."""
    capsules = []
    for sample, times in zip(votes, counts, strict=True):
        for j, parent in enumerate(parents):
            node = normalized(parent, "unit")
            total = sum(count * vote[j % len(vote)] for vote, count in zip(sample, times, strict=True))
            score = total @ node
            size = torch.sigmoid(4 * score / (times.sum().sqrt() if times.any() else 1) - math.log(9))
            capsules.append(size * normalized(node + total - score * node, "unit"))
    return torch.stack(capsules).unflatten(0, (len(votes), -1))
