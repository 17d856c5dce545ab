import json

import pytest

from benchmarks import thesis
from tests.conftest import ROOT
from tests.training.support import digits


@pytest.mark.slow
def test_it_keeps_to_its_time_goes_on_and_writes_the_table(tmp_path):
    page, results = tmp_path / "page.md", tmp_path / "results.json"
    page.write_bytes((ROOT / "docs" / "training.md").read_bytes())
    places = {
        "data": digits(tmp_path / "data", size=(22, 22)),
        "runs": tmp_path,
        "results": results,
        "page": page,
    }
    words = ["mnist", "--device", "cpu", *(f"--{name}={path}" for name, path in places.items())]

    def histories(*more):
        thesis.main([*words, *more])
        return [run["history"] for run in json.loads(results.read_text(encoding="utf-8"))["mnist"].values()]

    first, second = histories("--minutes", "0.002"), histories("--epochs", "2", "--variants", "soft")
    assert [list(map(len, each)) for each in (first, second)] == [[1, 1, 1], [1, 2, 1]]
    assert second[1][0] == first[1][0] != first[2][0]
    assert "| mnist, `winners=softmax` | 2 | " in page.read_text(encoding="utf-8")
