"""An estimator loses nothing: in a stream, in a file, or as a router."""

import os
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from somcaps import SOMRouting, maps
from somcaps.maps import _storage, _training
from tests.maps.tables import METRICS, SelfOrganizingMap, SOMClassifier, blobs, frame
from tests.references.lattice import influence

X, GROUPS = blobs(300)
GAPPY = blobs(300, gaps=0.2)[0]


def errors(som):
    return np.array([maps.quantization_error(som, X), maps.topographic_error(som, X)])


def test_a_lone_row_counts_as_one_among_those_before():
    som = SelfOrganizingMap((2, 3), radius=0.7, epochs=20).fit(X)
    reach, row = influence(6, (2, 3), radius=0.7).numpy(), np.array([20.0, np.nan, 3, 1])
    pulls = 2 * reach[:, som.predict([row])]
    expected = som.nodes_ + np.nan_to_num(row - som.nodes_) * pulls / (reach @ som.hits_[:, None] + pulls)
    assert_allclose(som.partial_fit([row], sample_weight=[2]).nodes_, expected)
    assert som.hits_.sum() == 302
    assert_array_equal(som.labels_, som.predict([row]))
    assert_allclose(som.partial_fit(X[:0]).nodes_, expected)


@pytest.mark.parametrize("source", ["estimator", pytest.param("router", marks=pytest.mark.slow)])
def test_a_fitted_map_stays_as_good_one_row_at_a_time(source):
    som = SelfOrganizingMap((5, 5)).fit(X[:240])
    if source == "router":
        som = SelfOrganizingMap.from_router(som.to_router())
    before = errors(som)
    for row in X[240:]:
        som.partial_fit(row[None])
    assert (errors(som) < before + np.array([0, 0.05])).all()


@pytest.mark.parametrize("sizes", [[1] * 9 + [20] * 14, [2, 298], [300]], ids=["ones", "jump", "whole"])
def test_a_stream_that_starts_from_nothing_is_as_good_as_a_fit(sizes, monkeypatch):
    monkeypatch.setattr(_training, "_MOST_COPIED", 0)
    options = {"lattice": (4, 4), "standardize": True, "n_clusters": 3}
    som, ends = SelfOrganizingMap(**options), np.cumsum(sizes)
    for start, end in zip(ends - sizes, ends, strict=True):
        assert (
            len(som.partial_fit(frame(X[start:end]) if start == 0 else X[start:end]).labels_) == end - start
        )
    assert errors(som)[0] < 1.08 * errors(SelfOrganizingMap(**options).fit(X))[0]
    assert som.hits_.sum() == ends[-1]
    assert list(som.feature_names_in_) == list("abcd")
    assert len(set(zip(som.predict(X), GROUPS, strict=True))) == 3
    assert som._state["early"] is None


