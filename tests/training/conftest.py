import shutil

import pytest

from tests.datasets.pictures import colours
from tests.training.support import BLUE, GREEN, RED, digits, flags, stop_early, succeed


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    return digits(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="package")
def unbroken(data, tmp_path_factory):
    """The folder of a finished run, to be read only."""
    out = tmp_path_factory.mktemp("unbroken")
    succeed(*flags(data, out))
    return out


@pytest.fixture(scope="package")
def _one_epoch(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    stop_early(*flags(data, out))
    return out


@pytest.fixture(scope="package")
def photos(tmp_path_factory):
    """A folder for each of three colours, to be read only."""
    return colours(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="package")
def _trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    classes = {RED: (200, 40, 40), GREEN: (40, 200, 40), BLUE: (40, 40, 200)}
    succeed(
        colours(folder / "data", 10, classes=classes),
        "--out",
        folder / "run",
        "--epochs",
        12,
        "--device",
        "cpu",
    )
    return folder


@pytest.fixture
def trained(_trained, tmp_path):
    """A copy of a run that has learnt three colours with awkward names, and the folder of its data."""
    return shutil.copytree(_trained / "run", tmp_path / "run"), _trained / "data"


@pytest.fixture
def stopped(_one_epoch, tmp_path):
    """The folder of the same run, stopped after its first epoch."""
    return shutil.copytree(_one_epoch, tmp_path / "stopped")
