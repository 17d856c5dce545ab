"""Routing by agreement (Sabour et al. 2017, procedure 1), one sample and one parent at a time."""

import torch

from tests.references.norms import normalized


def dynamic_routing(votes, mask=None, *, iterations=3, detach=False, start=None):
    """Return scores ``(B, J)``, capsules ``(B, J, D)`` and couplings ``(B, N, J)``."""
    batch, num_votes, num_parents, dim = votes.shape
    capsules = votes.new_zeros(batch, num_parents, dim)
    final = votes.new_zeros(batch, num_votes, num_parents)
    for b in range(batch):
        present = [n for n in range(num_votes) if mask is None or mask[b, n]]
        if not present:
            continue
        logits = {n: votes.new_zeros(num_parents) if start is None else start[n] for n in present}
        for _ in range(iterations):
            couplings = {n: (logits[n].detach() if detach else logits[n]).softmax(0) for n in present}
            parents = [
                normalized(sum(couplings[n][j] * votes[b, n, j] for n in present), "squash")
                for j in range(num_parents)
            ]
            for n in present:
                logits[n] = logits[n] + torch.stack([votes[b, n, j] @ parents[j] for j in range(num_parents)])
        capsules[b] = torch.stack(parents)
        for n in present:
            final[b, n] = couplings[n].detach()
    return capsules.norm(dim=-1), capsules, final
