"""A map as one web page. Python works out every figure, and the scripts beside this file show them."""

import base64
import html
import os
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from somcaps._extras import need
from somcaps._files import write_atomically
from somcaps.maps.adapter import as_map


class Page(NamedTuple):
    """A whole HTML document, which a notebook shows in a frame."""

    html: str

    def __repr__(self) -> str:
        return f"<a page of {len(self.html) / 1e6:.1f} MB>"

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts allow-downloads" style="width: 100%; height: 800px; border: 0"'
        return f'<iframe title="Map explorer" {frame} srcdoc="{html.escape(self.html)}"></iframe>'


def explore(
    som: Any,
    points: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    details: Any = None,
    names: Any = None,
    title: str | None = None,
) -> Page:
    """Make a page on which a reader can colour the map, compare its clusters, and find and download rows.

    It needs the ``explore`` extra. The page is one file, works offline, and holds your data. Up to 50,000
    rows and 1.5 million values are all listed. A larger table is sampled, where it must be, to keep the page
    under 10 MB; counts and means are still those of every row.

    Args:
        som: A map with a lattice, or a pipeline that ends in one.
        points: ``(N, D)``.
        path: The HTML file to write.
        details: More about each point, to list and to colour by: a data frame, a dict of columns, or one
            column, such as labels or texts. A pandas index must be that of ``points``. Text, and integers
            with at most 20 values, are taken for categories.
        names: A name for each cluster.
        title: The page's heading. By default it is made from the file's name.

    Returns:
        The page, which a notebook shows. Its ``html`` is the text of the file.
    """
    bundle = Path(need("itables", "explore", "explore", ImportError).options.dt_bundle)
    need("pandas", "explore", "explore", ImportError)
    from somcaps.plots.page import _figures, _listing, _table

    som = as_map(som)
    table = _table.read(som, points, details, names)
    if title is None:
        title = ("A map" if path is None else f"{Path(path).stem}: a map") + f" of {len(table.nodes):,} rows"
    folder, data = Path(__file__).parent, _figures.describe(som, table)
    # Each script becomes a URL that holds it, so that the one file can import them as modules.
    scripts = {"datatables": bundle, **{script.stem: script for script in sorted(folder.glob("*.js"))}}
    imports = {
        name: "data:text/javascript;base64," + base64.b64encode(script.read_bytes()).decode()
        for name, script in scripts.items()
    }
    style = "".join(sheet.read_text("utf-8") for sheet in (bundle.with_suffix(".css"), folder / "page.css"))
    parts = {"title": html.escape(str(title)), "style": style, "imports": _listing.to_json(imports)}
    template = Template((folder / "page.html").read_text("utf-8"))
    data["layers"] = _listing.packed(data["layers"])
    data |= _listing.rows(table, spent=len(template.substitute(parts, data=_listing.to_json(data))))
    page = Page(template.substitute(parts, data=_listing.to_json(data)))
    if path is not None:
        write_atomically(Path(path), page.html.encode())
    return page
