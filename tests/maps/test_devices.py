"""Maps on a device that is not the CPU, and in flat memory."""

import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from benchmarks._measure import peak_mb
from somcaps import maps
from somcaps.maps import _learning, _points
from tests.maps.accelerator import accelerator
from tests.maps.tables import METRICS, SelfOrganizingMap, SOMClassifier, blobs

pytestmark = pytest.mark.usefixtures("few_steps")


def work(X, groups, weights, **options):
    model = SOMClassifier((2, 3), standardize=True, n_clusters=3, random_state=0, **options)
    model.partial_fit(X[:30], groups[:30]).partial_fit(X[30:50], groups[30:50])
    model.partial_fit(X, groups, sample_weight=weights)
    som = SelfOrganizingMap((2, 3), n_clusters=3, random_state=0, **options).fit(X)
    found = [
        model.nodes_,
        model.labels_,
        model.hits_,
        model.node_clusters_,
        som.predict(X),
        maps.u_matrix(som),
    ]
    found += [call(X) for call in (model.predict, model.predict_proba, model.transform, model.impute)]
    found += [measure(model, X) for measure in (maps.novelty, maps.hit_map, maps.nearest_inputs)]
    found += [maps.nearest_inputs(model, X, own=True), maps.label_map(model, X, groups)]
    return found, [
        model.score(X, groups),
        som.score(X, sample_weight=weights),
        maps.topographic_error(som, X),
    ]


@pytest.mark.parametrize(
    ("metric", "gaps", "tensors"),
    [("euclidean", 0, True), ("euclidean", 0.1, False), *[(metric, 0.1, True) for metric in METRICS]],
)
@pytest.mark.slow
def test_another_device_gives_the_same_and_tensors_stay_on_it(metric, gaps, tensors, device):
    arrays = *blobs(gaps=gaps), np.linspace(1, 2, 90)
    expected, scores = work(*arrays, metric=metric)
    with accelerator(device) as (place, _):
        if tensors:
            found, found_scores = work(*(torch.from_numpy(x).to(place) for x in arrays), metric=metric)
            assert {x.device.type for x in found} == {place.type}
            found = [x.cpu() for x in found]
        else:
            found, found_scores = work(*arrays, metric=metric, device=place)
            assert {type(x) for x in found} == {np.ndarray}
    for one, other in zip([*found, found_scores], [*expected, scores], strict=True):
        assert_allclose(one, other, atol=1e-7)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"metric": "cosine", "standardize": True}, marks=pytest.mark.slow)]
)
def test_the_host_waits_no_more_often_for_more_chunks(options, device, monkeypatch):
    X, groups = blobs(192, gaps=0.1 if options else 0)
    counts = []
    for rows in (192, 64):
        monkeypatch.setitem(_points.CHUNK, "other", (2**20, rows))
        with accelerator(device) as (place, waits):
            table = torch.from_numpy(X).float().to(place)
            model = SOMClassifier((2, 2), random_state=0, **options).fit(table, groups, 1 + groups)
            for measure in (maps.best_nodes, maps.quantization_error, maps.topographic_error, maps.hit_map):
                measure(model, table)
        counts.append(len(waits))
    assert counts[0] == counts[1] > 0


def test_a_router_and_an_estimator_stay_on_their_device(device, tmp_path):
    with accelerator(device) as (place, _):
        X = torch.from_numpy(blobs()[0]).to(place)
        som = SelfOrganizingMap.from_router(SelfOrganizingMap((2, 2)).fit(X).to_router())
        assert som.nodes_.device == som.to_router().parents.device == X.device
        som.save(tmp_path / "map")
        expected = som.predict(X).cpu()
    assert torch.equal(SelfOrganizingMap.load(tmp_path / "map").predict(torch.tensor(blobs()[0])), expected)


def test_the_default_device_plays_no_part(monkeypatch):
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", 160)
    arrays = *blobs(gaps=0.1), np.linspace(1, 2, 90)
    with torch.device("meta"):
        found = work(*arrays)[1]
    assert found == work(*arrays)[1]


@pytest.mark.slow
def test_memory_is_flat_without_labels(tmp_path, monkeypatch):
    monkeypatch.setitem(_points.CHUNK, "cpu", (2**14, 2**12))
    np.save(tmp_path / "rows.npy", blobs(400_000, gaps=0.1)[0].astype("f4"))  # 6.4 MB
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    som = SelfOrganizingMap((2, 2), standardize=True, n_clusters=3, epochs=1, compute_labels=False)
    assert peak_mb(lambda: som.fit(rows), torch.device("cpu")) < 1.5
    tracemalloc.start()
    try:
        som.fit(rows)
        assert tracemalloc.get_traced_memory()[1] < 1.5e6
    finally:
        tracemalloc.stop()
    assert not hasattr(som, "labels_")
