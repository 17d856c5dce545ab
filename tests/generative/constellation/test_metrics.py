import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import entropy
from sklearn.metrics import adjusted_rand_score, mutual_info_score
from sklearn.metrics.cluster import contingency_matrix

from somcaps.generative import object_metrics, segmentation_metrics
from somcaps.generative.constellation.metrics import best_matching


@pytest.mark.parametrize(("points", "labels"), [(3, 2), (11, 3), (60, 12)])
def test_against_scikit_learn_and_scipy(points, labels):
    generator = torch.Generator().manual_seed(0)
    target, other = torch.randint(-1, labels, (2, 40, points), generator=generator)
    wrong = torch.rand(40, points, generator=generator) < torch.linspace(-0.2, 1, 40)[:, None]
    predicted = torch.where(wrong, other, target) * 7
    mask = torch.rand(40, points, generator=generator) < 0.8
    mask[:, 1] = True
    got = segmentation_metrics(predicted, target, mask)
    assert 0 < got["scene_accuracy"].mean() < 1
    for b in range(40):
        x, y = (np.where(z[b] < 0, -1 - np.arange(points), z[b])[mask[b]] for z in (predicted, target))
        table = contingency_matrix(x, y)
        expected = {
            "segmentation_accuracy": table[linear_sum_assignment(table, maximize=True)].sum() / len(x),
            "adjusted_rand_index": adjusted_rand_score(x, y),
            "variation_of_information": entropy(table.sum(0))
            + entropy(table.sum(1))
            - 2 * mutual_info_score(x, y),
            "scene_accuracy": float(((x[:, None] == x) == (y[:, None] == y)).all()),
        }
        assert {name: value[b].item() for name, value in got.items()} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("size", "high"), [(1, 5), (4, 2), (9, 100), (25, 10)])
def test_best_matching_is_optimal(size, high):
    tables = torch.randint(high, (50, size, size), generator=torch.Generator().manual_seed(0))
    expected = [table[linear_sum_assignment(table, maximize=True)].sum() for table in tables.numpy()]
    assert best_matching(tables).tolist() == expected


@pytest.mark.parametrize("shape", [(1, 0), (1, 3), (0, 3)])
def test_an_empty_scene_is_perfect(shape):
    labels = torch.zeros(shape, dtype=torch.long)
    got = segmentation_metrics(labels, labels, labels.bool())
    assert [value.tolist() for value in got.values()] == [[best] * shape[0] for best in (1, 1, 0, 1)]


def test_an_unexplained_object_is_not_a_found_object():
    got = segmentation_metrics(torch.tensor([[0, 0, -1, -1]]), torch.tensor([[0, 0, 1, 1]]))
    assert got["scene_accuracy"] == 0


def test_bad_labels():
    labels = torch.zeros(2, 3, dtype=torch.long)
    with pytest.raises(TypeError, match="predicted must hold integer labels"):
        segmentation_metrics(labels.float(), labels)
    with pytest.raises(ValueError, match=r"target must have shape \(2, 3\)"):
        segmentation_metrics(labels, labels.T)


@pytest.mark.parametrize("overlap", [1.0, 0.6])
def test_objects_are_counted_as_sets_of_points(overlap):
    target, other = torch.randint(-1, 6, (2, 30, 25), generator=torch.Generator().manual_seed(0))
    predicted, mask = torch.where(torch.rand(30, 25) < 0.15, other, target) * 3, torch.rand(30, 25) < 0.9

    def sets(labels):
        return [
            {(b, m) for m in range(25) if mask[b, m] and labels[b, m] == k}
            for b in range(30)
            for k in range(16)
        ]

    ours, theirs = (list(filter(None, sets(labels.numpy()))) for labels in (predicted, target))
    right = sum(len(a & b) / len(a | b) >= overlap for a in ours for b in theirs)
    assert 0 < right < len(theirs)
    expected = {"precision": right / len(ours), "recall": right / len(theirs), "predicted": len(ours)}
    got = object_metrics(predicted.numpy(), target.tolist(), mask, overlap=overlap)
    assert got == expected | {"true": len(theirs), "right": right}


def test_one_scene_needs_no_batch_axis():
    assert segmentation_metrics([4, 4, 7], [0, 0, 1])["scene_accuracy"].tolist() == 1
    assert object_metrics([-1, -1], [0, 0]) == {
        "precision": 1,
        "recall": 0,
        "predicted": 0,
        "true": 1,
        "right": 0,
    }
    with pytest.raises(ValueError, match=r"overlap must be above 0\.5"):
        object_metrics([0], [0], overlap=0.5)
