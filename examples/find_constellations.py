"""Find Orion, the Plough and Cassiopeia in a turned, scaled and noisy view of the sky.

    python examples/find_constellations.py CATALOGUE.csv [--picture sky.png]

The catalogue is the Yale Bright Star Catalogue (Hoffleit and Warren, 1991; catalogue V/50 at VizieR) as a CSV
file with the columns hr, ra_deg and dec_deg, or VizieR's HR, _RAJ2000 and _DEJ2000. The search is given
positions alone: no brightness, and no hint of where to look. It needs SciPy, and the picture Matplotlib.
"""

import argparse
import csv
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from somcaps.generative import ConstellationModel, ConstellationResult

# Each figure's stars by their numbers in the catalogue, in the order in which its line is drawn.
FIGURES = {
    "Orion": (1948, 2061, 1790, 1852, 1903, 1948, 2004, 1713, 1852),
    "the Plough": (5191, 5054, 4905, 4660, 4554, 4295, 4301, 4660),
    "Cassiopeia": (21, 168, 264, 403, 542, 264, 219, 153, 168),
}
STARS = {name: list(dict.fromkeys(line)) for name, line in FIGURES.items()}
COLUMNS = (("hr",), ("ra_deg", "_raj2000"), ("dec_deg", "_dej2000"))
# The view's right ascension and declination, in degrees, and its width in pixels.
CENTRE, FRAME = (95.0, 45.0), 2000
# So many stars about that centre surround all three figures. A view of fewer is a random sample of them.
SURROUNDING = 3500


class View(NamedTuple):
    """What the search is given, and the truth."""

    pixels: np.ndarray  # (M, 2)
    templates: list[np.ndarray]
    truth: np.ndarray  # (21, 2), where the figures' stars are, hidden or not
    pixels_per_degree: float


def read_catalogue(path: Path) -> dict[int, tuple[float, float]]:
    """Return each star's right ascension and declination in degrees. Entries with none are skipped."""
    raw = path.read_bytes()
    text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")] or [""]
    header, *rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
    names = [name.strip().lower() for name in header]
    places = [next((names.index(name) for name in options if name in names), -1) for options in COLUMNS]
    if -1 in places:
        raise ValueError(f"{path} must have the columns hr, ra_deg and dec_deg, got {header}")
    stars = {}
    for row in rows:
        cells = [row[place].strip().replace(",", ".") if place < len(row) else "" for place in places]
        if cells[0].isdigit() and all(cells):
            stars[int(cells[0])] = float(cells[1]), float(cells[2])
    if lacking := [star for figure in STARS.values() for star in figure if star not in stars]:
        raise ValueError(f"{path} must hold the three figures' stars, but lacks the numbers {lacking}")
    return stars


def project(degrees: np.ndarray, centre: tuple[float, float] = CENTRE) -> np.ndarray:
    """Return the equal-area projection about ``centre`` as complex numbers, with east to the left."""
    (ra, dec), (ra0, dec0) = np.radians(degrees).T, np.radians(centre)
    north = np.cos(dec0) * np.sin(dec) - np.sin(dec0) * np.cos(dec) * np.cos(ra - ra0)
    height = np.sin(dec0) * np.sin(dec) + np.cos(dec0) * np.cos(dec) * np.cos(ra - ra0)
    return (1j * north - np.cos(dec) * np.sin(ra - ra0)) * np.degrees(np.sqrt(2 / (1 + height)))


