"""What the page of `plots.explore` shows in Chromium, against values from Python."""

import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from somcaps import maps, plots
from tests.maps.tables import SelfOrganizingMap, blobs, frame

pytest.importorskip("itables")
pd, playwright = pytest.importorskip("pandas"), pytest.importorskip("playwright.sync_api")
expect, pytestmark = playwright.expect, pytest.mark.slow
expect.set_options(timeout=30_000)

X, GROUPS = blobs(120, gaps=0.1)
#: As markup, a script or a formula, each would change or vanish.
ODD = ["</script><!-- <b>bold</b>", "=SUM(A1) $data ${title} &amp;", "naïve 七 \\n'\",;"]
LONG = "a_very_long_name" * 8
TABLE = frame(X).set_axis([*ODD[:2], LONG, "d"], axis=1).rename_axis("index")
DETAILS = pd.DataFrame(
    {
        "id": pd.array([6912345678901 + at for at in range(119)] + [None], "Int64"),
        "kind": np.array(ODD)[GROUPS],
        "sex": np.array(["male", "female"])[np.arange(120) % 2],
        "income": np.array([18.5, 1200, np.nan])[GROUPS],
    }
)


@pytest.fixture(scope="module")
def som():
    return SelfOrganizingMap((4, 5), n_clusters=3, standardize=True, random_state=0).fit(TABLE)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the path")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Open a page in a tab with no network, in which nothing may go wrong or be fetched."""
    tab, faults = browser.new_page(offline=True, viewport={"width": 1280, "height": 800}), []
    tab.on("pageerror", faults.append)
    tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    tab.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or faults.append(sent.url))

    def visit(text):
        (tmp_path / "map.html").write_text(text, encoding="utf-8")
        tab.goto((tmp_path / "map.html").as_uri())
        tab.frames[-1].locator("#legend span").first.wait_for()
        return tab

    yield visit
    tab.close()
    assert not faults


@pytest.fixture
def tab(som, visit):
    return visit(plots.explore(som, TABLE, details=DETAILS, names=ODD, title=ODD[0]).html)


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def lit(tab):
    return {int(cell.get_attribute("id")[5:]) for cell in tab.locator("[id^=cell-]:not(.dim)").all()}


def download(tab, view=None):
    with tab.expect_download() as saved:
        (view or tab).get_by_role("button", name="Download").click()
    return pd.read_csv(saved.value.path()), saved.value.suggested_filename


def colours(tab, selector):
    """Return the colour on the screen at the middle of each element."""
    picture = Image.open(io.BytesIO(tab.screenshot())).convert("RGB")
    boxes = [each.bounding_box() for each in tab.locator(selector).all()]
    return [picture.getpixel((box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)) for box in boxes]


def test_the_legend_explains_every_colour(som, tab):
    def keys():
        return dict(zip(texts(tab, "#legend span:has(i)"), colours(tab, "#legend .swatch"), strict=True))

    best, found = maps.best_nodes(som, TABLE), keys()
    assert colours(tab, "[id^=cell-]") == [found[ODD[each]] for each in som.node_clusters_]
    assert len(set(found.values())) == 3

    tab.get_by_label("Colour by").select_option(label="kind")
    kinds, found = DETAILS["kind"].groupby(best).agg(lambda each: each.mode()[0]), keys()
    assert colours(tab, "[id^=cell-]") == [found[kinds.get(node, "no rows")] for node in range(20)]
    expect(tab.locator("#meaning")).to_contain_text("commonest")

    tab.get_by_label("Colour by").select_option(label="income")
    assert texts(tab, "#legend span") == ["18.5", "1200", "no value"]
    expect(tab.locator("#meaning")).to_contain_text("mean")

    tab.get_by_label("Colour by").select_option(label=f"{ODD[1]}, smoothed")
    green = np.array(colours(tab, "[id^=cell-]"))[:, 1]  # which rises all along the palette
    assert np.corrcoef(green, som.nodes_[:, 1])[0, 1] > 0.99
    for option in range(tab.locator("#controls option").count()):
        tab.get_by_label("Colour by").select_option(index=option)
        assert texts(tab, "#legend span")
        assert not re.search("undefined|NaN|null", tab.locator("main").text_content())


