"""The command line: ``somcaps train``, ``evaluate``, ``predict``, ``export`` and ``check``."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import somcaps
from somcaps.cli import _check, _train, _use
from somcaps.datasets import DataError, DataWarning, SampleWarning
from somcaps.training.error import TrainingError
from somcaps.training.folders import CHECKPOINT
from somcaps.training.processes import is_leader, process_group, say, wait_for_all
from somcaps.training.text import quoted

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="somcaps", description=somcaps.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"somcaps {somcaps.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags, action in (
        ("train", _train.add_flags, _train.train),
        ("evaluate", _use.add_evaluate_flags, _use.evaluate),
        ("predict", _use.add_predict_flags, _use.predict),
        ("export", _use.add_export_flags, _use.export),
        ("check", _check.add_flags, _check.check),
    ):
        about = action.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        add_flags(command)
        command.set_defaults(action=action, parser=command)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def parse() -> argparse.Namespace:
        words = list(sys.argv[1:] if argv is None else argv)
        args, rest = _parser().parse_known_args(words)
        if rest:  # flags may stand between the paths, which a parser with subcommands does not allow
            args = args.parser.parse_intermixed_args(words[1:], argparse.Namespace(command=args.command))
        if args.command == "train":
            _train.check_usage(args)
        return args

    if is_leader():
        return parse()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return parse()


def _complain(kind: str, message: object) -> None:
    first, *details = str(message).split("\n")
    for line in (f"somcaps: {kind}: {first}", *details):
        say(line, sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = argparse.Namespace(command=None)

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if category is SampleWarning and args.command == "train":
            say(f"Note: {message}")
        else:
            _complain("warning", message)

    # torchrun kills every process when one fails, so none may leave before the leader has said why.
    with process_group(), warnings.catch_warnings():
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = show
        try:
            args = _parse(argv)
            args.action(args)
        except SystemExit:
            wait_for_all()
            raise
        except (DataError, TrainingError) as error:
            _complain("error", error)
            wait_for_all()
            return 1
        except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            message = "somcaps: interrupted."
            if args.command == "train" and args.out is not None and os.path.exists(args.out / CHECKPOINT):
                message += f" Go on with: somcaps train --resume --out {quoted(args.out)}"
            say(message, sys.stderr)
            return 130
    return 0
