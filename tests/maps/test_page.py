"""What `plots.explore` writes. test_page_in_browser.py has how the page behaves."""

import base64
import json
import re
import zlib
from datetime import date
from decimal import Decimal

import numpy as np
import pytest
import torch

from somcaps import SOMQuantizer, maps, plots
from tests.maps.tables import SelfOrganizingMap, blobs, frame

pytest.importorskip("itables")
pd = pytest.importorskip("pandas")

X, GROUPS = blobs(60, gaps=0.1)


def data_of(page):
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.html)[1])
    for part in ("layers", "rows"):
        if isinstance(data[part], str):
            data[part] = json.loads(zlib.decompress(base64.b64decode(data[part])))
    return data


def listed(data):
    return dict(zip(data["header"], map(list, zip(*data["rows"], strict=True)), strict=True))


def layers(data, part):
    return {layer["name"]: layer for layer in data["layers"][part]}


def numbers(layer):
    return np.array(layer["values"], float)


@pytest.fixture(scope="module")
def som():
    return SelfOrganizingMap((3, 3), n_clusters=3, standardize=True, random_state=0).fit(frame(X))


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, frame, lambda X: frame(X, "polars")])
def test_every_row_is_listed_exactly_with_its_place(som, form, tmp_path):
    page = plots.explore(som, form(X), tmp_path / "map.html", names=["x", "y", "x"])
    assert (tmp_path / "map.html").read_bytes().decode() == page.html
    rows = listed(data_of(page))
    assert rows["row"] == list(range(len(X)))
    np.testing.assert_array_equal(np.array([rows[name] for name in "abcd"], float).T, X)
    assert rows["cell"] == maps.best_nodes(som, X).tolist()
    assert rows["cluster"] == [["x (0)", "y", "x (2)"][each] for each in som.predict(frame(X))]
    np.testing.assert_allclose(rows["distance from cell"], maps.novelty(som, X))


def test_figures_are_those_of_each_node_each_cluster_and_the_table(som):
    # One large value must not coarsen the rest, and close values must stay apart.
    more = {"income": np.array([18.5, 509, 9e8])[GROUPS], "year": 1987 + X[:, 0] / 10}
    kinds = np.array(["u", "v", None, ""], object)[np.random.default_rng(0).integers(4, size=len(X))]
    data = data_of(
        plots.explore(som, frame(X), details=more | {"kind": kinds, "id": list(map(str, X[:, 0]))})
    )
    best, clusters = maps.best_nodes(som, X), som.predict(frame(X))
    groups = [*(best == node for node in range(9)), *(clusters == at for at in range(3)), best >= 0]
    assert data["sizes"] == [group.sum() for group in groups]
    found = layers(data, "columns") | layers(data, "details")
    for name, column in frame(X).assign(**more).items():
        means = np.array([column[group].mean() for group in groups])
        np.testing.assert_allclose(numbers(found[name]), means, rtol=1e-6 if name == "year" else 1e-3)
    for at, group in enumerate(groups):
        shares = pd.Series([kind for kind in kinds[group] if kind]).value_counts(normalize=True)
        value = found["kind"]["values"][at]
        assert (
            value is None
            if shares.empty
            else shares[value] == shares.max() == found["kind"]["shares"][str(at)]
        )
    assert "id" not in found
    smoothed = [numbers(layer) for layer in data["layers"]["smoothed"]]
    np.testing.assert_allclose(np.transpose(smoothed), som.nodes_, rtol=1e-3)


ID = 6912345678901


@pytest.mark.parametrize(
    ("column", "want", "kind"),
    [
        (pd.array([ID, None], "Int64"), [ID, None], "commonest"),
        ([ID, None], [ID, None], "commonest"),
        ([2**63 + 1, None], [str(2**63 + 1), None], "commonest"),
        (np.array([-(2**60) - 1, 1]), [str(-(2**60) - 1), "1"], "commonest"),
        ("polars", [str(2**60 + 1), None], "commonest"),
        ([1.0, None], [1, None], "mean"),
        ([Decimal("0.1"), pd.NA], [0.1, None], "mean"),
        (pd.array([0.1, None], "Float32"), [0.1, None], "mean"),
        (np.array([0.1, -np.inf], "f4"), [0.1, "-inf"], "mean"),
        (np.array([1e200, 1e-200]), [1e200, 1e-200], "mean"),
        (torch.tensor([3, 4]), [3, 4], "commonest"),
        ([None, None], [None, None], "commonest"),
        ([True, None], ["True", None], "commonest"),
        (["None", "x" * 900], ["None", "x" * 900], "commonest"),
        (pd.Categorical(["007", None]), ["007", None], "commonest"),
        (pd.Categorical([ID, None]), [str(ID), None], "commonest"),
        (pd.to_datetime(["2020-02-29", None]), ["2020-02-29", None], "commonest"),
        ([date(2020, 2, 29), None], ["2020-02-29", None], "commonest"),
    ],
)
def test_a_detail_keeps_its_values(som, column, want, kind):
    if isinstance(column, str):
        column = pytest.importorskip("polars").Series([2**60 + 1, None])
    data = data_of(plots.explore(som, X[:2], details=column))
    assert listed(data)["details"] == want
    assert layers(data, "details")["details"]["kind"] == kind


