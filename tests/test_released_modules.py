"""Whole modules that format 1 pickled.

fixtures/format-1/modules.pt holds `test_fixtures.layers`, layers with other options, a loss and a net.
module_outputs.pt has inputs, and what the release made of them.
"""

import pytest
import torch

import somcaps as sc
from somcaps.models import conv_capsnet
from tests.contract.support import assert_near
from tests.test_fixtures import FOLDER, outputs
from tests.training.support import read, unpickled


@pytest.fixture
def modules():
    return unpickled(FOLDER / "modules.pt")


@pytest.fixture
def stored():
    return read(FOLDER / "module_outputs.pt")


def test_pickled_layers_give_the_stored_outputs(modules):
    stored = read(FOLDER / "outputs.pt")
    assert_near(outputs(modules["layers"], stored["patches"]), stored["layers"], 1e-4)


def test_pickled_layers_keep_their_options_and_train_as_they_did(modules, stored):
    found = {name: list(layer(stored["children"])) for name, layer in modules["tuned"].items()}
    assert_near(found, {name: list(each) for name, each in stored["tuned"].items()}, 1e-4)
    assert_near(modules["tuned"]["som"].routing.parents, stored["map"], 1e-4)
    assert_near(modules["loss"](found["vmf"][0], torch.arange(3)), stored["loss"], 1e-4)


def test_a_pickled_net_and_its_state_dict_predict_as_they_did(modules, stored):
    assert_near(modules["net"](stored["images"]).scores, stored["net"], 1e-4)
    net = conv_capsnet((1, 12, 12), 3, routing="em", stages=((4,),), num_types=2, dim=4).eval()
    net.load_state_dict(stored["em_net"])
    assert_near(net(stored["images"]).scores, stored["net"], 1e-4)


def test_pickled_layers_check_new_values_and_take_a_back_end(modules, stored):
    layer = modules["tuned"]["som"]
    with pytest.raises(ValueError, match="lr must be"):
        layer.routing.lr = -1
    layer.backend = "reference"
    assert sc.explain(layer, stored["children"]).backends == {"reference"}
