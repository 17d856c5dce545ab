"""The layers and the run that version 0.3.0 stored, in fixtures/format-3. Never change or remove a fixture.

layers.pt is the state dict of `layers`, and modules.pt has the same pickled whole, with a `ConvCapsuleLayer`.
thesis.pt has the head of a `thesis_net`, and digits/ a run that was stopped after one of three epochs.
outputs.pt has what 0.3.0 made of them all.
"""

import shutil

import pytest
from torch import nn

import somcaps as sc
from somcaps.models import thesis_net
from somcaps.training import load_model
from tests.conftest import ROOT
from tests.contract.support import assert_near
from tests.training.support import digits, metrics, read, stop_early, succeed, unpickled

FOLDER = ROOT / "tests" / "fixtures" / "format-3"


def layers(readme=None):
    def reduced(router):
        return sc.CapsuleLayer(sc.ReducedVotes(8, 4, 4, 5), router)

    found = {
        "plain": reduced(sc.SOMRouting(4, 5)),
        "readme": reduced(readme or sc.SOMRouting(4, 5, parent_norm="unit", reduction="sum")),
        "unit": reduced(sc.SOMRouting(4, 5, parent_norm="unit")),
        "sum": sc.CapsuleLayer(sc.SharedVotes(8, 4, 2, 5), sc.SOMRouting(4, 5, reduction="sum")),
        "lattice": reduced(sc.SOMRouting(4, 5, metric="euclidean", lattice=(2, 2))),
        "per_sample": reduced(sc.PerSampleSOMRouting(4, 5, learn_start=True)),
        "kmeans": reduced(sc.KMeansRouting(4, 5)),
    }
    return nn.ModuleDict(found)


def two_steps(model, children):
    return {name: [list(layer(children)) for _ in range(2)] for name, layer in model.items()}


@pytest.fixture(scope="module")
def stored():
    return read(FOLDER / "outputs.pt")


@pytest.mark.parametrize("without_options", [False, True])
def test_a_state_dict_trains_as_it_did_also_through_safetensors_and_once_saved_again(stored, without_options):
    safetensors, state = pytest.importorskip("safetensors.torch"), read(FOLDER / "layers.pt")
    for _ in range(2):
        model = layers(sc.SOMRouting(4, 5) if without_options else None)
        model.load_state_dict(state)
        state = safetensors.load(safetensors.save(model.state_dict()))
        assert_near(two_steps(model, stored["children"]), stored["steps"], 1e-4)


def test_a_router_that_asks_for_poses_gets_them_with_the_stored_scores(stored):
    model = layers(sc.SOMRouting(4, 5, capsules="pose"))
    model.load_state_dict(read(FOLDER / "layers.pt"))
    scores, capsules = model["readme"](stored["children"])
    assert_near(scores, stored["steps"]["readme"][0][0], 1e-4)
    assert capsules.requires_grad


def test_pickled_layers_train_as_they_did_and_save_as_new_ones_do(stored):
    pickled, model = unpickled(FOLDER / "modules.pt")["layers"], layers()
    model.load_state_dict(pickled.state_dict())
    for each in (pickled, model):
        assert_near(two_steps(each, stored["children"]), stored["steps"], 1e-4)


def test_a_pickled_layer_on_a_flat_grid_answers_as_it_did(stored):
    layer, mask = unpickled(FOLDER / "modules.pt")["flat"], stored["children"][..., 0] > 0
    assert_near([*layer(stored["children"], mask), layer.output_mask(mask)], stored["flat"], 1e-4)


def test_the_thesis_net_keeps_its_scores_also_once_saved_again(stored):
    state = read(FOLDER / "thesis.pt")
    for _ in range(2):
        net = thesis_net((1, 22, 22), 2).eval()
        net.load_state_dict(state, strict=False)
        state = net.state_dict()
        assert_near(net.head(stored["children"].view(-1, 4, 8)).scores, stored["thesis"], 1e-4)


@pytest.mark.slow
def test_a_run_predicts_as_it_did_and_goes_on_as_it_would_have(stored, tmp_path):
    with pytest.warns(UserWarning, match="1 of 3 epochs"):
        model = load_model(FOLDER / "digits")
    assert_near(list(model(stored["images"])), stored["run"], 1e-3)

    out = shutil.copytree(FOLDER / "digits", tmp_path / "run")
    stop_early("--data", digits(tmp_path / "data"), "--resume", "--out", out, "--device", "cpu", epochs=2)
    succeed("--resume", "--out", out, "--device", "cpu")
    assert metrics(out)["train_losses"] == pytest.approx(stored["losses"], rel=1e-2)
