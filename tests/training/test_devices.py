"""Training on an accelerator. The meta device stands in for one, and ``--device`` names a real one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from somcaps.datasets import Split
from somcaps.training import fit, load_model, loop, task
from somcaps.training.named import named_settings
from somcaps.training.recipe import Recipe
from somcaps.training.rows import Rows
from somcaps.training.task import Part, Task
from tests.training.support import command, digits, flags, metrics, stop_early, succeed
from tests.training.test_fit import IMAGES, LABELS

DISTORTED = {"shift": 1, "warp": 0.5, "flip": True, "erase": 2, "zoom": 0.2, "light": 0.2, "balance": True}


@pytest.fixture
def accelerator(device):
    return torch.device("meta") if device.type == "cpu" else device


class HostWork(TorchDispatchMode):
    """Lists the operators that take or make a tensor on the host. A Python number is not one."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if any(isinstance(each, torch.Tensor) and each.is_cpu for each in tree_leaves((args, result))):
            self.seen.append(operator)
        return result


def stored(images):
    rows = Rows(tuple(images.shape[1:]), np.uint8)
    rows.append(images.numpy())
    return rows


def host_work_of_later_steps(recipe, accelerator, monkeypatch, *, objects=1, kind=torch.clone):
    images, labels = torch.randint(256, (4, 1, 17, 17), dtype=torch.uint8), torch.arange(4)
    work = Task(Part(kind(images), labels), Split(images, labels[:, None].repeat(1, objects)), 10)
    side = 17 + 8 * (objects - 1)
    model = replace(recipe, stages=((2,), (2,)), num_types=1).build((1, side, side), 10).to(accelerator)
    monkeypatch.setattr(loop, "steps_between_reads", lambda device: 1)
    monkeypatch.setattr(loop, "_checked", lambda losses, *_: [0.0])  # the one wait, every 50 steps
    optimizer = torch.optim.SGD(model.parameters())  # AdamW counts its steps on the host
    steps = loop.train_epoch(model, optimizer, work.on(accelerator), replace(recipe, batch_size=2), 0)
    next(steps)
    with HostWork() as host:
        assert list(steps) == [0.0]
    return host.seen


@pytest.mark.parametrize(
    ("settings", "form"),
    [
        (DISTORTED, {"kind": stored}),
        pytest.param({"routing": "per-sample-som"}, {"objects": 2}, marks=pytest.mark.slow),
        pytest.param(named_settings("sabour", "mnist", None), {}, marks=pytest.mark.slow),
    ],
    ids=["distorted", "pairs", "sabour"],
)
def test_a_step_has_no_tensor_on_the_host(accelerator, monkeypatch, settings, form):
    assert host_work_of_later_steps(Recipe(**settings), accelerator, monkeypatch, **form) == []


def test_data_that_does_not_fit_goes_a_batch_at_a_time(accelerator, monkeypatch):
    monkeypatch.setattr(task, "room_for_data", lambda device: 4 * 17 * 17 - 1)
    assert torch.ops.aten._to_copy.default in host_work_of_later_steps(Recipe(), accelerator, monkeypatch)


@pytest.mark.parametrize("kind", [torch.clone, stored])
def test_data_goes_to_the_device_once(accelerator, kind):
    part = Part(kind(IMAGES), LABELS)
    moved = part.on(accelerator)
    assert {tensor.device.type for tensor in moved} == {accelerator.type}
    assert (moved.images.shape, moved.images.dtype) == (IMAGES.shape, torch.uint8)
    assert moved.on(accelerator).images is moved.images
    assert part.on(torch.device("cpu")) is part
    if accelerator.type != "meta":
        assert torch.equal(moved.images.cpu(), IMAGES)


def test_fit_learns_on_the_device_and_returns_on_the_cpu(device):
    model = fit(IMAGES, LABELS, device=device, epochs=10, keep_best=True, balance=True, verbose=False)
    assert (model.metrics["validation_accuracy"], next(model.parameters()).device.type) == (1, "cpu")
    assert model.to(device).evaluate(IMAGES, LABELS, affine=True).accuracy == 1


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["mnist", "multimnist"])
@pytest.mark.parametrize("recipe", ["best", "thesis", "sabour"])
def test_a_recipe_trains_resumes_and_evaluates_on_the_device(device, tmp_path, recipe, dataset):
    data, out, there = digits(tmp_path / "data", size=(22, 22)), tmp_path / "run", ("--device", device)
    given = ("--recipe", recipe, "--dataset", dataset, "--validation-share", 0.3, "--epochs", 2, "--limit", 6)
    stop_early(*flags(data, out, *given, *there))
    succeed("--resume", "--out", out, *there)
    assert (len(metrics(out)["history"]), metrics(out)["device"]) == (2, str(device))
    assert command("evaluate", out, "--affine", *there).status == 0
    assert next(load_model(out).parameters()).is_cpu
