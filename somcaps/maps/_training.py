"""How an estimator learns: from a whole table, or from a stream of batches."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from somcaps.functional.lattice import Topology
from somcaps.maps import _learning, _tables
from somcaps.maps._learning import Progress
from somcaps.maps._points import Points
from somcaps.maps._ranks import Ranks
from somcaps.maps._search import Search
from somcaps.maps.adapter import Map

# A stream's map is put in order for good once it has seen so many rows for each node.
_ENOUGH = 10
# A batch of more entries than this is not joined to the early rows, but goes ahead of them.
_MOST_COPIED = 2**22
# Its first batch says little of its length, so its lattice has at least this side.
_STREAM_SIDE = 10
# A wider default radius would blur small clusters into their neighbours.
_WIDEST = 1.0


class Batch(NamedTuple):
    """Rows and, for a classifier, the number of each one's class, on the CPU, among so many classes."""

    data: Points
    codes: Tensor | None = None
    classes: int = 1


@dataclass(frozen=True)
class Fit:
    """All that has been learnt.

    Attributes:
        counts: The weight of each node's rows in each class, ``(J, classes)``, on the CPU.
        masses: See `somcaps.maps._learning.step`; on the CPU.
        best: The node of each row of the last batch, if they were wanted.
        early: This rank's rows of a young stream, each followed by its weight and its class.
        ordered_on: How many of all ranks' early rows the map was last put in order on.
    """

    map: Map
    radius: float
    counts: Tensor
    masses: Tensor
    best: Tensor | None = None
    early: Tensor | None = None
    ordered_on: int = 0


