"""What version 0.2.0 stored, in fixtures/format-2. Add fixtures; never change or remove one.

layers.pt is the state dict of `layers`, and modules.pt has the same pickled whole, a map and a classifier.
Each folder is a run that was stopped after one of three epochs. outputs.pt has what 0.2.0 made of them all.
"""

import shutil

import pytest
import torch
from torch import nn

import somcaps as sc
from somcaps import maps
from somcaps.models import MultiInterest
from somcaps.training import load_model
from tests.conftest import ROOT
from tests.contract.support import assert_near
from tests.datasets.pictures import colours
from tests.test_fixtures import on_flat_grid
from tests.training.support import digits, metrics, read, succeed, unpickled

FOLDER = ROOT / "tests" / "fixtures" / "format-2"
RUNS = ("digits", "photos", "backbone")


def layers():
    def reduced(router):
        return sc.CapsuleLayer(sc.ReducedVotes(8, 4, 4, 5), router)

    def tied(router, **options):
        return sc.CapsuleLayer(sc.TiedVotes(4, 4, 5, num_types=2, **options), router)

    lattice = {"lattice": (2, 2), "topology": "hexagonal", "radius": 0.7}
    sets = {
        "som": reduced(sc.SOMRouting(4, 5, thetas=(1, 0.2), iterations=2, parent_norm="unit")),
        "map": tied(sc.SOMRouting(4, 5, metric="euclidean", **lattice), shared=True),
        "per_sample": reduced(sc.PerSampleSOMRouting(4, 5, sharpness=3, lr=0.5, capsule_norm="squash")),
        "nearest": tied(sc.PerSampleSOMRouting(4, 5, metric="euclidean", total_weight=3, **lattice)),
        "literal": reduced(sc.PerSampleSOMRouting(4, 5, rule="literal", winners="softmax")),
        "dynamic": reduced(sc.DynamicRouting(4, 5, detach=True)),
        "logits": tied(sc.DynamicRouting(4, 5, logits=nn.Parameter(torch.randn(9, 4))), shared=True),
        "kmeans": tied(sc.KMeansRouting(4, 5, similarity="dot")),
        "vmf": reduced(sc.VMFRouting(4, 5, kappa=2.0)),
        "attention": reduced(sc.SelfAttentionRouting(4, 5, num_votes=8)),
        "em": sc.CapsuleLayer(sc.MatrixVotes(2, 3, 2), sc.EMRouting(3, 4, poses=True)),
        "interests": MultiInterest(4, 3),
    }
    grids = {
        "conv": sc.CapsuleConv2d(2, 4, sc.DynamicRouting(3, 5), 2, padding=1, votes="tied"),
        "flat": sc.CapsuleConv2d(2, 4, sc.SumRouting(2, 4), (1, 2)),
        "transposed": sc.CapsuleConvTranspose2d(2, 4, sc.PerSampleSOMRouting(3, 5), 3, 2, 1, (1, 0)),
        "residual": sc.ResidualCapsules(sc.CapsuleConv2d(2, 4, sc.KMeansRouting(2, 4), 1)),
    }
    return nn.ModuleDict({"sets": nn.ModuleDict(sets), "grids": nn.ModuleDict(grids)})


def training_step(model, grid):
    """Return each layer's outputs, the gradient of the children, and the state that is left."""
    found = {}
    for kind, x in (("sets", grid.flatten(1, 3)), ("grids", grid)):
        for name, layer in model[kind].items():
            children = x.clone().requires_grad_()
            scores, capsules = on_flat_grid(layer, children) if name == "flat" else layer(children)
            found[name] = [scores, capsules, *torch.autograd.grad(scores.square().sum(), children)]
    state = {name: x for name, x in model.state_dict().items() if not name.endswith(".settings")}
    return {"outputs": found, "state": state}


def data_of(run, folder):
    return ("--data", digits(folder)) if run == "digits" else (colours(folder),)


@pytest.fixture(scope="module")
def stored():
    return read(FOLDER / "outputs.pt")


@pytest.fixture
def modules():
    return unpickled(FOLDER / "modules.pt")


def test_a_state_dict_trains_as_it_did(stored):
    model = layers()
    model.load_state_dict(read(FOLDER / "layers.pt"))
    assert_near(training_step(model, stored["grid"]), stored["step"], 1e-4)


def test_pickled_layers_train_as_they_did_and_check_their_options(modules, stored):
    assert_near(training_step(modules["layers"], stored["grid"]), stored["step"], 1e-4)
    assert modules["layers"]["sets"]["som"].routing.thetas == (1, 0.2)
    with pytest.raises(ValueError, match="sharpness must be above 0"):
        modules["layers"]["sets"]["per_sample"].routing.sharpness = 0


def test_a_pickled_map_keeps_its_nodes_its_counts_and_its_columns(modules, stored):
    pandas, som = pytest.importorskip("pandas"), modules["map"]
    frame = pandas.DataFrame(stored["points"].numpy(), columns=["a", "b", "c"])
    assert torch.equal(maps.best_nodes(som, frame), stored["nodes"])
    assert som.win_counts.sum() == len(frame)
    with pytest.raises(ValueError, match="columns"):
        maps.best_nodes(som, frame[["b", "a", "c"]])


def test_a_pickled_classifier_predicts_as_it_did(modules, stored):
    assert [each.label for each in modules["classifier"].predict(stored["photos"]["images"])] == stored[
        "labels"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_run_predicts_as_it_did_and_goes_on_as_it_would_have(run, stored, tmp_path):
    if run == "backbone":
        pytest.importorskip("transformers")
    with pytest.warns(UserWarning, match="1 of 3 epochs"):
        model = load_model(FOLDER / run)
    assert_near(model(stored[run]["images"]).scores, stored[run]["scores"], 1e-3)

    out = shutil.copytree(FOLDER / run, tmp_path / "run")
    succeed(*data_of(run, tmp_path / "data"), "--resume", "--out", out, "--device", "cpu")
    assert metrics(out)["train_losses"] == pytest.approx(stored[run]["losses"], rel=1e-2)
