"""``somcaps train``."""

import argparse
import re
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

from somcaps.cli import _flags
from somcaps.models import ROUTERS
from somcaps.training import folders, options, run
from somcaps.training.error import TrainingError
from somcaps.training.job import Job
from somcaps.training.named import RECIPES, named_settings
from somcaps.training.processes import fast_at_bfloat16, on_all, on_leader, pick_device, say, world
from somcaps.training.recipe import DATASETS, MODELS, OWN, PRECISIONS, Recipe
from somcaps.training.text import quoted

_PUBLISHED_ONLY = ("dataset", "data", "recipe", "model")
_OWN_ONLY = ("backbone", "fine_tune", "image_size", "pixel_range", "label_column", "skip_unreadable")


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, such as iterations=2, got {text!r}")
    return name.strip().replace("-", "_"), options.parse(value)


def _size(text: str) -> int | tuple[int, ...]:
    try:
        sides = tuple(int(side) for side in re.split("[xX,]", text, maxsplit=1))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be N or HEIGHTxWIDTH, such as 72x128, got {text!r}") from None
    return sides[0] if len(sides) == 1 else sides


def add_flags(parser: argparse.ArgumentParser) -> None:
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    own = parser.add_argument_group("your own images")
    add = own.add_argument
    add("path", nargs="?", metavar="PATH", help="a folder for each class, a table of labels, or an .npz file")
    add("--backbone", metavar="NAME_OR_FOLDER", help="a pretrained model, such as facebook/dinov2-small")
    add("--fine-tune", **switch, help="train the backbone too")
    about = "a side, or a height and a width such as 72x128 (default: the backbone's, or at most about 48)"
    add("--image-size", type=_size, metavar="N_OR_HxW", help=about)
    about = "the stored numbers that stand for black and for white (default: the whole range of their type)"
    add("--pixel-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help=about)
    _flags.add_label_column(own)
    _flags.add_skip(own)

    add = parser.add_argument_group("a published data set, without PATH").add_argument
    add("--dataset", choices=DATASETS, help="default: mnist")
    add(
        "--data",
        metavar="DIR",
        help="the data set's folder (default: SOMCAPS_DATA, the cache, or a download)",
    )
    about = "quick (the default) takes a minute or two, best up to 45 minutes; the others follow their papers"
    add("--recipe", choices=RECIPES, help=about)
    add("--model", choices=MODELS, help="conv, the deeper photo, or the thesis's net (default: the recipe's)")

    either = parser.add_argument_group("either")
    add = either.add_argument
    add("--routing", choices=ROUTERS, help="the head's router (default: som, or the recipe's)")
    about = "an option of the router, such as thetas=1,0.2; m=N picks shared votes; may be repeated"
    add("--option", dest="options", action="append", type=_option, metavar="NAME=VALUE", help=about)
    add("--epochs", type=int, metavar="N", help="default: suited to the data")
    add("--batch-size", type=int, metavar="N", help="over all processes (default: suited to the data)")
    add("--lr", type=float, help="the peak learning rate (default: suited to the model)")
    add(
        "--flip",
        action=argparse.BooleanOptionalAction,
        help="mirror images: good for photos, bad for writing",
    )
    add("--balance", **switch, help="weigh small classes as much as large ones")
    add("--seed", type=int, metavar="N", help="default: 0")
    add(
        "--precision",
        choices=PRECISIONS,
        help="default: float32, or bfloat16 for long runs where that is faster",
    )
    add("--validation", **switch, help="score on held-out training images, and leave the test split alone")
    about = "of the training images, to score each epoch on (default: 0.2 of your own, else the recipe's)"
    add("--validation-share", type=float, metavar="X", help=about)
    add("--keep-best", action=argparse.BooleanOptionalAction, help="keep the epoch of lowest validation loss")
    add("--patience", type=int, metavar="N", help="stop after N epochs with no lower validation loss")
    add("--tensorboard", action="store_true", help="log each epoch in the run's folder")
    add("--limit", type=int, metavar="N", help="use only N images of each split; validate on a share of N")
    _flags.add_device(either)
    add("--out", type=_flags.path, metavar="DIR", help="default: a new folder, runs/NAME-NUMBER")
    existing = either.add_mutually_exclusive_group()
    existing.add_argument(
        "--resume", action="store_true", help="go on with the run in --out, or the data's newest"
    )
    existing.add_argument("--overwrite", action="store_true", help="replace the run in --out")


def _flag(name: str) -> str:
    return "--option" if name == "options" else f"--{name.replace('_', '-')}"


def check_usage(args: argparse.Namespace) -> None:
    """Refuse the flags that would have no effect."""
    if args.path is not None:
        names, why = _PUBLISHED_ONLY, "is for the published data sets, so it cannot go with PATH"
    else:
        names, why = () if args.resume else _OWN_ONLY, "needs the PATH of your images"  # type: ignore[assignment]
    for name in names:
        if getattr(args, name) is not None:
            args.parser.error(f"{_flag(name)} {why}")
    if args.model and args.recipe in ("thesis", "sabour") and args.model != args.recipe:
        args.parser.error(f"--model cannot go with --recipe {args.recipe}, which has a net of its own")


def _settings(
    args: argparse.Namespace, dataset: str, model: str | None, routing: str | None
) -> dict[str, Any]:
    """Return the recipe's fields that the flags set, directly or through ``--recipe``."""
    named: dict[str, Any] = {"dataset": OWN} if args.path is not None else {}
    if args.recipe and dataset in DATASETS:
        named = named_settings(args.recipe, dataset, model, routing)
    elif args.recipe:
        named = {"dataset": "a published data set"}
    given = {field.name: getattr(args, field.name, None) for field in fields(Recipe)}
    if args.options:
        given["options"] = named.get("options", {}) | dict(args.options)
    return named | {name: value for name, value in given.items() if value is not None}


def train(args: argparse.Namespace) -> None:
    """Train a capsule net, score it, and write checkpoint.pt, weights.pt and metrics.json."""
    device = on_all(pick_device, args.device)[world()[0]]
    own = args.path is not None
    name, source = (folders.name_for(args.path), args.path) if own else (args.dataset or "mnist", args.data)
    if args.resume:
        args.out = args.out or on_leader(folders.newest, name)
        job = Job(source, args.out, device, tensorboard=args.tensorboard)
        model = run.resume(lambda stored: _settings(args, stored.dataset, stored.model, stored.routing), job)
    else:
        args.recipe = None if own else args.recipe or "quick"
        fast = args.recipe == "best" and all(on_all(fast_at_bfloat16, device))
        settings = ({"precision": "bfloat16"} if fast else {}) | _settings(
            args, name, args.model, args.routing
        )
        try:
            Recipe(**settings)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            setting, rest = str(error).split(" ", 1)
            raise TrainingError(f"{_flag(setting)} {rest}") from error
        with nullcontext(args.out) if args.out else folders.new(name) as args.out:
            job = Job(source, args.out, device, tensorboard=args.tensorboard)
            model = run.start(settings, job, overwrite=args.overwrite)
    if model.metrics and model.metrics["recipe"]["dataset"] == OWN:
        say(f"See its mistakes with: somcaps evaluate {quoted(args.out)}")
