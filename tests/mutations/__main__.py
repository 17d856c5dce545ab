"""Break a copy of the package on purpose, one fault at a time, and see whether a test fails.

    python -m tests.mutations              # every fault in faults.py and promises.py
    python -m tests.mutations csrc ties    # those whose file or description holds one of these words

It exits with 1 if a fault survives. It needs `fork` and a C++ compiler, and never writes to the checkout.
"""

import compileall
import gc
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from py_compile import PycInvalidationMode

import hypothesis
import pytest
import torch
import torch._dynamo  # many tests need it, and every fork would import it again

from tests.mutations.faults import FAULTS, ROOT
from tests.mutations.promises import BREACHES

COPIED = ("somcaps", "tests", "benchmarks")
SECONDS = 1800


def build_kernels(tree):
    """Compile one instruction set without optimising, which takes a fraction of the usual time."""
    toolchain = runpy.run_path(str(tree / "somcaps" / "ops" / "toolchain.py"))
    out = tree / "somcaps" / "ops" / toolchain["library_name"]("baseline")
    toolchain["compile_kernels"](out, ["-O0", "-fPIC", "-shared"])


def copy_checkout(tree):
    for name in COPIED:
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__", "kernels-*"))
    shutil.copy(ROOT / "pyproject.toml", tree)
    compileall.compile_dir(tree, quiet=2, invalidation_mode=PycInvalidationMode.CHECKED_HASH)
    build_kernels(tree)


class LastTest:
    """A pytest plug-in that writes down each test as it starts, so that one that crashes is known too."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logstart(self, nodeid):
        self.path.write_text(nodeid, encoding="utf-8")


def in_the_copy(tree, tests):
    os.chdir(tree)
    with open("log", "wb") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    for name in [name for name in sys.modules if name.partition(".")[0] in COPIED]:
        del sys.modules[name]
    sys.path.insert(0, str(tree))
    os.environ.update(PYTHONPATH=str(tree), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", SOMCAPS_REQUIRE_KERNELS="1")
    torch.backends.cpu.get_cpu_capability = lambda: "DEFAULT"
    flags = ["-xq", "--assert=plain", "--tb=line", "--basetemp=tmp"]
    sys.exit(pytest.main([*flags, *tests], [LastTest(tree / "last")]))


def first_failure(tree, tests):
    """Run tests in a fork of this process, and return the first that fails or crashes, or None."""
    process = multiprocessing.get_context("fork").Process(target=in_the_copy, args=(tree, tests))
    process.start()
    process.join(SECONDS)
    process.kill()
    process.join()
    if process.exitcode == pytest.ExitCode.OK:
        return None
    if process.exitcode > pytest.ExitCode.TESTS_FAILED or not (tree / "last").exists():
        sys.exit(f"the tests could not run:\n{(tree / 'log').read_text(encoding='utf-8')}")
    return (tree / "last").read_text(encoding="utf-8")


def catcher(fault, sound, tree):
    """Return the test that catches ``fault`` in a copy of the tree ``sound``, or None."""
    shutil.copytree(sound, tree)
    fault.path(tree).write_text(fault.applied(tree), encoding="utf-8")
    if "csrc" in fault.file:
        build_kernels(tree)
    only = ["-k", " or ".join(f"test_{name}" for name in fault.names.split())] if fault.names else []
    found = first_failure(tree, [*fault.test_files(tree), *only])
    shutil.rmtree(tree)
    return found


def main(words):
    faults = [
        fault for fault in [*FAULTS, *BREACHES] if not words or any(word in str(fault) for word in words)
    ]
    if not faults:
        sys.exit(f"no fault's file or description holds any of {words}")
    # The first failing example will do, however large. The tests' own profile inherits this one.
    hypothesis.settings.register_profile("no shrinking", phases=["explicit", "generate"])
    hypothesis.settings.load_profile("no shrinking")
    gc.freeze()
    with tempfile.TemporaryDirectory() as scratch:
        sound, caught = Path(scratch) / "sound", []
        copy_checkout(sound)
        for fault in faults:
            test = catcher(fault, sound, Path(scratch) / "broken")
            print(f"caught    {fault}\n            by {test}" if test else f"SURVIVED  {fault}", flush=True)
            caught += [test] if test else []
        if caught and (test := first_failure(sound, sorted(set(caught)))):
            sys.exit(f"{test} fails without any fault too, so it proves nothing")
    gc.unfreeze()  # or Triton's bindings report its objects as leaks at exit
    print(f"{len(caught)} of {len(faults)} faults were caught")
    return len(caught) < len(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
