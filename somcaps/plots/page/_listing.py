"""The rows that a page lists, and the form in which it carries them."""

import base64
import json
import zlib
from typing import Any

import numpy as np
import pandas as pd

from somcaps.plots.page._table import Table

# A browser opens so many rows, or so many values, within seconds.
_MOST_ROWS, _MOST_VALUES = 100_000, 1_500_000
# Up to so many rows are all listed, even if the page then takes more than these bytes.
_WHOLE, _MOST_BYTES = 50_000, 9_800_000


def to_json(data: Any) -> str:
    """Without "<", no text can end the script that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def packed(data: Any) -> Any:
    """Return the data or, if it is large, its JSON as compressed text. data.js unpacks it."""
    text = to_json(data)
    return data if len(text) < 500_000 else base64.b64encode(zlib.compress(text.encode(), 4)).decode()


def rows(table: Table, spent: int) -> dict[str, Any]:
    """Return the header, and all the rows or a sample that fits beside the ``spent`` bytes."""
    count, features = len(table.nodes), table.features
    if table.details and not table.named and len(features) > max(50, _MOST_VALUES / count):
        features = {}  # a reader wants to find every text, and not the numbers of its embedding
    columns = table.labels | table.places | table.details | features
    most = min(count, _MOST_ROWS, _MOST_VALUES // len(table.details | features) + 1)
    room = np.inf if most == count <= _WHOLE else max(_MOST_BYTES - spent, 1_000_000)
    # A random order, which starts with a row of each node.
    order = np.random.default_rng(0).permutation(count)
    order = order[pd.Series(table.nodes[order]).duplicated().argsort(kind="stable")]
    while True:
        taken = np.sort(order[:most])
        listed = packed(list(zip(*(_values(column.iloc[taken]) for column in columns.values()), strict=True)))
        if (size := len(to_json(listed))) <= room or most == 1:
            break
        most = max(int(0.98 * most * room / size), 1)
    omitted = len(table.features) - len(features)
    return {"header": list(columns), "cellColumn": len(table.labels), "omitted": omitted, "rows": listed}


def _values(column: pd.Series) -> list[Any]:
    """Return numbers exactly, gaps as None, and anything else as text."""
    if column.dtype.kind == "f":
        numbers = column.to_numpy(f"f{getattr(column.dtype, 'itemsize', 8)}", na_value=np.nan)
        # By way of its text, float32's 0.1 stays 0.1.
        values = (numbers if numbers.itemsize == 8 else numbers.astype(str).astype(float)).astype(object)
        values[np.isinf(numbers)] = numbers[np.isinf(numbers)].astype(str)
    else:
        values = (column if column.dtype.kind in "iu" else column.astype(str)).to_numpy(object)
    return np.where(column.isna(), np.array(None), values).tolist()
