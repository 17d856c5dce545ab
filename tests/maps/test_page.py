"""The page of `plots.explore`: its data, and how it behaves in a browser."""

import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from somcaps import maps, plots
from tests.maps.tables import SelfOrganizingMap, blobs, frame

pytest.importorskip("bokeh")

X, GROUPS = blobs(400, gaps=0.1)
#: As markup, a script or a formula, each would change or vanish.
ODD = ["</script><!-- <b>bold</b>", "$$x^2$$ @value ${data} &amp;", "naïve 七 \\n\u2028'\""]


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.html)[1])


@pytest.fixture(scope="module")
def table():
    return frame(X).rename(columns={"a": ODD[0], "b": ODD[1]})


@pytest.fixture(scope="module")
def som(table):
    return SelfOrganizingMap((3, 3), n_clusters=3, standardize=True).fit(table)


def test_rows_keep_their_index_and_clusters_their_names(som, table):
    rows = table.iloc[::-1].rename(index="cell {}".format)
    names = pytest.importorskip("pandas").Series(ODD)[::-1]
    data = data_of(plots.explore(som, rows, details=rows.index.to_series(), names=names))
    assert data["layers"]["map"][0]["classes"] == ODD
    assert {row[0] == row[1] for node in data["rows"] for row in node} == {True}
    with pytest.raises(ValueError, match="details must have the index of points"):
        plots.explore(som, table[::-1], details=table["c"].rename("other"))


def test_it_holds_each_nodes_profile_and_its_own_rows(som, table, tmp_path):
    kinds, sizes = [ODD[group] if n % 3 else None for n, group in enumerate(GROUPS)], X[:, 2]
    page = plots.explore(som, table, tmp_path / "map.html", details={"kind": kinds, "size": sizes})
    assert (tmp_path / "map.html").read_bytes().decode() == page.html
    data, best, novelty = data_of(page), maps.best_nodes(som, X), maps.novelty(som, X)
    assert data["header"] == ["row", "kind", "size", *table.columns]
    values = np.array([layer["values"] for layer in data["layers"]["columns"]])
    np.testing.assert_allclose(values.T, som.nodes_, atol=1e-3)
    kind, size = data["layers"]["details"]
    for node, rows in enumerate(data["rows"]):
        own = np.flatnonzero(best == node)
        assert [int(row[0]) for row in rows] == own[novelty[own].argsort()][:100].tolist()
        for row in rows:
            assert row[1] == (kinds[int(row[0])] or "")
            np.testing.assert_allclose([float(cell or "nan") for cell in row[3:]], X[int(row[0])], 1e-6)
        if len(own) > 20:
            assert size["values"][node] == pytest.approx(np.nanmean(sizes[own]), abs=1e-3)
            group, shown = np.bincount(GROUPS[own]).argmax(), kind["values"][node]
            assert (None if shown is None else kind["classes"][shown]) == (ODD[group] if group else None)


def test_details_of_another_length_are_named(som, table):
    with pytest.raises(ValueError, match=r"each of the 400 points, got shape \(2,\) in the column 'details'"):
        plots.explore(som, table, details=["a", "b"])


@pytest.mark.slow
def test_a_million_rows_make_under_ten_megabytes(tmp_path):
    rows = np.random.default_rng(0).random((1_000_000, 7), dtype="f4")
    router = maps.fit_map(rows[:5000], (30, 30))
    page = plots.explore(router, rows, tmp_path / "map.html", details=["<七>" * 40] * len(rows))
    assert (tmp_path / "map.html").stat().st_size < 10e6
    assert sum(data_of(page)["hits"]) == len(rows)
    assert all(data_of(page)["rows"])


@pytest.fixture
def tab():
    """A browser's tab with no network, in which nothing may go wrong or be fetched."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the path")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=flags)
        tab, faults = browser.new_page(offline=True, viewport={"width": 1100, "height": 900}), []
        tab.on("pageerror", faults.append)
        tab.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
        yield tab
        browser.close()
    assert not faults


@pytest.mark.slow
@pytest.mark.parametrize("notebook", [False, True])
def test_in_a_browser_it_recolours_and_shows_a_clicked_node(som, table, tab, notebook, tmp_path):
    page = plots.explore(som, table, tmp_path / "map.html", details=np.array(ODD)[GROUPS])
    if notebook:
        (tmp_path / "map.html").write_text(f'<meta charset="utf-8">{page._repr_html_()}', encoding="utf-8")
    tab.goto((tmp_path / "map.html").as_uri())
    view = tab.frame_locator("iframe") if notebook else tab
    view.locator("#legend span").first.wait_for()
    options = view.locator("#colour option").all_text_contents()
    assert options == ["cluster", "hits", "U-matrix", *table.columns, "details"]

    box, step = view.locator("#map").bounding_box(), 120  # pixels from one cell to the next
    places = [(70 + step * (node % 3), 100 + step * (node // 3)) for node in range(9)]

    def colours(name):
        view.locator("#colour").select_option(index=options.index(name))
        tab.wait_for_timeout(1500)
        picture = Image.open(io.BytesIO(view.locator("#map").screenshot())).convert("RGB")
        return np.array([picture.getpixel(place) for place in places])

    alike = (colours("cluster")[:, None] == colours("cluster")).all(2)
    assert (alike == (som.node_clusters_[:, None] == som.node_clusters_)).all()
    for name, values in [(ODD[1], som.nodes_[:, 1]), ("hits", som.hits_)]:
        green = colours(name)[:, 1]  # which rises all along the palette
        assert np.corrcoef(green, values)[0, 1] > 0.98
    colours("details")
    assert view.locator("#legend span").all_text_contents() == sorted(ODD)

    node = int(som.hits_.argmax())
    tab.mouse.click(box["x"] + places[node][0], box["y"] + places[node][1])
    view.locator("#rows td").first.wait_for()
    assert view.locator("#node").text_content() == f"Node {node} (row {node // 3}, column {node % 3})"
    assert view.locator("#profile th").all_text_contents()[-4:] == list(table.columns)
    profile = view.locator("#profile td:nth-child(2)").all_text_contents()[-4:]
    np.testing.assert_allclose(np.array(profile, float), som.nodes_[node], atol=1e-3)
    assert view.locator("#rows td").all_text_contents() == [
        x for row in data_of(page)["rows"][node] for x in row
    ]
    assert view.locator("main b, #rows b").count() == 0
