"""The indexed search against literal ones, its limits, and real stars."""

import itertools
import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from somcaps.generative import ConstellationModel
from somcaps.generative.constellation import screening
from somcaps.generative.constellation.neighbours import Field
from somcaps.generative.constellation.selection import beliefs
from somcaps.generative.constellation.shapes import Query, anchors, list_shapes
from somcaps.generative.constellation.surprise import Ground, measure
from somcaps.generative.constellation.templates import Layout, to_complex
from tests.conftest import ROOT, shared_path

from .helpers import HOUSE, KITE, SQUARE, place, tensors

SEVEN = np.random.default_rng(1).normal(size=(7, 2))


def query_for(template, radius=None):
    model = ConstellationModel([template], dtype=torch.float64)
    return Query(
        list_shapes(Layout(to_complex(model.parts), model.sizes), False, True), [1], 1.0, radius, None, None
    )


def planted(count, objects=3):
    """Objects with a part hidden each, first; then clutter, with one point to 100 square units."""
    rng, side = np.random.default_rng(0), 10 * count**0.5
    shapes = [place(SEVEN, rng.uniform(0, side, 2), rng.uniform(10, 20), k) for k in range(objects)]
    seen = np.concatenate([np.delete(shape, k % 7, 0) for k, shape in enumerate(shapes)])
    return np.concatenate(
        [seen + rng.normal(0, 0.02, seen.shape), rng.uniform(0, side, (count - len(seen), 2))]
    )


@pytest.mark.parametrize(
    "template",
    [SEVEN, KITE, SQUARE, [(math.cos(k * math.pi / 3), math.sin(k * math.pi / 3)) for k in range(6)]],
)
def test_any_parts_seen_include_an_anchor(template):
    (shape,) = query_for(template).shapes
    for seen in range(2, len(template) + 1):
        pairs = [{order[a], order[b]} for a, b in anchors(shape, seen) for order in shape.orders]
        assert all(
            any(pair <= set(parts) for pair in pairs)
            for parts in itertools.combinations(range(len(template)), seen)
        )


@pytest.mark.parametrize("radius", [None, (10, 20)])
def test_the_screen_passes_every_close_fit_and_little_else(radius, monkeypatch):
    monkeypatch.setattr(screening, "LOOKUPS", 0)
    monkeypatch.setattr(screening, "TILE", 40)
    points = planted(150, objects=12)
    points[-40:] = points[-40:] / 8 + 50
    field, query = Field(points @ [1, 1j]), query_for(SEVEN, radius)
    passed = set()
    for _, seeds in screening.screen(field, query):
        for (i, j), (a, b) in zip(seeds.points.tolist(), seeds.parts.tolist(), strict=True):
            passed |= {(i, j, a, b), (j, i, b, a)}

    x, parts, close = field.points, query.shapes[0].parts, set()
    for a, b in anchors(query.shapes[0], 5).tolist():
        turn = (x[None] - x[:, None]) / (parts[b] - parts[a])
        predicted = x[:, None, None] + turn[..., None] * (np.delete(parts, [a, b]) - parts[a])
        hits = (field.nearest(predicted.ravel())[0].reshape(predicted.shape) < 0.1).sum(-1)
        close |= {(i, j, a, b) for i, j in np.argwhere((hits >= 3) & (np.abs(turn) > 9)).tolist()}
    assert len(close) >= 24
    assert close <= passed
    assert len(passed) / 2 < 0.15 * 3 * 150**2


def test_surprise_follows_its_formula():
    points = planted(60, objects=1) @ [1, 1j]
    field, query = Field(points), query_for(SEVEN, (5, 25))
    ground = Ground(points[None], field.gaps[field.index][None], np.zeros((1, 60)))
    found = measure(ground, query, 0, np.zeros(1, int), np.arange(-1, 6)[None])

    x, p = points[:6], query.shapes[0].parts[1:]
    (shift, turn), (error,), *_ = np.linalg.lstsq(np.stack([np.ones(6), p], 1), x)
    densities = []
    for point in x:
        gaps = np.sort(np.abs(points - point))[1:33]
        reach = min(np.sort(np.abs(x - point))[1], gaps[-1])
        densities.append(max((gaps < reach).sum() + 1, 3 * (gaps < reach / 2).sum()) / (math.pi * reach**2))
    share = 1 / (1 + 1 + 1 / 4 + 1 / 9 + 1 / 16)
    poses = 60 * math.log(5) * math.tau * 6 * np.sum(np.abs(p - p.mean()) ** 2) * abs(turn) ** 2
    expected = 7 / share * poses * np.prod(densities) ** (5 / 6) * (math.pi * error) ** 4 / 24
    np.testing.assert_allclose([found.shift[0], found.turn[0]], [shift, turn])
    assert found.chance[0] == pytest.approx(math.log(expected), abs=1e-3)