@dataclass(frozen=True)
class Trainer:
    """An estimator's checked options. Nothing here changes the estimator, so a failed fit leaves it whole."""

    lattice: tuple[int, int] | None
    topology: Topology
    wrap: bool
    metric: str
    standardize: bool
    radius: float | None
    epochs: int
    seed: int
    compute_labels: bool
    verbose: bool
    ranks: Ranks
    shortest_side: int

    def fit(self, batch: Batch) -> Fit:
        """Start a map on a sample, pass over all the rows, and then see which each node wins."""
        data, ranks = batch.data, self.ranks
        generator = torch.Generator().manual_seed(ranks.gather(self.seed)[0])
        if self._total(data.count) == 0:
            raise ValueError(f"X must hold at least one row, got shape (0, {data.dim})")
        if data.weights is not None and self._total(int(data.weights.any())) == 0:
            raise ValueError("sample_weight must be above zero for some row, got only zeros")
        count = _tables.LONGEST_SIDE**2 if self.lattice is None else math.prod(self.lattice)
        sample = _learning.draw(data, count, generator, ranks)
        lattice = self.lattice or self._square(_tables.usual_side(sample))
        radius = min(_learning.usual_radius(lattice), _WIDEST) if self.radius is None else self.radius
        som = Map(torch.empty(0), lattice, self.topology, self.wrap, self.metric, columns=data.columns)
        if self.standardize or data.gaps:
            standard, rows = _tables.moments(data, sample, ranks), sample.read(slice(None))
            rows.copy_(torch.where(rows.isnan().all(0), standard[0], rows))  # a column that the sample missed
            som = replace(som, standard=standard.to(data.dtype) if self.standardize else None)
        if not self.standardize:
            _tables.warn_of_scales(data, sample)

        total = _learning.STEPS * sample.count + (self.epochs + 1) * data.count
        with self._bar(total) as bar:
            som = _learning.ordered(som, sample, radius, generator, bar.update)
            som = replace(som, nodes=ranks.first(som.nodes))
            for _ in range(self.epochs):
                som, _, masses = _learning.step(som, data, radius, ranks, progress=bar.update)
            return self._counted(som, radius, masses, batch, bar.update)

    def _more(self, fit: Fit, batch: Batch) -> Fit:
        """Move each node as if these rows had been among those of its last step."""
        with self._bar(2 * batch.data.count) as bar:
            som, _, masses = _learning.step(
                fit.map, batch.data, fit.radius, self.ranks, fit.masses, bar.update
            )
            new = self._counted(som, fit.radius, masses, batch, bar.update)
        return replace(new, counts=fit.counts + new.counts)

    def stream(self, fit: Fit | None, batch: Batch) -> Fit:
        """Learn from one more batch.

        A few rows cannot put a map in order. So a young stream's rows are kept, and the map is fitted to them
        afresh whenever they have doubled.
        """
        if fit is None:
            fit = replace(self, shortest_side=max(self.shortest_side, _STREAM_SIDE)).fit(batch)
            seen = self._total(batch.data.count)
            young = seen < _ENOUGH * len(fit.counts)
            return replace(fit, early=_packed(batch), ordered_on=seen) if young else fit
        batch.data.dtype = torch.promote_types(fit.map.nodes.dtype, batch.data.dtype)
        batch.data.columns = list(fit.map.columns)
        if fit.early is None:
            return self._more(fit, batch)

        again, enough = replace(self, lattice=fit.map.lattice), _ENOUGH * len(fit.counts)
        if self._total(batch.data.count) >= max(enough, _MOST_COPIED // batch.data.dim):
            new = again.fit(batch)
            return replace(self._more(new, self._unpacked(fit.early, batch)), best=new.best)
        early = torch.cat([fit.early, _packed(batch)])
        seen = self._total(len(early))
        if seen < min(2 * fit.ordered_on, enough):
            return replace(self._more(fit, batch), early=early, ordered_on=fit.ordered_on)
        new = again.fit(self._unpacked(early, batch))
        best = None if new.best is None else new.best[len(fit.early) :]
        return replace(new, best=best, early=early if seen < enough else None, ordered_on=seen)

    def _unpacked(self, early: Tensor, like: Batch) -> Batch:
        data = Points(early[:, :-2].to(like.data.dtype), device=like.data.device, name="X").check(gaps=True)
        data.columns, data.weights = like.data.columns, early[:, -2]
        _tables.agree(data, self.ranks)
        return Batch(data, early[:, -1].long(), like.classes)

    def _total(self, count: int) -> int:
        return sum(self.ranks.gather(count))

    def _square(self, side: int) -> tuple[int, int]:
        side = max(side, self.shortest_side)
        return side + (side % 2 if self.wrap and self.topology == "hexagonal" else 0), side

    def _bar(self, rows: int) -> tqdm:
        silent = not self.verbose or self.ranks.rank > 0
        return tqdm(total=rows, desc="fitting", unit=" rows", unit_scale=True, disable=silent)

    def _counted(self, som: Map, radius: float, masses: Tensor, batch: Batch, progress: Progress) -> Fit:
        """Round the nodes to the type of the rows, and find which they win."""
        data, codes, classes = batch
        som = replace(
            som, nodes=self.ranks.first(som.nodes.to(data.dtype))
        )  # processors may round differently
        counts = som.nodes.new_zeros(len(som.nodes) * classes, dtype=torch.float64)
        found = counts.new_empty(data.count, dtype=torch.int32) if self.compute_labels else None
        for rows, _, best in Search(som, data).winners():
            cells = best if codes is None else best * classes + data.send(codes[rows]).long()
            counts.index_add_(0, cells, data.weigh(rows).double())
            if found is not None:
                found[rows] = best
            progress(len(best))
        return Fit(som, radius, self.ranks.add(counts).view(-1, classes).cpu(), masses.cpu(), found)


def _packed(batch: Batch) -> Tensor:
    data, rows = batch.data, slice(0, batch.data.count)
    codes = torch.zeros(data.count, device="cpu") if batch.codes is None else batch.codes
    return torch.column_stack([part.cpu().double() for part in (data.read(rows), data.weigh(rows), codes)])
