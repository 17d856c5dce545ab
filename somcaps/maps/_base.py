"""What the two estimators share: their options, their state, and all that does not depend on labels."""

import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch import distributed as dist

from somcaps._checks import check_choice, check_flag, check_int, check_number
from somcaps._options import optional
from somcaps._precision import NO_FLOAT64, sent
from somcaps.functional.lattice import TOPOLOGIES, Topology, check_wrap
from somcaps.maps import _clusters, _pipelines, _routers, _storage, _tables
from somcaps.maps._points import Points, is_pandas, is_polars
from somcaps.maps._ranks import Ranks
from somcaps.maps._search import Search, lengths
from somcaps.maps._training import Fit, Trainer
from somcaps.maps.adapter import Map, as_map, check_columns
from somcaps.routing.som import SOMRouting
from somcaps.routing.som_rule import check_lattice

Self = TypeVar("Self", bound="MapEstimator")
METRICS = ("euclidean", "cosine", "manhattan")
_LAYOUT = ("topology", "wrap", "metric", "standard", "known", "columns")


def _tensor(x: Any) -> Any:
    """Return a fitted attribute as a tensor that can be worked on. An array may be read-only."""
    if isinstance(x, np.ndarray):
        return torch.from_numpy(x.copy())
    return x.cpu() if isinstance(x, Tensor) and x.device.type in NO_FLOAT64 else x


def _like(other: Any, x: Tensor | None) -> Any:
    """Return ``x`` beside ``other`` if that is a tensor, and else as an array."""
    return None if x is None else sent(x, other.device) if torch.is_tensor(other) else x.cpu().numpy()


def _plain(option: Any) -> Any:
    """Return as Python's own what a search over an array of options hands out."""
    return option.tolist() if isinstance(option, (np.generic, np.ndarray)) else option


def _check_count(name: str, count: Any, lattice: tuple[int, int] | None) -> int:
    if check_int(name, count) > (nodes := math.prod(lattice or [math.inf])):
        raise ValueError(f"{name} must be at most the {nodes} nodes, got {count}")
    return int(count)


class MapEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The base of `SelfOrganizingMap`, which describes the options, and of `SOMClassifier`."""

    _kind: ClassVar[str]
    nodes_: Any
    labels_: Any
    node_clusters_: Any
    lattice_: tuple[int, int]
    radius_: float
    n_features_in_: int
    #: The rest of a `Fit`.
    _state: dict[str, Any]

    def __init__(
        self,
        lattice: tuple[int, int] | None = None,
        *,
        topology: Topology = "rectangular",
        wrap: bool = False,
        metric: str = "euclidean",
        standardize: bool | Literal["robust"] = False,
        radius: float | None = None,
        n_clusters: int | None = None,
        epochs: int = 1,
        compute_labels: bool = True,
        sync: bool = True,
        random_state: int | np.random.RandomState | None = None,
        device: torch.device | str | None = None,
        verbose: bool = False,
    ) -> None:
        self.lattice, self.topology, self.wrap, self.metric = lattice, topology, wrap, metric
        self.standardize, self.radius, self.n_clusters, self.epochs = standardize, radius, n_clusters, epochs
        self.compute_labels, self.sync, self.random_state = compute_labels, sync, random_state
        self.device, self.verbose = device, verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.nodes_)

    def _device(self) -> torch.device | None:
        try:
            return None if self.device is None else torch.empty(0, device=self.device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise ValueError(f"device must be one that torch can use, got {self.device!r}: {error}") from None

    def _trainer(self, ranks: Ranks) -> Trainer:
        """Check the options."""
        lattice = optional("lattice", _plain(self.lattice), check_lattice)
        topology = check_choice("topology", self.topology, TOPOLOGIES)
        wrap = check_flag("wrap", _plain(self.wrap))
        if lattice is not None:
            check_wrap(lattice, topology, wrap)
        clusters = optional("n_clusters", self.n_clusters, _check_count, lattice) or 1
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        return Trainer(
            lattice,
            topology,
            wrap,
            check_choice("metric", self.metric, METRICS),
            check_choice("standardize", _plain(self.standardize), (False, True, "robust")),
            optional("radius", self.radius, check_number, 0),
            check_int("epochs", self.epochs),
            check_int("random_state", seed, 0),
            check_flag("compute_labels", _plain(self.compute_labels)),
            bool(self.verbose),
            ranks,
            shortest_side=math.ceil(math.sqrt(2 * clusters)),
        )

    def _read(self, X: Any, fitted: bool = True, known: Tensor | None = None) -> Points:
        data = _tables.read(X, self._device())
        if fitted:
            check_columns(data, self._columns())
            if data.dim != self.n_features_in_:
                raise ValueError(
                    f"X has {data.dim} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input"
                )
        return data.check(True, known)

    def _columns(self) -> list[Any]:
        return list(getattr(self, "feature_names_in_", self._state.get("columns", ())))

    def _prepare(self, X: Any, sample_weight: Any, fitted: bool) -> tuple[Trainer, Points]:
        """Check the options and this rank's rows."""
        ranks = Ranks(
            check_flag("sync", _plain(self.sync)),
            self._device() or (X.device if torch.is_tensor(X) else None),
        )
        launched = dist.is_available() and dist.is_torchelastic_launched()
        if self.sync and launched and not dist.is_initialized():
            warnings.warn(
                "Each process fits a map of its own. For one map, first call "
                "torch.distributed.init_process_group(); for several, pass sync=False.",
                stacklevel=3,
            )
        with ranks.failing_together():
            trainer, data = self._trainer(ranks), self._read(X, fitted)
            data.weights = _tables.weights(sample_weight, data.count)
        _tables.agree(data, ranks)
        return trainer, data

    def _recall(self) -> Fit:
        """Return what has been learnt. The options may have been changed since."""
        check_is_fitted(self)
        state = {name: _tensor(value) for name, value in self._state.items()}
        layout = {name: state.pop(name, None) for name in _LAYOUT}
        layout["columns"] = self._columns()
        som = Map(
            _tensor(self.nodes_),
            self.lattice_,
            clusters=_tensor(self.node_clusters_),
            device=self._device(),
            estimator=True,
            arrays=isinstance(self.nodes_, np.ndarray),
            **layout,
        )
        return Fit(som, self.radius_, **state)

    def _adopt(self: Self, fit: Fit, X: Any, before: Fit | None = None, **more: Any) -> Self:
        """Take over what has been learnt, all at once: as arrays or, if X is one, as tensors beside it."""
        fit = _clusters.updated(fit, self.n_clusters, before)
        som, hits = fit.map, fit.counts.sum(1)
        state = {name: getattr(som, name) for name in _LAYOUT} | vars(fit)
        state = {name: x.cpu() if isinstance(x, Tensor) else x for name, x in state.items()}
        del state["map"], state["radius"]
        if fit.best is not None:  # for `recut`
            state["best"] = fit.best.to("cpu", torch.int16 if len(hits) <= 2**15 else torch.int32, copy=True)
        more |= {"nodes_": _like(X, som.nodes), "node_clusters_": _like(X, som.clusters)}
        more["hits_"] = _like(X, hits.to(som.nodes.dtype) if torch.is_tensor(X) else hits)
        if fit.best is not None:
            labels = fit.best.long() if torch.is_tensor(X) else fit.best.int()
            if som.clusters is not None:
                for part in labels.split(2**20):  # in place, since they may be many
                    part.copy_(som.clusters.to(part)[part])
            more["labels_"] = _like(X, labels)
        if som.columns and all(isinstance(name, str) for name in som.columns):
            more["feature_names_in_"] = np.array(som.columns, dtype=object)
        for name in ("labels_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(more, lattice_=som.lattice, radius_=fit.radius, _state=state)
        if is_polars(X) or is_pandas(X):
            self._polars = is_polars(X)
        self.n_features_in_ = som.nodes.shape[1]
        return self

    def recut(self: Self, n_clusters: int | None) -> Self:
        """Cut the fitted map into another number of clusters, as a fit would have. It needs no rows."""
        fit = self._recall()
        self.n_clusters = optional("n_clusters", n_clusters, _check_count, self.lattice_)
        best = None if fit.best is None else fit.best.clone()
        return self._adopt(replace(fit, best=best), self.nodes_)

    def cluster_scores(self, counts: Iterable[int] = range(2, 11)) -> dict[int, float]:
        """Return for each count how clear its cut is, from 0 to 1. The map stays as it is.

        A count is clear if one more cluster would part many more neighbours than it does.
        """
        fit = self._recall()
        counts = counts if isinstance(counts, Iterable) else [counts]
        return _clusters.Cutter(fit).scores(
            [check_int("each of counts", _plain(count), 2) for count in counts]
        )

    def cluster_profiles(self) -> Any:
        """Return for each cluster its number of rows, or their weight, and then the mean of each column.

        It is a frame if the map was fitted to one, and otherwise ``(clusters, 1 + features)``.
        """
        fit = self._recall()
        if fit.map.clusters is None:
            raise ValueError("the map must have clusters, got none; call recut(n_clusters) first")
        each = torch.column_stack([fit.counts.sum(1), fit.totals()])
        totals = each.new_zeros(int(fit.map.clusters.max()) + 1, each.shape[1])
        sums, weights = totals.index_add_(0, fit.map.clusters.cpu(), each)[:, 1:].chunk(2, 1)
        found, names = torch.column_stack([totals[:, 0], sums / weights]), self._columns()
        if not names:
            return _like(self.nodes_, found)
        names = ["rows in cluster" if "rows" in names else "rows", *names]
        if getattr(self, "_polars", False):
            return import_module("polars").DataFrame(found.numpy(), names, orient="row")
        return import_module("pandas").DataFrame(found.numpy(), columns=names).rename_axis("cluster")

    def _search(self, X: Any) -> Search:
        som = self._recall().map
        return Search(som, self._read(X, known=som.known))

    def transform(self, X: Any) -> Any:
        """Return each row's distance from each node, ``(rows, nodes)``, standardised if the map is.

        A row with gaps is taken to differ as much in the entries that it lacks as in those that it has.
        """
        search = self._search(X)
        parts = ((rows, search.table(chunk)) for rows, chunk in search.chunks(len(search.nodes)))
        return search.map.answer(
            search.data.collect(parts, search.data.dtype, len(search.nodes)), search.data
        )

    def impute(self, X: Any) -> Any:
        """Return X in floating point, with each gap filled from the row's node. A frame stays one."""
        search = self._search(X)
        som, data = search.map, search.data

        def filled(chunk: Tensor, seen: Tensor) -> Tensor:
            nodes = search.nodes[search.best(seen)[:, 0]]
            if som.metric == "cosine":  # a node is a direction, and the row has the length
                size = lengths(som.standardised(chunk).nan_to_num()) / lengths(nodes * ~seen.isnan())
                nodes = nodes * size.nan_to_num(1.0, 1.0)[:, None]
            return torch.where(chunk.isnan(), som.restored(nodes), chunk)

        parts = ((rows, filled(chunk, seen)) for rows, chunk, seen in search.both())
        found = som.answer(data.collect(parts, data.dtype, data.dim), data)
        if is_pandas(X):
            return type(X)(found, index=X.index, columns=X.columns)
        return type(X)(found, schema=X.columns, orient="row") if is_polars(X) else found

    def to_router(self) -> SOMRouting:
        """Return a `SOMRouting`, in eval mode, with a copy of the nodes, that picks the same winners.

        Its ``lr`` is such that, in training, a lone point moves the map no further than in `partial_fit`.
        A router cannot standardise, leave out a column or measure by "manhattan", so such a map is refused.
        """
        return _routers.to_router(self._recall())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the options and all that has been learnt to one ``.npz`` file, whole or not at all.

        The first rows that `partial_fit` has been given are in it, for as long as it keeps them.
        """
        check_is_fitted(self)
        ours = ("_state", "_polars", "_sklearn_output_config")
        learnt = {name: x for name, x in vars(self).items() if name.endswith("_") or name in ours}
        _storage.save(Path(path), self._kind, {"options": self.get_params(), "learnt": learnt})

    @classmethod
    def load(cls: type[Self], path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, with any tensors on the CPU. No code in the file can run.

        Raises:
            ValueError: If the file is damaged, or holds something else.
        """
        contents = _storage.load(Path(path), cls._kind)
        found = cls(**contents["options"])
        found.__dict__.update(contents["learnt"])
        return found


@as_map.register
def _(som: MapEstimator) -> Map:
    return som._recall().map


as_map.register(Pipeline, _pipelines.describe)