def test_beliefs_are_exact_without_loops_and_groups_do_not_meet():
    points = np.array([[0, 1, 2], [2, 3, 4], [4, 5, -1], [2, 6, 7], [8, 9, -1], [9, 10, 11]])
    weights = np.array([1.0, 3, 2.5, 0.5, 4, 1])
    masses = np.zeros((6, 2))
    for chosen in map(np.array, itertools.product([False, True], repeat=6)):
        used = points[chosen][points[chosen] >= 0]
        if len(set(used)) == len(used):
            masses[np.arange(6), chosen.astype(int)] += math.exp(weights[chosen].sum())
    np.testing.assert_allclose(beliefs(points, weights), np.log(masses[:, 1] / masses[:, 0]), atol=1e-4)


def test_thousands_of_points_need_no_matrix_of_points_by_parts():
    points = planted(6000, objects=20)
    tracemalloc.start()
    result = ConstellationModel([SEVEN], copies=1000).infer(points, radius=(9, 21), false_alarm=0.001)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.objects.tolist() == [m // 6 for m in range(120)] + [-1] * 5880
    # The matrix would take 336 MB.
    assert peak < 60e6
    assert max(value.numel() for value in vars(result).values() if torch.is_tensor(value)) < 20000


def test_threads_and_scipy_change_nothing(monkeypatch):
    points, model = planted(400), ConstellationModel([SEVEN], copies=3)
    plain = model.infer(points, radius=(9, 21))
    assert plain.objects[:19].tolist() == [m // 6 for m in range(18)] + [-1]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setitem(sys.modules, "scipy.spatial", None)
    other = model.infer(points, radius=(9, 21))
    torch.testing.assert_close((tensors(other), other.surprise), (tensors(plain), plain.surprise))
    with pytest.raises(ImportError, match=r"more than 512 points need SciPy.*`points`"):
        model.infer(planted(513))


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (4001, {}, r"at most 4000 a scene, got 4001.*radius=\(smallest, largest\)"),
        (20000, {"radius": (10, 1000)}, "lower the largest radius"),
        (4000, {"min_parts": 3}, "min_parts=3 would take"),
        (3000, {"method": "sinkhorn"}, "use method='ransac'"),
    ],
)
def test_too_much_work_is_refused_before_any_is_done(count, options, message, monkeypatch):
    monkeypatch.setattr("somcaps.generative.constellation.model.explain", None)
    with pytest.raises(ValueError, match=message):
        ConstellationModel([SEVEN, HOUSE], copies=500).infer(planted(count), **options)


def test_min_parts_reaches_further_than_the_default_and_refuses_less():
    strays = np.random.default_rng(0).uniform(0, 300, (650, 2))
    points = np.concatenate([place(SEVEN, (150, 150), 30)[[0, 2, 3, 5]], strays])
    model = ConstellationModel([SEVEN])
    assert model.infer(points, min_parts=4).matches[:5].tolist() == [0, 2, 3, 5, -1]
    assert not model.infer(points[:40], min_parts=5).presence.any()
    assert not ConstellationModel([HOUSE]).infer(HOUSE[:4], min_parts=5).presence.any()


@pytest.mark.slow
def test_the_example_finds_the_three_figures_in_the_real_sky(tmp_path):
    pytest.importorskip("matplotlib")
    # As a spreadsheet saves it in much of Europe.
    text = shared_path("data/stars/bright_stars.csv").read_text("utf-8").replace(",", ";").replace(".", ",")
    (tmp_path / "stars.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    script = ROOT / "examples" / "find_constellations.py"
    command = [
        sys.executable,
        script,
        tmp_path / "stars.csv",
        "--stars",
        "1000",
        "--picture",
        tmp_path / "sky.png",
    ]
    lines = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()[1:]
    assert [line.split(":")[0] for line in lines] == ["Orion", "the Plough", "Cassiopeia"]
    assert all(float(line.split("within ")[1].split()[0]) < 2 for line in lines)
    assert (tmp_path / "sky.png").stat().st_size > 10000
