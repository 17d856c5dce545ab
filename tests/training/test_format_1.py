"""A run of somcaps 0.1 with EM routing, whose rule has changed since.

fixtures/format-1/em/ has a checkpoint on `digits`, stopped after one of three epochs. outputs.pt has its
scores for some images, and the losses with which 0.1 went on to finish it.
"""

import shutil

import pytest
import torch

from somcaps.training import load_model
from tests.conftest import ROOT
from tests.training.support import metrics, read, stop_early, succeed

FOLDER = ROOT / "tests" / "fixtures" / "format-1" / "em"


def test_it_predicts_as_it_did_and_knows_its_classes():
    with pytest.warns(UserWarning, match="1 of 3 epochs"):
        model = load_model(FOLDER)
    stored = read(FOLDER / "outputs.pt")
    torch.testing.assert_close(model(stored["images"]).scores, stored["scores"], atol=1e-4, rtol=1e-4)
    assert [each.label for each in model.predict(stored["images"])] == [
        str(int(at)) for at in stored["scores"].argmax(1)
    ]


def test_it_goes_on_as_it_would_have_also_once_saved_in_the_present_format(data, tmp_path):
    shutil.copy(FOLDER / "checkpoint.pt", tmp_path)
    stop_early("--resume", "--out", tmp_path, "--data", data, "--device", "cpu", epochs=2)
    assert [read(folder / "checkpoint.pt")["format"] for folder in (FOLDER, tmp_path)] == [1, 4]
    succeed("--resume", "--out", tmp_path, "--device", "cpu")
    assert metrics(tmp_path)["train_losses"] == pytest.approx(read(FOLDER / "outputs.pt")["losses"], rel=1e-3)
