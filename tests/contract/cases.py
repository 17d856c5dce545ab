"""How a line of the registry becomes cases: a way to build a layer, and an input for it."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from somcaps import CapsuleLayer, ReducedVotes, SharedVotes

# All different, so that a swapped axis cannot pass.
CHILDREN, CHILD_DIM, PARENTS, DIM, M = 5, 3, 4, 6, 2
BATCH = 7
# The back-end axis. "auto" is the C++ kernels wherever they serve. Triton has tests/gpu.
PATHS = {"fused": "auto", "blocked": "torch", "formed": "reference"}


@dataclass(frozen=True)
class Case:
    name: str
    cls: type
    make: Callable
    example: Callable
    masked: bool = False
    #: "reduced" or "shared" for a router, which `make` puts in a CapsuleLayer.
    votes: str | None = None
    #: A value of `PATHS`.
    backend: str = "auto"
    #: The one case of its line that the slowest checks run on.
    first: bool = True

    @property
    def fused(self):
        return self.backend != "reference"

    def build(self, device, dtype=None, **sizes):
        return self.make(device=device, dtype=dtype, **sizes)

    def inputs(self, device, dtype=None, batch=BATCH):
        made = self.example(batch)
        made = made if type(made) is tuple else (made,)
        return tuple(x.to(device, dtype if x.is_floating_point() else None) for x in made)


def _name(cls, label):
    return f"{cls.__name__}-{label}" if label else cls.__name__


def router(path, *, label=None, **options):
    """Return the cases of a `Router`. ``label`` tells apart two lines of one class."""
    cls = pkgutil.resolve_name(path)

    def make(votes, backend, *, children=CHILDREN, parents=PARENTS, dim=DIM, **factory):
        kind, columns = (SharedVotes, M) if votes == "shared" else (ReducedVotes, parents)
        return CapsuleLayer(
            kind(children, CHILD_DIM, columns, dim, **factory),
            cls(parents, dim, **options, **factory),
            fused=backend != "reference",
            backend=backend,
        )

    return [
        Case(
            f"{_name(cls, label)}-{votes}-{name}",
            cls,
            partial(make, votes, backend),
            lambda batch: torch.randn(batch, CHILDREN, CHILD_DIM),
            masked=True,
            votes=votes,
            backend=backend,
            first=backend == "auto" and votes == "reduced",
        )
        for votes in (("reduced", "shared") if cls.takes_shared_votes else ("reduced",))
        for name, backend in PATHS.items()
    ]


def module(path, *args, example, label=None, build=None, masked=False, **options):
    """Return the case of any other module, built as ``Class(*args, **options, device=, dtype=)``.

    Args:
        example: The shape of one sample, or a function from a batch size to a tensor or a tuple of
            tensors with the batch first, the first of them floating-point.
        label: Tells apart two lines of one class.
        build: For a class that takes other modules, ``lambda cls, **factory: cls(..., **factory)``,
            where ``factory`` holds ``device`` and ``dtype``.
        masked: Whether it takes ``mask=`` over the first two axes of its first input.
    """
    cls = pkgutil.resolve_name(path)
    make = partial(cls, *args, **options) if build is None else partial(build, cls)
    draw = example if callable(example) else lambda batch: torch.randn(batch, *example)
    return [Case(_name(cls, label), cls, make, draw, masked=masked)]
