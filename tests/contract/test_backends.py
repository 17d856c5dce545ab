"""Each router on each back end, at sizes that fill several vectors and blocks and leave the last short."""

import copy

import pytest
import torch

import somcaps as sc
from somcaps.ops import cpp, dispatch, library, operators
from somcaps.ops.dispatch import record
from somcaps.ops.registration import Form
from tests.contract.cases import CHILD_DIM
from tests.contract.support import assert_near, each, ragged_mask, step

OPERATORS = operators.ITERATE, operators.COMPETE, *operators.PRODUCTS.values()


@pytest.fixture
def kernels(monkeypatch):
    """The back ends whose kernels really ran."""
    ran = set()
    for operator in OPERATORS:
        for backend, form in operator.forms.items():

            def forward(*arguments, backend=backend, kernel=form.forward):
                ran.add(backend)
                return kernel(*arguments)

            monkeypatch.setitem(operator.forms, backend, Form(forward, *form[1:]))
    step_map = cpp.step_map
    monkeypatch.setattr(cpp, "step_map", lambda *arguments: ran.add("cpp") or step_map(*arguments))
    return ran


def expected_kernels(case, router, device):
    """Return the back end whose kernels a case must reach, or None if it is all plain PyTorch."""
    if case.backend == "reference" or case.cls in (sc.EMRouting, sc.SumRouting):
        return None
    compiles = case.backend == "auto" and device.type == "cpu" and library.current is not None
    by_distance = getattr(router, "metric", "dot") != "dot"
    if case.votes == "shared" and (case.cls is not sc.SOMRouting or by_distance):
        return None
    if case.cls is sc.SOMRouting:
        return "cpp" if compiles else "torch" if router.vote_norm or by_distance else None
    return "cpp" if compiles and getattr(router, "rule", None) != "literal" else "torch"


@each(lambda case: case.votes)
@pytest.mark.parametrize("masked", [False, True])
def test_the_expected_kernels_run_and_agree_with_formed_votes(case, masked, device, kernels, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 4000)
    monkeypatch.setattr(dispatch, "ACCELERATOR_BLOCK", 4000)
    layer = case.build(device, children=37, parents=5, dim=7)
    x = torch.randn(23, 37, CHILD_DIM).to(device)
    mask = ragged_mask(x) if masked else None
    formed = copy.deepcopy(layer).double()
    formed.fused, formed.backend = False, "reference"
    truth = step(formed, (x.double(),), mask=mask)
    assert not kernels

    with record() as choices:
        found = step(layer, (x,), mask=mask)
    expected = expected_kernels(case, layer.routing, device)
    assert expected in kernels if expected else not kernels
    assert kernels <= {choice.backend for choice in choices}
    for part in ("outputs", "gradients"):
        for value, exact in zip(found[part], truth[part], strict=True):
            assert_near(
                value.double() / exact.abs().max().clamp_min(1), exact / exact.abs().max().clamp_min(1), 1e-3
            )
    torch.testing.assert_close(found["state"], truth["state"], rtol=1e-3, atol=1e-3, check_dtype=False)
