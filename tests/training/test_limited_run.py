"""A run of somcaps 0.3 with ``--limit 8 --validation-share 0.25`` on `digits`, in fixtures/format-3."""

import json
import shutil

from tests.conftest import ROOT
from tests.training.support import command, metrics, succeed


def test_it_keeps_the_validation_images_that_it_had(data, tmp_path):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "format-3" / "limited", tmp_path / "run")
    succeed("--resume", "--out", run, "--data", data, "--limit", 8, "--device", "cpu")
    assert metrics(run)["validation_samples"] == 6
    assert json.loads(command("evaluate", run, "--json").out)["samples"] == 8
