import pytest

from somcaps.maps import _learning


@pytest.fixture
def few_steps(monkeypatch):
    """Put maps in order hastily, for tests to which their quality is nothing."""
    monkeypatch.setattr(_learning, "_SHRINKING", 2)
    monkeypatch.setattr(_learning, "_SETTLING", 0)
