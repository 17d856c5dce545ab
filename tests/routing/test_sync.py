"""``sync=True`` in two real processes, which start once and run every scenario of sync_worker.py."""

import os
import subprocess
import sys

import pytest
import torch

from tests.conftest import ROOT
from tests.contract.support import assert_near, assert_same, state
from tests.routing.sync_worker import (
    MENDED,
    OPTIONS,
    QUANTIZERS,
    SPLITS,
    batches,
    build,
    start_and_revive,
    tokenize,
    tokenizer,
    train,
)

pytestmark = pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo")


def run_ranks(folder, *names):
    """Run these scenarios, or all. Return a function from a name to what each rank made of it."""
    # Windows has no name for its loopback interface that gloo takes, and finds one itself.
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    env = os.environ | ({"GLOO_SOCKET_IFNAME": loopback} if loopback else {})
    command = [sys.executable, "-m", "tests.routing.sync_worker", str(folder)]
    workers = [subprocess.Popen([*command, str(rank), *names], cwd=ROOT, env=env) for rank in range(2)]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    results = [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]

    def of(name):
        for result in results:
            assert not isinstance(result[name], str), result[name]
        return [result[name] for result in results]

    return of


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("sync"))


def assert_equals_one_process(found, layer, work=train):
    expected = work(layer, layer)
    assert_near(torch.cat([rank.pop("scores") for rank in found]), expected.pop("scores"))
    assert_same(*found)
    assert_near(found[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("split", SPLITS)
def test_ddp_equals_one_process_on_the_joined_batch(ranks, options, split):
    assert_equals_one_process(ranks(f"{options}-{split}"), build(sync=False, **OPTIONS[options]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "options"),
    [("compiled", "win-ratio"), ("compiled_under_ddp", "default"), ("under_fsdp", "default")],
)
def test_so_do_compiled_and_sharded_layers(ranks, scenario, options):
    assert_equals_one_process(ranks(scenario), build(sync=False, **OPTIONS[options]))


@pytest.mark.slow
@pytest.mark.parametrize("options", MENDED)
@pytest.mark.parametrize("split", SPLITS)
def test_starting_and_reviving_equal_one_process(ranks, options, split):
    found = ranks(f"mended-{options}-{split}")
    assert 2 in found[0]["moved"][0]
    assert_equals_one_process(found, build(sync=False, **MENDED[options]), start_and_revive)


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_codebook_equals_one_process_by_default(ranks, kind, split):
    found = ranks(f"{kind}-codebook-{split}")
    assert found[1]["skipped"] == 1
    assert_equals_one_process(found, tokenizer(kind), tokenize)


@pytest.mark.slow
def test_a_node_is_idle_only_if_it_won_on_no_rank(ranks):
    first, second = ranks("idle_on_one_rank")
    assert first[0].tolist() == [2, 3]
    assert_same(first, second)


@pytest.mark.slow
def test_a_nan_on_one_rank_stops_the_start_on_all(ranks):
    for message, parents in ranks("start_with_a_bad_value_on_one_rank"):
        assert "must be finite" in message
        assert_same(parents, build().routing.parents)


@pytest.mark.slow
def test_one_all_reduce_an_iteration_and_none_without_an_update(ranks):
    expected = {"three iterations": ["c10d::allreduce_"] * 3, "eval": [], "frozen": [], "no sync": []}
    assert ranks("counted") == [expected, expected]


@pytest.mark.slow
def test_without_sync_ddp_keeps_only_what_rank_zero_learnt(ranks):
    layer = build(sync=False)
    layer(batches()[0][0][:4])
    assert_near(ranks("unsynced_under_ddp"), [layer.routing.parents] * 2)


@pytest.mark.slow
def test_ranks_that_start_apart_take_the_map_of_rank_zero(ranks):
    first, second = ranks("different_starts")
    assert_same(first, second)
    assert not torch.equal(first[0], build().routing.parents)
    assert_same(second[1], build().routing.parents)


@pytest.mark.slow
def test_a_nan_on_one_rank_skips_the_update_on_all(ranks):
    for found in ranks("bad_value_on_one_rank"):
        assert_same(found["routing.parents"], build().routing.parents)
        assert found["routing.skipped_updates"] == 1


@pytest.mark.slow
def test_one_rank_may_evaluate_and_pickle_alone(ranks):
    layer = build(sync=False)
    train(layer, layer)
    assert_equals_one_process(ranks("eval_on_one_rank"), layer)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [None, "literal"])
def test_several_forwards_survive_the_broadcast_of_buffers(ranks, rule):
    for wrapped, bare in ranks(f"two_forwards-{rule}"):
        assert_near(wrapped, bare)


@pytest.mark.slow
def test_join_stops_all_ranks_together_when_told_to_throw(ranks):
    first, second = ranks("uneven_steps_under_join")
    assert first[0] == second[0] == 2
    assert "exhausted" in first[1]
    assert "exhausted" in second[1]
    assert_same(first[2], second[2])


def test_sync_does_nothing_outside_a_process_group():
    synced, plain = build(), build(sync=False)
    assert_same(synced(*batches()[0]), plain(*batches()[0]))
    assert_same(state(synced), state(plain))


def test_two_processes_with_uneven_shards_learn_one_map(tmp_path):
    assert_equals_one_process(run_ranks(tmp_path, "default-6")("default-6"), build(sync=False))
