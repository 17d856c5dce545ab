"""The files of a run. docs/training.md describes their format."""

import io
import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from somcaps import EMRouting
from somcaps._checks import check_choice, check_flag, check_int, check_number
from somcaps.datasets.own import CATALOGUE
from somcaps.training import backbone, nets
from somcaps.training.classifier import Classifier
from somcaps.training.decoding import describe
from somcaps.training.error import TrainingError
from somcaps.training.folders import CHECKPOINT, WEIGHTS, write
from somcaps.training.optimizer import make_optimizer
from somcaps.training.processes import on_each, on_leader
from somcaps.training.recipe import CUSTOM, MAX_SIDE, OWN, Recipe
from somcaps.training.state import Run, stored_part, weights_of

FORMAT = 4
MAX_BYTES = 2**32


def _serialise(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def save_weights(model: Classifier, folder: Path) -> None:
    """Write the model's state dict."""
    write(folder / WEIGHTS, _serialise(weights_of(model)))


def save_run(run: Run, folder: Path) -> None:
    """Write the checkpoint: CPU tensors and plain values only."""
    model, weights = run.model, weights_of(run.model)
    # The loss shows a bad step only at the next one, by when this would have replaced a good checkpoint.
    checked = model.parameters() if run.recipe.model == CUSTOM else weights.values()  # a mask may hold -inf
    if not all(tensor.isfinite().all() for tensor in checked):
        raise TrainingError(f"the weights are not finite after epoch {len(run.history)}; try a lower --lr")
    state = {
        at: {key: value.cpu() for key, value in each.items()} for at, each in run.optimizer_state.items()
    }
    stored = vars(run) | {
        "format": FORMAT,
        "recipe": asdict(run.recipe),
        "image_shape": tuple(model.image_shape),
        "classes": list(model.classes),
        "preprocessing": model.preprocessing,
        "backbone": model.get_submodule("backbone").description if run.recipe.backbone else None,
        "model": weights,
        "optimizer_state": state,
    }
    write(folder / CHECKPOINT, _serialise(stored))


def _read(path: Path) -> dict[str, Any]:
    if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB" if size else "it is empty")
    # torch.load checks no checksum, and reads some damaged headers as a tensor of uninitialised memory.
    # So it gets a new archive, of entries that zipfile has checked.
    checked = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(checked, "w") as copy:
        entries = archive.infolist()
        if sum(entry.file_size for entry in entries) > size or any(entry.compress_type for entry in entries):
            raise ValueError("it is compressed, or claims more bytes than it has")
        for entry in entries:
            copy.writestr(entry.filename, archive.read(entry))
    checked.seek(0)
    stored = torch.load(checked, map_location="cpu", weights_only=True)
    if not isinstance(stored, dict) or "format" not in stored:
        raise ValueError("it is not a checkpoint of somcaps train")
    return stored


def _layout(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    # A map of formats 1 to 3 has no settings, and is given them as it loads.
    return {name: (x.shape, x.dtype) for name, x in tensors.items() if name.split(".")[-1] != "settings"}


def _upgraded(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a checkpoint of an earlier format as one of the present format."""
    if version == 1:  # which knew only the published data sets
        classes = CATALOGUE.get(stored["recipe"]["dataset"], CATALOGUE["mnist"]).classes
        if stored["num_classes"] != len(classes):
            raise ValueError(f"num_classes must be {len(classes)}, got {stored['num_classes']!r}")
        added = {"classes": list(classes), "backbone": None, "held_out_fingerprint": None}
        stored = stored | added | {"preprocessing": describe(tuple(stored["image_shape"]))}
    recipe = stored["recipe"]
    if (recipe.get("model"), recipe.get("routing")) == ("thesis", "som") and recipe.get("options"):
        recipe["options"] = {"parent_norm": "unit", "reduction": "sum"} | recipe["options"]
    if version == 3:
        return stored
    if recipe["dataset"] != OWN:  # where it had no effect
        recipe.pop("validation_share", None)
    history = [{"epoch": at, "train_loss": float(loss)} for at, loss in enumerate(stored["losses"], 1)]
    return stored | {"history": history, "best": None, "stopped": False}


def _build(recipe: Recipe, shape: tuple[int, ...], classes: tuple[str, ...], about: Any) -> Classifier:
    base = None if recipe.backbone is None else backbone.rebuild(about, frozen=not recipe.fine_tune)
    return nets.build(recipe, shape, classes, base)


def _check_history(stored: dict[str, Any], recipe: Recipe) -> None:
    history = stored["history"]
    if len(history) > recipe.epochs:
        raise ValueError(f"it has the history of {len(history)} epochs, out of {recipe.epochs}")
    for epoch, entry in enumerate(history, 1):
        check_choice("epoch", entry["epoch"], [epoch])
        for name in {"train_loss", *entry} - {"win_shares"}:
            check_number(name, entry[name])
    expected = _layout(stored["model"]) if recipe.keep_best and history else {}
    if _layout(stored["best"] or {}) != expected:
        raise ValueError("the weights of its best epoch do not fit the model")


def _restore(stored: dict[str, Any], own: nn.Module | None, path: Path) -> Run:
    recipe = Recipe(**{"shrink_validation": False} | stored["recipe"])
    shape = tuple(check_int("image_shape", size) for size in stored["image_shape"])
    if len(shape) != 3 or (recipe.dataset == OWN and shape[1] * shape[2] > MAX_SIDE**2):
        raise ValueError(f"image_shape {shape} is not three sizes, or is over the limit")
    classes, about = tuple(stored["classes"]), stored["backbone"]
    if not all(isinstance(name, str) for name in classes):
        raise TypeError("classes must be names")
    if (own is None) == (recipe.model == CUSTOM):
        remedy = "so pass one like it as model=, from Python" if own is None else "so leave model= out"
        raise TrainingError(
            f"{path}: was {'not ' * (own is not None)}trained with a model of your own, {remedy}"
        )

    # On the meta device a model takes no memory, whatever the file claims.
    with torch.device("meta"):
        model = (
            _build(recipe, shape, classes, about) if own is None else nets.wrap(recipe, shape, classes, own)
        )
    nets.check_size(model, recipe, shape)
    if stored["preprocessing"] != describe(shape, recipe.pixel_range):
        raise ValueError("its preprocessing is not the one that somcaps has")
    for name, module in model.named_modules() if own is None else ():
        if isinstance(module, EMRouting):  # somcaps 0.1 had another rule, whose state dict has no version
            module.tempered = f"{name}.version" in stored["model"]
    if _layout(stored["model"]) != _layout(stored_part(model).state_dict()):
        if own is not None:
            raise TrainingError(f"{path}: its weights do not have the names and shapes of this model's")
        if about and (version := about["transformers"]) != metadata.version("transformers"):
            raise TrainingError(
                f"{path}: its backbone does not fit this transformers; install version {version}"
            )
        raise ValueError("the weights do not fit the recipe")
    _check_history(stored, recipe)
    state, history = stored["optimizer_state"], stored["history"]
    stopped = check_flag("stopped", stored["stopped"])
    if own is None:  # the user may have frozen other parts of their model since; see `check_optimizer`
        check_optimizer(state, model, recipe, stepped=bool(history))
    if not isinstance(data := stored["data"], str | None):
        raise TypeError(f"data must be a path or None, got {type(data).__name__}")
    fingerprint, seconds = check_int("fingerprint", stored["fingerprint"], 0), float(stored["seconds"])
    if (held_out := stored["held_out_fingerprint"]) is not None:
        check_int("held_out_fingerprint", held_out, 0)

    if own is None:
        with torch.random.fork_rng(devices=[]):
            model = _build(recipe, shape, classes, about)
    stored_part(model).load_state_dict(stored["model"])
    return Run(recipe, data, fingerprint, held_out, model, state, history, seconds, stored["best"], stopped)


def check_optimizer(state: dict[int, Any], model: nn.Module, recipe: Recipe, *, stepped: bool) -> None:
    """Raise ValueError unless ``state`` is that of the model's optimiser."""
    shapes = {index: {name: value.shape for name, value in each.items()} for index, each in state.items()}
    expected = make_optimizer(model, recipe).state_shapes() if stepped else {}
    if recipe.borrows_weights and shapes:  # a weight that is never used has no state
        expected = {index: value for index, value in expected.items() if index in shapes}
    if shapes != expected:
        raise ValueError("the optimiser's state does not fit the model")


def find(folder: Path) -> Path:
    """Return the path of the run's checkpoint, if it has one."""
    if os.path.isfile(folder):
        raise TrainingError(
            f"{folder}: is a file; pass the folder of the run, which holds it as {CHECKPOINT}"
        )
    if not os.path.isfile(path := folder / CHECKPOINT):
        raise TrainingError(f"{path}: no such file, so there is no run to load")
    return path


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except TrainingError:
        raise
    except PermissionError as error:
        raise TrainingError(f"{path}: cannot read: {error.strerror}") from error
    except Exception as error:  # a damaged archive or pickle can raise almost anything
        # torch's own message advises loading without restriction.
        cause = "it holds more than tensors and plain values" if "weights_only" in str(error) else str(error)
        cause = f"{cause} is missing" if isinstance(error, KeyError) else " ".join(cause.split())[:200]
        raise TrainingError(f"{path}: damaged checkpoint: {cause or type(error).__name__}") from error


def read(folder: Path) -> dict[str, Any]:
    """Return what a run's checkpoint holds, in the present format, without running any code from it."""
    with _reading(path := find(folder)):
        stored = _read(path)
        if (version := check_int("format", stored["format"])) > FORMAT:
            raise TrainingError(
                f"{path}: has format {version!r}, and this somcaps reads up to {FORMAT}; upgrade somcaps"
            )
        return _upgraded(stored, version) if version < FORMAT else stored


def _restored(stored: dict[str, Any], own: nn.Module | None, path: Path) -> Run:
    with _reading(path):
        return _restore(stored, own, path)


def load_run(folder: Path, own: nn.Module | None = None) -> Run:
    """Return the run in ``folder``. Only the leader reads it, since other machines may not see the folder."""
    return on_each(_restored, on_leader(read, folder), own, folder / CHECKPOINT)


def load_finished(folder: str | os.PathLike[str], own: nn.Module | None = None) -> Run:
    """Return the run in ``folder`` for use in this process alone, with a warning if it is unfinished."""
    place = Path(os.path.expanduser(folder))
    run = _restored(read(place), own, place / CHECKPOINT)
    if not run.finished:
        message = f"The run in {folder} has finished only {len(run.history)} of {run.recipe.epochs} epochs."
        warnings.warn(message, stacklevel=3)
    run.take_best()
    run.model.eval()
    return run


def load_model(folder: str | os.PathLike[str], *, model: nn.Module | None = None) -> Classifier:
    """Return the model of the run in ``folder``, on the CPU and in eval mode.

    It needs nothing but the folder's checkpoint. Unless the run trained your own model, the result is
    also a `somcaps.models.CapsNet`. A run that keeps its best epoch gives that one. An unfinished run gives
    what it has saved, with a warning.

    Args:
        folder: The ``out`` of `fit` or of `somcaps train`.
        model: For a run of your own model, one of the same form, into which the weights are loaded.

    Raises:
        TrainingError: If the folder's checkpoint is missing or damaged.
    """
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return load_finished(folder, model).model
