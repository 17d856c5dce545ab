import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from somcaps.ops import dispatch, library

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Test tensors are tiny, and parallel workers or child processes would fight over the cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

#: `torch.manual_seed` also saves a traceback for each kind of absent device, which outlasts a small test.
reseed = torch.manual_seed if torch.accelerator.is_available() else torch.default_generator.manual_seed

# CI sets the variable, so that a build that failed cannot pass as skipped tests.
needs_cpp = pytest.mark.skipif(
    library.current is None and os.environ.get("SOMCAPS_REQUIRE_KERNELS") != "1", reason=str(library.missing)
)


def pytest_addoption(parser):
    parser.addoption(
        "--device", help="where the contract suite runs (default: CUDA if there is one, else the CPU)"
    )
    parser.addoption("--seed", type=int, default=0, help="the seed from which each test starts")


@pytest.fixture(scope="session")
def device(request):
    return torch.device(
        request.config.getoption("--device") or ("cuda" if torch.cuda.is_available() else "cpu")
    )


@pytest.fixture(autouse=True)
def _isolated(request, monkeypatch, tmp_path_factory):
    """Seed every test, and keep it away from the network and from the user's data."""
    reseed(request.config.getoption("--seed"))
    monkeypatch.setenv("SOMCAPS_OFFLINE", "1")
    monkeypatch.setenv("SOMCAPS_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.delenv("SOMCAPS_DATA", raising=False)
    monkeypatch.delenv("SOMCAPS_BACKEND", raising=False)
    # Batches as small as the tests' would have their votes formed, and prove nothing of the vote-free path.
    monkeypatch.setattr(dispatch, "FEWEST_SAMPLES", 0)
    dispatch.kept_plans.cache_clear()  # they depend on the thresholds, which tests change


def shared_path(name):
    """Return a file of the reference material beside the checkout, or skip the test."""
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return SHARED / name
