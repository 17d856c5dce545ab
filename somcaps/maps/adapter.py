"""One description of any map, through which the measures and the plots read it.

To add a kind of map, register a function for it with `as_map`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor

from somcaps._precision import sent
from somcaps.functional import normalize
from somcaps.functional.lattice import Topology
from somcaps.layers.quantizer import SOMQuantizer
from somcaps.maps._points import Points
from somcaps.ops.norms import Norm
from somcaps.routing.som import SOMRouting


@dataclass(frozen=True)
class Map:
    """Nodes, their lattice, and how points are compared with them.

    Attributes:
        nodes: ``(J, D)``, in the points' units.
        metric: "euclidean", "manhattan", "cosine" or "dot".
        norm: What the points, but not the nodes, pass through first.
        standard: The columns' centres and spreads ``(2, D)``, if they are standardised.
        known: The numbers of the columns that have values, if some have none. The nodes are NaN in those.
        columns: Their names, if they have any.
        clusters: Each node's, ``(J,)``, if the map has been cut into some.
        device: Where to work, if not where the points are.
        estimator: Whether points may have gaps, and arrays come back for arrays.
        arrays: Whether it was fitted to an array or a frame, and not to a tensor.
        prepare: The earlier steps of a pipeline. The nodes and ``columns`` are of what it returns.
        original: The columns' names and the nodes, taken back through those steps as far as they allow.
    """

    nodes: Tensor
    lattice: tuple[int, int] | None
    topology: Topology = "rectangular"
    wrap: bool = False
    metric: str = "euclidean"
    norm: Norm | None = None
    standard: Tensor | None = None
    known: Tensor | None = None
    columns: Sequence[Any] = ()
    clusters: Tensor | None = None
    device: torch.device | None = None
    estimator: bool = False
    arrays: bool = False
    prepare: Callable[[Any], Any] | None = None
    original: tuple[Sequence[Any], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The lattice. A map that has none is refused."""
        if self.lattice is None:
            raise ValueError(
                "som must have a lattice, got one without; build it with lattice=(rows, columns)"
            )
        return self.lattice

    def shown(self) -> tuple[list[str], np.ndarray]:
        """Return a name for each of the user's columns, and the nodes in those. A column may be NaN."""
        names, values = self.original or (self.columns, self.nodes.cpu().double().numpy())
        return [str(name) for name in names] or [f"column {at}" for at in range(values.shape[1])], values

    def read(self, points: Any) -> Points:
        """Return the points, if they are of the kind that the map was fitted to."""
        data = Points(points if self.prepare is None else self.prepare(points), device=self.device)
        check_columns(data, self.columns)
        if data.dim != self.nodes.shape[1]:
            raise ValueError(
                f"points must have shape (points, {self.nodes.shape[1]}), got {(data.count, data.dim)}"
            )
        return data.check(self.estimator, self.known)

    def standardised(self, x: Tensor) -> Tensor:
        """Return the known columns, in the units that the map compares."""
        x = x if self.standard is None else (x - self.standard[0].to(x)) / self.standard[1].to(x)
        return x if self.known is None else x[:, self.known]

    def restored(self, x: Tensor) -> Tensor:
        """Undo `standardised`."""
        if self.known is not None:
            x = x.new_full((len(x), self.nodes.shape[1]), torch.nan).index_copy_(
                1, self.known.to(x.device), x
            )
        return x if self.standard is None else x * self.standard[1].to(x) + self.standard[0].to(x)

    def seen(self, points: Tensor) -> Tensor:
        """Return points as they are compared with `seen_nodes`. Gaps stay."""
        points = self.standardised(points)
        if self.metric == "cosine":
            return normalize(points.nan_to_num(), "unit").masked_fill(points.isnan(), torch.nan)
        return points if self.norm is None else normalize(points, self.norm)

    def seen_nodes(self) -> Tensor:
        nodes = self.standardised(self.nodes)
        return normalize(nodes, "unit") if self.metric == "cosine" else nodes

    def answer(self, found: Tensor, data: Points) -> Any:
        """Return a result in the form that goes with the points."""
        if not self.estimator:
            return found
        return sent(found, data.home) if data.is_tensor else found.cpu().numpy()


def check_columns(data: Points, fitted: Sequence[Any]) -> None:
    """Refuse a frame whose columns are not the ``fitted`` ones, in their order. Bare positions match any."""
    bare = list(range(data.dim)) in (data.columns, list(fitted)) and set(data.columns) != set(fitted)
    if bare or not (fitted and data.columns) or list(map(str, data.columns)) == list(map(str, fitted)):
        return
    changes = {
        "missing": [name for name in fitted if name not in data.columns],
        "new": [name for name in data.columns if name not in fitted],
    }
    what = "; ".join(f"{kind}: {names}" for kind, names in changes.items() if names) or "the order differs"
    raise ValueError(
        f"{data.name} must have the columns that the map was fitted to, {list(fitted)}, "
        f"got {data.columns} ({what})"
    )


def check_aligned(name: str, column: Any, points: Any) -> None:
    """Refuse a pandas column whose rows are not those of a frame of points, in their order."""
    if hasattr(column, "iloc") and hasattr(points, "iloc") and not column.index.equals(points.index):
        remedy = "align it with .loc[points.index], or match by position with .to_numpy()"
        raise ValueError(f"{name} must have the index of points, got another; {remedy}")


@singledispatch
def as_map(som: Any) -> Map:
    """Describe a router, a codebook, an estimator, or a pipeline that ends in one."""
    hint = "; pass layer.routing" if isinstance(getattr(som, "routing", None), SOMRouting) else ""
    kinds = "a SOMRouting, a SOMQuantizer, a fitted SelfOrganizingMap or a Pipeline that ends in one"
    raise TypeError(f"som must be {kinds}, got {type(som).__name__}{hint}")


@as_map.register
def _(som: Map) -> Map:
    return som


@as_map.register
def _(som: SOMRouting) -> Map:
    layout = som.lattice, som.topology, som.wrap
    return Map(som.parents.detach(), *layout, som.metric, som.vote_norm, columns=som.columns or ())


@as_map.register
def _(som: SOMQuantizer) -> Map:
    return Map(som.codebook, som.lattice, som.topology, som.wrap, som.metric)
