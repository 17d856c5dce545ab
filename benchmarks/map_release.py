"""The time of a map's fit and search, over that of an earlier release. See maps.md.

python -m benchmarks.map_release CHECKOUT   # whose kernels have been compiled
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks._measure import RESULTS, ROOT, machine, replace_block, save, table

RUNS = 3


def blobs(rows: int, columns: int) -> np.ndarray:
    random = np.random.default_rng(0)
    centres = 3 * random.standard_normal((8, columns), "f4")
    return centres[random.integers(8, size=rows)] + random.standard_normal((rows, columns), "f4")


def work() -> dict[str, Callable[[], Any]]:
    from somcaps.maps import SelfOrganizingMap

    small, medium, large = blobs(200, 13), blobs(2000, 19), blobs(20_000, 7)
    long, wide = blobs(500_000, 7), blobs(10_000, 784)
    plain, clustered = SelfOrganizingMap(random_state=0), SelfOrganizingMap(n_clusters=8, random_state=0)
    fitted, stream, cut_stream = (
        SelfOrganizingMap((20, 20), n_clusters=count, random_state=0).fit(large) for count in (None, None, 8)
    )
    return {
        "fit 200 x 13": lambda: plain.fit(small),
        "fit 2,000 x 19": lambda: plain.fit(medium),
        "fit 500,000 x 7": lambda: plain.fit(long),
        "fit 10,000 x 784": lambda: plain.fit(wide),
        "fit 200 x 13, with 8 clusters": lambda: clustered.fit(small),
        "fit 2,000 x 19, with 8 clusters": lambda: clustered.fit(medium),
        "fit 20,000 x 7, with 8 clusters": lambda: clustered.fit(large),
        "search 500,000 x 7": lambda: fitted.predict(long),
        "500 more rows after 20,000": lambda: stream.partial_fit(large[:500]),
        "500 more rows after 20,000, with 8 clusters": lambda: cut_stream.partial_fit(large[:500]),
    }


def best_of_three(step: Callable[[], Any]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return round(1000 * min(times), 2)


def measure(checkout: Path) -> dict[str, float]:
    """Time the work in a process that imports the package from this checkout."""
    code = "import sys; sys.path.insert(0, sys.argv[1]); import somcaps; del sys.path[0]\n"
    code += "import json; from benchmarks.map_release import best_of_three, work\n"
    code += "print(json.dumps({name: best_of_three(step) for name, step in work().items()}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code, os.fspath(checkout)], cwd=ROOT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve(strict=True))
    checkout = parser.parse_args().checkout
    runs = [{"now": measure(ROOT), "before": measure(checkout)} for _ in range(RUNS)]
    save(RESULTS / "map_release.json", {"machine": machine(torch.device("cpu")), "ms": runs})
    lines = []
    for name in runs[0]["now"]:
        now = statistics.median(run["now"][name] for run in runs)
        ratio = statistics.median(run["now"][name] / run["before"][name] for run in runs)
        lines.append([name, f"{now:.0f}", f"{ratio:.2f}"])
    print(text := table(["work", "ms", "over 0.3's time"], lines))
    replace_block(ROOT / "benchmarks" / "maps.md", "release", text)


if __name__ == "__main__":
    main()
