"""Compile the C++ kernels into the wheel. Without a compiler the wheel is built without them."""

import os
import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        ops = Path(self.root) / "somcaps" / "ops"
        self._scratch = tempfile.TemporaryDirectory()
        folder = ops if version == "editable" else Path(self._scratch.name)
        problems = runpy.run_path(str(ops / "toolchain.py"))["build"](folder)
        if problems and os.environ.get("SOMCAPS_REQUIRE_KERNELS") == "1":
            raise RuntimeError("\n".join(problems))
        for problem in problems:
            self.app.display_warning(
                f"somcaps will run on PyTorch's operators alone where it must: {problem}"
            )
        if version != "editable":
            build_data["force_include"] |= {
                str(path): f"somcaps/ops/{path.name}" for path in folder.iterdir()
            }
            if any(folder.glob("kernels-*")):
                # The kernels link neither Python nor torch, so one wheel serves every version of both.
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                if platform.endswith("universal2"):  # the kernels are for this machine's half alone
                    platform = f"macosx_11_0_{os.uname().machine}"
                build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
