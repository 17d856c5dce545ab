"""`somcaps train` in two real processes on loopback."""

import importlib.util
import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from somcaps.models import ROUTERS
from tests.conftest import ROOT
from tests.datasets.pictures import colours
from tests.training.support import (
    OUTPUTS,
    Result,
    assert_refused,
    assert_same_run,
    contents,
    digits,
    flags,
    metrics,
    succeed,
    tiny_backbone,
)

no_gloo = sys.platform == "win32" or not (
    torch.distributed.is_available() and torch.distributed.is_gloo_available()
)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(no_gloo, reason="needs gloo on loopback")]


def on_loopback():
    # torch itself opens a file with no encoding, and its warning would count as ours.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONWARNDEFAULTENCODING"}
    return inherited | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def torchrun(*given):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(port), "-m", "somcaps", "train", *given]
    with subprocess.Popen(
        command, cwd=ROOT, env=on_loopback(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            out, err = process.communicate(timeout=600)
        finally:
            process.terminate()  # a kill would leave its workers running
    return Result(process.returncode, out.decode(), err.decode())


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    """Return the folder in which two processes ran every scenario of worker.py."""
    folder = tmp_path_factory.mktemp("two")
    digits(folder / "other", train=48)
    digits(folder / "large", size=(17, 17))
    colours(folder / "photos")
    (colours(folder / "broken") / "red" / "empty.png").touch()
    if importlib.util.find_spec("transformers"):
        tiny_backbone(folder / "vit", "vit")
    command = [sys.executable, "-m", "tests.training.worker", str(folder), str(data)]
    workers = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=on_loopback()) for rank in range(2)]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return folder


def outcome(folder, name):
    """Return the leader's result, once it is seen that the other process agreed and printed nothing."""
    leader, other = (
        Result(*json.loads((folder / f"{rank}.json").read_text(encoding="utf-8"))[name]) for rank in range(2)
    )
    assert other == (leader.status, "", "")
    return leader


def test_torchrun_shows_one_bar_and_writes_one_set_of_outputs(data, folder, tmp_path):
    result = torchrun(*flags(data, tmp_path))
    assert result.status == 0, result.err
    assert result.out.count("Training") == result.out.count("Test accuracy") == 1
    # A bar redraws itself after a carriage return, and ends its line when it closes.
    assert sum("9/9" in line for line in result.err.split("\n")) == 1
    assert "Warning" not in result.err
    assert sorted(contents(tmp_path)) == OUTPUTS
    assert metrics(tmp_path)["processes"] == 2
    assert_same_run(tmp_path, folder / "unbroken")


def test_torchrun_shows_an_error_once(tmp_path):
    result = torchrun(*flags(tmp_path / "nowhere", tmp_path / "out"))
    assert result.status != 0
    assert result.err.count("no such folder") == 1
    assert f"somcaps: error: {tmp_path / 'nowhere'}: no such folder\n" in result.err
    assert "somcaps/cli" not in result.err  # torchrun adds a traceback of its own


def test_two_processes_resume_to_the_same_weights(folder):
    assert "Resuming after epoch 1 of 3" in outcome(folder, "stopped").out
    assert_same_run(folder / "stopped", folder / "unbroken")


@pytest.mark.parametrize("name", ["scratch", "frozen", "tuned"])
def test_so_they_do_on_your_own_images(folder, name):
    if name != "scratch":
        pytest.importorskip("transformers")
    assert outcome(folder, name).status == 0
    assert "Resuming after epoch 1 of 2" in outcome(folder, f"{name}-stopped").out
    assert_same_run(folder / f"{name}-stopped", folder / name)
    assert metrics(folder / name)["processes"] == 2


def test_two_processes_list_unreadable_images_once(folder):
    assert outcome(folder, "unreadable").err.splitlines()[1:] == ["  broken/red/empty.png: the file is empty"]


@pytest.mark.parametrize("name", ["uneven", "decoder", *ROUTERS])
def test_two_processes_train_every_router_and_uneven_shares(folder, name):
    assert outcome(folder, name).status == 0
    assert metrics(folder / name)["processes"] == 2


def test_two_processes_stop_early_together(folder):
    assert "Stopped after epoch 3 of 9.\nKept epoch 2" in outcome(folder, "watched").out


def test_two_processes_report_the_loss_on_the_scale_of_one(data, folder, tmp_path):
    succeed(*flags(data, tmp_path, "--epochs", 1))
    # Not equal: each process has its own batch statistics and distortions.
    assert metrics(folder / "som")["train_losses"] == pytest.approx(
        metrics(tmp_path)["train_losses"], rel=0.25
    )


@pytest.mark.parametrize(
    ("name", "subject", "cause"),
    [
        ("value", "--epochs", "at least 1"),
        ("device", "--device", "(in process 1)"),
        ("taken", "unbroken/checkpoint.pt", "already there"),
        ("unwritable", "unbroken/metrics.json", "not a folder"),
        ("no-checkpoint", "no-checkpoint/checkpoint.pt", "no such file"),
        ("no-data", "nowhere", "no such folder\n"),
        ("no-data-in-one", "nowhere", "no such folder (in process 1)"),
        ("different-data", "", "the processes found different data"),
    ],
)
def test_an_error_in_either_process_stops_both_with_one_line(folder, name, subject, cause):
    assert_refused(outcome(folder, name), subject, cause)
    assert not (folder / name).exists()


@pytest.mark.parametrize(("name", "status", "text"), [("usage", 2, "usage:"), ("diverged", 1, "lower --lr")])
def test_so_do_bad_usage_and_divergence(folder, name, status, text):
    result = outcome(folder, name)
    assert (result.status, result.err.count(text)) == (status, 1)


# Threads are told apart by id, because torch 2.7 gives gloo's no names.
LEAVE = """
import os, sys, torch
from somcaps.training import processes
processes._launched = lambda: True
torch.cuda.is_available = lambda: False  # its driver starts threads that stay
torch.set_num_threads(1)
before = set(os.listdir("/proc/self/task"))
started = lambda: set(os.listdir("/proc/self/task")) - before
with processes.process_group():
    torch.optim.AdamW(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)).parameters())
    during = started()
sys.exit(not during or bool(started()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_the_group_is_left_to_abort_the_exit():
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    subprocess.run([sys.executable, "-c", LEAVE], cwd=ROOT, env=on_loopback() | alone, check=True)
