"""Per-sample SOM routing whose map starts from the sample's own votes."""

import torch
from torch import Tensor

from somcaps.functional import normalize
from somcaps.routing.per_sample import PerSampleSOMRouting
from somcaps.votes import Votes

# A vote with a larger cosine to a start belongs to that node: a second node there would only split it.
_NEAR = 0.9


class SeededSOMRouting(PerSampleSOMRouting):
    """The router of `MultiInterest`: the batch rule on shared, weighted votes of length 1.

    A fixed map lies anywhere, so that two clusters often fall to one node while another node wins nothing.
    Here the nodes start at votes that are heavy and far apart, one node after the other::

        start[j] = the vote V[n] with the largest weight[n] * (0.9 - max over i < j of V[n] . start[i])

    The first is the heaviest vote. Once no vote gives more than 0, the other nodes start from the shared map,
    and so win next to nothing.
    """

    def _start(self, votes: Votes) -> Tensor:
        spare = normalize(self.parents.to(votes.dtype), "unit")
        if votes.shape[1] == 0:
            return spare
        points, weights = votes.tensor().squeeze(2), votes.counts().detach()
        fixed, gain, picks = points.detach(), 2 * weights, []
        for node in range(self.num_parents):
            picks.append(gain.max(1, keepdim=True))
            if node + 1 < self.num_parents:
                cosines = (_rows(fixed, picks[-1].indices) @ fixed.mT)[:, 0]
                gain = torch.minimum(gain, weights * (_NEAR - cosines))
        found = torch.cat([pick.values for pick in picks], 1) > 0
        seeds = _rows(points, torch.cat([pick.indices for pick in picks], 1))
        return torch.where(found.unsqueeze(-1), seeds, spare)


def _rows(points: Tensor, index: Tensor) -> Tensor:
    """Return each sample's ``points`` ``(B, N, D)`` at its ``index`` ``(B, J)``."""
    return points.gather(1, index.unsqueeze(-1).expand(-1, -1, points.shape[2]))