@pytest.mark.filterwarnings("ignore:The column 1 has")
@pytest.mark.parametrize("lattice", [None, (6, 6)], ids=["young", "past its early rows"])
def test_a_sorted_stream_ends_as_a_fit_does_and_keeps_its_numbers(lattice):
    groups = np.arange(720) // 80
    table = np.c_[groups // 3, groups % 3] + np.random.default_rng(0).normal(0, 0.07, (720, 2))
    som = SelfOrganizingMap(lattice, n_clusters=9, random_state=0)
    for part in np.split(table, 18):
        som.partial_fit(part)
    found = som.predict(table)
    assert len(set(zip(found, groups, strict=True))) == len(set(found)) == 9
    assert abs(som.cluster_profiles()[:, 0] - 80).max() < 8
    nodes = som.nodes_
    assert_array_equal(som.partial_fit(table[np.tile(np.arange(80), 4)]).predict(table), found)
    assert abs(som.nodes_[: len(nodes)] - nodes).max() > 0.5  # it was laid out again


def test_clusters_keep_their_numbers_when_another_becomes_the_largest():
    som = SelfOrganizingMap((3, 3), n_clusters=3).fit(X)
    before = som.labels_
    assert_array_equal(som.partial_fit(X[before == 2]).predict(X), before)


def test_rounding_does_not_add_up_in_a_stream():
    table = (X + np.array([1e3, 0, 0, 0])).astype("f4")
    som = SelfOrganizingMap((2, 2), standardize=True).fit(table)
    assert_array_equal(som.nodes_.copy(), som.partial_fit(table[:1], sample_weight=[0]).nodes_)


def test_a_classifier_learns_from_a_stream_of_the_classes_that_it_was_told_of():
    names = np.array(["x", "y", "z"])[GROUPS]
    model = SOMClassifier((3, 3)).partial_fit(X[:1], names[:1], classes=["z", "y", "x"])
    for rows in np.array_split(np.arange(1, 300), 10):
        model.partial_fit(GAPPY[rows], names[rows])
    assert model.score(X, names) == 1
    with pytest.raises(ValueError, match=r"only the classes \['x', 'y', 'z'\], got \['w'\]"):
        model.partial_fit(X[:1], ["w"])
    assert model.hits_.sum() == 300


SAVED = {
    "frame": lambda: (
        SelfOrganizingMap(
            (np.int64(2), 3), topology="hexagonal", wrap=True, metric="cosine", standardize=True, n_clusters=2
        )
        .set_output(transform="pandas")
        .fit(frame(GAPPY))
    ),
    "tensor": lambda: SelfOrganizingMap((2, 2), device=torch.device("cpu")).fit(torch.tensor(X).float()),
    "young stream": lambda: SOMClassifier((4, 4), random_state=np.random.RandomState(1)).partial_fit(
        X[:5], np.array(["é", "</b>", "c"], dtype=object)[GROUPS[:5]]
    ),
}


def assert_same(found, expected):
    assert type(found) is type(expected) or isinstance(expected, np.generic)
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_same(found[name], expected[name])
    elif isinstance(expected, np.random.RandomState):
        assert_array_equal(found.get_state()[1], expected.get_state()[1])
    else:
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.usefixtures("few_steps")
def test_a_file_holds_all_of_it_and_goes_on_as_it_would_have(name, tmp_path, monkeypatch):
    som = SAVED[name]()
    som.save(tmp_path / "map")
    monkeypatch.setattr(pickle, "load", None)
    loaded = type(som).load(str(tmp_path / "map"))
    assert_same(vars(loaded), vars(som))
    labels = np.full(40, "c", dtype=object)
    assert_same(vars(loaded.partial_fit(X[:40], labels)), vars(som.partial_fit(X[:40], labels)))
    assert os.listdir(tmp_path) == ["map"]


def test_a_damaged_file_is_refused(tmp_path):
    som, path = SelfOrganizingMap((1, 2)).fit(X[:3]), tmp_path / "map.npz"
    som.save(path)
    whole, refused = path.read_bytes(), 0
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 17)]
    for data in [b"", whole[:-1], whole[:100], pickle.dumps(som), *flipped]:
        path.write_bytes(data)
        try:
            assert_same(vars(SelfOrganizingMap.load(path)), vars(som))  # a zip has bytes that mean nothing
        except ValueError as error:
            refused += "map.npz is damaged, or is not a saved map" in str(error)
    assert refused > 0.7 * len(flipped)


def test_a_file_of_another_kind_or_format_says_so(tmp_path, monkeypatch):
    SOMClassifier((1, 2)).fit(X[:3], GROUPS[:3]).save(tmp_path / "map")
    with pytest.raises(ValueError, match=r"open it with SOMClassifier\.load"):
        SelfOrganizingMap.load(tmp_path / "map")
    monkeypatch.setattr(_storage, "_FORMAT", 0)
    with pytest.raises(ValueError, match="has format 2, and this somcaps reads format 0"):
        SOMClassifier.load(tmp_path / "map")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "map").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        SelfOrganizingMap((1, 2)).fit(X[:3]).save(tmp_path / "map")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_options_that_are_set_after_a_fit_wait_for_the_next():
    som = SelfOrganizingMap((2, 3)).fit(X)
    assert_array_equal(som.set_params(metric="cosine", lattice=(1, 1)).predict(X), som.labels_)


@pytest.mark.parametrize("metric", METRICS[:2])
@pytest.mark.usefixtures("few_steps")
def test_an_estimator_and_a_router_convert_to_each_other(metric):
    options = {"lattice": (2, 4), "topology": "hexagonal", "wrap": True, "metric": metric, "radius": 0.6}
    som = SelfOrganizingMap(**options).fit(frame(X))
    router = som.to_router()
    assert_array_equal(router(torch.tensor(X)[:, None, None]).scores.argmax(1), som.labels_)
    back = SelfOrganizingMap.from_router(router, n_clusters=3)
    router.parents.zero_()
    assert back.get_params() == som.get_params() | {"n_clusters": 3}
    for name in ("nodes_", "hits_", "feature_names_in_"):
        assert_array_equal(getattr(back, name), getattr(som, name))
    assert len(set(zip(back.predict(X), GROUPS, strict=True))) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SelfOrganizingMap((1, 2), metric="manhattan").fit(X).to_router(), "got 'manhattan'"),
        (lambda: SelfOrganizingMap((1, 2), standardize=True).fit(X).to_router(), "standardize must be False"),
        (lambda: SelfOrganizingMap.from_router(SOMRouting(4, 2)), "must have a lattice"),
        (lambda: SelfOrganizingMap.from_router(SOMRouting(4, 2, lattice=(2, 2))), "parents of one length"),
        (lambda: SelfOrganizingMap().to_router(), "not fitted"),
    ],
)
@pytest.mark.usefixtures("few_steps")
def test_what_would_change_the_winners_is_not_converted(call, message):
    with pytest.raises(ValueError, match=message):
        call()
