"""The viewpoint benchmark keeps its splits apart, matches nets fairly, and runs on made-up pictures."""

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import _eth80, _runs, viewpoints

ANGLES = [(0, 0), (90, 0), (45, 315), (66, 63), (90, 180)]
NUMBERS = [1, 2, 3, 5, 6, 7, 9, 11, 12, 14]


@pytest.fixture(scope="module")
def columns():
    rows = [(label, number, *angles) for label in range(8) for number in NUMBERS for angles in ANGLES]
    found = dict(zip(("y", "instance", "polar", "azimuth"), np.array(rows).T, strict=True))
    return found | {"x": np.random.default_rng(0).integers(256, size=(len(rows), 48, 48, 3), dtype=np.uint8)}


@pytest.fixture(scope="module")
def views(columns, tmp_path_factory):
    path = tmp_path_factory.mktemp("eth80") / "views.npz"
    np.savez(path, **columns)
    return _eth80.read(path)


def test_a_folder_gives_the_views_of_the_file(columns, views, tmp_path):
    rows = np.flatnonzero(columns["azimuth"] == 315)
    for label, number, polar, azimuth, pixels in zip(*(each[rows] for each in columns.values()), strict=True):
        name = f"{_eth80.CLASSES[label]}{number}"
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / f"{name}-{polar:03}-{azimuth:03}.png")
    Image.fromarray(pixels).save(tmp_path / "cow1-045-315-map.png")
    found = _eth80.read(tmp_path)
    torch.testing.assert_close(found.where((10 * found.labels + found.objects).argsort()), views.where(rows))

    (tmp_path / "cow3" / "cow3-045-315.png").unlink()
    with pytest.raises(ValueError, match=r"10 objects of the class cow .* got 9"):
        _eth80.read(tmp_path)
    with pytest.raises(ValueError, match="found none"):
        _eth80.read(tmp_path / "cow3")


def test_test_objects_and_new_azimuths_reach_neither_training_nor_tuning(views):
    tested, tuned = set(), set()
    for fold in range(viewpoints.FOLDS):
        parts = viewpoints.split(views, fold)
        train, validation, test = (set(part.objects.tolist()) for part in parts)
        assert (len(train), len(validation), len(test), len(train | validation | test)) == (6, 2, 2, 10)
        assert [set(part.azimuth.tolist()) for part in parts] == [{0, 315}, {0, 315}, {0, 63, 180, 315}]
        assert all(part.polar.min() > 0 for part in parts)
        tested, tuned = tested | test, tuned | validation
    assert (len(tested), len(tuned), tested & tuned) == (8, 2, set())


def test_the_nets_are_of_one_size():
    sizes = [sum(each.numel() for each in net.build().parameters()) for net in viewpoints.NETS.values()]
    assert max(sizes) < 1.01 * min(sizes)


def test_the_better_net_is_stopped_by_familiar_views_alone():
    better = {"curve": [{"familiar": a, "new": b} for a, b in [(40, 1), (21, 2), (19, 35), (10, 3)]]}
    worse = {"curve": [{"familiar": a, "new": b} for a, b in [(20, 4), (10, 5), (20, 30)]]}
    assert [at["new"] for at in viewpoints.matched(better, worse)] == [35, 30]
    assert [at["new"] for at in viewpoints.matched(worse, better)] == [30, 35]


@pytest.mark.slow
def test_it_runs_and_resumes(views, tmp_path, monkeypatch):
    nets = {name: net._replace(stop_every=1, runs=2) for name, net in viewpoints.NETS.items()}
    for name, value in {"NETS": nets, "SIDE": 17, "STEPS": 2, "BATCH": 4, "RATES": (1e-3, 1e-1)}.items():
        monkeypatch.setattr(viewpoints, name, value)
    views, out = views.where((views.labels < 2) & (views.azimuth > 100)), tmp_path / "runs.jsonl"
    tables = viewpoints.run_all(views, out)
    runs = _runs.kept(out)
    assert len(runs) == 4 * (2 + 2)
    assert [at["step"] for at in runs["matrix capsules, fold 1, seed 1"]["curve"]] == [1, 2]
    assert [text.count("\n") - 1 for text in tables.values()] == [4, 3, 4]

    monkeypatch.setattr(viewpoints, "train", lambda *args, **kwargs: pytest.fail("trained again"))
    assert viewpoints.run_all(views, out) == tables


def test_a_kept_run_keeps_its_machine(tmp_path, monkeypatch):
    out = tmp_path / "runs.jsonl"
    for name in ("first", "second"):
        monkeypatch.setattr(_runs, "machine", lambda device, name=name: f"the {name}")
        _runs.once(out, name, dict)
    assert [run["machine"] for run in _runs.kept(out).values()] == ["the first", "the second"]
