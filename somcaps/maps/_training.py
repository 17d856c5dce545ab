"""How an estimator learns: from a whole table, or from a stream of batches."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor
from tqdm import tqdm

from somcaps.functional.lattice import Topology
from somcaps.maps import _learning, _scales, _tables
from somcaps.maps._learning import Progress
from somcaps.maps._points import Points
from somcaps.maps._ranks import Ranks
from somcaps.maps._search import Search, lengths
from somcaps.maps.adapter import Map

# A stream's map is put in order for good once it has seen so many rows for each node, or those of the
# largest lattice that it could be given.
_ENOUGH, _ENOUGH_TO_CHOOSE = 10, 6400
# A batch of more entries than this is not joined to the early rows, but goes ahead of them.
_MOST_COPIED = 2**22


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
        sums: Of each node's rows in the user's units ``(J, D)``, and beside them the weight of each entry.
        links: ``(2, pairs)``: ``first * J + second`` for the two `means` nearest to a row, and its weight.
        best: The node of each row of the last batch, if they were wanted.
        early: All ranks' rows of a young stream, each followed by its weight and its class.
        ordered_on: How many of those the map was last put in order on.
        first_hits: The weight of each node's rows just after that, in a stream.
        cut_on: The weight of each node's rows when the clusters were last cut, if they were since.
        moments: See `somcaps.maps._scales.moments`, if a stream needs them.
        watched: Each column's deviation when the map was put in order, or NaN if its scale is settled.
    """

    map: Map
    radius: float
    counts: Tensor
    masses: Tensor
    sums: Tensor | None = None
    links: Tensor | None = None
    best: Tensor | None = None
    early: Tensor | None = None
    ordered_on: int = 0
    first_hits: Tensor | None = None
    cut_on: Tensor | None = None
    moments: Tensor | None = None
    watched: Tensor | None = None

    def totals(self) -> Tensor:
        """Return ``sums``. In a map that came without them, each row is taken to lie on its node."""
        nodes, hits = self.map.nodes.cpu().double(), self.counts.sum(1, keepdim=True)
        return torch.cat([nodes * hits, hits.expand_as(nodes)], 1) if self.sums is None else self.sums

    def means(self) -> Map:
        """Return the map, in float64 on the CPU, with each node at the mean of its rows, if it has any."""
        sums, weights = self.totals().chunk(2, 1)
        return replace(self.map, nodes=torch.where(weights > 0, sums / weights, self.map.nodes.cpu()))


