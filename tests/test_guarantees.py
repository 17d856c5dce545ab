"""Each promise of docs/guarantees.md has tests that fail when it is broken."""

import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT, needs_cpp
from tests.mutations.promises import BREACHES


def test_each_promise_has_a_fault_that_breaks_it():
    page = (ROOT / "docs" / "guarantees.md").read_text(encoding="utf-8")
    tables = re.findall(r"^\| case \| what holds \|\n.*\n((?:\|.*\n)+)", page, re.M)
    rows = [row.removeprefix("| ") for table in tables for row in table.splitlines()]
    promises = [fault.what.partition(": ")[2] for fault in BREACHES]
    assert [next(filter(row.startswith, promises), row) for row in rows] == promises


@needs_cpp
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_breaking_a_layers_promise_fails_its_tests():
    # The other promises take minutes: `python -m tests.mutations "a promise to"`.
    command = [sys.executable, "-m", "tests.mutations", "a layer's promise"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
