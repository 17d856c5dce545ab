"""`SelfOrganizingMap`: what it learns from a table, and what it refuses."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from somcaps import maps
from somcaps.maps import _learning, _points
from tests.conftest import ROOT
from tests.maps.tables import METRICS, SelfOrganizingMap, SOMClassifier, blobs, frame
from tests.references import maps as reference

X, GROUPS = blobs()
GAPPY = blobs(gaps=0.25)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        SelfOrganizingMap(),
        SOMClassifier(),
        SelfOrganizingMap(topology="hexagonal", wrap=True, metric="cosine", standardize=True, n_clusters=3),
        SOMClassifier((4, 4), metric="manhattan", standardize=True),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:Only . nodes win rows", "ignore:Skipping check")
def test_scikit_learns_checks(estimator):
    from sklearn.utils.estimator_checks import check_estimator

    check_estimator(estimator)


@pytest.mark.usefixtures("few_steps")
def test_pipelines_and_searches():
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pipeline = make_pipeline(StandardScaler(), SelfOrganizingMap()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"selforganizingmap__lattice": [(1, 1), (1, 3)]}, cv=2).fit(frame(GAPPY))
    assert list(search.transform(frame(X)).columns) == [f"selforganizingmap{j}" for j in range(3)]


@pytest.mark.slow
def test_without_scikit_learn_only_the_estimators_are_missing():
    code = "import sys; sys.modules['sklearn'] = None; from somcaps.maps import *; print(novelty.__name__)"
    code += "; from somcaps.maps import SelfOrganizingMap"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.stdout.strip() == "novelty"
    assert "pip install scikit-learn, or install somcaps with its maps extra" in done.stderr


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("table", "layout"),
    [(X, ("rectangular", 0.8, False)), (GAPPY, ("hexagonal", 0.6, True))],
    ids=["", "gaps"],
)
@pytest.mark.usefixtures("few_steps")
def test_each_epoch_is_one_step_of_the_batch_rule(metric, table, layout, monkeypatch):
    monkeypatch.setitem(_points.CHUNK, "cpu", (1, 64))
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", 32)  # so small a sample leaves the epochs much to do
    weights = np.arange(len(table)) % 4 * 0.7
    options = dict(zip(("topology", "radius", "wrap"), layout, strict=True), metric=metric, random_state=0)
    before, after = (
        SelfOrganizingMap((2, 4), epochs=n, **options).fit(table, sample_weight=weights) for n in (1, 2)
    )
    expected = reference.batch_step(before.nodes_, table, (2, 4), *layout, metric, weights)
    assert_allclose(after.nodes_, expected, atol=1e-9)
    assert np.abs(after.nodes_ - before.nodes_).max() > 1e-3
    assert_allclose(after.hits_, np.bincount(after.labels_, weights, 8))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("table", [X, GAPPY], ids=["", "gaps"])
@pytest.mark.usefixtures("few_steps")
def test_distances_winners_and_measures_are_their_definitions(metric, table):
    som = SelfOrganizingMap((2, 3), metric=metric, standardize=True).fit(table)
    mean, spread = np.nanmean(table, 0), np.nanstd(table, 0)
    nodes, rows = (som.nodes_ - mean) / spread, (table - mean) / spread
    expected = np.array([[reference.distance(row, node, metric) for node in nodes] for row in rows])
    assert_allclose(som.transform(table), expected, atol=1e-9)
    for best in (som.predict(table), som.labels_, maps.best_nodes(som, table)):
        assert isinstance(best, np.ndarray)
        assert_allclose(expected[np.arange(90), best], expected.min(1), atol=1e-9)
    assert_allclose(maps.novelty(som, table), expected.min(1), atol=1e-9)
    assert som.score(table) == pytest.approx(-expected.min(1).mean())
    assert som.score(table, sample_weight=GROUPS) == pytest.approx(-np.average(expected.min(1), 0, GROUPS))
    beside = [reference.distance(nodes[0], nodes[j], metric) for j in (1, 3, 4)]
    assert maps.u_matrix(som)[0, 0] == pytest.approx(np.mean(beside))


def test_a_row_on_a_node_is_no_distance_from_it_however_far_off_the_others_are():
    som = SelfOrganizingMap((2, 3), radius=0).fit(X + 1e6 * GROUPS[:, None])
    assert_allclose(som.transform(som.nodes_ + np.array([1e-3, 0, 0, 0])).min(1), 1e-3, 1e-5)


def test_standardising_makes_the_units_irrelevant_and_keeps_them():
    units, table = np.array([1e6, 1, 1e-4, 5]), np.c_[GAPPY[:, :3], np.ones(90)]
    plain, scaled = (SelfOrganizingMap((3, 3), standardize=True).fit(x) for x in (table, table * units + 7))
    assert_allclose((scaled.nodes_ - 7) / units, plain.nodes_, atol=1e-7)
    with pytest.warns(UserWarning, match="column 'a' has 100% of the variance.*standardize=True") as caught:
        SelfOrganizingMap((2, 2)).fit(frame(X * units))
    assert caught[0].filename == __file__


def test_rows_of_no_weight_are_not_sampled(monkeypatch):
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", 32)
    som = SelfOrganizingMap((2, 2), radius=0, epochs=1).fit(X, sample_weight=GROUPS == 1)
    assert np.abs(som.nodes_ - X[GROUPS == 1].mean(0)).max() < 2


def test_a_column_that_the_sample_misses_starts_at_its_mean(monkeypatch):
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", 16)
    table = np.c_[X[:, :3], np.where(np.arange(90) == 40, 1e3, np.nan)]
    assert_allclose(SelfOrganizingMap((2, 2), radius=0, random_state=0).fit(table).nodes_[:, 3], 1e3)


def test_a_wide_table_with_gaps_is_mapped():
    table = np.tile(GAPPY, 20)
    assert_array_equal(SelfOrganizingMap((3, 3), n_clusters=3).fit_predict(table).reshape(-1, 3).std(0), 0)


def test_a_ring_closes_and_a_torus_has_no_edge():
    a, b = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 600))
    for lattice, table in [((1, 12), [a]), ((6, 6), [a, b])]:
        table = np.concatenate([np.cos(table), np.sin(table)]).T
        som = SelfOrganizingMap(lattice, wrap=True).fit(table)
        assert maps.topographic_error(som, table) < 0.01
        assert np.ptp(maps.u_matrix(som)) < 0.5 * maps.u_matrix(som).mean()


@pytest.mark.parametrize(("rows", "lattice"), [(1, (2, 2)), (90, (7, 7)), (7000, (20, 20))])
@pytest.mark.usefixtures("few_steps")
def test_the_lattice_is_chosen_from_the_rows(rows, lattice):
    assert SelfOrganizingMap().fit(blobs(rows)[0]).lattice_ == lattice


@pytest.mark.parametrize("metric", METRICS)
def test_gaps_are_filled_from_the_map(metric):
    som, missing = SelfOrganizingMap((4, 4), metric=metric).fit(GAPPY), np.isnan(GAPPY)
    filled = som.impute(GAPPY)
    assert_array_equal(filled[~missing], GAPPY[~missing])
    if metric == "cosine":
        assert_allclose(som.impute(5 * GAPPY), 5 * filled)
    else:
        assert_array_equal(filled[missing], som.nodes_[som.labels_][missing])
    assert np.abs(filled - X)[missing].mean() < 0.5 * np.abs(X.mean(0) - X)[missing].mean()


def memory_mapped(folder):
    np.save(folder / "rows.npy", GAPPY)
    return np.load(folder / "rows.npy", mmap_mode="r")


FORMS = {
    "memmap": memory_mapped,
    "masked": lambda _: np.ma.array(np.nan_to_num(GAPPY), mask=np.isnan(GAPPY)),
    "lists": lambda _: np.where(np.isnan(GAPPY), None, GAPPY).tolist(),
    "pandas": lambda _: frame(GAPPY).astype("Float64").set_axis(range(90, 0, -1)),
    "polars": lambda _: frame(GAPPY, "polars").fill_nan(None),
    "tensor": lambda _: torch.tensor(GAPPY, requires_grad=True),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.usefixtures("few_steps")
def test_every_form_of_a_table_gives_one_map(name, tmp_path):
    table, expected = FORMS[name](tmp_path), SelfOrganizingMap((2, 2)).fit(GAPPY)
    som, kind = SelfOrganizingMap((2, 2)).fit(table), torch.Tensor if name == "tensor" else np.ndarray
    for found in (som.nodes_, som.labels_, som.predict(table), som.transform(table), maps.u_matrix(som)):
        assert type(found) is kind
    assert_allclose(som.nodes_, expected.nodes_)
    filled = som.impute(table)
    assert_allclose(np.asarray(filled), expected.impute(GAPPY))
    if name in ("pandas", "polars"):
        assert type(filled) is type(table)
        assert list(filled.columns) == list(som.feature_names_in_) == list("abcd")
        assert list(getattr(filled, "index", [])) == list(getattr(table, "index", []))


def test_progress_is_shown_only_when_asked_for(capsys):
    SelfOrganizingMap((2, 2)).fit(X)
    assert capsys.readouterr() == ("", "")
    SelfOrganizingMap((2, 2), verbose=True).fit(X)
    assert "100%" in capsys.readouterr().err


def test_a_classifiers_nodes_answer_by_their_rows_and_idle_ones_by_their_neighbours():
    model = SOMClassifier((1, 40), radius=0).fit([[0.0], [0.0], [0.0], [9.0]], list("aabc"), [1, 2, 1, 5])
    assert_allclose(model.predict_proba([[0.0], [9.0]]), [[0.75, 0.25, 0], [0, 0, 1]], atol=0.01)
    idle = model.nodes_[(model.hits_ == 0) & (np.abs(model.nodes_[:, 0] - 4.5) > 2)]
    assert len(idle) > 10
    assert model.predict(idle).tolist() == np.where(idle[:, 0] < 4.5, "a", "c").tolist()


def test_a_classifier_of_wine_with_gaps():
    from sklearn.datasets import load_wine

    table, kinds = load_wine(return_X_y=True)
    table[np.random.default_rng(0).random(table.shape) < 0.1] = np.nan
    model = SOMClassifier((12, 12), standardize=True).fit(table[::2], kinds[::2])
    assert (model.hits_ == 0).mean() > 0.4
    assert model.score(table[1::2], kinds[1::2]) > 0.88


def spoilt(rows, columns, value):
    table = X.copy()
    table[rows, columns] = value
    return table


ALL = slice(None)


@pytest.mark.parametrize(
    ("table", "options", "error", "message"),
    [
        (lambda: frame(X).assign(c="x"), {}, TypeError, "X must hold real numbers, got .* in the column 'c'"),
        (lambda: frame(X, "polars").cast({"c": str}), {}, TypeError, "got String in the column 'c'"),
        (lambda: [[1, "x"]], {}, TypeError, "in column 1: could not convert string"),
        (lambda: spoilt(70, ALL, np.nan), {}, ValueError, "got only gaps in row 70"),
        (lambda: spoilt(70, 1, -np.inf), {}, ValueError, "got inf in row 70"),
        (lambda: X[:0], {}, ValueError, "at least one row"),
        (lambda: X, {"sample_weight": -GROUPS}, ValueError, "at least 0, got -1.0 in row 1"),
        (lambda: X, {"sample_weight": [1, 2]}, ValueError, r"sample_weight must have shape \(90,\)"),
        (lambda: X, {"lattice": 4}, TypeError, "lattice must be a pair"),
        (lambda: X, {"metric": "dot"}, ValueError, "metric must be one of"),
        (lambda: X, {"n_clusters": 5}, ValueError, "n_clusters must be at most the 4 nodes, got 5"),
        (lambda: X, {"lattice": (3, 2), "topology": "hexagonal", "wrap": True}, ValueError, "even number"),
        (lambda: X, {"device": "cuda:99"}, ValueError, "device must be one that torch can use"),
    ],
)
@pytest.mark.usefixtures("few_steps")
def test_bad_input_is_named_and_the_map_stays(table, options, error, message):
    som, options = SelfOrganizingMap((2, 2)).fit(frame(X[:4])), dict(options)
    weights, before = options.pop("sample_weight", None), dict(vars(som))
    with pytest.raises(error, match=message):
        som.set_params(**options).fit(table(), sample_weight=weights)
    assert all(vars(som)[name] is before[name] for name in before.keys() - options.keys())


@pytest.mark.parametrize(
    ("names", "message"),
    [("bacd", "the order differs"), ("abc", r"missing: \['d'\]"), ("abcx", r"new: \['x'\]")],
)
@pytest.mark.usefixtures("few_steps")
def test_other_columns_than_the_fitted_ones_are_named(names, message):
    som, table = SelfOrganizingMap((2, 2)).fit(frame(X, "polars")), frame(X).assign(x=1.0)[list(names)]
    for call in (som.predict, som.transform, som.impute, som.partial_fit, lambda x: maps.novelty(som, x)):
        with pytest.raises(ValueError, match=message):
            call(table)
