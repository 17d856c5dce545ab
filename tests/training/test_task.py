from dataclasses import replace

import pytest
import torch

from somcaps.datasets import Dataset, Split
from somcaps.training.recipe import Recipe
from somcaps.training.task import make_task


def numbered(first, last):
    """Return one-pixel images whose value is their number, and whose label is its last digit."""
    numbers = torch.arange(first, last + 1)
    return Split(numbers.byte().view(-1, 1, 1, 1), numbers % 10)


DATASET = Dataset("mnist", numbered(1, 60), numbered(101, 120), tuple("0123456789"), "here", False, False)


def numbers(split):
    return split.images.flatten().tolist()


@pytest.mark.parametrize(
    ("options", "train", "held_out"),
    [
        ({}, range(1, 61), range(101, 121)),
        ({"limit": 30}, range(1, 31), range(101, 121)),
        ({"validation": True}, range(1, 51), range(51, 61)),
        ({"validation": True, "limit": 4}, range(1, 5), range(51, 55)),
        ({"validation_share": 0.25}, range(1, 46), range(46, 61)),
        ({"validation_share": 0.25, "limit": 20}, range(1, 21), range(46, 51)),
        ({"validation_share": 0.25, "limit": 3}, range(1, 4), range(46, 48)),
        ({"validation_share": 0.25, "limit": 1000}, range(1, 46), range(46, 61)),
    ],
)
def test_which_images_go_where(options, train, held_out):
    task = make_task(DATASET, Recipe(**options))
    assert (numbers(task.train), numbers(task.held_out)) == (list(train), list(held_out))
    assert task.held_out.labels.tolist() == [[number % 10] for number in held_out]


@pytest.mark.parametrize("dataset", ["mnist", "multimnist"])
def test_validation_never_touches_the_test_split(dataset):
    recipe = Recipe(dataset=dataset, validation=True)
    without = make_task(replace(DATASET, test=None), recipe)
    torch.testing.assert_close(without.held_out, make_task(DATASET, recipe).held_out)


def test_an_epoch_is_a_new_order_of_the_labelled_images():
    task = make_task(DATASET, Recipe())
    first, second = task.epoch(), task.epoch()
    assert sorted(numbers(first)) == numbers(task.train)
    assert numbers(first) != numbers(second)
    assert first.labels.tolist() == [[number % 10] for number in numbers(first)]


@pytest.mark.parametrize(("validation", "train", "held_out"), [(False, 60, (101, 120)), (True, 50, (51, 60))])
def test_multimnist_pairs_stay_within_their_split(validation, train, held_out):
    task = make_task(DATASET, Recipe(dataset="multimnist", validation=validation))
    assert len(task.held_out.labels) == 5 * (held_out[1] - held_out[0] + 1)
    for pairs, (first, last) in ((task.epoch(), (1, train)), (task.held_out, held_out)):
        pixels = pairs.images.flatten(1).topk(2).values
        apart = pixels[:, 1] > 0
        assert apart.sum() > 40
        assert first <= pixels[apart].min() <= pixels[apart].max() <= last
        assert torch.equal((pixels[apart] % 10).sort().values.long(), pairs.labels[apart].sort().values)


def test_multimnist_trains_on_new_pairs_and_is_scored_on_the_same_ones_whatever_the_seed():
    first, second = (make_task(DATASET, Recipe(dataset="multimnist", seed=seed)) for seed in (0, 1))
    torch.testing.assert_close(first.held_out, second.held_out)
    assert not torch.equal(first.epoch().images, first.epoch().images)
