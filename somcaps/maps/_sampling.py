"""Draw votes from a batch that may be split between processes, as one process would from all of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from somcaps.maps._ranks import Ranks
from somcaps.votes import Votes

# So many votes for each node, within these bounds.
_PER_NODE, _FEWEST_VOTES, _MOST_ENTRIES = 8, 4096, 2**23


class Sample(NamedTuple):
    """Votes ``(M, J or 1, D)`` in float64, and for each its row of ``masks``: the nodes that may take it."""

    votes: Tensor
    masks: Tensor
    owners: Tensor


def draw(name: str, votes: Votes, nodes: int, ranks: Ranks, generator: torch.Generator) -> Sample:
    """Return one vote from each of many runs of equal weight. Every rank gets the same, or the same error."""
    (_, count, columns, dim), parent_mask = votes.shape, votes.parent_mask
    weights = votes.counts().detach().cpu().double()
    if parent_mask is not None:
        weights = weights * parent_mask.any(1, keepdim=True).cpu()
    ends = weights.flatten().cumsum(0)
    totals = ends.new_zeros(ranks.count + 1)
    totals[ranks.rank + 1] = ends[-1:].sum() if votes.sizes().isfinite().all() else torch.nan
    edges = ranks.add(totals).cumsum(0)
    if not edges[-1].isfinite():
        raise ValueError(f"the votes that reach {name} must be finite, got inf or NaN; no map was changed")
    if edges[-1] == 0:
        raise ValueError(f"the batch must bring {name} some votes, got none; no map was changed")

    size = min(max(_PER_NODE * nodes, _FEWEST_VOTES), max(_MOST_ENTRIES // (columns * dim), nodes))
    marks = torch.rand(size, dtype=torch.float64, generator=generator, device="cpu")
    marks = (marks + torch.arange(size, device="cpu")) / size * edges[-1]
    own = (edges[ranks.rank] <= marks) & (marks < edges[ranks.rank + 1])
    found, owners = ends.new_zeros(size, columns, dim), ends.new_zeros(size, dtype=torch.int64)
    masks = ends.new_ones(int(own.any()), nodes, dtype=torch.bool)
    if own.any():
        rows = torch.searchsorted(ends, (marks[own] - edges[ranks.rank]).clamp_max(ends[-1]), right=True)
        rows = rows.clamp_max(weights.flatten().nonzero()[-1, 0]).to(votes.device)  # against rounding
        found[own] = votes.pick(rows // count, rows % count).detach().cpu().double()
        if parent_mask is not None:  # one for each sample, since one for each vote could take gigabytes
            samples, owners[own] = (rows // count).cpu().unique(return_inverse=True)
            masks = parent_mask.cpu()[samples]
    everyones = [torch.from_numpy(each) for each in ranks.gather(masks.numpy())]
    owners[own] += sum(map(len, everyones[: ranks.rank]))
    return Sample(ranks.add(found), torch.cat(everyones), ranks.add(owners))