def test_a_node_shows_its_means_and_its_rows(som, tab):
    best = maps.best_nodes(som, TABLE)
    own = best == best[0]
    tab.click(f"#cell-{best[0]}")
    expect(tab.locator("#selected")).to_have_text(f"Cell {best[0]}: {own.sum()} rows")
    profile = np.reshape(texts(tab, "#profile td"), (-1, 4))
    assert profile[:, 0].tolist() == [*DETAILS, *TABLE]
    assert profile[1].tolist()[1:3] == ["commonest", f"{ODD[0]} (100%)"]
    np.testing.assert_allclose(profile[-4:, 2:].T.astype(float), [TABLE[own].mean(), TABLE.mean()], 1e-3)
    assert texts(tab, "#rows th")[4:] == [*DETAILS, *TABLE]
    rows = np.reshape(texts(tab, "#rows td"), (-1, 12))
    assert rows[:, 4].tolist() == [str(each) for each in DETAILS["id"][own][:10]]
    np.testing.assert_allclose(np.where(rows == "", "nan", rows)[:, 8:].astype(float), X[own][:10], 1e-6)
    assert tab.title() == tab.locator("h1").text_content() == ODD[0]
    assert tab.locator("b", has_text=re.compile("^bold$")).count() == 0


def test_a_cluster_is_summed_up_sorted_and_downloaded(som, tab):
    clusters = som.predict(TABLE)
    for at in range(3):
        own = TABLE[clusters == at]
        expect(tab.locator("#clusters button").nth(at)).to_have_text(f"{ODD[at]}: {len(own)} rows (33.3%)")
        apart = (own.mean() - TABLE.mean()) / TABLE.std(ddof=0)
        names = apart.abs()[apart.abs() >= 0.25].nlargest(3).index
        for name, text in zip(names, texts(tab, f"#clusters ul >> nth={at} >> li"), strict=True):
            assert text.startswith(f"{'High' if apart[name] > 0 else 'Low'} {name}: mean ")
            assert float(re.search("mean (.*),", text)[1]) == pytest.approx(own[name].mean(), rel=1e-3)

    at = clusters[1]
    tab.locator("#clusters button").nth(at).click()
    assert lit(tab) == set(np.flatnonzero(som.node_clusters_ == at))
    for ascending in (True, False):
        tab.locator("#rows th").last.click()
        want = TABLE[clusters == at].sort_values("d", ascending=ascending, kind="stable")
        got, _ = download(tab)
        assert list(got)[-4:] == [ODD[0], f"'{ODD[1]}", LONG, "d"]
        np.testing.assert_allclose(got["d"], want["d"], 1e-12)
        np.testing.assert_allclose(got.iloc[:, -4:], X[got["index"]], 1e-12)
        assert set(got["kind"]) == {f"'{ODD[1]}"}
        assert got["id"].tolist() == DETAILS["id"][got["index"]].tolist()


def test_only_text_like_a_formula_is_marked_in_a_download(som, visit):
    notes = ["=1+1", "+44", "-A1", "@A1", " =A1", "\t=A1", "a=1", 'two\n"lines"', " <i>&lt; "]
    got, _ = download(visit(plots.explore(som, TABLE[:9], details={"note": notes, "n": [-1.5] * 9}).html))
    assert got["note"].tolist() == ["'" + note for note in notes[:6]] + notes[6:]
    assert got["n"].tolist() == [-1.5] * 9


def test_a_search_lights_the_cells_of_its_rows(som, tab):
    best = maps.best_nodes(som, TABLE)
    for query, rows in {
        "6912345678918": [17],
        "MALE": range(0, 120, 2),
        "17": [17],
        "fem": range(1, 120, 2),
        repr(float(X[5, 0])): [5],
        f"{X[6, 0]:.7g}": [6],
        "1200": range(1, 120, 3),
        "nothing [": [],
    }.items():
        tab.click("#cell-0")  # which must not hide what is found elsewhere
        tab.get_by_label("Find rows").fill(query)
        expect(tab.locator("#listed")).to_have_text(
            re.compile(f"^{len(rows)} rows? with “{re.escape(query)}”")
        )
        assert lit(tab) == set(best[list(rows)])


