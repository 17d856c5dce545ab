"""Build the kernels strictly, and run them under AddressSanitizer and UBSan: `make sanitize`.

Each instruction set that this machine has gets its own build and the same seeded random sizes. Clang and a
cross compiler for Arm also compile the sources, with warnings as errors, where they are installed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from somcaps.ops import dispatch, library, toolchain
from tests.ops import draws

STRICT = ["-Wall", "-Wextra", "-Werror", "-fPIC", "-shared"]
SANITIZE = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
SEEDS = 300


def replay(name, folder):
    library.current = library.Library(name, folder)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        for seed in range(threads, threads + SEEDS, 1 if threads == 1 else 10):
            dispatch.MOST_HELD = 2**20 * (seed % 3 > 0)
            draws.check_rule(1000 + seed), draws.check_competition(1000 + seed), draws.check_norm(1000 + seed)
            draws.check_nearest(1000 + seed), draws.check_map_step(1000 + seed)
        draws.check_nearest(0, size=(700, 19, 300))
        for seed, size in enumerate(draws.LARGE * 2):
            draws.check_rule(threads * 10 + seed, size), draws.check_competition(seed, size)
    print(f"{name}: clean", flush=True)
    # An output one row too short must be reported, or a clean run would mean nothing.
    arrays = {"x": (torch.ones(16, 16), (16, 16)), "out": (torch.empty(15, 16), (15, 16))}
    library.current.run("norm_forward", arrays, batch=16, dim=16, norm=3)


def check(name, folder):
    flags = [*STRICT, *toolchain.INSTRUCTION_SETS[name]]
    toolchain.compile_kernels(folder / toolchain.library_name(name), [*flags, *SANITIZE], ["g++"])
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={runtime}"], encoding="utf-8").strip()
        for runtime in ("libasan.so", "libstdc++.so")
    ]
    done = subprocess.run(
        [sys.executable, "-m", __spec__.name, name, folder],
        env=os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        encoding="utf-8",
    )
    if f"{name}: clean" not in done.stdout:
        sys.exit(done.stderr)
    if "heap-buffer-overflow" not in done.stderr:
        sys.exit(f"{name}: the sanitizer missed a deliberate overflow\n{done.stderr}")
    print(f"{name}: clean under AddressSanitizer and UBSan", flush=True)


def compile_strictly(compiler, name, folder):
    if shutil.which(compiler) is None:
        return print(f"{compiler}: not installed, so skipped")
    flags = [*STRICT, *toolchain.INSTRUCTION_SETS[name]]
    toolchain.compile_kernels(folder / f"{compiler}-{name}.so", flags, [compiler])
    print(f"{compiler}, {name}: no warnings", flush=True)


def main():
    names = library.instruction_sets()
    builds = [(compiler, name) for compiler in ("g++", "clang++") for name in names]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(check, name, Path(scratch)) for name in names]
        for build in [*builds, ("aarch64-linux-gnu-g++", "baseline")]:
            jobs.append(pool.submit(compile_strictly, *build, Path(scratch)))
        for job in jobs:
            job.result()


if __name__ == "__main__":
    replay(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
