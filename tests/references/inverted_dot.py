"""Inverted dot-product routing (Tsai et al. 2020), loop by loop, for one sample's votes (N, J, D)."""

import torch


def route(votes, weight, bias, iterations=2):
    """Return the scores, the capsules and the couplings."""
    children, parents, dim = range(votes.shape[0]), range(votes.shape[1]), votes.shape[2]
    p = [votes.new_zeros(dim) for _ in parents]
    for _ in range(iterations):
        r = [torch.stack([p[j].dot(votes[i, j]) / dim**0.5 for j in parents]).softmax(0) for i in children]
        p = [sum(r[i][j] * votes[i, j] for i in children) for j in parents]
        p = [(s - s.mean()) / (s.var(correction=0) + 1e-5).sqrt() * weight + bias for s in p]
    return torch.stack(p)[:, 0], torch.stack(p), torch.stack(r)