def test_it_works_by_keyboard(som, tab):
    def tab_to(selector):
        for _ in range(30):
            tab.keyboard.press("Tab")
            if tab.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"the Tab key does not reach {selector}")

    tab_to("select")
    tab.keyboard.press("ArrowDown")
    expect(tab.locator("#meaning")).to_contain_text("how many rows")
    tab_to("#map")
    for key, node in [("Right", 0), ("Up", 0), ("Down", 5), ("Right", 6), ("Up", 1), ("Left", 0)]:
        tab.keyboard.press(f"Arrow{key}")
        expect(tab.locator("#selected")).to_contain_text(f"Cell {node}: {som.hits_[node]:.0f} row")
    tab_to("#clusters button")
    tab.keyboard.press("Enter")
    expect(tab.locator("#listed")).to_have_text(f"40 rows in {ODD[0]}")
    tab_to(".buttons-csv")
    with tab.expect_download():
        tab.keyboard.press("Enter")
    tab_to("#rows th *")
    for last in (0, -1):
        tab.keyboard.press("Enter")
        expect(tab.locator("#rows td").first).to_have_text(str(TABLE.index[som.predict(TABLE) == 0][last]))


def test_it_fits_a_phone_and_scrolls_under_the_wheel(tab):
    tab.set_viewport_size({"width": 400, "height": 700})
    tab.get_by_label("Colour by").select_option(label=LONG)
    tab.click("#cell-0")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400
    boxes = [cell.bounding_box() for cell in tab.locator("#profile td, #legend span").all()]
    assert max(box["x"] + box["width"] for box in boxes) <= 400
    width, top = tab.locator("#cell-0").bounding_box()["width"], tab.evaluate("scrollY")
    tab.mouse.wheel(0, 200)
    tab.wait_for_function(f"scrollY > {top + 100}")
    assert tab.locator("#cell-0").bounding_box()["width"] == pytest.approx(width, abs=1)
    tab.get_by_label("Zoom").fill("3")
    assert tab.locator("#cell-0").bounding_box()["width"] == pytest.approx(3 * width, rel=0.1)


def test_back_and_a_reload_keep_the_view(tab):
    def view():
        tab.locator("#legend span").first.wait_for()
        controls = [tab.get_by_label(name).input_value() for name in ("Colour by", "Find rows")]
        return controls, texts(tab, "#meaning, #legend, #listed, #selected"), lit(tab)

    first = view()
    tab.get_by_label("Colour by").select_option(label="income")
    tab.get_by_label("Find rows").fill("female")
    expect(tab.locator("#listed")).to_contain_text("female")
    tab.locator("#clusters button").first.click()
    chosen = view()
    assert chosen != first
    tab.reload()
    assert view() == chosen
    tab.goto("about:blank")
    tab.go_back()
    assert view() == chosen


def test_it_works_in_a_notebooks_frame(som, visit):
    tab = visit('<meta charset="utf-8">' + plots.explore(som, TABLE)._repr_html_())
    view = tab.frame_locator("iframe")
    view.locator("#clusters button").first.click()
    assert download(tab, view)[0]["index"].tolist() == np.flatnonzero(som.predict(TABLE) == 0).tolist()


@pytest.mark.parametrize(("count", "columns"), [(50_000, 20), (120_000, 1)])
def test_a_large_table_is_all_there_or_says_that_it_is_sampled(count, columns, visit):
    points = np.random.default_rng(0).normal(size=(count, columns))
    som = SelfOrganizingMap((5, 5), random_state=0).fit(points[:500])
    tab = visit(plots.explore(som, points).html)
    expect(tab.locator("#listed")).to_have_text("50,000 rows" if count == 50_000 else "100,000 sampled rows")
    tab.click("#cell-7")
    (got, name), own = download(tab), np.flatnonzero(maps.best_nodes(som, points) == 7)
    np.testing.assert_allclose(got.filter(like="column"), points[got["row"]], atol=1e-12)
    expect(tab.locator("#selected")).to_have_text(f"Cell 7: {len(own):,} rows")
    if count == 50_000:
        assert got["row"].tolist() == own.tolist()
        assert "sample" not in " ".join([name, *got, *texts(tab, "#notice")])
    else:
        assert set(got["row"]) < set(own)
        assert set(got["sampled"]) == {"from a sample of 100000 of 120000 rows"}
        assert "sampled" in name
        expect(tab.locator("#notice")).to_contain_text("100,000 of the 120,000 rows")
