import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from somcaps import Routed
from somcaps.datasets import Split
from somcaps.training import loop
from somcaps.training.augment import sampling_mode
from somcaps.training.error import TrainingError
from somcaps.training.loop import score, train_epoch, validate
from somcaps.training.objective import Objective, summed_loss
from somcaps.training.optimizer import make_optimizer
from somcaps.training.processes import layout
from somcaps.training.recipe import Recipe
from somcaps.training.task import Task


class PixelsAsScores(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale))

    def forward(self, images):
        return Routed(self.scale * images.flatten(1), images)


def split(scores, labels):
    return Split(torch.as_tensor(scores).byte()[:, None, None], torch.as_tensor(labels))


def assert_same_loss(found, expected, logits):
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_with_one_label_the_loss_is_cross_entropy(smoothing, scale):
    logits, labels = (scale * torch.randn(9, 7)).requires_grad_(), torch.randint(7, (9,))
    expected = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    assert_same_loss(summed_loss(logits, labels[:, None], smoothing), expected, logits)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_with_two_each_label_competes_with_the_absent_classes(smoothing):
    logits, labels = torch.randn(9, 7, requires_grad=True), torch.rand(9, 7).argsort(1)[:, :2]
    expected = 0
    for row, pair in zip(logits, labels.tolist(), strict=True):
        absent = [index for index in range(7) if index not in pair]
        for label in pair:
            expected += F.cross_entropy(row[[label, *absent]], torch.tensor(0), label_smoothing=smoothing) / 2
    assert_same_loss(summed_loss(logits, labels, smoothing), expected, logits)


def test_an_empty_share_of_a_batch_has_no_loss():
    assert summed_loss(torch.zeros(0, 7), torch.zeros(0, 1).long(), 0.1) == 0


def accuracy(model, held_out):
    return validate(Objective(model, Recipe()), Task(held_out, held_out, 4))["validation_accuracy"]


def test_accuracy_counts_every_image_once_in_eval_mode():
    labels = torch.randint(4, (503,))
    guesses = torch.cat([(labels[:100] + 1) % 4, labels[100:]])
    model = PixelsAsScores()
    assert accuracy(model, split(F.one_hot(guesses, 4), labels[:, None])) == 403 / 503
    assert not model.training


def test_accuracy_on_pairs_counts_each_label_in_either_order():
    pairs = split([[9, 8, 1, 0]] * 4, [[0, 1], [1, 0], [2, 0], [2, 3]])
    assert accuracy(PixelsAsScores(), pairs) == (2 + 2 + 1 + 0) / 8


def test_scores_that_are_not_finite_get_no_accuracy():
    with pytest.raises(TrainingError, match="not finite"):
        next(score(PixelsAsScores(math.nan), split([[1, 2]], [[0]]).images))
    with pytest.raises(TrainingError, match="validation loss is nan"):
        accuracy(PixelsAsScores(math.nan), split([[1, 2]], [[0]]))


def toy_task(count):
    train = split(torch.randint(256, (count, 4)), torch.randint(4, (count,)))
    return Task(train, Split(train.images, train.labels[:, None]), 4)


def test_the_learning_rate_rises_then_falls_over_the_whole_run():
    model, task, recipe = PixelsAsScores(), toy_task(41), Recipe(epochs=2, batch_size=4, lr=0.5)
    optimizer = make_optimizer(model, recipe)
    rates = [
        optimizer.param_groups[1]["lr"]
        for epoch in range(2)
        for _ in train_epoch(model, optimizer, task, recipe, epoch)
    ]
    assert rates == pytest.approx([1 / 12, 3 / 12, 5 / 12, *((n + 0.5) / 34 for n in reversed(range(17)))])


def test_a_step_yields_the_mean_loss_of_its_batch():
    model, task, recipe = PixelsAsScores(), toy_task(5), Recipe()
    scores = task.train.images.flatten(1) / 255
    expected = F.cross_entropy(scores, task.train.labels, label_smoothing=recipe.label_smoothing).item()
    assert list(train_epoch(model, make_optimizer(model, recipe), task, recipe, 0)) == [
        pytest.approx(expected)
    ]


def test_a_loss_that_is_not_finite_stops_before_the_update():
    model, recipe = PixelsAsScores(math.inf), Recipe()
    optimizer = make_optimizer(model, recipe)
    with pytest.raises(TrainingError, match="the loss is nan at step 1 of epoch 3"):
        next(train_epoch(model, optimizer, toy_task(5), recipe, 2))
    assert not optimizer.state


def test_one_step_replaces_the_starting_batch_statistics():
    recipe = Recipe(stages=((2,), (2,)), num_types=1, epochs=1)
    split = Split(torch.randint(256, (8, 1, 12, 12), dtype=torch.uint8), torch.arange(8))
    task, model = Task(split, Split(split.images, split.labels[:, None]), 10), recipe.build((1, 12, 12), 10)
    expected = model.backbone[0](split.images / 255).var((0, 2, 3)).detach()
    list(train_epoch(model, make_optimizer(model, recipe), task, recipe, 0))
    torch.testing.assert_close(model.backbone[1].running_var, expected)


def test_class_weights_make_every_class_count_the_same():
    logits, labels = torch.randn(8, 4, requires_grad=True), torch.tensor([0] * 6 + [1, 3])
    weights = Task(Split(logits, labels), None, 4).class_weights()
    each = F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
    expected = (each[:6].mean() + each[6] + each[7]) / 3
    assert_same_loss(summed_loss(logits, labels[:, None], 0.1, weights) / 8, expected, logits)


def test_on_an_accelerator_losses_are_read_many_steps_at_a_time(monkeypatch):
    task, recipe, reads, tolist = toy_task(40), Recipe(batch_size=4), [], torch.Tensor.tolist

    def losses(model):
        return list(train_epoch(model, make_optimizer(model, recipe), task, recipe, 0))

    expected = losses(PixelsAsScores())
    assert min(loop.steps_between_reads(torch.device(name)) for name in ("cuda", "mps")) > 4
    monkeypatch.setattr(loop, "steps_between_reads", lambda device: 4)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(len(tensor)) or tolist(tensor))
    assert (losses(PixelsAsScores()), reads) == (expected, [4, 4, 2])
    with pytest.raises(TrainingError, match="nan at step 1 of epoch 1"):
        losses(PixelsAsScores(math.inf))


def test_mps_is_spared_what_is_wrong_or_missing_there():
    mps, cpu = torch.device("mps"), torch.device("cpu")
    assert (layout(mps), layout(cpu)) == (torch.contiguous_format, torch.channels_last)
    assert {sampling_mode(mps, smooth=smooth) for smooth in (False, True)} == {"bilinear"}
