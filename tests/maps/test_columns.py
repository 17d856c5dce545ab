"""Columns that are empty, constant, wild or oddly named, in a table and in a stream."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somcaps import maps
from tests.maps.tables import METRICS, SelfOrganizingMap, blobs, frame

X, GROUPS = blobs(150)


def small(**options):
    return SelfOrganizingMap((3, 3), random_state=0, **options)


@pytest.mark.parametrize(("metric", "standardize"), list(zip(METRICS, ["robust", False, True], strict=True)))
@pytest.mark.usefixtures("few_steps")
def test_a_column_of_only_gaps_is_named_and_carried_as_nan(metric, standardize, tmp_path):
    table, options = frame(X).assign(b=np.nan), {"metric": metric, "standardize": standardize}
    with pytest.warns(UserWarning, match="only gaps in column 'b'") as caught:
        small(n_clusters=3, **options).fit(table).save(tmp_path / "map")
    assert caught[0].filename == __file__
    som, plain = SelfOrganizingMap.load(tmp_path / "map"), small(**options).fit(X[:, [0, 2, 3]])
    assert_allclose(som.nodes_, np.insert(plain.nodes_, 1, np.nan, 1))
    assert_allclose(som.transform(frame(X)), plain.transform(X[:, [0, 2, 3]]), atol=1e-9)
    assert_allclose(maps.u_matrix(som), maps.u_matrix(plain))
    assert som.impute(table).isna().all().tolist() == [False, True, False, False]
    assert som.cluster_profiles().isna().any().tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("standardize", [False, True, "robust"])
@pytest.mark.parametrize(("dtype", "wild"), [("f8", 1e200), ("f8", -1e308), ("f4", 9.97e36)])
@pytest.mark.usefixtures("few_steps")
def test_one_wild_value_counts_as_a_gap(standardize, dtype, wild):
    table, gappy = X.astype(dtype), X.astype(dtype)
    table[0, 1], gappy[0, 1] = wild, np.nan
    with pytest.warns(UserWarning, match="absurdly large values in column 1"):
        som = small(standardize=standardize).fit(table)
    assert_allclose(som.nodes_, small(standardize=standardize).fit(gappy).nodes_, 1e-4)
    assert maps.novelty(som, table).argmax() == 0
    assert table[0, 1] == np.array(wild, dtype)


@pytest.mark.usefixtures("few_steps")
def test_robust_scaling_is_by_the_quartiles_and_a_weight_counts_as_rows():
    weights = 1 + np.arange(150) % 3
    som = small(standardize="robust").fit(X, sample_weight=weights)
    low, high = np.percentile(X.repeat(weights, 0), [25, 75], axis=0)
    assert_allclose(som.transform(X), np.linalg.norm((X[:, None] - som.nodes_) / (high - low), axis=2))


@pytest.mark.parametrize("standardize", [True, "robust"])
@pytest.mark.usefixtures("few_steps")
def test_a_column_that_is_constant_up_to_rounding_has_no_say(standardize):
    total = np.random.default_rng(0).dirichlet(np.ones(7), 150).sum(1) + np.arange(150) % 2 * 2e-16
    found, exact = (small(standardize=standardize).fit(np.c_[X, x]) for x in (total, np.ones(150)))
    assert_allclose(found.nodes_, exact.nodes_)


@pytest.mark.parametrize("first", [0.0, np.nan])
@pytest.mark.parametrize("standardize", [True, "robust"])
@pytest.mark.filterwarnings("ignore:X has only gaps")
def test_a_stream_takes_in_a_column_that_starts_to_vary_late(first, standardize):
    table = np.random.default_rng(0).normal(size=(1200, 3)) * [1, 1, 1000]
    table[:200, 2] = first
    som, whole = (SelfOrganizingMap((4, 4), standardize=standardize, random_state=0) for _ in range(2))
    for batch in np.split(table, 6):
        som.partial_fit(batch)
    rows = table[200:]
    found, best = (
        np.linalg.norm((rows - each.nodes_[each.predict(rows)]) / [1, 1, 1000], axis=1).mean()
        for each in (som, whole.fit(table))
    )
    assert found < 1.15 * best
    assert som.hits_.sum() == pytest.approx(1200)


@pytest.mark.usefixtures("few_steps")
def test_a_stream_that_starts_small_gets_the_lattice_of_a_fit():
    som, table = SelfOrganizingMap(), blobs(7000)[0]
    for batch in np.split(table, [20, 500, 4000]):
        som.partial_fit(batch)
    assert (som.lattice_, som.hits_.sum()) == ((20, 20), 7000)


@pytest.mark.usefixtures("few_steps")
def test_none_and_na_are_gaps():
    pandas, som = pytest.importorskip("pandas"), small().fit(frame(X))
    expected = som.transform([[1.0, np.nan, 2, 3]])
    for gap in (None, pandas.NA):
        row = pandas.DataFrame([{"a": 1.0, "b": gap, "c": 2, "d": 3}])
        assert_array_equal(som.transform(row), expected)
        assert_array_equal(som.transform(row.to_numpy()), expected)


@pytest.mark.parametrize("names", [["area", "price", 2020, 1.5], [2019, 2020, 2021, 2022], [0, 1, 2, 3]])
@pytest.mark.usefixtures("few_steps")
def test_columns_that_are_not_named_by_text_must_keep_their_order_too(names):
    table = frame(X).set_axis(names, axis=1)
    som = small().fit(table)
    assert_array_equal(som.predict(table), som.labels_)
    with pytest.raises(ValueError, match="the order differs"):
        som.predict(table[names[::-1]])


@pytest.mark.usefixtures("few_steps")
def test_numpys_booleans_and_a_lone_strided_value_are_taken():
    som = small(wrap=np.True_, standardize=np.True_, compute_labels=np.True_).fit(X[:, :1])
    assert_array_equal(som.nodes_, small(wrap=True, standardize=True).fit(X[:, :1]).nodes_)
    assert som.predict(np.asfortranarray(X)[:1, :1]) == som.predict(X[:, 0][:1, None]) == som.labels_[0]
