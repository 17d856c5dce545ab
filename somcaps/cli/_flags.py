"""What several commands' flags have in common."""

import argparse
import os
from pathlib import Path
from typing import Any


def path(text: str) -> Path:
    """Read a flag's value as a path."""
    if not text:  # an unset shell variable, which Path would read as the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def add_device(parser: Any) -> None:
    parser.add_argument("--device", help="default: cuda if there is one, else cpu")


def add_skip(parser: Any) -> None:
    about = "go on without the images that cannot be read"
    parser.add_argument("--skip-unreadable", action="store_true", default=None, help=about)


def add_label_column(parser: Any) -> None:
    parser.add_argument(
        "--label-column", metavar="NAME", help="the table's column of labels, if that is unclear"
    )
