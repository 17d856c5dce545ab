"""``somcaps check``."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch

from somcaps.cli import _check
from somcaps.ops import library, operators
from tests.conftest import needs_cpp
from tests.gpu.rounding import precision
from tests.training.support import command


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(_check, "TIMED", _check.CHECKED)
    monkeypatch.setattr(_check, "_SECONDS", 0)


def test_it_prints_versions_a_row_for_each_back_end_and_advice(device):
    result = command("check", "--device", device)
    assert result.status == 0, result.err
    assert re.match(r"somcaps \d.*, torch \d", result.out)
    for router in _check.ROUTERS:
        rows = re.findall(rf"^{router} +(\w+) +(\S+) +[\d.]+ +[\d.]+$", result.out, re.M)
        assert [backend for backend, _ in rows][:2] == ["reference", "torch"]
        assert all(0 < float(error) < 1e-4 for _, error in rows)
        assert f"\n{router}: set " in result.out


@needs_cpp
def test_a_back_end_that_is_wrong_fails_it(monkeypatch):
    form = operators.ITERATE.forms["cpp"]
    wrong = form._replace(
        backward=lambda *given: [x if x is None else 1.01 * x for x in form.backward(*given)]
    )
    monkeypatch.setitem(operators.ITERATE.forms, "cpp", wrong)
    result = command("check", "--device", "cpu")
    assert result.status == 1
    assert "disagrees with PerSampleSOMRouting on 'cpp'" in result.err
    assert "PerSampleSOMRouting: set backend=" in result.out


def test_it_says_why_there_are_no_kernels(monkeypatch):
    monkeypatch.setattr(library, "current", None)
    monkeypatch.setattr(library, "missing", "they were not built")
    result = command("check", "--device", "cpu")
    assert result.status == 0
    assert "no cpp: they were not built" in result.out


def test_it_names_triton_whatever_its_distribution_is_called(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.99"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    with precision("medium"):
        assert _check._versions(torch.device("cuda"), "triton", None).endswith(
            "a GPU, with TF32; triton 3.99"
        )
