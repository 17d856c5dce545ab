"""The notebooks execute, and draw the pictures that they were saved with."""

import pytest

from tests.conftest import ROOT

nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
NOTEBOOKS = sorted((ROOT / "examples").glob("*.ipynb"))


@pytest.fixture(scope="module")
def kernel():
    """One kernel for all the notebooks, so that torch is imported once. The first test starts it."""
    from jupyter_client import KernelManager

    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    yield manager
    if manager.has_kernel:
        manager.shutdown_kernel(now=True)


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_runs_and_draws_the_pictures_it_was_saved_with(path, kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("SOMCAPS_QUICK", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    saved = pictures(notebook)
    fresh_start = f"import os, torch\nos.chdir({str(tmp_path)!r})\ntorch.set_grad_enabled(True)\n%reset -f"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(fresh_start))
    client = nbclient.NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        if client.kc is not None:
            client.kc.stop_channels()
    assert pictures(notebook) == saved > 0