def take_view(catalogue: dict[int, tuple[float, float]], count: int, noise: float, seed: int) -> View:
    """Turn, scale and blur ``count`` stars about the centre, and hide one star of each figure."""
    rng = np.random.default_rng(seed)
    chart = dict(zip(catalogue, project(np.array(list(catalogue.values()))), strict=True))
    members = [star for figure in STARS.values() for star in figure]
    hidden = [int(rng.choice(figure)) for figure in STARS.values()]
    shown = [star for star in members if star not in hidden]
    others = sorted((star for star in chart if star not in members), key=lambda star: abs(chart[star]))
    others = rng.permutation(others[: max(count - len(shown), SURROUNDING)])[: count - len(shown)]
    numbers = rng.permutation([*shown, *others])
    zoom = rng.uniform(0.95, 1) * FRAME / 2 / max(abs(chart[star]) for star in numbers)
    turn = zoom * np.exp(1j * rng.uniform(0, math.tau))

    def plane(stars: list[int], turn: complex = 1, shift: float = 0) -> np.ndarray:
        places = turn * np.array([chart[star] for star in stars])
        return np.stack([places.real, places.imag], 1) + shift

    pixels = plane(numbers.tolist(), turn, FRAME / 2) + noise * rng.normal(size=(len(numbers), 2))
    templates = [plane(figure) for figure in STARS.values()]
    return View(pixels, templates, plane(members, turn, FRAME / 2), zoom)


def draw(view: View, result: ConstellationResult, path: Path) -> None:
    """Save a picture of the points, and of the figures that were found among them."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.9), layout="constrained")
    given, found = figure.subplots(1, 2)
    for ax, title, grey in (
        (given, f"{len(view.pixels):,} points", "0.15"),
        (found, "What was found", "0.7"),
    ):
        ax.scatter(*view.pixels.T, s=2, color=grey, linewidths=0)
        ax.set(title=title, aspect="equal")
        ax.set_axis_off()
    for k, (name, parts) in enumerate(zip(FIGURES, result.parts.split(result.sizes), strict=True)):
        if result.presence[k] > 0:
            first, places, colour = sum(result.sizes[:k]), parts.numpy(), f"C{(0, 3, 2)[k]}"
            seen = np.isin(first + np.arange(len(places)), result.matches.numpy())
            found.plot(*places[[STARS[name].index(star) for star in FIGURES[name]]].T, color=colour, lw=1)
            found.scatter(*places[seen].T, s=14, color=colour, zorder=3)
            found.scatter(*places[~seen].T, s=40, color="white", edgecolors=colour, zorder=3)
            top = places[:, 0].mean(), places[:, 1].max() + 25
            found.annotate(name, top, color=colour, ha="center", weight="bold")
    found.scatter([], [], s=40, color="white", edgecolors="0.15", label="a hidden star, predicted")
    found.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("catalogue", type=Path)
    parser.add_argument("--stars", type=int, default=2000, help="how many are in view (default: 2000)")
    parser.add_argument("--noise", type=float, default=0.3, help="in pixels (default: 0.3)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, help="where to save a picture")
    args = parser.parse_args()
    if args.stars < 18 or args.seed < 0 or not 0 <= args.noise < math.inf:
        parser.error(
            f"need --stars >= 18, --noise >= 0, --seed >= 0; got {args.stars}, {args.noise}, {args.seed}"
        )
    try:
        view = take_view(read_catalogue(args.catalogue), args.stars, args.noise, args.seed)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(str(error))

    model = ConstellationModel(view.templates)
    began = time.perf_counter()
    # The one hint: the figures are between 4 and 14 degrees in radius.
    result = model.infer(view.pixels, radius=(4 * view.pixels_per_degree, 14 * view.pixels_per_degree))
    print(f"searched {len(view.pixels):,} points in {time.perf_counter() - began:.1f} s")

    for k, (name, parts) in enumerate(zip(FIGURES, result.parts.split(result.sizes), strict=True)):
        if result.presence[k] == 0:
            print(f"{name}: not found")
            continue
        miss = np.linalg.norm(parts.numpy() - np.split(view.truth, 3)[k], axis=1).max()
        print(
            f"{name}: {(result.objects == k).sum()} stars, radius {result.scales[k]:.0f} px, "
            f"turned {math.degrees(result.angles[k]):.1f} degrees, error {result.errors[k]:.2f} px, "
            f"surprise {result.surprise[k]:.1f}; all seven within {miss:.1f} px of the truth"
        )
    if args.picture:
        draw(view, result, args.picture)


if __name__ == "__main__":
    main()
