"""A map's clusters: how it is cut, how clear each cut is, and what is in each cluster."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somcaps import maps
from somcaps.maps import _partitions
from tests.conftest import shared_path
from tests.maps.tables import METRICS, SelfOrganizingMap, SOMClassifier, blobs, frame
from tests.references import maps as reference

datasets, metrics = pytest.importorskip("sklearn.datasets"), pytest.importorskip("sklearn.metrics")
X, GROUPS = blobs(150)
GAPPY = blobs(150, gaps=0.2)[0]


def agreement(table, truth, **options):
    """Return the adjusted Rand index of the first rows, as many as ``truth`` has."""
    som = SelfOrganizingMap(n_clusters=len(set(truth)), random_state=0, **options)
    return metrics.adjusted_rand_score(truth, som.fit_predict(table)[: len(truth)])


@pytest.mark.parametrize(("name", "least"), [("breast_cancer", 0.6), ("wine", 0.75), ("iris", 0.55)])
def test_groups_that_overlap_are_found(name, least):
    assert agreement(*getattr(datasets, f"load_{name}")(return_X_y=True), standardize=True) > least


def test_rings_are_followed():
    assert agreement(*datasets.make_circles(600, noise=0.04, factor=0.5, random_state=0)) > 0.95


@pytest.mark.parametrize("standardize", [False, True, "robust"])
def test_far_rows_take_no_cluster(standardize):
    table, groups = blobs(600)
    far = np.random.default_rng(0).normal(0, 40, (6, 4))
    assert agreement(np.r_[table, far], groups, standardize=standardize) > 0.99


def test_far_rows_all_around_take_neither_a_wide_gaussian_nor_a_cut_across_the_gap():
    random, groups = np.random.default_rng(0), np.arange(3000) % 3
    far, table = random.normal(0, 40, (30, 2)), 11 * np.eye(3, 2)[groups] + random.normal(size=(3000, 2))
    assert agreement(np.r_[table, far], groups, standardize=True) > 0.95
    table, groups = datasets.make_moons(3000, noise=0.06, random_state=1)
    assert agreement(np.r_[table, far / 2], groups) > 0.95


def test_a_population_of_one_per_cent_keeps_its_cluster_beside_curved_ones():
    table, groups = datasets.make_moons(1980, noise=0.06, random_state=0)
    rare = np.random.default_rng(0).normal([2, 1.5], 0.05, (20, 2))
    assert agreement(np.r_[table, rare], np.r_[groups, [2] * 20]) > 0.99


@pytest.mark.parametrize("metric", METRICS)
def test_every_metric_cuts_a_weighted_table_with_gaps(metric):
    som = SelfOrganizingMap((4, 4), metric=metric, n_clusters=3).fit(GAPPY, sample_weight=1 + GROUPS)
    assert (som.labels_ == 2 - GROUPS).mean() > 0.98  # the heaviest first
    assert_array_equal(som.labels_, som.node_clusters_[maps.best_nodes(som, GAPPY)])


def test_a_map_of_more_nodes_than_the_cut_takes_is_gathered_first(monkeypatch):
    monkeypatch.setattr("somcaps.maps._clusters._MOST_POINTS", 12)
    assert agreement(X, GROUPS) == 1


@pytest.mark.parametrize("count", [1, 2, 5, 9])
def test_the_linkage_is_its_definition(count):
    points, weights = np.random.default_rng(count).normal(size=(14, 2)) ** 3, np.linspace(1, 3, 14)
    apart = np.linalg.norm(points[:, None] - points, axis=2) + np.diag(np.full(14, np.inf))
    found = _partitions.linked(apart, weights, count, least=0.5)
    expected = reference.clusters(points, weights, count)
    assert {tuple(np.flatnonzero(found == each)) for each in found} == {tuple(sorted(x)) for x in expected}


def test_too_few_rows_for_the_clusters_are_noted():
    with pytest.warns(UserWarning, match="Only 2 nodes win rows") as caught:
        assert sorted(SelfOrganizingMap((3, 3), n_clusters=4).fit(X[:2]).labels_) == [0, 1]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "table", [X[:4], np.eye(4)[np.arange(40) % 4], X * 1e200, X.astype("f4") * 1e-25, X[:, :1].round()]
)
@pytest.mark.usefixtures("few_steps")
def test_any_table_gets_as_many_clusters_as_are_asked_for(table):
    som = SelfOrganizingMap((5, 5), radius=0, random_state=0).fit(table)
    assert [len(set(som.recut(count).labels_)) for count in (1, 2, 3)] == [1, 2, 3]
    assert all(0 <= score <= 1 for score in som.cluster_scores(range(2, 6)).values())


def test_a_saved_map_is_recut_as_a_fit_would_have_cut_it(tmp_path):
    SelfOrganizingMap((4, 4), n_clusters=2, random_state=0).fit(GAPPY).save(tmp_path / "map")
    som = SelfOrganizingMap.load(tmp_path / "map")
    for count in (5, None, 3):
        expected = SelfOrganizingMap((4, 4), n_clusters=count, random_state=0).fit(GAPPY)
        assert som.recut(count) is som
        assert som.get_params() == expected.get_params()
        for name in ("nodes_", "node_clusters_", "labels_"):
            assert_array_equal(getattr(som, name), getattr(expected, name), strict=True)
    with pytest.raises(ValueError, match="n_clusters must be at most the 16 nodes, got 17"):
        som.recut(17)
    assert som.n_clusters == 3


@pytest.mark.parametrize("count", [2, 4, 7])
def test_the_true_count_scores_highest_and_noise_scores_lower(count):
    table = 8 * np.eye(8)[np.arange(350) % count] + (noise := np.random.default_rng(0).normal(size=(350, 8)))
    som = SelfOrganizingMap(random_state=0).fit(table)
    scores = som.cluster_scores(np.arange(2, 9))
    assert max(scores, key=scores.get) == count
    assert scores[count] > 0.8 > SelfOrganizingMap(random_state=0).fit(noise).cluster_scores([count])[count]
    assert som.node_clusters_ is None


@pytest.mark.parametrize("library", ["pandas", "polars", None])
@pytest.mark.usefixtures("few_steps")
def test_profiles_are_the_weighted_means_of_each_clusters_rows(library):
    weights, table = np.linspace(1, 2, 150), frame(GAPPY, library) if library else GAPPY
    model = SOMClassifier((3, 3), metric="cosine", standardize=True).fit(table, GROUPS, weights)
    with pytest.raises(ValueError, match="call recut"):
        model.cluster_profiles()
    found = model.recut(3).cluster_profiles()
    assert type(found) is type(table)
    assert list(getattr(found, "columns", ["rows", *"abcd"])) == ["rows", *"abcd"]
    for cluster, profile in enumerate(np.asarray(found)):
        own = weights * (model.labels_ == cluster)
        assert_allclose(profile, [own.sum(), *np.ma.average(np.ma.masked_invalid(GAPPY), 0, own)])


@pytest.mark.parametrize("news", [X[:60], X[[0] * 12]], ids=["many rows", "a few rows in one place"])
def test_a_stream_is_cut_again_only_once_it_has_changed(news):
    som = SelfOrganizingMap((4, 4), n_clusters=3, random_state=0).fit(X)
    own = som.node_clusters_ = np.arange(16) % 3
    assert_array_equal(som.partial_fit(X[:4]).node_clusters_, own)
    assert metrics.adjusted_rand_score(GROUPS, som.partial_fit(news).predict(X)) == 1
    assert_allclose(som.cluster_profiles()[:, 0].sum(), 154 + len(news))


@pytest.mark.parametrize("far", [1e3, 1e6])
@pytest.mark.filterwarnings("ignore:The column 0 has")
def test_a_far_value_takes_few_rows_with_gaps_along(far):
    table, groups = blobs(900, gaps=0.1)
    table[0] = far, 0, 0, 0
    som = SelfOrganizingMap(n_clusters=3, random_state=0).fit(table)
    assert metrics.adjusted_rand_score(groups, som.labels_) > 0.9
    assert (abs(som.nodes_[:, 0]) > 20).sum() == 1
    assert (abs(som.impute(table)[:, 0]) > 20).sum() <= 4


@pytest.mark.slow
@pytest.mark.parametrize("far", [0, 30])
def test_clusters_of_cells_match_the_manual_gates(far):
    cells = pytest.importorskip("pandas").read_csv(shared_path("data/cytometry/cells.csv.gz"))
    gates = cells.pop("gate")
    gated = np.flatnonzero(gates != "Unlabeled")
    som = SelfOrganizingMap(random_state=0).fit(
        np.r_[cells, np.random.default_rng(0).normal(0, 40, (far, 7))]
    )
    for count in range(6, 11):
        assert metrics.adjusted_rand_score(gates[gated], som.recut(count).labels_[gated]) > 0.95
