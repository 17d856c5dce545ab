import pytest

from somcaps.ops import dispatch
from somcaps.ops.dispatch import record
from tests.contract.cases import Case


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier has one case of each line of the registry."""
    for item in items:
        case = getattr(item, "callspec", None) and item.callspec.params.get("case")
        if isinstance(case, Case) and not case.first:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _on_its_back_end(request, monkeypatch):
    """Hold each test of a router to its case's back end. test_backends.py says which kernels it reaches."""
    case = getattr(request.node, "callspec", None) and request.node.callspec.params.get("case")
    if case and case.backend == "torch":  # so that even the smallest case takes several blocks
        monkeypatch.setattr(dispatch, "CPU_BLOCK", 200)
        monkeypatch.setattr(dispatch, "ACCELERATOR_BLOCK", 200)
    with record() as choices:
        yield
    if case and case.votes:
        allowed = {"auto": ["triton", "cpp", "torch"], "torch": ["torch"], "reference": []}[case.backend]
        assert {choice.backend for choice in choices} <= {*allowed, "reference"}
