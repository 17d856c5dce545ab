"""An estimator's table: what is checked in it, and what is measured before a fit."""

import math
import sys
import warnings
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array
from torch import Tensor

from somcaps.maps._points import Points, is_pandas, is_polars
from somcaps.maps._ranks import Ranks

#: A lattice that is chosen from the data has at most this many rows and columns.
LONGEST_SIDE = 20
# A column swamps the others if it has most of the variance, and so many times their median spread.
_SWAMPING = 10


def on_host(x: Any) -> Any:
    """Return a tensor as an array, and anything else as it is."""
    if not isinstance(x, Tensor):
        return x
    x = x.detach().cpu()
    return (x.double() if x.is_floating_point() else x).numpy()


def read(X: Any, device: torch.device | None) -> Points:
    """Return the rows of anything that scikit-learn takes for a dense table, or of a tensor."""
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.result_type(X, np.float32)), np.nan)
    if not (isinstance(X, Tensor) or is_pandas(X) or is_polars(X)):
        X = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=0, input_name="X")
        if X.dtype.kind in "OUS":
            X = np.stack([_numbers(column, at) for at, column in enumerate(X.T)], 1)
    return Points(X, device=device, name="X")


def _numbers(column: np.ndarray, at: int) -> np.ndarray:
    if "pandas" in sys.modules:  # whose NA is no number
        column = np.where(sys.modules["pandas"].isna(column), np.nan, column.astype(object))
    try:
        return column.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"X must hold real numbers, got something else in column {at}: {error}") from None


def weights(sample_weight: Any, count: int) -> Tensor | None:
    """Return a copy of the rows' weights, in float64 on the CPU."""
    if sample_weight is None:
        return None
    found = np.asarray(on_host(sample_weight)).astype(np.float64)
    if found.shape not in ((), (count,)):
        raise ValueError(f"sample_weight must have shape ({count},), one for each row, got {found.shape}")
    found = np.full(count, found) if found.ndim == 0 else found
    if (bad := np.flatnonzero(~(found >= 0) | np.isinf(found))).size:
        raise ValueError(f"sample_weight must be finite and at least 0, got {found[bad[0]]} in row {bad[0]}")
    return torch.from_numpy(found)


def agree(data: Points, ranks: Ranks) -> None:
    """Refuse shards that are not of one table, and have every rank read its own in the same way."""
    shards = ranks.gather(
        (data.count, data.dim, data.columns, data.dtype, data.gaps, data.weights is not None)
    )
    counts, dims, names, dtypes, gaps, weighted = zip(*shards, strict=True)
    named = [each for each in names if each]
    if len(set(dims)) > 1 or any(each != named[0] for each in named):
        got = [each or dim for each, dim in zip(names, dims, strict=True)]
        raise ValueError(f"X must have the same columns on every rank, got {got}")
    wide = any(count and dtype == torch.float64 for count, dtype in zip(counts, dtypes, strict=True))
    data.columns, data.gaps = named[0] if named else [], any(gaps)
    data.dtype = torch.float64 if wide else torch.float32
    if any(weighted) and data.weights is None:
        data.weights = torch.ones(data.count, dtype=torch.float64, device="cpu")


def warn_of_scales(data: Points, sample: Points) -> None:
    """Warn if one column all but decides the distances."""
    rows = sample.read(slice(0, sample.count, sample.count // 1024 + 1)).cpu().double()
    spreads = (rows - rows.nanmean(0)).square().nanmean(0).nan_to_num().sqrt()
    widest, varying = int(spreads.argmax()), spreads[spreads > 1e-12 * rows.nanmean(0).abs()].sort().values
    if len(rows) < 30 or len(varying) < 2:
        return
    share, times = spreads[widest] ** 2 / spreads.square().sum(), varying[-1] / varying[:-1].median()
    if share > 0.5 and times > _SWAMPING:
        warnings.warn(
            f"The column {data.called([widest])} has {share:.0%} of the variance of X, so the map will show "
            "little else. If the columns have different units, pass standardize=True.",
            stacklevel=4,
        )


def usual_side(sample: Points) -> int:
    """Return the side of a square of about ``5 sqrt(rows)`` nodes. Equal rows count once."""
    rows = sample.read(slice(None)).cpu().contiguous().numpy()
    distinct = len(set(rows.view(f"V{rows[0].nbytes}").ravel().tolist()))
    return min(round(math.sqrt(5 * math.sqrt(distinct))), LONGEST_SIDE)
