"""The maps that version 0.3.0 stored, in fixtures/format-3/maps. Never change or remove a fixture."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from somcaps import SOMRouting, maps
from tests.conftest import ROOT
from tests.maps.tables import SelfOrganizingMap, SOMClassifier
from tests.training.support import unpickled

FOLDER = ROOT / "tests" / "fixtures" / "format-3" / "maps"
STORED = dict(np.load(FOLDER / "outputs.npz"))
X, KINDS = (
    STORED["X"],
    {"clustered": SelfOrganizingMap, "young": SelfOrganizingMap, "classifier": SOMClassifier},
)


@pytest.mark.parametrize("name", KINDS)
def test_a_file_answers_as_it_did_and_goes_on_learning(name):
    som = KINDS[name].load(FOLDER / f"{name}.npz")
    assert_array_equal(som.predict(X), STORED[f"{name} predict"])
    assert_allclose(maps.novelty(som, X), STORED[f"{name} novelty"], atol=1e-9)
    before = som.hits_.sum()
    som.partial_fit(X, STORED[f"{name} predict"]).recut(3)
    assert np.asarray(som.cluster_profiles())[:, 0].sum() == pytest.approx(before + 90)


def test_a_router_that_fit_map_made_opens_whole_and_as_a_state_dict():
    loaded = SOMRouting(6, 4, metric="euclidean", lattice=(2, 3), topology="hexagonal").double().eval()
    loaded.load_state_dict(torch.load(FOLDER / "router_state.pt", weights_only=True))
    rows = torch.from_numpy(X[~np.isnan(X).any(1)])
    for router in (loaded, unpickled(FOLDER / "router.pt")):
        assert_allclose(router(rows[:, None, None]).scores, STORED["router scores"], 1e-6)
        assert list(SelfOrganizingMap.from_router(router).feature_names_in_) == list("abcd")
