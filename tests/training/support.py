"""Tiny data sets, and ways to run `somcaps train` on them."""

import io
import json
import os
import pkgutil
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from somcaps import cli
from somcaps.training import checkpoint
from tests.datasets.support import tiny_files, write

OUTPUTS = ["checkpoint.pt", "curves.png", "metrics.json", "weights.pt"]
# Awkward names for classes. On Windows a folder's name cannot hold a quote.
RED, GREEN, BLUE = "=1+1", "08", "bleu, 数" if os.name == "nt" else 'bleu, "数"'


def slow_but(cases, *quick):
    """Return the cases of a parametrised test, all marked slow but these."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def digits(folder, *, seed=0, train=24, test=10, size=(12, 12)):
    return write(folder, tiny_files(seed, train, test, size))


def flags(data, out, *more):
    """Return the flags of a run of three epochs, each of three steps on `digits`."""
    given = ("--data", data, "--out", out, "--epochs", 3, "--batch-size", 8, "--device", "cpu", *more)
    return [str(flag) for flag in given]


def train(*given):
    return command("train", *given)


def command(*given):
    """Run a command in this process."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = cli.main([*map(str, given)])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*given):
    result = train(*given)
    assert result.status == 0, result.err
    return result


def assert_refused(result, subject, cause):
    """Expect status 1 and nothing on stderr but one line, which names the subject and then the cause."""
    start = f"somcaps: error: {subject}"
    assert result.status == 1
    assert result.err.startswith(start), result.err
    assert result.err.removesuffix("\n").isprintable(), result.err
    # Not in the whole line, since pytest names its folders after the test.
    assert cause in result.err.removeprefix(start)


@contextmanager
def interrupted_after(epochs):
    """Raise what Ctrl-C does, in place of saving any later epoch."""
    save = checkpoint.save_run

    def save_or_stop(run, folder):
        if len(run.history) > epochs:
            raise KeyboardInterrupt
        save(run, folder)

    with mock.patch.object(checkpoint, "save_run", save_or_stop):
        yield


def stop_early(*given, epochs=1):
    with interrupted_after(epochs):
        result = train(*given)
    assert result.status == 130, result.err
    return result


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text(encoding="utf-8"))


def read(path):
    return torch.load(path, weights_only=True)


def unpickled(path):
    """Load whole modules, admitting only the classes of somcaps and of torch.nn."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert all(name.startswith(("somcaps.", "torch.nn.modules.", "functools.partial")) for name in names), (
        names
    )
    with torch.serialization.safe_globals([(pkgutil.resolve_name(name), name) for name in names]):
        return read(path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_run(first, second):
    torch.testing.assert_close(read(first / "weights.pt"), read(second / "weights.pt"), rtol=0, atol=0)
    for key in ("history", "kept_epoch", "test_accuracy", "validation_accuracy"):
        assert metrics(first).get(key) == metrics(second).get(key)


def tiny_backbone(folder, kind, **preprocessor):
    """Save a randomly initialised vision model, as the hub would hold it."""
    transformers = pytest.importorskip("transformers")
    small = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "patch_size": 4,
        "image_size": 16,
    }
    options = {
        "vit": small | {"intermediate_size": 16, "hidden_dropout_prob": 0.1},
        "dinov2_with_registers": small | {"mlp_ratio": 1, "num_register_tokens": 9},
        "dinov3_vit": small | {"intermediate_size": 16, "num_register_tokens": 2},
        "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"},
        "swin": {"embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2, "image_size": 16},
        "bert": {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 4},
    }[kind]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **options)
        ).save_pretrained(folder)
    size = {"height": 16, "width": 16} if kind in ("vit", "swin") else {"shortest_edge": 16}
    settings = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.25, 0.125], "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | preprocessor), encoding="utf-8")
    return folder
