"""The list of faults keeps up with the source. Running them is `python -m tests.mutations`."""

import ast

import pytest

from tests.mutations.faults import FAULTS, ROOT
from tests.mutations.promises import BREACHES

ALL = [*FAULTS, *BREACHES]


@pytest.mark.parametrize("file", sorted({fault.file for fault in ALL}))
def test_each_fault_still_applies_and_has_tests(file):
    for fault in [fault for fault in ALL if fault.file == file]:
        broken = fault.applied(ROOT)
        assert broken != fault.path(ROOT).read_text(encoding="utf-8")
        assert fault.test_files(ROOT)
        if file.endswith(".py"):
            ast.parse(broken)
