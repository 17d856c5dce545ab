"""What the data layer returns and raises."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from somcaps._checks import one_line

ONE_LABEL = "somcaps trains classifiers, with one label an image, and does no regression or multi-label task"


class Message(Exception):
    """One printable line, and under it a line for each of the ``details``."""

    def __init__(self, message: str, details: Iterable[str] = ()) -> None:
        super().__init__(one_line(message))
        self.details = tuple(map(one_line, details))

    def __str__(self) -> str:
        return "\n  ".join([self.args[0], *self.details])


class DataError(Message):
    """Data is missing or unusable. A line names the file and the cause; ``details`` may list more."""


class DataWarning(Message, UserWarning):
    """The data can be used, but something in it was skipped or may mislead."""


class SampleWarning(UserWarning):
    """The full MNIST was out of reach, so the small bundled sample was loaded in its place."""


class Split(NamedTuple):
    """Labelled images.

    Attributes:
        images: Pixels, uint8 of shape ``(N, C, H, W)``.
        labels: Class indices, int64 of shape ``(N,)``.
    """

    images: Tensor
    labels: Tensor


class Pairs(NamedTuple):
    """Images of two overlapping objects.

    Attributes:
        images: The overlays, uint8 of shape ``(N, 1, H, W)``.
        labels: The two classes in each, int64 of shape ``(N, 2)``.
        parts: Each object alone, in the order of ``labels``, uint8 of shape ``(N, 2, H, W)``.
    """

    images: Tensor
    labels: Tensor
    parts: Tensor


@dataclass(frozen=True, eq=False)
class Dataset:
    """A data set in memory.

    Attributes:
        name: The name that was given to `load`.
        train: The training split.
        test: The test split.
        classes: The name of each class index.
        source: The folder that the files are in, or ``"bundled sample"``.
        is_sample: Whether this is the bundled sample and not the full set.
        canonical: Whether every file matches its published checksum.
        info: For smallNORB, each image's instance, elevation, azimuth and lighting, int64 of shape
            ``(N, 4)``, under ``"train"`` and ``"test"``.
    """

    name: str
    train: Split = field(repr=False)
    test: Split = field(repr=False)
    classes: tuple[str, ...]
    source: str
    is_sample: bool
    canonical: bool
    info: dict[str, Tensor] = field(default_factory=dict, repr=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"info": {}} | state)  # older pickles lack it
