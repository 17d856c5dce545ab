"""The router's options, from the command and from `fit`."""

import inspect
import re

import numpy as np
import pytest
import torch
from torch import nn

from somcaps import SharedVotes
from somcaps.models import ROUTERS
from somcaps.training import TrainingError, fit, load_model, options
from somcaps.training.recipe import Recipe
from tests.training.support import assert_refused, assert_same_run, flags, metrics, stop_early, succeed, train
from tests.training.test_fit import IMAGES, LABELS, SHORT

GIVEN = ("--option", "thetas=1,0.2", "--option", "use-win-ratio=true", "--option", "m=2")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2", 2),
        ("1e-2", 0.01),
        ("False", False),
        ("none", None),
        ("softmax", "softmax"),
        ("'unit'", "unit"),
        ("1,0.2", (1, 0.2)),
        ("(2, 5)", (2, 5)),
        ("[0.5,]", (0.5,)),
    ],
)
def test_a_value_is_read_as_it_is_typed(text, value):
    assert repr(options.parse(text)) == repr(value)


@pytest.mark.parametrize("routing", ROUTERS)
def test_every_argument_of_a_router_is_an_option(routing):
    arguments = inspect.signature(type(ROUTERS[routing](2, 4))).parameters.keys()
    every = options.defaults(routing)
    assert every.keys() == arguments - {"num_parents", "dim", "device", "dtype"} | {"m"}
    built = Recipe(routing=routing, options=every).build((1, 12, 12), 10).head
    assert repr(built) == repr(Recipe(routing=routing).build((1, 12, 12), 10).head)


@pytest.mark.slow
def test_they_are_stored_with_the_run_and_used_again(data, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    succeed(*flags(data, whole, *GIVEN))
    stop_early(*flags(data, broken, *GIVEN))
    resume = ("--resume", "--out", broken, "--device", "cpu", "--option")
    assert_refused(train(*resume, "m=3"), broken / "checkpoint.pt", "cannot be resumed with {'m': 3}")
    assert_refused(train(*resume, "n=3"), broken / "checkpoint.pt", "'n' does not exist")
    succeed(*resume, "m=2", "--option", "iterations=1")
    assert_same_run(whole, broken)
    assert metrics(whole)["recipe"]["options"] == {"thetas": [1, 0.2], "use_win_ratio": True, "m": 2}
    head = load_model(whole).head
    assert (type(head.votes), head.votes.m) == (SharedVotes, 2)
    assert (head.routing.thetas, head.routing.use_win_ratio, head.routing.parent_norm) == (
        (1, 0.2),
        True,
        "unit",
    )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (("theta=1",), "'theta' does not exist; som routing has lr, iterations, thetas,"),
        (("iterations=1.5",), "iterations must be an integer, got 1.5"),
        (("winners=soft",), "winners must be one of"),
        (("lattice=3,3",), "lattice"),
        (("m=0",), "m must be at least 1"),
        (("m=2", "--routing", "kmeans"), "shared votes"),
        (("logits=1,2", "--routing", "dynamic"), "logits must be one of 'random', 'learnt'"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_bad_one_is_refused_before_any_data_is_read(tmp_path, given, cause):
    assert_refused(train(*flags("nowhere", tmp_path, "--option", *given)), "--option", cause)


@pytest.mark.parametrize(("routing", "given"), [("dynamic", {"m": 2}), ("som", {"thetas": ()})])
def test_a_refusal_names_no_number_of_classes_before_the_data_is_read(routing, given):
    with pytest.raises(ValueError, match="parents") as caught:
        fit("nowhere", routing=routing, options=given)
    assert not re.search(r"\d parents|parents=\d", str(caught.value))


def test_fit_takes_them_too(tmp_path):
    given = {"m": np.int64(2), "lattice": [1, 3], "thetas": 0.5}
    model = fit(IMAGES, LABELS, options=given, out=tmp_path, **SHORT)
    again = load_model(tmp_path)
    assert (again.head.votes.m, again.head.routing.lattice, again.head.routing.thetas) == (2, (1, 3), (0.5,))
    assert again.predict(IMAGES) == model.predict(IMAGES)
    with pytest.raises(ValueError, match="'radios' does not exist"):
        fit("nowhere", options={"radios": 1})
    with pytest.raises(ValueError, match="options cannot go with a model of your own"):
        fit("nowhere", options={"lr": 1}, model=nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("routing", "given", "cause"),
    [("som", {"lattice": (2, 2)}, "lattice"), ("self-attention", {"num_votes": 5}, "5")],
)
def test_one_that_does_not_fit_the_data_is_refused_before_training(routing, given, cause):
    with pytest.raises(TrainingError, match=cause):
        fit(IMAGES, LABELS, routing=routing, options=given, **SHORT)


@pytest.mark.parametrize("word", ["random", "learnt"])
def test_dynamic_routing_takes_shared_votes_with_logits(word):
    net = Recipe(routing="dynamic", options={"m": 2, "logits": word}).build((1, 12, 12), 10)
    logits = net.head.routing.logits
    assert (logits.shape, logits.requires_grad) == ((2 * net.head.votes.num_children, 10), word == "learnt")
    assert net(torch.rand(2, 1, 12, 12)).scores.std(1).min() > 0


@pytest.mark.slow
def test_they_are_exported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model = fit(IMAGES, LABELS, options={"m": 2, "metric": "euclidean"}, loss="margin", out=tmp_path, **SHORT)
    load_model(tmp_path).export(tmp_path / "a.onnx")
    session = runtime.InferenceSession(tmp_path / "a.onnx")
    (found,) = session.run(["probabilities"], {"images": (IMAGES / 255).numpy()})
    np.testing.assert_allclose(found, model.probabilities(IMAGES), atol=1e-3)