@dataclass(frozen=True)
class Trainer:
    """An estimator's checked options. Nothing here changes the estimator, so a failed fit leaves it whole."""

    lattice: tuple[int, int] | None
    topology: Topology
    wrap: bool
    metric: str
    standardize: bool | str
    radius: float | None
    epochs: int
    seed: int
    compute_labels: bool
    verbose: bool
    ranks: Ranks
    shortest_side: int

    def fit(self, batch: Batch, streaming: bool = False) -> Fit:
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
        # A wider default would blur small clusters into their neighbours.
        usual = min(max(round(math.sqrt(math.prod(lattice)) / 9, 2), 0.4), 1.0)
        radius, moments, watched = usual if self.radius is None else self.radius, None, None
        som = Map(
            torch.empty(0, data.dim), lattice, self.topology, self.wrap, self.metric, columns=data.columns
        )
        if self.standardize or streaming or data.gaps or self._total(not abs(data.total) < _scales.WILD):
            moments = _scales.moments(data, ranks, _scales.rough(sample))
            som, watched = self._scaled(som, data, sample, moments, streaming)
        if not self.standardize:
            _tables.warn_of_scales(data, sample)

        total = _learning.STEPS * sample.count + (self.epochs + 1) * data.count
        with self._bar(total) as bar:
            som = _learning.ordered(som, sample, radius, generator, bar.update)
            som = replace(som, nodes=ranks.first(som.nodes))
            for _ in range(self.epochs):
                som, masses = _learning.step(som, data, radius, ranks, progress=bar.update)
            fit = self._counted(som, radius, masses, batch, bar.update)
        fit = replace(fit, first_hits=fit.counts.sum(1)) if streaming else fit
        return self._linked(replace(fit, moments=moments, watched=watched), sample, fit.counts.sum())

    def _scaled(
        self, som: Map, data: Points, sample: Points, moments: Tensor, streaming: bool
    ) -> tuple[Map, Tensor]:
        """Leave out the empty columns and standardise the others. Return also `Fit.watched`."""
        if empty := (moments[0] == 0).nonzero()[:, 0].tolist():
            warnings.warn(
                f"X has only gaps in column {data.called(empty)}; the nodes are NaN there.", stacklevel=4
            )
            som = self._narrowed(replace(som, known=moments[0].nonzero()[:, 0]), data)
        rows, sample.gaps = sample.read(slice(None)), data.gaps
        if data.reach is not None:
            rows.masked_fill_(rows.abs() > data.reach, torch.nan)
        if data.gaps:  # a column that the sample missed
            rows.copy_(torch.where(rows.isnan().all(0), moments[1].to(rows), rows))
        standard, settled = _scales.standard(moments), (moments[2] > 0) & (not streaming)
        if self.standardize == "robust":
            middle, width = _scales.robust(sample)
            settled = (width > 0) & (moments[2] > 0)
            if streaming:  # the quartiles of a column that started constant say little of what is to come
                weights = sample.weigh(slice(0, sample.count))
                settled &= (weights @ rows.isclose(rows[0], 1e-12, 0).to(weights) < 0.2 * weights.sum()).cpu()
            standard = torch.stack([middle.nan_to_num(), width.where(settled, standard[1])])
        som = replace(som, standard=standard.to(data.device, data.dtype) if self.standardize else None)
        return som, moments[2].masked_fill(settled, torch.nan)

    def _narrowed(self, som: Map, data: Points) -> Map:
        """Look for gaps in the map's known columns alone, since a table without any is searched faster."""
        if som.known is not None and data.reach is None:
            with self.ranks.failing_together():
                data.check(True, som.known)
            data.gaps = any(self.ranks.gather(data.gaps))
        return som

    def stream(self, fit: Fit | None, batch: Batch) -> Fit:
        """Learn from one more batch.

        A few rows cannot put a map in order. So a young stream's rows are kept, and the map is fitted to them
        afresh whenever they have doubled. A stream that outgrows its map, or piles up on it, is young again.
        """
        data, count = batch.data, self._total(batch.data.count)
        enough = _ENOUGH_TO_CHOOSE if self.lattice is None else _ENOUGH * math.prod(self.lattice)
        if fit is None:
            fit = self.fit(batch, streaming=True)
            return replace(fit, early=self._packed(batch), ordered_on=count) if count < enough else fit
        data.dtype, data.columns = torch.promote_types(fit.map.nodes.dtype, data.dtype), list(fit.map.columns)
        old, (fit, outgrown) = fit, self._measured(fit, data)
        huge = count >= max(enough, _MOST_COPIED // data.dim)
        fit = fit if outgrown else self._more(fit, batch)
        outgrown = outgrown or (not huge and _piled_up(fit))
        if fit.early is None and not outgrown:
            return fit

        again = replace(self, shortest_side=max(self.shortest_side, fit.map.shape[1]))
        early = _stand_ins(old) if fit.early is None else fit.early
        if huge:
            new, rest = again.fit(batch, streaming=True), self._unpacked(early, batch)
            return replace(self._more(self._measured(new, rest.data)[0], rest), best=new.best)
        early = torch.cat([early, self._packed(batch)])
        if len(early) < min(2 * fit.ordered_on, enough) and not outgrown:
            return replace(fit, early=early)
        new = again.fit(self._unpacked(early, batch), streaming=True)
        best = Search(new.map, data).nodes_won().int() if self.compute_labels else None
        return replace(new, best=best, early=early if len(early) < enough else None, ordered_on=len(early))

    def _measured(self, fit: Fit, data: Points) -> tuple[Fit, bool]:
        """Take the rows into the watched columns' scales. Return also whether they have outgrown the map.

        They have if a column has its first values, or if those that have grown twice as wide now matter.
        """
        if fit.moments is None or fit.watched is None:
            return fit, False
        som, moments = fit.map, _scales.moments(data, self.ranks, fit.moments)
        widths = moments[2] if som.standard is None else moments[2].sign()
        grown = lengths((widths * (moments[2] > 2 * fit.watched))[None]) > lengths(widths[None]) / 3
        if som.standard is not None:
            standard = som.standard.where(fit.watched.isnan(), _scales.standard(moments).to(som.standard))
            som = replace(som, standard=standard)
        filled = (moments[0] > 0) & (fit.moments[0] == 0)
        return replace(fit, map=som, moments=moments), bool(grown or filled.any())

    def _more(self, fit: Fit, batch: Batch) -> Fit:
        """Move each node as if these rows had been among those of its last step."""
        data, som = batch.data, self._narrowed(fit.map, batch.data)
        with self._bar(2 * data.count) as bar:
            som, masses = _learning.step(som, data, fit.radius, self.ranks, fit.masses, bar.update)
            new = self._counted(som, fit.radius, masses, batch, bar.update)
        counts, sums = fit.counts + new.counts, fit.totals() + new.totals()
        fit = replace(fit, map=new.map, counts=counts, masses=new.masses, sums=sums, best=new.best)
        if not new.counts.any():
            return fit
        generator = torch.Generator().manual_seed(self.ranks.gather(self.seed)[0])
        return self._linked(fit, _learning.draw(data, len(counts), generator, self.ranks), new.counts.sum())

    def _linked(self, fit: Fit, sample: Points, weight: Tensor) -> Fit:
        """Add the links of a sample, which stands for rows of this weight."""
        som, busy = fit.means(), fit.counts.any(1).nonzero()[:, 0]
        search = Search(replace(som, nodes=som.nodes[busy].to(sample.dtype)), sample)
        pairs = busy[torch.cat([search.best(chunk, min(2, len(busy))) for _, chunk in search.chunks()]).cpu()]
        weights = sample.weigh(slice(0, sample.count)).cpu().double()
        links = torch.stack([pairs[:, 0] * len(som.nodes) + pairs[:, -1], weights * weight / weights.sum()])
        links = links if fit.links is None else torch.cat([fit.links, links], 1)
        codes, places = links[0].unique(return_inverse=True)
        return replace(fit, links=torch.stack([codes, places.bincount(links[1])]))

    def _packed(self, batch: Batch) -> Tensor:
        data, rows = batch.data, slice(0, batch.data.count)
        codes = torch.zeros(data.count, device="cpu") if batch.codes is None else batch.codes
        own = torch.column_stack([part.cpu().double() for part in (data.read(rows), data.weigh(rows), codes)])
        return torch.cat(self.ranks.gather(own))

    def _unpacked(self, early: Tensor, like: Batch) -> Batch:
        own = early.tensor_split(self.ranks.count)[self.ranks.rank]
        data = Points(own[:, :-2].to(like.data.dtype), device=like.data.device, name="X")
        data.columns, data.rounding, data.weights = like.data.columns, like.data.rounding, own[:, -2]
        data.gaps = bool(early.isnan().any())
        return Batch(data, own[:, -1].long(), like.classes)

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
        # Processors may round differently.
        som = replace(som, nodes=self.ranks.first(som.nodes.to(data.dtype)))
        counts = som.nodes.new_zeros(len(som.nodes) * classes, dtype=torch.float64)
        found = counts.new_empty(data.count, dtype=torch.int32) if self.compute_labels else None
        search, (sums, present) = Search(som, data), counts.new_zeros(2, *som.nodes.shape)
        for rows, chunk, seen in search.both():
            best, weights = search.best(seen)[:, 0], data.weigh(rows).double()
            cells = best if codes is None else best * classes + data.send(codes[rows]).long()
            counts.index_add_(0, cells, weights)
            chunk = chunk.double() if data.weights is None else chunk * weights[:, None]
            if data.gaps:
                present.index_add_(0, best, ~chunk.isnan() * weights[:, None])
            sums.index_add_(0, best, chunk.nan_to_num() if data.gaps else chunk)
            if found is not None:
                found[rows] = best
            progress(len(best))
        counts = counts.view(-1, classes)
        sums = torch.cat([sums, present if data.gaps else counts.sum(1, keepdim=True).expand_as(sums)], 1)
        return Fit(
            som, radius, self.ranks.add(counts).cpu(), masses.cpu(), self.ranks.add(sums).cpu(), best=found
        )


def _piled_up(fit: Fit) -> bool:
    """Return whether 2% of a stream's rows came where its map had no room for them, as sorted rows do."""
    hits, first = fit.counts.sum(1), fit.counts.sum(1) if fit.first_hits is None else fit.first_hits
    return bool((hits / hits.sum() - 2 * first / first.sum() - 0.3 / len(hits)).clamp_min(0).sum() > 0.02)


def _stand_ins(fit: Fit) -> Tensor:
    """Return early rows for those that are gone: two beside each mean, as widely spread as they were."""
    nodes, classes = fit.counts.nonzero().t()
    means, weights = fit.means().nodes[nodes], fit.counts[nodes, classes]
    _, centre, spread = cast(Tensor, fit.moments)
    between = weights @ ((means - centre) / spread).square() / weights.sum()
    within = spread * (1 - between.nan_to_num()).clamp_min(0).sqrt()
    within = within if fit.map.standard is None else within.minimum(fit.map.standard[1])
    signs = torch.randint(2, means.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return torch.cat(
        [torch.column_stack([means + side * within, weights / 2, classes]) for side in (signs, -signs)]
    )
