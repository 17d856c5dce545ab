"""What the two estimators share: their options, their state, and all that does not depend on labels."""

import math
import os
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, TypeVar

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


def _tensor(x: Any) -> Any:
    """Return a fitted attribute as a tensor that can be worked on. An array may be read-only."""
    if isinstance(x, np.ndarray):
        return torch.from_numpy(x.copy())
    return x.cpu() if isinstance(x, Tensor) and x.device.type == "mps" else x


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
        standardize: bool = False,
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
        lattice = optional("lattice", self.lattice, check_lattice)
        topology = check_choice("topology", self.topology, TOPOLOGIES)
        clusters = optional("n_clusters", self.n_clusters, check_int) or 1
        if lattice is not None:
            check_wrap(lattice, topology, self.wrap)
            if clusters > math.prod(lattice):
                raise ValueError(f"n_clusters must be at most the {math.prod(lattice)} nodes, got {clusters}")
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        return Trainer(
            lattice,
            topology,
            check_flag("wrap", self.wrap),
            check_choice("metric", self.metric, METRICS),
            check_flag("standardize", self.standardize),
            optional("radius", self.radius, check_number, 0),
            check_int("epochs", self.epochs),
            check_int("random_state", seed, 0),
            check_flag("compute_labels", self.compute_labels),
            bool(self.verbose),
            ranks,
            shortest_side=math.ceil(math.sqrt(2 * clusters)),
        )

    def _read(self, X: Any, fitted: bool = True) -> Points:
        data = _tables.read(X, self._device())
        if fitted:
            check_columns(data, list(getattr(self, "feature_names_in_", ())))
            if data.dim != self.n_features_in_:
                raise ValueError(
                    f"X has {data.dim} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input"
                )
        return data.check(gaps=True)

    def _prepare(self, X: Any, sample_weight: Any, fitted: bool) -> tuple[Trainer, Points]:
        """Check the options and this rank's rows."""
        ranks = Ranks(
            check_flag("sync", self.sync), self._device() or (X.device if torch.is_tensor(X) else None)
        )
        if (
            self.sync
            and dist.is_available()
            and dist.is_torchelastic_launched()
            and not dist.is_initialized()
        ):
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
        layout = {name: state.pop(name) for name in ("topology", "wrap", "metric", "standard")}
        som = Map(
            _tensor(self.nodes_),
            self.lattice_,
            columns=list(getattr(self, "feature_names_in_", ())),
            clusters=_tensor(self.node_clusters_),
            device=self._device(),
            estimator=True,
            arrays=isinstance(self.nodes_, np.ndarray),
            **layout,
        )
        return Fit(som, self.radius_, **state)

    def _adopt(
        self: Self, fit: Fit, home: torch.device | None, before: Fit | None = None, **more: Any
    ) -> Self:
        """Take over what has been learnt, all at once: as arrays, or as tensors at ``home``."""
        som, hits, clusters = fit.map, fit.counts.sum(1), None
        if self.n_clusters is not None:
            clusters = _clusters.cut(som, hits, self.n_clusters)
            if before is not None and before.map.clusters is not None and before.early is None:
                clusters = _clusters.numbered_like(clusters, before.map.clusters, hits)
            if clusters.max() + 1 < self.n_clusters and fit.early is None:
                found = int(clusters.max()) + 1
                warnings.warn(f"Only {found} nodes win rows, so there are {found} clusters.", stacklevel=3)
        public = {"nodes_": som.nodes, "hits_": hits, "node_clusters_": clusters}
        if fit.best is not None:
            if clusters is not None:
                numbers = clusters.to(fit.best)
                for part in fit.best.split(2**20):  # in place, since they may be many
                    part.copy_(numbers[part])
            public["labels_"] = fit.best if home is None else fit.best.long()
        if home is not None:
            public["hits_"] = hits.to(som.nodes.dtype)
        for name, x in public.items():
            more[name] = None if x is None else x.cpu().numpy() if home is None else x.to(home)
        if som.columns:
            more["feature_names_in_"] = np.array(som.columns, dtype=object)
        standard = None if som.standard is None else som.standard.cpu()
        state = {"topology": som.topology, "wrap": som.wrap, "metric": som.metric, "standard": standard}
        state |= {name: getattr(fit, name) for name in ("counts", "masses", "early", "ordered_on")}
        for name in ("labels_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(more, lattice_=som.lattice, radius_=fit.radius, _state=state)
        self.n_features_in_ = som.nodes.shape[1]
        return self

    def _search(self, X: Any) -> Search:
        return Search(self._recall().map, self._read(X))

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

        def filled(chunk: Tensor) -> Tensor:
            missing = chunk.isnan()
            nodes = search.nodes[search.best(som.seen(chunk))[:, 0]]
            if som.metric == "cosine":  # a node is a direction, and the row has the length
                size = lengths(som.standardised(chunk).nan_to_num()) / lengths(nodes * ~missing)
                nodes = nodes * size.nan_to_num(1.0, 1.0)[:, None]
            return torch.where(missing, som.restored(nodes), chunk)

        parts = ((rows, filled(chunk.to(search.nodes.dtype))) for rows, chunk in data.chunks(len(som.nodes)))
        found = som.answer(data.collect(parts, data.dtype, data.dim), data)
        if is_pandas(X):
            return type(X)(found, index=X.index, columns=X.columns)
        return type(X)(found, schema=X.columns, orient="row") if is_polars(X) else found

    def to_router(self) -> SOMRouting:
        """Return a `SOMRouting`, in eval mode, with a copy of the nodes, that picks the same winners.

        A router cannot standardise or measure by "manhattan", so such a map is refused.
        """
        return _routers.to_router(self._recall())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the options and all that has been learnt to one ``.npz`` file, whole or not at all.

        The first rows that `partial_fit` has been given are in it, for as long as it keeps them.
        """
        check_is_fitted(self)
        ours = ("_state", "_sklearn_output_config")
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
