"""The centres and spreads of a table's columns."""

import warnings

import torch
from torch import Tensor

from somcaps.maps._points import Points
from somcaps.maps._ranks import Ranks

#: A value so many times the usual size of its column, or of 1, is a code for a missing one.
WILD = 1e18


def rough(sample: Points) -> Tensor:
    """Return `moments` of no weight: a value near each column's middle, and a spread that few rows exceed."""
    rows = sample.read(slice(0, sample.count, sample.count // 128 + 1)).cpu().double()
    centre = rows.nanmedian(0).values.nan_to_num()
    spread = (rows - centre).abs().nanquantile(0.95, 0, interpolation="lower").nan_to_num()
    return torch.stack([0 * centre, centre, spread])


def moments(data: Points, ranks: Ranks, before: Tensor) -> Tensor:
    """Add the rows to each column's weight, mean and standard deviation, ``(3, D)``, on the CPU.

    A deviation that rounding can explain is 0. Wild values are gaps in ``data`` from now on.
    """
    weight, centre, spread = before
    unit, reach = spread.where(spread > 0, 1), WILD * (centre.abs() + spread).clamp_min(1)
    sums = _sums(data, ranks, centre, unit)
    if wild := (~(sums[2].sqrt() * unit <= reach)).nonzero()[:, 0].tolist():
        warnings.warn(
            f"X has absurdly large values in column {data.called(wild)}; they count as gaps.", stacklevel=5
        )
        data.reach, data.gaps = reach.to(data.device), True
        sums = _sums(data, ranks, centre, unit)
    total = weight + sums[0]
    mean, square = torch.stack([sums[1], sums[2] + weight * (spread > 0)]) / total.clamp_min(1e-300)
    centre, spread = centre + mean * unit, (square - mean.square()).clamp_min(0).sqrt() * unit
    noise = 8 * centre.abs() * centre.new_tensor(ranks.gather(data.rounding)[0])
    return torch.stack([total, centre, spread.where(spread > noise, 0)])


def _sums(data: Points, ranks: Ranks, centre: Tensor, unit: Tensor) -> Tensor:
    """About a usual value and in a usual unit, squares neither cancel nor overflow."""
    centre, unit = centre.to(data.device), unit.to(data.device)
    sums = centre.new_zeros(3, data.dim)
    for rows, chunk in data.chunks():
        weights, offsets = data.weigh(rows).double(), (chunk - centre).div_(unit)
        sums[0] += weights @ (~chunk.isnan()).double() if data.gaps else weights.sum()
        sums[1] += weights @ (offsets.nan_to_num_() if data.gaps else offsets)
        sums[2] += weights @ offsets.square_()
    return ranks.add(sums).cpu()


def standard(moments: Tensor) -> Tensor:
    """Return the means and deviations, with a unit for a constant column in which its rounding is small."""
    return torch.stack([moments[1], moments[2].where(moments[2] > 0, (1e-4 * moments[1].abs()).clamp_min(1))])


def robust(sample: Points) -> Tensor:
    """Return each column's median and interquartile range, ``(2, D)``. A weight of 2 counts as two rows."""
    values, order = sample.read(slice(None)).cpu().double().t().contiguous().sort(1)
    weights = sample.weigh(slice(0, sample.count)).cpu().double()
    ends = ((weights / weights.min().clamp_max(1))[order] * ~values.isnan()).cumsum(1)
    places = (ends[:, -1:] - 1) * ends.new_tensor([0.25, 0.5, 0.75])
    below, above = (
        values.gather(1, torch.searchsorted(ends, (x + 0.5).minimum(ends[:, -1:])))
        for x in (places.floor(), places.ceil())
    )
    low, middle, high = below.lerp(above, places.frac()).t()
    return torch.stack([middle, high - low])
