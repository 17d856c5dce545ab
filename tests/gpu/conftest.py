"""Triton picks its interpreter or its compiler once, as it is imported, so the interpreter gets a process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch
from packaging.version import Version

from tests.gpu import checks

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs triton: pip install '.[triton]'")


def at_least(package, release):
    return Version(metadata.version(package)) >= Version(release)


@contextmanager
def process(prepare, **variables):
    """Yield a function that makes calls in a new process, which alone sees these variables."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            patch.delenv("SOMCAPS_BACKEND", raising=False)
            pool.submit(prepare).result()
        yield lambda function, *given, **named: pool.submit(function, *given, **named).result()


@pytest.fixture(scope="session")
def cuda(device):
    if device.type != "cuda" or find_spec("triton") is None:
        pytest.skip("needs a CUDA device and triton")
    return device


@pytest.fixture(scope="package")
def run(device):
    """Return a function that runs one of `checks`: on the GPU if there is one, else in the interpreter."""
    if device.type == "cuda":
        yield lambda check, *given, **named: checks.run(check, device, *given, **named)
        return
    if at_least("numpy", "2.4") and not at_least("triton", "3.7"):
        pytest.skip("with numpy 2.4 or later, the interpreter needs triton 3.7 or later")
    with process(checks.prepare_interpreter, TRITON_INTERPRET="1") as call:
        yield lambda check, *given, **named: call(checks.run, check, torch.device("cpu"), *given, **named)
