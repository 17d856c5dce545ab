"""`fit`: the whole of `somcaps train PATH`, from Python."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from somcaps._checks import check_flag
from somcaps.datasets import DataError
from somcaps.datasets.own import TEST, VALIDATION, as_label, labelled, own_classes
from somcaps.training import run
from somcaps.training.classifier import Classifier
from somcaps.training.data import Source
from somcaps.training.job import Callback, Job
from somcaps.training.processes import on_all, pick_device, process_group, world
from somcaps.training.recipe import CUSTOM, OWN, Recipe

_SETTINGS = sorted({field.name for field in fields(Recipe)} - {"dataset", "model"})


def fit(
    data: Any,
    labels: Any = None,
    *,
    validation_data: Any = None,
    test_data: Any = None,
    classes: Sequence[str] | None = None,
    model: nn.Module | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    verbose: bool = True,
    callback: Callback | None = None,
    tensorboard: bool = False,
    **settings: Any,
) -> Classifier:
    """Train an image classifier, and return it on the CPU and in eval mode, with its ``metrics``.

    Args:
        data: A path, as `somcaps train` takes; images, as an array, a tensor or a list of arrays, Pillow
            images, files or bytes; or a ``Dataset`` of (image, label) pairs, which is read once. Channels
            come first, last or not at all. Pixels are integers, floats from 0 to 1, or in ``pixel_range``.
        labels: For images, their labels: text, integers or one-hot rows.
        validation_data: A path, an (images, labels) pair or a ``Dataset``. By default, a share of ``data``.
        test_data: Likewise, but by default none.
        classes: The names of the classes in order. Integer labels are then indices into them.
        model: Your own module, trained in place. It takes images ``(B, C, H, W)`` from 0 to 1, and returns
            logits ``(B, classes)`` or a `Routed`.
        out: The folder for the run's files. By default, none are written.
        resume: Go on with the run in ``out``.
        overwrite: Replace the run in ``out``.
        device: By default CUDA if there is one, else the CPU.
        verbose: Print the progress and the result.
        callback: Called after each epoch with its entry of the ``history`` and the model. If it returns True,
            the run ends there. Of several processes, only the first calls it.
        tensorboard: Log each epoch in ``out``.
        settings: The flags of `somcaps train`, such as ``backbone``, ``epochs`` or ``keep_best``. The
            router's are a dict, as in ``options={"thetas": (1, 0.2), "m": 2}``.

    Raises:
        DataError: If the images or labels cannot be used.
        TrainingError: If the run cannot start or go on.

    Examples:
        >>> images, labels = torch.rand(20, 1, 8, 8), ["dark", "light"] * 10
        >>> images[0::2] *= 0.2
        >>> model = fit(images, labels, epochs=20, verbose=False)
        >>> model.classes, model.predict(torch.rand(8, 8))[0].label
        (('dark', 'light'), 'light')
    """
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise TypeError(f"fit has no setting {unknown[0]!r}; it has {', '.join(_SETTINGS)}")
    if check_flag("resume", resume) and (check_flag("overwrite", overwrite) or out is None):
        raise ValueError("resume needs the out of a run, and cannot go with overwrite")
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if out is not None and not os.fspath(out):
        raise ValueError("out must be a path, got an empty one")
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of (entry, model), got {type(callback).__name__}")
    if check_flag("tensorboard", tensorboard) and out is None:
        raise ValueError("tensorboard needs an out, the folder to log in")
    if isinstance(classes, str):
        raise TypeError(f"classes must be a list of names, got {classes!r}")
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None} | {
        "dataset": OWN
    }
    if isinstance(given.get("backbone"), os.PathLike):
        given["backbone"] = os.fspath(given["backbone"])
    given |= {} if model is None else {"model": CUSTOM}
    if not resume:
        Recipe(**given)  # a bad setting shows before any data is read
    names = None if classes is None else tuple(as_label("classes", name, None) for name in classes)
    source = _source(
        data, labels, {VALIDATION: validation_data, TEST: test_data}, names, given.get("label_column")
    )

    with process_group():
        chosen = on_all(pick_device, None if device is None else str(device))[world()[0]]
        folder = None if out is None else Path(os.path.expanduser(out))
        job = Job(source, folder, chosen, verbose, model, tensorboard, callback)
        with torch.random.fork_rng([chosen] if chosen.type == "cuda" else []):
            return run.resume(lambda _: given, job) if resume else run.start(given, job, overwrite=overwrite)


def _source(
    data: Any, labels: Any, others: dict[str, Any], classes: tuple[str, ...] | None, label_column: str | None
) -> Source:
    others = {name: value for name, value in others.items() if value is not None}
    if isinstance(data, (str, os.PathLike)) and labels is None and classes is None and not others:
        return os.fspath(data)  # so that the run can find it again
    found = labelled(data, labels, label_column, classes)
    parts = dict(found.parts)
    for name, value in others.items():
        names = classes or own_classes(value) or found.classes
        extra = labelled(value, None, label_column, names, f"{name}_data")
        if name in parts:
            raise DataError(f"{found.source}: has a {name} split of its own, so leave {name}_data out")
        if len(extra.parts) > 1 and name not in extra.parts:
            raise DataError(f"{extra.source}: has several splits, but none for {name}")
        parts[name] = extra.parts.get(name) or next(iter(extra.parts.values()))
    return replace(found, parts=parts, classes=classes or found.classes)
