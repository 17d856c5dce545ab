"""What a router returns, and how the next layer reads it."""

from typing import NamedTuple

from torch import Tensor

from somcaps._saving import allow_saving


class Routed(NamedTuple):
    """The output of a router.

    Attributes:
        scores: Evidence for each parent, shape ``(batch, parents)``.
        capsules: The parent capsules, shape ``(batch, parents, dim)``.
    """

    scores: Tensor
    capsules: Tensor


class MapRouted(Routed):
    """A `Routed` whose capsules are a shared map, and so say nothing about the sample."""

    __slots__ = ()


allow_saving(Routed)
allow_saving(MapRouted)


def capsules_of(x: Tensor | Routed) -> Tensor:
    """Return the capsules in ``x`` for a further layer, refusing those of a shared map."""
    if isinstance(x, MapRouted):
        raise ValueError(
            "this SOMRouting's capsules are its map, the same for every sample, so nothing can be built on "
            "them; give it capsules='pose', or use PerSampleSOMRouting if its metric is 'euclidean'"
        )
    return x.capsules if isinstance(x, Routed) else x
