"""Two ranks under torchrun, each with its own shard. This file is also the program that they run."""

import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from torch import distributed as dist

from somcaps.maps import _learning
from tests.conftest import ROOT
from tests.maps.tables import SelfOrganizingMap, SOMClassifier, blobs, frame

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not dist.is_available(), reason="needs torchrun on Linux"),
]

X, GROUPS = blobs(600)
X, GROUPS = X[GROUPS.argsort()], np.sort(GROUPS)  # so that no shard is like the whole
X[500:, 1][::3] = np.nan
NAMES, WEIGHTS = np.array(["x", "y", "z"])[GROUPS], np.linspace(0, 3, 600)
CUTS = {"even": 300, "uneven": 7, "second empty": 600, "first empty": 0}


def fits(rows):
    options = {"standardize": True, "n_clusters": 3, "random_state": 0}
    stream = SelfOrganizingMap((4, 4), **options)
    for part in (slice(0, 20), slice(20, 30), slice(30, 100), slice(100, 600)):
        stream.partial_fit(X[np.intersect1d(rows, np.arange(600)[part])])
    return [
        SelfOrganizingMap(**options).fit(frame(X[rows])),
        SOMClassifier((4, 4), **options).fit(X[rows], NAMES[rows], WEIGHTS[rows]),
        stream,
    ]


def message(call):
    try:
        call()
    except (TypeError, ValueError, UserWarning) as error:
        return str(error)


def main(folder):
    _learning._MOST_ENTRIES = 800
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = {"no group": message(lambda: SelfOrganizingMap((2, 2)).fit(X))}
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    found |= {name: fits(np.split(np.arange(600), [cut])[rank]) for name, cut in CUTS.items()}
    found["bad row"] = message(lambda: SelfOrganizingMap().fit([[1.0, np.inf if rank else 2.0]]))
    found["columns"] = message(lambda: SelfOrganizingMap().fit(X[:, rank:]))
    found["unseeded"] = SelfOrganizingMap((3, 3)).fit(X[rank::2].astype("f4" if rank else "f8")).nodes_
    young = SelfOrganizingMap((5, 5)).partial_fit(X[:80][rank::2])
    if rank == 0:
        found["young"] = young.set_params(sync=False).partial_fit(X[80:300]).hits_.sum()
        found["alone"] = SelfOrganizingMap((2, 2), sync=False).fit(X[:5]).hits_.sum()
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, "-m", __spec__.name, folder], cwd=ROOT, env=env, check=True, timeout=400)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("cut", CUTS)
def test_every_rank_gets_the_map_of_one_process(ranks, cut, monkeypatch):
    monkeypatch.setattr(_learning, "_MOST_ENTRIES", 800)
    for first, second, alone in zip(ranks[0][cut], ranks[1][cut], fits(np.arange(600)), strict=True):
        assert_array_equal(first.nodes_, second.nodes_)
        assert_allclose(first.nodes_, alone.nodes_, atol=1e-8)
        assert_allclose(second.hits_, alone.hits_)
        assert_array_equal(np.concatenate([first.labels_, second.labels_]), alone.labels_)
        assert first.predict(X).tolist() == second.predict(X).tolist() == alone.predict(X).tolist()


def test_ranks_agree_without_a_seed_and_one_can_fit_alone(ranks):
    assert_array_equal(ranks[0]["unseeded"], ranks[1]["unseeded"])
    assert ranks[0]["alone"] == 5


def test_one_rank_can_go_on_with_the_early_rows_of_all(ranks):
    assert ranks[0]["young"] == 300


def test_a_bad_shard_stops_every_rank(ranks):
    assert ranks[1]["bad row"] == "X must hold numbers or NaN, got inf in row 0"
    assert ranks[0]["bad row"] == f"on rank 1, {ranks[1]['bad row']}"
    assert (
        ranks[0]["columns"] == ranks[1]["columns"] == "X must have the same columns on every rank, got [4, 3]"
    )


def test_a_forgotten_process_group_is_pointed_out(ranks):
    assert "init_process_group" in ranks[0]["no group"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
