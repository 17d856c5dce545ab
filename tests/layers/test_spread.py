import pytest
import torch

from somcaps import Routed, SpreadLoss
from tests.contract.support import assert_near


@pytest.mark.parametrize("margin", [0.0, 0.2, 0.9])
def test_values_and_gradients_equal_the_paper_s_formula(margin):
    scores, labels = torch.rand(6, 4, dtype=torch.float64, requires_grad=True), torch.arange(6) % 4
    each = [
        sum((margin - (row[label] - row[j])).clamp_min(0) ** 2 for j in range(4) if j != label)
        for row, label in zip(scores, labels, strict=True)
    ]
    for reduction, expected in {"none": torch.stack(each), "sum": sum(each), "mean": sum(each) / 6}.items():
        found = SpreadLoss(margin, reduction=reduction)(Routed(scores, scores[..., None]), labels)
        assert_near(found, expected)
        assert_near(*[torch.autograd.grad(x.sum(), scores, retain_graph=True) for x in (found, expected)])


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="labels from 0 to 3, got 0 to 4"):
        SpreadLoss()(torch.rand(2, 4), torch.tensor([0, 4]))
    with pytest.raises(ValueError, match=r"target must have shape \(2\), got \(2, 4\)"):
        SpreadLoss()(torch.rand(2, 4), torch.rand(2, 4))
    with pytest.raises(ValueError, match="margin must be at least 0, got -1"):
        SpreadLoss(-1)
