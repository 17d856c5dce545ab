"""A fitted map's state dict comes back as the same map, or is refused."""

import pytest
import torch
from torch import nn

from somcaps import SOMRouting

OPTIONS = {"metric": "euclidean", "lattice": (2, 3), "topology": "hexagonal"}


@pytest.fixture
def state(tmp_path):
    som = SOMRouting(6, 2, **OPTIONS)
    som.columns = ["a", "b"]
    torch.save(nn.Sequential(som).state_dict(), tmp_path / "map.pt")
    return torch.load(tmp_path / "map.pt", weights_only=True)


@pytest.mark.parametrize("options", [OPTIONS, {"metric": "euclidean"}])
def test_it_brings_its_columns(state, options):
    router = SOMRouting(6, 2, **options)
    nn.Sequential(router).load_state_dict(state)
    assert torch.equal(router.parents, state["0.parents"])
    assert router.columns == ["a", "b"]


@pytest.mark.parametrize("change", [{"metric": "dot"}, {"lattice": (3, 2)}, {"topology": "rectangular"}])
def test_a_router_with_other_options_refuses_it_and_stays(state, change):
    router, [name] = SOMRouting(6, 2, **OPTIONS | change), change
    before = router.parents.clone()
    with pytest.raises(RuntimeError, match=f"a map with {name}=.*, and the SOMRouting has {name}="):
        nn.Sequential(router).load_state_dict(state)
    assert torch.equal(router.parents, before)
    assert router.columns is None
