import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from benchmarks._measure import peak_mb
from somcaps import SOMRouting, maps
from somcaps.maps import _learning, _points
from tests.maps.tables import SelfOrganizingMap

POINTS = np.random.default_rng(0).random((150, 3)) * (4, 2, 1) + 10
WHOLE = (POINTS * 8).astype(np.uint8)


def as_router(points, lattice, seed=0, **options):
    return SelfOrganizingMap(lattice, random_state=seed, **options).fit(points).to_router()


@pytest.fixture(scope="module")
def fitted():
    return as_router(POINTS, (3, 4))


def test_the_result_is_a_router_that_agrees_and_can_be_saved_and_trained_on():
    points = torch.tensor(POINTS).float()
    with torch.inference_mode():
        votes = points.clone()
    som = as_router(votes, (3, 4), topology="hexagonal")
    assert (som.metric, som.lattice, som.topology, som.training) == ("euclidean", (3, 4), "hexagonal", False)
    assert torch.equal(som(points[:, None, None]).scores.argmax(1), maps.best_nodes(som, points))
    other = SOMRouting(12, 3, metric="euclidean", lattice=(3, 4), topology="hexagonal")
    other.load_state_dict(som.state_dict())
    assert torch.equal(maps.novelty(other, points), maps.novelty(som, points))
    som.train()(points[:, None, None] + 1)
    assert (som.parents - other.parents).mean() > 0.001


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("count", [20, 150])
def test_one_further_point_does_not_ruin_the_router(metric, count):
    points = POINTS[:count] - POINTS.mean(0)
    router = as_router(points, (3, 4), metric=metric)
    before = maps.quantization_error(router, points)
    router.train()(torch.tensor([[[[3.0, -2, 1]]]], dtype=torch.float64))
    assert before != maps.quantization_error(router, points) < 1.1 * before


@pytest.mark.parametrize(("side", "radius"), [(2, 0.4), (9, 1.0), (30, 1.0)])
@pytest.mark.usefixtures("few_steps")
def test_the_default_radius(side, radius):
    assert as_router(POINTS[:5], (side, side)).radius == radius


@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
def test_a_square_is_covered_evenly_and_without_a_fold(topology):
    points = torch.rand(1000, 2) + 50
    som = as_router(points, (6, 6), topology=topology)
    assert maps.topographic_error(som, points) < 0.02
    assert maps.quantization_error(som, points) < 1.15 * 0.3826 / 6  # that of a perfect grid
    assert maps.hit_map(som, points).min() > 10


@pytest.mark.parametrize(("name", "side", "most"), [("iris", 3, 0.47), ("digits", 10, 23.0)])
def test_raw_measurements_are_mapped_as_well_as_by_minisom(name, side, most):
    points = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")().data
    som = as_router(points, (side, side))
    assert maps.quantization_error(som, points) < most
    assert maps.topographic_error(som, points) < 0.02
    assert len(som.idle_parents()) < side**2 / 4


@pytest.mark.parametrize("lattice", [(1, 7), (7, 1)])
@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
def test_a_chain_lies_in_order_along_a_line(lattice, topology):
    nodes = as_router(torch.linspace(3, 4, 140)[:, None], lattice, topology=topology).parents[:, 0]
    assert_allclose(nodes.diff(), 1 / 7, atol=0.03)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        *[("f4", scale, 0) for scale in (1e-30, 1e-18, 1e18, 1e30)],
        *[("f8", scale, 0) for scale in (1e-250, 1e250)],
        ("f4", 1, 1e3),
        ("f8", 1, -1e12),
    ],
)
def test_units_and_origin_do_not_matter(fitted, dtype, scale, offset):
    points = (POINTS * scale + offset).astype(dtype)
    som = as_router(points, (3, 4))
    assert_allclose((som.parents.double() - offset) / scale, fitted.parents, atol=1e-3)
    assert torch.equal(maps.best_nodes(som, points), maps.best_nodes(fitted, POINTS))
    assert_allclose(maps.novelty(som, points).double() / scale, maps.novelty(fitted, POINTS), atol=1e-3)
    assert_allclose(maps.u_matrix(som).double() / scale, maps.u_matrix(fitted), atol=1e-3)
    assert torch.equal(maps.nearest_inputs(som, points), maps.nearest_inputs(fitted, POINTS))


@pytest.mark.filterwarnings("ignore:The column")
def test_clusters_that_lie_far_apart_are_each_mapped_in_detail():
    points = torch.rand(400, 2) + torch.tensor([[0.0, 0], [1e4, 0]]).repeat(200, 1)
    assert maps.quantization_error(as_router(points, (3, 8), radius=0), points) < 0.2


def memory_mapped(folder):
    np.save(folder / "points.npy", WHOLE.astype("f4"))
    return np.load(folder / "points.npy", mmap_mode="r")


def frame(values=WHOLE):
    return pytest.importorskip("pandas").DataFrame(values, range(len(values), 0, -1), ["a", "b", "$c"])


