"""Labelled images that have been found, but not yet decoded."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


class Example(NamedTuple):
    """One image: how messages name it, a path, bytes, Pillow image or array ``(C, H, W)``, and its class."""

    name: str
    picture: Any
    label: str


@dataclass(frozen=True)
class Stream:
    """Examples that are read as they are needed, anew on each pass."""

    read: Callable[[], Iterator[Example]]

    def __iter__(self) -> Iterator[Example]:
        return self.read()


@dataclass(frozen=True)
class Collection:
    """The examples of each split.

    Attributes:
        source: Where they are, for messages.
        classes: The order of the classes, if the source gives one.
        numbered: Whether the labels are integers, to be sorted as such.
    """

    source: str
    parts: dict[str, Iterable[Example]]
    classes: tuple[str, ...] | None = None
    numbered: bool = False


def clean(text: str) -> str:
    """Trim a name, and spell its spaces and accents one way: macOS stores an accent apart."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip("\ufeff\x1a\0").strip()


def some(names: Iterable[str], most: int = 5) -> str:
    """Return the first few names, quoted, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more
