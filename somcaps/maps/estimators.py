"""Maps of a table, as scikit-learn estimators."""

from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin, ClusterMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from somcaps.maps import _clusters, _routers, _tables
from somcaps.maps._base import MapEstimator
from somcaps.maps._points import Points
from somcaps.maps._ranks import Ranks
from somcaps.maps._training import Batch
from somcaps.routing.som import SOMRouting


class SelfOrganizingMap(ClusterMixin, MapEstimator):
    """A self-organising map of a table, fitted by Kohonen's batch rule. It needs the ``maps`` extra.

    X is an array, a memory map, a tensor, or a pandas or Polars frame. NaN is a gap: a row competes, and
    moves nodes, by the entries that it has. Arrays come back for arrays, and tensors stay on their device.

    Args:
        lattice: ``(rows, columns)``. None gives a square of about ``5 sqrt(N)`` nodes, up to 20 x 20.
        topology: "rectangular" or "hexagonal".
        wrap: Join opposite edges, into a torus or a ring.
        metric: "euclidean", "cosine" or "manhattan". A node is a mean of rows, or of their directions.
        standardize: Measure each column in standard deviations from its mean or, with "robust", in
            interquartile ranges from its median, which far rows do not change.
        radius: The neighbourhood's final width, in steps of the lattice. A smaller one fits more closely, and
            a larger one folds less. By default a ninth of the side, kept between 0.4 and 1.
        n_clusters: Cut the nodes into so many clusters, numbered from the largest; see also `recut`.
        epochs: Passes over all the rows, after the map has been put in order on a sample.
        compute_labels: Keep ``labels_``. Without them, memory does not grow with the rows.
        sync: In a process group, every rank must fit, each on its own rows, and all get one map. False keeps
            to this process.
        random_state: Picks the sample and the start.
        device: Where to work. By default, where X is.
        verbose: Show a progress bar.

    Attributes:
        nodes_: ``(nodes, features)``, in row-major order and in the units of X. A column of only gaps is NaN.
        labels_: What `predict` gives for the rows of the last `fit` or `partial_fit`.
        node_clusters_: Each node's cluster, or None without ``n_clusters``.
        hits_: The rows that each node has won, or their weight.
        lattice_: The lattice that was used.
        radius_: Likewise.

    Examples:
        >>> X = np.array([[0.0, 1], [0.2, 1], [0.1, np.nan], [5, 7], [5.2, 7]])
        >>> som = SelfOrganizingMap((2, 2), n_clusters=2).fit(X)
        >>> som.labels_.tolist(), som.predict([[4.0, np.nan]]).tolist()
        ([0, 0, 0, 1, 1], [1])
    """

    _kind = "SelfOrganizingMap"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "SelfOrganizingMap":
        """Fit a new map. A row of weight 2 counts as two rows, and ``y`` is ignored."""
        trainer, data = self._prepare(X, sample_weight, fitted=False)
        return self._adopt(trainer.fit(Batch(data)), X)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "SelfOrganizingMap":
        """Go on learning from any number of rows. Each counts as much as each that came before.

        A map that starts here keeps its first rows, and is put in order again as they grow, until it has ten
        for each node, or 6,400 if it chooses its lattice. It starts over, from its nodes and the next rows,
        if those are unlike the earlier ones, as in a sorted table. Its clusters keep their numbers.
        """
        before = self._recall() if hasattr(self, "nodes_") else None
        trainer, data = self._prepare(X, sample_weight, fitted=before is not None)
        return self._adopt(trainer.stream(before, Batch(data)), X, before)

    def predict(self, X: Any) -> Any:
        """Return each row's node or, with ``n_clusters``, its node's cluster."""
        search = self._search(X)
        found = search.nodes_won()
        if search.map.clusters is not None:
            found = search.map.clusters.to(found.device)[found]
        return search.map.answer(found, search.data)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit a new map, and return `predict` of the same rows."""
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if self.compute_labels else self.predict(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return minus the quantisation error, so that more is better."""
        search = self._search(X)
        data = search.data.need_some()
        data.weights = _tables.weights(sample_weight, data.count)
        total = sum((data.weigh(rows) * errors).sum() for rows, _, errors in search.errors())
        return -float(total) / (data.count if data.weights is None else float(data.weights.sum()))

    @classmethod
    def from_router(cls, router: SOMRouting, **options: Any) -> "SelfOrganizingMap":
        """Return a fitted estimator, with a copy of the router's map, that picks the same winners.

        Args:
            router: One with a lattice. Under the dot metric, its parents must be of one length.
            **options: Those that the router does not decide, such as ``n_clusters``.
        """
        fit = _routers.from_router(router)
        layout = {name: getattr(fit.map, name) for name in ("lattice", "topology", "wrap", "metric")}
        som = cls(**layout, radius=fit.radius, standardize=False, **options)
        som._trainer(Ranks(False))
        return som._adopt(fit, None if fit.map.nodes.is_cpu else fit.map.nodes)


