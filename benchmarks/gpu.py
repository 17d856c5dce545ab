"""Run every CUDA test and then the speed benchmark, within ten minutes and with no network.

    pip install ".[test,triton]"
    python -m benchmarks.gpu

The benchmark runs even if a test fails. The status is 0 if both passed in time, 1 if not, and 2 if this
machine cannot run them.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch

from benchmarks._measure import ROOT

# The tests may take this share of the time. The benchmark gets all that they leave.
_TESTS_SHARE = 0.65
# Seconds in which an interrupted command can write what it has, before it is killed.
_GRACE = 10.0
# Seconds for importing torch, which comes before the clock starts.
_START = 15.0
# Each test process holds a CUDA context of its own.
_MOST_WORKERS = 6

_PACKAGES = {"pytest": "pytest", "xdist": "pytest-xdist", "hypothesis": "hypothesis", "triton": "triton"}
# These would download, outrun the budget, or change what is tested.
_UNSET = (
    "SOMCAPS_TEST_DOWNLOADS",
    "SOMCAPS_EXHAUSTIVE",
    "SOMCAPS_BACKEND",
    "TRITON_INTERPRET",
    "PYTEST_ADDOPTS",
)
_OFFLINE = {"SOMCAPS_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}


class Outcome(NamedTuple):
    """How one command ended: its time, why it failed if it did, and lines for the summary."""

    seconds: float
    problem: str | None
    notes: Sequence[str] = ()


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    """Keep the tests that take the ``device`` fixture, or name CUDA in their id or in a reason to skip.

    pytest calls this, since `run_tests` loads this module as a plugin.
    """

    def on_cuda(item: Any) -> bool:
        reasons = [mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")]
        named = "cuda" in " ".join([item.nodeid, *reasons]).lower()
        return named or "device" in getattr(item, "fixturenames", ())

    config.hook.pytest_deselected(items=[item for item in items if not on_cuda(item)])
    items[:] = filter(on_cuda, items)


def obstacle() -> str | None:
    """Return why this machine cannot run the tests, if it cannot."""
    if not torch.cuda.is_available():
        return f"it needs a CUDA GPU, and torch {torch.__version__} finds none"
    if missing := [package for module, package in _PACKAGES.items() if find_spec(module) is None]:
        return f'it needs {", ".join(missing)}: pip install ".[test,triton]"'
    return None


def run(arguments: Sequence[str], seconds: float) -> Outcome:
    """Run Python with these arguments. Within ``seconds`` it has ended, and so have its children."""
    began = time.monotonic()
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET} | _OFFLINE
    command = [sys.executable, "-u", *arguments]
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    )
    grace = min(_GRACE, seconds / 4)
    try:
        status = process.wait(seconds - grace)
        problem = None if status == 0 else f"ended with status {status}"
    except subprocess.TimeoutExpired:
        problem = "ran out of time"
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return Outcome(time.monotonic() - began, problem)


def run_tests(seconds: float, workers: int) -> Outcome:
    """Run the CUDA tests. That none ran is a failure too."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "-p", "benchmarks.gpu", f"-n{workers}", "--continue-on-collection-errors"]
        outcome = run(["-m", "pytest", "tests", "--device=cuda", f"--junitxml={report}", *options], seconds)
        try:
            cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
        except (OSError, ElementTree.ParseError):
            return outcome._replace(problem=outcome.problem or "wrote no report")
    counts, notes = Counter({"passed": 0, "failed": 0, "skipped": 0}), Counter[str]()
    for case in cases:
        if case.find("failure") is not None or case.find("error") is not None:
            counts["failed"] += 1
            notes[f"failed: {case.get('classname')}::{case.get('name')}"] += 1
        elif (skip := case.find("skipped")) is not None:
            counts["skipped"] += 1
            notes[f"skipped: {skip.get('message')}"] += 1
        else:
            counts["passed"] += 1
    lines = [", ".join(f"{count} {kind}" for kind, count in counts.items())]
    lines += [note if count == 1 else f"{note} ({count} times)" for note, count in sorted(notes.items())]
    return Outcome(outcome.seconds, outcome.problem or (None if counts["passed"] else "none ran"), lines)


def main(argv: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--minutes", type=float, default=10.0, help="the time for everything (default: 10)")
    parser.add_argument(
        "--workers",
        type=int,
        default=min(os.cpu_count() or 1, _MOST_WORKERS),
        help="processes that share the tests (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if not 1 <= args.minutes <= 1440:
        parser.error(f"--minutes must be from 1 to 1440, got {args.minutes:g}")
    if args.workers < 1:
        parser.error(f"--workers must be at least 1, got {args.workers}")
    if (why := obstacle()) is not None:
        print(f"{parser.prog}: error: {why}", file=sys.stderr)
        return 2

    budget = 60 * args.minutes - _START
    outcomes = {"tests": run_tests(_TESTS_SHARE * budget, args.workers)}
    left = budget - (time.monotonic() - began)
    outcomes["benchmark"] = run(["-m", "benchmarks.speed", "--device", "cuda"], left)

    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, (seconds, problem, notes) in outcomes.items():
        print(f"{name}: {'passed' if problem is None else f'FAILED, {problem}'} ({seconds:.0f} s)")
        for note in notes:
            print(f"  {note}")
    return int(any(outcome.problem for outcome in outcomes.values()))


if __name__ == "__main__":
    # The commands have sessions of their own, which only the way out of `run` stops.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
