import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from somcaps import CapsuleLayer, SOMRouting, TiedVotes, maps
from somcaps.maps import _points
from tests.references import maps as reference

READERS = [
    maps.best_nodes,
    maps.novelty,
    maps.quantization_error,
    maps.topographic_error,
    maps.hit_map,
    maps.nearest_inputs,
]


@pytest.fixture(autouse=True)
def _chunks_of_64(monkeypatch):
    monkeypatch.setitem(_points.CHUNK, "cpu", (1, 64))


def map_of(nodes, lattice, **options):
    som = SOMRouting(*nodes.shape, lattice=lattice, dtype=nodes.dtype, **{"metric": "euclidean"} | options)
    som.parents.copy_(nodes)
    return som


@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
@pytest.mark.parametrize(
    ("lattice", "count", "wrap"),
    [
        *[((4, 5), 129, False), ((5, 2), 128, False), ((1, 6), 63, False), ((6, 1), 65, False)],
        *[((4, 5), 70, True), ((2, 3), 70, True), ((1, 6), 70, True)],
    ],
)
def test_every_measure_is_its_definition(lattice, count, wrap, topology):
    points, labels = torch.rand(count, 3) + 1000, 3 * torch.randint(4, (count,))
    som = map_of(torch.rand(math.prod(lattice), 3) + 1000, lattice, topology=topology, wrap=wrap)
    som.parents[1] += 5  # idle
    nodes, rows = som.parents.tolist(), points.tolist()
    best = [reference.ranking(nodes, row)[0] for row in rows]
    distances = [math.dist(nodes[j], row) for j, row in zip(best, rows, strict=True)]
    won = [sorted(labels[torch.tensor(best) == j].tolist()) for j in range(len(nodes))]

    assert maps.best_nodes(som, points).tolist() == best
    assert_allclose(maps.novelty(som, points), distances, 1e-6)
    assert maps.quantization_error(som, points) == pytest.approx(np.mean(distances))
    assert maps.topographic_error(som, points) == reference.topographic_error(
        nodes, rows, lattice, topology, wrap
    )
    assert_allclose(maps.u_matrix(som), reference.u_matrix(nodes, lattice, topology, wrap), 1e-6)
    assert_allclose(maps.hit_map(som, points), np.reshape([len(own) for own in won], lattice))
    commonest = [max(own, key=own.count, default=-1) for own in won]
    assert_allclose(maps.label_map(som, points, labels), np.reshape(commonest, lattice))
    nearest = [reference.ranking(rows, node)[:3] for node in nodes]
    assert maps.nearest_inputs(som, points, 3).tolist() == nearest
    own = [[n for n in reference.ranking(rows, node) if best[n] == j] for j, node in enumerate(nodes)]
    assert maps.nearest_inputs(som, points, 9, own=True).tolist() == [(each + [-1] * 9)[:9] for each in own]
    assert som.parents.tolist() == nodes
    assert not som.win_counts.any()


def test_the_measures_are_minisoms():
    peer = pytest.importorskip("minisom").MiniSom(4, 5, 3, random_seed=0)
    points = np.random.default_rng(0).normal(size=(100, 3))
    som = map_of(torch.tensor(peer.get_weights()).flatten(0, 1), (4, 5))
    assert maps.quantization_error(som, points) == pytest.approx(peer.quantization_error(points))
    assert maps.topographic_error(som, points) == peer.topographic_error(points)
    assert_allclose(maps.hit_map(som, points), peer.activation_response(points))
    assert_allclose(maps.u_matrix(som) / maps.u_matrix(som).max(), peer.distance_map("mean"))


def test_close_nodes_are_told_apart_far_from_the_others():
    nodes = torch.rand(12, 4) + 1e4 * (torch.arange(12)[:, None] % 3)
    points = torch.rand(90, 4) + 1e4 * (torch.arange(90)[:, None] % 3)
    best = [reference.ranking(nodes.tolist(), point)[0] for point in points.tolist()]
    assert maps.best_nodes(map_of(nodes, None), points).tolist() == best


def test_the_first_of_equal_nodes_wins():
    som = map_of(torch.tensor([[5.0], [1], [9], [1]]), (1, 4))
    assert maps.best_nodes(som, [[1], [3], [7]]).tolist() == [1, 0, 0]
    assert maps.topographic_error(som, [[1]]) == 1


def test_more_inputs_than_a_chunk_holds_can_be_asked_for():
    points = torch.randperm(100)[:, None]
    found = maps.nearest_inputs(map_of(torch.tensor([[-1.0]]), None), points, 100)
    assert points[found[0], 0].tolist() == list(range(100))


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
@pytest.mark.parametrize("vote_norm", [None, "unit"])
def test_points_go_where_the_router_sends_them(metric, vote_norm):
    som, points = (
        map_of(torch.randn(6, 3), (2, 3), metric=metric, vote_norm=vote_norm),
        3 * torch.randn(70, 3),
    )
    assert torch.equal(maps.best_nodes(som, points), som.assignments(points[None, :, None])[0].argmax(1))


def test_no_points_give_empty_results_but_no_means():
    som, none = map_of(torch.rand(4, 2), (2, 2)), torch.empty(0, 2)
    assert maps.best_nodes(som, none).shape == maps.novelty(som, none).shape == (0,)
    assert maps.hit_map(som, none).tolist() == [[0, 0], [0, 0]]
    assert maps.label_map(som, none, torch.empty(0).long()).tolist() == [[-1, -1], [-1, -1]]
    for measure in (maps.quantization_error, maps.topographic_error, maps.nearest_inputs):
        with pytest.raises(ValueError, match="at least one point"):
            measure(som, none)


@pytest.mark.parametrize("measure", READERS)
@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_bad_points_and_maps_are_named(measure, metric):
    som, points = map_of(torch.rand(4, 2), (2, 2), metric=metric), torch.rand(70, 2)
    with pytest.raises(ValueError, match=r"shape \(points, 2\), got \(70, 1\)"):
        measure(som, points[:, :1])
    with pytest.raises(TypeError, match=r"got CapsuleLayer; pass layer\.routing"):
        measure(CapsuleLayer(TiedVotes(2, 4, 2, shared=True), som), points)
    points[66, 0] = torch.nan
    with pytest.raises(ValueError, match="inf or NaN in row 66"):
        measure(som, points)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda som: maps.u_matrix(SOMRouting(4, 1)), ValueError, "som must have a lattice"),
        (lambda som: maps.label_map(som, [[1]], ["cat"]), TypeError, "labels must be integers"),
        (lambda som: maps.label_map(som, [[1]], [0, 1]), ValueError, r"labels must have shape \(1,\)"),
        (lambda som: maps.label_map(som, [[1]], [-1]), ValueError, "labels must be at least 0"),
        (lambda som: maps.nearest_inputs(som, [[1]], 2), ValueError, "count must be at most .* 1, got 2"),
    ],
)
def test_other_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(map_of(torch.rand(4, 1), (2, 2)))