FORMS = {
    "bytes": (lambda _: WHOLE, torch.float32),
    "long tensor": (lambda _: torch.tensor(WHOLE).long(), torch.float64),
    "bfloat16": (lambda _: torch.tensor(WHOLE).bfloat16().requires_grad_(), torch.float32),
    "lists": (lambda _: WHOLE.tolist(), torch.float64),
    "big-endian columns": (lambda _: np.asfortranarray(WHOLE, ">f4"), torch.float32),
    "backward": (lambda _: WHOLE[::-1].astype("f8")[::-1], torch.float64),
    "memmap": (memory_mapped, torch.float32),
    "frame": (lambda _: frame(), torch.float32),
    "polars": (lambda _: pytest.importorskip("polars").DataFrame(WHOLE, orient="row"), torch.float32),
    "mixed frame": (lambda _: frame().astype({"a": "Int64", "b": "float32"}), torch.float64),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.usefixtures("few_steps")
def test_every_form_of_the_points_gives_one_map(name, tmp_path):
    (make, dtype), plain = FORMS[name], torch.tensor(WHOLE).float()
    som, expected = as_router(make(tmp_path), (2, 3)), as_router(plain, (2, 3))
    assert som.parents.dtype == dtype
    assert not som.parents.requires_grad
    assert_allclose(som.parents, expected.parents, atol=1e-3)
    assert_allclose(maps.novelty(som, make(tmp_path)), maps.novelty(expected, plain), atol=1e-3)


def test_a_frame_with_other_columns_than_the_fitted_one_is_refused():
    som = as_router(frame(), (2, 2))
    with pytest.raises(ValueError, match=r"fitted to, \['a', 'b', '\$c'\], got \['b', 'a', '\$c'\]"):
        maps.novelty(som, frame()[["b", "a", "$c"]])
    assert torch.equal(maps.novelty(som, frame()), maps.novelty(som, WHOLE))


@pytest.mark.usefixtures("few_steps")
@pytest.mark.filterwarnings("ignore:The column")
def test_a_data_frame_may_hold_flags_but_no_text():
    table = frame().assign(b=lambda table: table.b > 88)
    assert torch.equal(
        as_router(table, (2, 2)).parents, as_router(table.astype("f4").to_numpy(), (2, 2)).parents
    )
    for dtype in (str, "category"):
        with pytest.raises(TypeError, match=r"real numbers, got .* in the column '\$c'"):
            as_router(frame().astype({"$c": dtype}), (2, 2))


@pytest.mark.parametrize("dim", [1, 2, 100])
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.usefixtures("few_steps")
def test_identical_points_put_every_node_there(count, dim):
    points = torch.full((count, dim), 3.25)
    som = as_router(points, (2, 3))
    assert (som.parents == 3.25).all()
    assert maps.quantization_error(som, points) == maps.topographic_error(som, points) == 0


@pytest.mark.parametrize("dim", [2, 100])
def test_fewer_points_than_nodes_each_get_a_node(dim):
    points = torch.rand(3, dim)
    som = as_router(points, (6, 6))
    assert maps.quantization_error(som, points) < 1e-3
    assert ((som.parents > -1e-5) & (som.parents < 1 + 1e-5)).all()


def test_one_node_is_the_mean():
    som = as_router(POINTS, (1, 1))
    assert_allclose(som.parents[0], POINTS.mean(0))
    assert maps.topographic_error(som, POINTS) == maps.u_matrix(som).item() == 0


def test_sorted_points_are_sampled_throughout(monkeypatch):
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", 50)
    points = torch.arange(5.0).repeat_interleave(200)[:, None] ** 2
    assert_allclose(as_router(points, (1, 5), radius=0, epochs=1).parents[[0, -1], 0], [0, 16], atol=0.6)


@pytest.mark.usefixtures("few_steps")
def test_the_seed_decides_and_nothing_else_changes(monkeypatch):
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", 5000)
    points = torch.rand(200, 100)
    kept, state = points.clone(), torch.get_rng_state()
    first, other = (as_router(points, (3, 3), seed=seed).parents for seed in (1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(points, kept)
    torch.rand(1)
    with torch.autocast("cpu"):
        assert torch.equal(first, as_router(points, (3, 3), seed=1).parents)
    assert not torch.allclose(first, other)


@pytest.mark.slow
def test_the_points_are_never_held_whole(monkeypatch):
    monkeypatch.setitem(_points.CHUNK, "cpu", (2**15, 1024))
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", 2**10)
    monkeypatch.setattr(_learning, "_SHRINKING", 1)
    monkeypatch.setattr(_learning, "_SETTLING", 1)
    points = np.random.default_rng(0).integers(256, size=(40_000, 32), dtype=np.uint8)  # 5 MB as floats

    def work():
        maps.quantization_error(as_router(points, (2, 2), compute_labels=False), points)

    assert peak_mb(work, torch.device("cpu")) < 1
    tracemalloc.start()
    try:
        work()
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("bad", [np.inf, -np.inf])
@pytest.mark.parametrize("entries", [12, 10**6], ids=["outside the sample", "in it"])
def test_the_row_of_an_infinity_is_named(bad, entries, monkeypatch):
    monkeypatch.setitem(_points.CHUNK, "cpu", (1, 64))
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", entries)
    points = POINTS.copy()
    points[128, 1] = bad
    with pytest.raises(ValueError, match="X must hold numbers or NaN, got inf in row 128"):
        as_router(points, (2, 2))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": torch.ones(3)}, ValueError, r"shape \(points, dim\), got \(3,\)"),
        ({"points": torch.ones(1, 2, 3)}, ValueError, "flatten each point"),
        ({"points": torch.ones(150, 0)}, ValueError, r"got \(150, 0\)"),
        ({"points": torch.ones(2, 2) * 1j}, TypeError, "real numbers, got a tensor of torch.complex64"),
        ({"points": torch.eye(2).to_sparse()}, TypeError, "X must be dense"),
        ({"points": torch.tensor(POINTS).float() * 2e37}, ValueError, "scale them down"),
        ({"lattice": 4}, TypeError, "lattice must be a pair"),
        ({"lattice": (0, 4)}, ValueError, "rows of lattice must be at least 1"),
        ({"topology": "hex"}, ValueError, "topology must be one of"),
        ({"radius": -1}, ValueError, "radius must be at least 0"),
        ({"epochs": 0}, ValueError, "epochs must be at least 1"),
        ({"seed": -1}, ValueError, "random_state must be at least 0"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        as_router(**{"points": POINTS, "lattice": (2, 2)} | change)
