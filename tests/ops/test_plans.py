"""A layer decides once for each signature, and notices whatever should change its mind."""

import ast
import copy
import graphlib
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import somcaps as sc
from somcaps.ops import cpp, dispatch, toolchain
from somcaps.ops.registration import Operator
from tests.conftest import ROOT, needs_cpp
from tests.contract.support import assert_near, assert_same

pytestmark = needs_cpp
X = torch.linspace(-2, 2, 72).cos().view(2, 9, 4)


def layer(router=sc.PerSampleSOMRouting):
    return sc.CapsuleLayer(sc.ReducedVotes(9, 4, 3, 6), router(3, 6))


def ran(model, x=X):
    with dispatch.record() as choices:
        model(x)
    return {choice.backend for choice in choices}


def python_calls(model):
    """Return the stack of code objects at each Python call of a repeated forward pass."""
    stacks, stack = [], []

    def follow(frame, event, _):
        if event == "call":
            stack.append(frame.f_code)
            stacks.append(list(stack))
        elif event == "return":
            stack.pop()

    model(X)
    sys.setprofile(follow)
    model(X)
    sys.setprofile(None)
    return stacks


@pytest.mark.parametrize(
    "router",
    [sc.SOMRouting, sc.SOMRouting.thesis, sc.PerSampleSOMRouting, sc.DynamicRouting, sc.KMeansRouting],
)
def test_a_repeated_call_decides_nothing_and_goes_straight_to_its_kernel(router):
    stacks = python_calls(layer(router))
    assert not [stack for stack in stacks if stack[-1] is dispatch.Plan._decide.__code__]
    (path,) = [stack for stack in stacks if stack[-1] in (Operator.__call__.__code__, cpp.step_map.__code__)]
    assert len(path) - path.index(sc.CapsuleLayer.forward.__code__) <= 5
    assert len(stacks) <= 80


def test_explain_reports_the_very_choice_that_runs():
    model = layer()
    (reported,) = sc.explain(model, X).layers[""]
    with dispatch.record() as choices:
        model(X)
    assert choices[0] is reported


def test_no_plan_is_pickled_or_copied():
    model = layer()
    before = pickle.dumps(model)
    model(X)
    assert b"Plan" not in pickle.dumps(model)
    assert len(pickle.dumps(model)) == len(before)
    assert ran(copy.deepcopy(model).double(), X.double()) == {"torch"}


def test_plans_stay_bounded_when_the_batch_varies():
    model, most = layer(), dispatch.kept_plans.cache_info().maxsize
    with torch.no_grad():
        for batch in range(1, most + 20):
            model(torch.zeros(batch, 9, 4))
    assert dispatch.kept_plans.cache_info().currsize == most


def test_threads_share_a_layer_at_many_sizes():
    model, inputs = layer(), [torch.randn(1 + at % 7, 9, 4) for at in range(60)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(model, inputs))
    for routed, x in zip(found, inputs, strict=True):
        assert_same(routed, model(x))


@pytest.mark.parametrize(
    ("change", "backend"),
    [
        (lambda model, _: model.votes.register_forward_hook(lambda *_: None), "reference"),
        (lambda model, _: model.routing.register_forward_pre_hook(lambda *_: None), "reference"),
        (lambda model, _: setattr(model, "fused", False), "reference"),
        (lambda model, _: setattr(model, "backend", "torch"), "torch"),
        (lambda model, patch: patch.setenv("SOMCAPS_BACKEND", "torch"), "torch"),
        (lambda model, _: model.double(), "torch"),
        (lambda model, _: model.to("meta"), "torch"),
    ],
    ids=["hook", "pre-hook", "fused", "backend", "environment", "type", "device"],
)
def test_a_change_after_the_first_call_is_noticed(change, backend, monkeypatch):
    model = layer()
    assert ran(model) == {"cpp"}
    change(model, monkeypatch)
    assert ran(model, X.to(model.votes.weight)) == {backend}


@pytest.mark.parametrize("option", [{"iterations": 4}, {"lr": 0.2}, {"winners": "hard"}], ids=str)
def test_a_routers_new_option_is_noticed(option):
    model = layer()
    before = model(X)
    setattr(model.routing, *next(iter(option.items())))
    assert_near(model(X), model.routing(model.votes(X)), 1e-5)
    assert not torch.allclose(model(X).scores, before.scores)


def test_the_core_has_no_import_circle():
    imports = {}
    for path in [
        path for name in ("ops", "votes", "routing") for path in (ROOT / "somcaps" / name).rglob("*.py")
    ]:
        nodes = [x for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.ImportFrom)]
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        imports[name] = {node.module for node in nodes} | {
            f"{node.module}.{x.name}" for node in nodes for x in node.names
        }
    for path in toolchain.SOURCES.iterdir():
        imports[path.name] = set(re.findall(r'#include "(.+)"', path.read_text(encoding="utf-8")))
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(imports) > 50