def test_no_column_loses_its_name_or_its_place():
    table = pd.DataFrame(X, columns=[1987, 1993, 2011, 2020], index=pd.Index(X[:, 0], name="key"))
    details = pd.concat([table[1987], 2 * table[1993], table[2011].rename("cell")], axis=1)
    data = data_of(plots.explore(SelfOrganizingMap((2, 2)).fit(table), table, details=details))
    years = ["1987", "1993", "2011", "2020"]
    assert data["header"] == ["key", "cell (map)", "distance from cell", "1993 (details)", "cell", *years]
    assert list(layers(data, "columns")) == list(layers(data, "smoothed")) == years
    assert listed(data)["1993 (details)"] == (2 * X[:, 1]).tolist()
    assert listed(data)["key"] == X[:, 0].tolist()


def test_a_pipeline_shows_the_users_own_columns():
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    table = frame(X).assign(kind=np.array(list("uvw"))[GROUPS])
    steps = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    som = make_pipeline(steps, SelfOrganizingMap((3, 3), n_clusters=3, random_state=0)).fit(table)
    data = data_of(plots.explore(som, table))
    assert listed(data)["kind"] == table["kind"].tolist()
    assert listed(data)["cluster"] == list(map(str, som.predict(table)))
    means = table["a"].groupby(som.predict(table)).mean()
    np.testing.assert_allclose(numbers(layers(data, "columns")["a"])[9:12], means, rtol=1e-3)


def test_a_pipeline_may_start_from_texts_or_a_sparse_table():
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.pipeline import make_pipeline

    texts = pd.Series([f"{a} {b}" for a in ("red", "blue", "green") for b in ("cat", "dog")], name="review")
    steps = HashingVectorizer(n_features=2**17), TruncatedSVD(2, n_iter=1, random_state=0)
    som = make_pipeline(*steps, SelfOrganizingMap((2, 2), random_state=0)).fit(texts)
    page = plots.explore(som, texts)
    assert listed(data_of(page))["review"] == texts.tolist()
    assert len(page.html) < 1.1e6
    rows = listed(data_of(plots.explore(som[1:], som[0].transform(texts))))
    np.testing.assert_allclose(rows["column 1"], som[:2].transform(texts)[:, 1])


def test_a_wide_codebook_lists_every_column():
    points = torch.randn(30, 60).bfloat16().requires_grad_()
    rows = listed(data_of(plots.explore(SOMQuantizer(60, (2, 2)), points)))
    assert torch.equal(torch.tensor([rows[f"column {at}"] for at in range(60)]).T, points.float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"details": ["a", "b"]}, r"each of 60 points, got shape \(2,\) in the column 'details'"),
        ({"details": X}, r"got shape \(60, 4\)"),
        ({"details": frame(X)["c"][::-1]}, "details must have the index of points"),
        ({"names": ["one"]}, "names must be a sequence of 3"),
        ({"points": frame(X[:0])}, "at least one point"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(som, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        plots.explore(som, **{"points": frame(X), "path": tmp_path / "map.html", **options})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_million_rows_make_under_ten_megabytes(tmp_path):
    points = np.random.default_rng(0).random((1_000_000, 20))
    som = SelfOrganizingMap((30, 30), random_state=0).fit(points[:5000])
    data = data_of(plots.explore(som, points, tmp_path / "map.html", details=["<七>" * 40] * len(points)))
    assert 9e6 < (tmp_path / "map.html").stat().st_size < 10e6
    rows, hits = listed(data), maps.hit_map(som, points).ravel()
    assert data["sizes"] == [*hits, len(points)]
    assert set(rows["cell"]) == set(np.flatnonzero(hits))
    assert np.mean(rows["row"]) == pytest.approx(len(points) / 2, rel=0.02)
    assert rows["column 19"] == points[rows["row"], 19].tolist()


@pytest.mark.slow
def test_a_large_embedding_gives_way_to_its_texts():
    texts = [f"text {at}" for at in range(6000)]
    data = data_of(plots.explore(SOMQuantizer(300, (2, 2)), torch.randn(6000, 300), details=texts))
    assert listed(data)["details"] == texts
    assert data["omitted"] == 300
