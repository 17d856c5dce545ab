"""The commands that use a run: ``evaluate``, ``predict`` and ``export``."""

import argparse
import csv
import io
import json
import os
import sys
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

from somcaps.cli import _flags
from somcaps.datasets import DataError, DataWarning
from somcaps.datasets.own import TEST, VALIDATION
from somcaps.training import Prediction, data, drawing, load_model, reconstructions
from somcaps.training.checkpoint import load_finished
from somcaps.training.classifier import DecodingClassifier
from somcaps.training.error import TrainingError
from somcaps.training.folders import CONFUSION, DIMENSIONS, RECONSTRUCTIONS
from somcaps.training.processes import pick_device, say
from somcaps.training.samples import Sample, labelled_sample
from somcaps.training.state import Run
from somcaps.training.text import inert, table


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=_flags.path, metavar="RUN", help="the folder that somcaps train wrote")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, got {text!r}")
    return int(text)


def add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    _add_run(parser)
    add = parser.add_argument
    add("path", nargs="?", metavar="PATH", help="labelled images (default: those that the run held out)")
    add(
        "--mistakes", type=_count, default=10, metavar="N", help="how many of the worst to list (default: 10)"
    )
    add("--confusion", type=_flags.path, metavar="FILE.png", help=f"default: RUN/{CONFUSION}")
    add("--affine", action="store_true", help="first turn, shear, stretch and move each image at random")
    add("--json", action="store_true", help="print JSON")
    _flags.add_label_column(parser)
    _flags.add_skip(parser)
    _flags.add_device(parser)


def _held_out(run: Run, source: str | None) -> Sample:
    if source and Path(source).is_relative_to(Path.cwd()):  # for shorter names in the report
        source = str(Path(source).relative_to(Path.cwd()))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)  # training gave them
            found = data.load(run.recipe, source, run.model.image_shape, progress=True)
    except DataError as error:
        raise DataError(f"{error.args[0]}; give the PATH of images to score", error.details) from None
    trained, scored = found.fingerprints()
    if run.held_out_fingerprint is None:  # format 1
        changed = trained != run.fingerprint
    else:
        changed = scored != run.held_out_fingerprint
    if changed:
        raise TrainingError(f"{found.source}: has changed since the run; give the PATH of images to score")
    split = TEST if TEST in found.scored else VALIDATION
    images, labels = found.scored[split]
    return Sample(images, labels, found.names.get(split), split)


def _sample(run: Run, args: argparse.Namespace) -> Sample:
    """Return the images at PATH, or those that the run held out."""
    if args.path is None or run.recipe.dataset == "multimnist":
        return _held_out(run, args.path or run.data)
    same = data.absolute(args.path) == run.data
    column = args.label_column or (run.recipe.label_column if same else None)
    skip = bool(args.skip_unreadable) or (same and run.recipe.skip_unreadable)
    sample = labelled_sample(run.model, args.path, None, column, skip)
    if same and sample.split is None:
        message = f"{args.path}: the run trained on most of these; leave PATH out to score only the rest"
        warnings.warn(DataWarning(message), stacklevel=1)
    elif sample.split is None:
        with suppress(DataError, TrainingError):  # they say that these are other images
            sample = _held_out(run, data.absolute(args.path))
            message = f"{args.path}: these are the run's own images, so only those held out are scored"
            warnings.warn(DataWarning(message), stacklevel=1)
    return sample


def evaluate(args: argparse.Namespace) -> None:
    """Print a run's accuracy, precision, recall and worst mistakes, and draw its confusion matrix."""
    device = pick_device(args.device)
    run = load_finished(args.run)
    model, sample, notes = run.model.to(device), _sample(run, args), sys.stderr if args.json else sys.stdout
    if args.affine:
        say("The images are affinely distorted.", notes)
        sample = sample.distorted()
    result = sample.evaluate(model)
    lines = json.dumps(result.to_dict(args.mistakes)) if args.json else result.report(args.mistakes)
    for line in lines.split("\n"):
        say(line)
    pictures = {args.confusion or args.run / CONFUSION: drawing.confusion(result.confusion, result.classes)}
    if isinstance(model, DecodingClassifier):
        pictures[args.run / RECONSTRUCTIONS] = reconstructions.side_by_side(model, sample)
        pictures[args.run / DIMENSIONS] = reconstructions.dimensions(model, sample)
    for path, picture in pictures.items():
        try:
            drawing.save(picture, path)
            say(f"Wrote {path}", notes)
        except TrainingError:
            if path == args.confusion:  # the others were not asked for, and a run may be read-only
                raise
            say(f"Left out {path}, which cannot be written.", notes)


def add_predict_flags(parser: argparse.ArgumentParser) -> None:
    _add_run(parser)
    parser.add_argument("images", nargs="+", metavar="FILE_OR_FOLDER")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a list of path, label and probability")
    form.add_argument("--csv", action="store_true", help="print CSV, in UTF-8; add > FILE.csv to save it")
    about = "save there, for each image, a picture of the regions that voted for its class"
    parser.add_argument("--regions", type=_flags.path, metavar="DIR", help=about)
    _flags.add_skip(parser)
    _flags.add_device(parser)


def _print_csv(predictions: list[Prediction]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Prediction._fields)
    writer.writerows((inert(path), inert(label), f"{chance:.6f}") for path, label, chance in predictions)
    if not hasattr(sys.stdout, "buffer"):
        print(text.getvalue(), end="")
        return
    # Excel reads UTF-8 as such only after a byte-order mark, which other programs do better without.
    sys.stdout.flush()
    sys.stdout.buffer.write(
        text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", "replace")
    )
    sys.stdout.buffer.flush()


def predict(args: argparse.Namespace) -> None:
    """Print the class of each image."""
    device = pick_device(args.device)
    model = load_model(args.run).to(device)
    predictions = model.predict(args.images, skip_unreadable=bool(args.skip_unreadable))
    if args.json:
        print(json.dumps([each._asdict() for each in predictions], indent=1), flush=True)
    elif args.csv:
        _print_csv(predictions)
    else:
        rows = [(path, label, f"{chance:.1%}") for path, label, chance in predictions]
        for line in table(Prediction._fields, rows, numbers=1):
            say(line)
    if args.regions:
        seen: Counter[str] = Counter()
        for each in predictions:
            stem = Path(each.path).stem[:60]
            seen[stem.casefold()] += 1
            number = f"-{seen[stem.casefold()]}" if seen[stem.casefold()] > 1 else ""
            drawing.save(model.regions(each.path), args.regions / f"{stem}.regions{number}.png")
        say(f"Wrote {len(predictions):,} pictures to {args.regions}", sys.stderr)


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    _add_run(parser)
    parser.add_argument("--out", type=_flags.path, metavar="MODEL.onnx", required=True)


def export(args: argparse.Namespace) -> None:
    """Write a run's model as an ONNX file, with its class names and preprocessing."""
    model, out = load_model(args.run), args.out
    model.export(out)
    shape = ", ".join(map(str, model.image_shape))
    say(
        f"Wrote {out} ({os.path.getsize(out) / 1e6:.1f} MB), and checked it in onnxruntime. "
        f"It takes images of shape (batch, {shape}), from 0 to 1."
    )
