"""The margin loss on grids, with class weights and an ignored label."""

import copy
from itertools import product

import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close

from somcaps import MarginLoss, Routed
from somcaps.functional import margin_loss

WEIGHT = torch.tensor([0.5, 2.0, 0.0, 7.0], dtype=torch.float64)


def literal(scores, labels, weight, ignored):
    """Return each pixel's weighted loss, and the total weight."""
    losses, total = torch.zeros(labels.shape, dtype=scores.dtype), 0.0
    for at in product(*map(range, labels.shape)):
        if labels[at] != ignored:
            for j, score in enumerate(scores[at]):
                term = (0.9 - score).relu() ** 2 if j == labels[at] else 0.5 * (score - 0.1).relu() ** 2
                losses[at] += weight[labels[at]] * term
            total += weight[labels[at]]
    return losses, total


@pytest.mark.parametrize("grid", [(), (3,), (3, 2), (1, 2, 2)])
@pytest.mark.parametrize(
    ("weight", "ignored"), [(None, None), (WEIGHT, None), (None, 255), (WEIGHT, -100), (WEIGHT, 0)]
)
def test_equals_the_loss_pixel_by_pixel(grid, weight, ignored):
    scores, labels = torch.rand(5, *grid, 4, dtype=torch.float64), torch.randint(4, (5, *grid))
    if ignored is not None:
        labels[0], scores[0] = ignored, torch.nan
    losses, total = literal(
        scores.requires_grad_(), labels, torch.ones(4) if weight is None else weight, ignored
    )
    for reduction, expected in {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}.items():
        found = MarginLoss(weight=weight, ignore_index=ignored, reduction=reduction)(
            Routed(scores, None), labels
        )
        assert_close(found, expected)
    assert_close(torch.autograd.grad(found, scores), torch.autograd.grad(expected, scores))


def test_a_multi_hot_target_takes_the_mean_weight_of_its_classes():
    scores, labels = torch.rand(2, 3, 4), torch.randint(4, (2, 3))
    assert_close(
        margin_loss(scores, one_hot(labels, 4), weight=WEIGHT), margin_loss(scores, labels, weight=WEIGHT)
    )
    target = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]])
    plain, weighted = [margin_loss(scores[:, 0], target, weight=w, reduction="none") for w in (None, WEIGHT)]
    assert_close(weighted / plain, torch.tensor([1.25, 2.375]))


def test_a_batch_with_nothing_to_count_has_no_loss_and_no_gradient():
    scores = torch.rand(2, 3, 4, requires_grad=True)
    for loss in (MarginLoss(ignore_index=2), MarginLoss(weight=WEIGHT)):
        found = loss(scores, torch.full((2, 3), 2))
        assert found == 0
        assert not torch.autograd.grad(found, scores)[0].any()


def test_the_weights_are_a_buffer_and_the_loss_compiles_whole():
    loss, scores, labels = (
        MarginLoss(weight=[1, 2, 3], ignore_index=9),
        torch.rand(2, 2, 3),
        torch.tensor([[0, 9], [2, 1]]),
    )
    assert list(loss.state_dict()) == ["weight"]
    assert not MarginLoss().state_dict()
    assert copy.deepcopy(loss).to("meta")(scores.to("meta"), labels.to("meta")).is_meta
    assert_close(torch.compile(loss, backend="eager", fullgraph=True)(scores, labels), loss(scores, labels))


SCORES, LABELS = torch.zeros(2, 5, 6, 4), torch.zeros(2, 5, 6, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: margin_loss(SCORES.movedim(-1, 1), LABELS),
            ValueError,
            r"\(2, 4, 5\), got \(2, 5, 6\).*classes last",
        ),
        (lambda: margin_loss(SCORES, LABELS + 255, ignore_index=9), ValueError, "from 0 to 3, got 255"),
        (lambda: margin_loss(SCORES, SCORES, ignore_index=9), ValueError, "ignore_index=9 needs labels"),
        (lambda: margin_loss(SCORES, LABELS, weight=WEIGHT[:3]), ValueError, r"weight must have shape \(4\)"),
        (lambda: MarginLoss(weight=[1, -1]), ValueError, r"at least 0, got \[1.0, -1.0\]"),
        (lambda: MarginLoss(weight="balanced"), TypeError, "list of numbers, got 'balanced'"),
        (lambda: MarginLoss(ignore_index=0.5), TypeError, "ignore_index must be an integer"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
