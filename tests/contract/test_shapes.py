"""Sizes, layouts, masks and bad input."""

import copy

import pytest
import torch

from tests.contract.cases import BATCH, CHILD_DIM, CHILDREN, DIM, PARENTS
from tests.contract.registry import CASES
from tests.contract.support import assert_near, assert_same, each, outputs, ragged_mask, rows, step

F64 = torch.float64


@each()
def test_in_eval_a_sample_does_not_depend_on_its_batch(case, device):
    layer, inputs = case.build(device, F64).eval(), case.inputs(device, F64)
    together = outputs(layer(*inputs))
    for index in (0, BATCH - 1):
        alone = layer(*[x[index : index + 1] for x in inputs])
        assert_near(rows(alone, slice(None)), rows(together, slice(index, index + 1)))


def has_ranks(case):
    """Return whether the case's router weighs a runner-up, which takes a second parent."""
    return case.votes and len(getattr(case.build("cpu").routing, "thetas", ())) > 1


@each(has_ranks)
def test_a_runner_up_needs_a_second_parent(case, device):
    with pytest.raises(ValueError, match="thetas must hold 1 to num_parents=1 weights, got 2"):
        case.build(device, parents=1)


@pytest.mark.parametrize(
    ("case", "one"),
    [
        pytest.param(case, one, id=f"{case.name}-{one}")
        for case in CASES
        for one in ("batch", "children", "parents", "dim")
        if case.votes and not (one == "parents" and has_ranks(case))
    ],
)
def test_axes_of_size_one_stay(case, device, one):
    sizes = {"batch": BATCH, "children": CHILDREN, "parents": PARENTS, "dim": DIM, one: 1}
    batch = sizes.pop("batch")
    layer = case.build(device, **sizes)
    found = step(layer, (torch.randn(batch, sizes["children"], CHILD_DIM, device=device),))
    scores, capsules = found["outputs"]
    assert scores.shape == (batch, sizes["parents"])
    assert capsules.shape == (batch, sizes["parents"], sizes["dim"])
    assert all(x.isfinite().all() for x in (scores, capsules, *found["gradients"]))


@each()
def test_memory_layout_does_not_matter(case, device):
    layer, inputs = case.build(device, F64), case.inputs(device, F64)
    expected = step(copy.deepcopy(layer), inputs)
    x = inputs[0]
    backwards = list(reversed(range(x.dim())))
    layouts = [
        x.permute(backwards).contiguous().permute(backwards),
        x.movedim(1, -1).contiguous().movedim(-1, 1),
    ]
    for strided in layouts:
        assert_near(step(copy.deepcopy(layer), (strided, *inputs[1:])), expected)
    assert_near(step(layer.to(memory_format=torch.channels_last), inputs), expected)


@each()
def test_inputs_are_left_alone(case, device):
    inputs = case.inputs(device)
    keywords = {"mask": ragged_mask(inputs[0])} if case.masked else {}
    before = copy.deepcopy((inputs, keywords))
    case.build(device)(*inputs, **keywords)
    assert_same((inputs, keywords), before)


@each(lambda case: case.masked)
def test_what_a_masked_child_holds_does_not_matter(case, device):
    layer, (x, *rest) = case.build(device, F64), case.inputs(device, F64)
    mask = ragged_mask(x)
    expected = step(copy.deepcopy(layer), (x, *rest), mask=mask)
    x[~mask] = torch.nan
    found = step(layer, (x, *rest), mask=mask)
    assert_same(found, expected)
    assert not found["gradients"][0][~mask].any()


@each(lambda case: case.votes)
def test_a_fully_masked_sample_scores_zero_and_moves_nothing(case, device):
    layer, (x,) = case.build(device), case.inputs(device)
    for parameter in layer.routing.parameters():  # as after training
        parameter.data += 0.1
    assert not layer(x, ragged_mask(x)).scores[0].any()
    before = copy.deepcopy(layer.state_dict())
    found = step(layer, (x,), mask=torch.zeros_like(ragged_mask(x)))
    assert not found["outputs"][0].any()
    assert all(x.isfinite().all() for x in (*found["outputs"], *found["gradients"]))
    assert_same(found["state"], before)


@each(lambda case: case.votes and not case.fused)
def test_a_router_ignores_masked_votes_of_your_own(case, device):
    layer, (x,) = case.build(device, F64), case.inputs(device, F64)
    votes = layer.votes(x).detach()
    mask = ragged_mask(votes)
    expected = step(copy.deepcopy(layer.routing), (votes,), mask=mask)
    votes[~mask] = torch.nan
    assert_same(step(layer.routing, (votes,), mask=mask), expected)


@each(lambda case: case.votes and not case.fused)
def test_a_set_of_no_votes_scores_zero(case, device):
    layer, (x,) = case.build(device), case.inputs(device)
    scores, capsules = layer.routing(layer.votes(x)[:, :0])
    assert_same(scores, torch.zeros(BATCH, PARENTS, device=device))
    assert capsules.isfinite().all()


@each(lambda case: case.votes and case.fused)
def test_assignments_agree_on_both_paths_and_change_nothing(case, device):
    layer, (x,) = case.build(device, F64), case.inputs(device, F64)
    mask, before = ragged_mask(x), copy.deepcopy(dict(layer.named_buffers()))
    found = layer.assignments(x, mask)
    layer.fused = False
    assert_near(found, layer.assignments(x, mask))
    assert found.shape == (BATCH, layer.votes(x).shape[1], PARENTS)
    assert not found.requires_grad
    assert not found[0].any()
    assert found[1].any()
    assert_same(dict(layer.named_buffers()), before)


@each()
def test_bad_input_is_named_and_changes_nothing(case, device):
    layer, (x, *rest) = case.build(device), case.inputs(device)
    before = copy.deepcopy(dict(layer.named_buffers()))
    with pytest.raises(ValueError, match=rf"must have shape .* got \({x.numel()},\)"):
        layer(x.flatten(), *rest)
    with pytest.raises(TypeError, match=r"floating-point.*int64"):
        layer(x.long(), *rest)
    with pytest.raises(TypeError, match="got list"):
        layer(x.tolist(), *rest)
    if case.masked:
        with pytest.raises(TypeError, match="mask must be a bool tensor"):
            layer(x, *rest, mask=ragged_mask(x).long())
        with pytest.raises(ValueError, match=rf"mask must have shape \({BATCH}, {x.shape[1]}\), got \(2, "):
            layer(x, *rest, mask=ragged_mask(x)[:2])
    assert_same(dict(layer.named_buffers()), before)


@each(lambda case: case.first and case.votes)
def test_a_router_names_the_votes_that_it_expects(case, device):
    routing = case.build(device).routing
    for columns, dim in ((PARENTS + 1, DIM), (PARENTS, DIM + 1)):
        with pytest.raises(ValueError, match=rf"{PARENTS} or 1, {DIM}\).*got .*{columns}, {dim}\)"):
            routing(torch.zeros(2, 3, columns, dim, device=device))
    if not routing.takes_shared_votes:
        with pytest.raises(ValueError, match=r"cannot tell .* apart on shared votes"):
            routing(torch.zeros(2, 3, 1, DIM, device=device))