class SOMClassifier(ClassifierMixin, MapEstimator):
    """A map whose nodes answer with the classes of their rows. An idle node answers from its neighbours.

    The labels do not move the nodes. It has the arguments and attributes of `SelfOrganizingMap`.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.

    Examples:
        >>> model = SOMClassifier((3, 3)).fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
        >>> model.predict([[1.0], [4.0]]).tolist()
        ['low', 'high']
    """

    _kind = "SOMClassifier"
    classes_: np.ndarray

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "SOMClassifier":
        """Fit a new map, and count each node's classes."""
        trainer, data = self._prepare(X, sample_weight, fitted=False)
        batch, classes = _labelled(data, y, None, trainer.ranks)
        return self._adopt(trainer.fit(batch), X, classes_=classes)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> "SOMClassifier":
        """Go on learning, as `SelfOrganizingMap` does. A first ``y`` that lacks some needs ``classes``."""
        before = self._recall() if hasattr(self, "nodes_") else None
        trainer, data = self._prepare(X, sample_weight, fitted=before is not None)
        known = None if classes is None else np.unique(_tables.on_host(classes))
        if before is not None:
            if known is not None and not np.array_equal(known, self.classes_):
                raise ValueError(f"classes must stay {self.classes_.tolist()}, got {known.tolist()}")
            known = self.classes_
        batch, known = _labelled(data, y, known, trainer.ranks)
        return self._adopt(trainer.stream(before, batch), X, before, classes_=known)

    def predict_proba(self, X: Any) -> Any:
        """Return the share of each class at each row's node, ``(rows, classes)``."""
        search = self._search(X)
        shares, data = self._shares().to(search.data.device), search.data
        parts = ((rows, shares[best]) for rows, _, best in search.winners())
        return search.map.answer(data.collect(parts, data.dtype, shares.shape[1]), data)

    def predict(self, X: Any) -> Any:
        """Return each row's likeliest class. Classes that are not numbers come as an array, whatever X is."""
        search = self._search(X)
        best = search.nodes_won()
        answers = self.classes_[self._shares().argmax(1).numpy()]
        if answers.dtype.kind not in "bif" and answers.dtype != np.uint8:
            return answers[best.cpu().numpy()]
        return search.map.answer(torch.from_numpy(answers).to(best.device)[best], search.data)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy."""
        found, y, sample_weight = map(_tables.on_host, (self.predict(X), y, sample_weight))
        return float(accuracy_score(y, found, sample_weight=sample_weight))

    def _shares(self) -> torch.Tensor:
        fit = self._recall()
        return _clusters.class_shares(fit.map, fit.counts)


def _labelled(data: Points, y: Any, classes: np.ndarray | None, ranks: Ranks) -> tuple[Batch, np.ndarray]:
    """Number the labels by ``classes`` or, without them, by those of all ranks."""
    with ranks.failing_together():
        if y is None:
            raise ValueError("SOMClassifier requires y to be passed, but the target y is None")
        y = column_or_1d(_tables.on_host(y), warn=True)
        if len(y) != data.count:
            raise ValueError(f"y must hold one label for each of the {data.count} rows, got {len(y)}")
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        own = np.unique(y)
        if classes is not None and (new := np.setdiff1d(own, classes)).size:
            raise ValueError(
                f"y must hold only the classes {classes.tolist()}, got {new.tolist()}; give all of them as "
                "classes= to the first partial_fit"
            )
    if classes is None:
        classes = np.unique(np.concatenate([each for each in ranks.gather(own) if len(each)] or [own]))
    return Batch(data, torch.from_numpy(classes.searchsorted(y)), len(classes)), classes
