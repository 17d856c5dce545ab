"""A vector quantiser whose codebook is a self-organising map."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from somcaps._checks import check_choice, check_flag, check_floats, check_int, check_number
from somcaps._options import Option, optional
from somcaps._precision import no_autocast, wide_dtype
from somcaps._saving import allow_saving
from somcaps._state import MovingMap
from somcaps.functional.lattice import TOPOLOGIES, Topology, check_wrap, spread
from somcaps.layers._quantizing import Quantizing
from somcaps.ops.codebook import pull, revive, tally
from somcaps.ops.modes import free_to_read
from somcaps.ops.nearest import nearest
from somcaps.ops.norms import normalize
from somcaps.ops.recomputation import read_map
from somcaps.ops.sync import add_across_ranks

#: A code is dead once it has won none of this many features for each code.
_PATIENCE = 16
#: The limits of `SOMQuantizer.rate`.
_SLOWEST, _FASTEST = 1e-4, 2.0
#: The mass and the rate with which given codes start.
_GIVEN_MASS, _GIVEN_RATE = 32.0, 0.02


class Quantized(NamedTuple):
    """The output of `SOMQuantizer` and of `ResidualSOMQuantizer`.

    Attributes:
        vectors: The nearest codes, shaped as the features, with a straight-through gradient; 0 where masked.
        indices: Their row-major indices; -1 where masked and, in eval mode, for a feature that is not finite.
        loss: The mean squared commitment error of the features that are present, unweighted.
    """

    vectors: Tensor
    indices: Tensor
    loss: Tensor


class Usage(NamedTuple):
    """How a set of indices uses a codebook.

    Attributes:
        counts: How often each code occurs, ``(codes,)``.
        used: The share of the codes that occur.
        perplexity: The exponential of the indices' entropy: from 1 up to the number of codes.
    """

    counts: Tensor
    used: Tensor
    perplexity: Tensor


allow_saving(Quantized)
allow_saving(Usage)


def _check_decay(name: str, value: Any) -> float:
    if check_number(name, value, 0) >= 1:
        raise ValueError(f"{name} must be below 1, got {value}")
    return float(value)


class SOMQuantizer(Quantizing, MovingMap):
    """Replace each feature by the nearest code of a self-organising map.

    In training, each forward pass then moves the codes, without gradient. A code is a moving average of the
    features that it wins and, with less weight, of those that its neighbours on the lattice win. The first
    batch places all codes, and a code that has long won nothing moves in with the neighbour that fits worst.

    A small batch counts as a fraction of a step. A whole step takes a feature for every eight codes while the
    radius falls, and one for each code afterwards.

    Args:
        dim: The size of a feature.
        lattice: ``(rows, columns)`` of codes. One row makes a chain.
        metric: "cosine" gives the features and the codes unit length first.
        codebook_dim: The size of a code, if the search is to lie between two learnt linear projections.
        channels_first: The features lie along axis 1, as a convolution gives them.
        radius: The final width of the neighbourhood, in steps of the lattice. A wider one orders the codes
            better and fits worse. At 0 the lattice plays no part, and codes may die.
        anneal_steps: Steps in which the width falls to ``radius``, from a quarter of the longer side.
        decay: The share of the moving averages that outlasts a step. By default it follows the features: the
            codes move fast while those drift, and come to rest when they do.
        topology: "hexagonal" gives a code six neighbours.
        wrap: Join the lattice's opposite edges, into a torus or a ring.
        frozen: Keep the codebook still in training mode too.
        sync: Add the update up over all processes of the default group, if there is one.

    Each option from ``channels_first`` on is also an attribute, which may be set between steps.

    Shape:
        - features: ``(..., dim)``, or ``(batch, dim, ...)`` with ``channels_first``.
        - mask: broadcasts to the other axes, which the indices have too. True where a feature is present.
        - output: `Quantized` ``(vectors, indices, loss)``, in the features' type, or float32 under autocast.

    Attributes:
        codebook: The codes, ``(rows * columns, codebook_dim or dim)``: a buffer, never below float32.
        rate: Without a ``decay``, the share ``exp(-rate)`` of the moving averages outlasts a step.
        skipped_updates: Updates dropped because they were not finite.

    Examples:
        >>> quantizer = SOMQuantizer(16, (32, 32)).eval()
        >>> vectors, indices, loss = quantizer(torch.randn(4, 49, 16))
        >>> indices.shape, torch.equal(quantizer.decode(indices), vectors)
        (torch.Size([4, 49]), True)
    """

    radius: float
    anneal_steps: int
    decay: float | None
    topology: Topology = "rectangular"
    wrap: bool = False
    codebook: Tensor
    mass: Tensor
    #: The features learnt from, counting at most `_full_step` in a batch.
    clock: Tensor
    #: The features since each code last won.
    idle: Tensor
    rate: Tensor
    #: A fading sum of the directions in which recent batches pulled the codebook.
    drift: Tensor
    #: The first of the random codes. If the codebook has another before it learns, it was given.
    drawn: Tensor

    _wide = ("codebook", "mass", "rate", "drift", "drawn")
    _options: ClassVar = {
        "radius": Option(check_number, 0),
        "anneal_steps": Option(check_int, 0),
        "decay": Option(optional, _check_decay),
        "topology": Option(check_choice, TOPOLOGIES),
        "wrap": Option(check_flag),
    }

    def __init__(
        self,
        dim: int,
        lattice: tuple[int, int],
        *,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        codebook_dim: int | None = None,
        channels_first: bool = False,
        radius: float = 0.3,
        anneal_steps: int = 15,
        decay: float | None = None,
        topology: Topology = "rectangular",
        wrap: bool = False,
        frozen: bool = False,
        sync: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._configure(dim=dim, lattice=lattice, metric=metric, radius=radius, anneal_steps=anneal_steps)
        self._configure(decay=decay, topology=topology, wrap=wrap, frozen=frozen, sync=sync)
        self._configure(codebook_dim=codebook_dim, channels_first=channels_first)
        self._build_projections(1, device, dtype)
        mass = torch.empty(self.num_codes, device=device, dtype=wide_dtype(dtype))
        self.register_buffer("codebook", mass.new_empty(self.num_codes, codebook_dim or dim))
        self.register_buffer("mass", mass)
        self.register_buffer("clock", mass.new_empty((), dtype=torch.int64))
        self.register_buffer("idle", torch.empty_like(mass, dtype=torch.int64))
        self.register_buffer("rate", mass.new_empty(1))  # torch.compile drops writes to a float64 scalar
        self.register_buffer("drift", torch.empty_like(self.codebook))
        self.register_buffer("drawn", torch.empty_like(self.codebook[0]))
        self.reset_parameters()

    @property
    def _full_step(self) -> int:
        return (self.num_codes + 7) // 8

    def reset_parameters(self) -> None:
        """Forget the codebook and the schedule, so that the next batch starts the map again."""
        # Without mass, these codes only share out the first batch, by its directions.
        length = 1.0 if self.metric == "cosine" else 0.01
        self._restart(length * normalize(torch.randn_like(self.codebook), "unit"))
        for projection in (self.project_in, self.project_out):
            if projection is not None:
                projection.reset_parameters()

    def start(self, codes: Tensor) -> None:
        """Go on from these codes, which have the shape of ``codebook``. They keep their indices."""
        if not check_floats("codes", codes, self.codebook.shape).isfinite().all():
            raise ValueError("codes must be finite, got NaN or infinity")
        codes = codes.detach().to(self.codebook)
        self._restart(normalize(codes, "unit") if self.metric == "cosine" else codes)
        self._adopt(self.clock == 0)

    def _restart(self, codes: Tensor) -> None:
        self.codebook.copy_(codes)
        self.drawn.copy_(codes[0])
        self.rate.fill_(_FASTEST)
        for state in (self.mass, self.clock, self.idle, self.drift):
            state.zero_()
        self._begin()

    def _adopt(self, given: Tensor) -> None:
        """If the new codes were ``given``, skip the annealing and the fast start, which would erase them."""
        self.clock.add_(given, alpha=max(1, self.anneal_steps * self._full_step))
        self.mass.add_(given, alpha=_GIVEN_MASS)
        self.rate.add_(given, alpha=_GIVEN_RATE - _FASTEST)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Quantized:
        return Quantized(*self._answer(features, mask))

    def _quantize(self, x: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        x = normalize(x, "unit") if self.metric == "cosine" else x
        codes, indices = self.match(x, present)
        offsets = x - codes
        self.learn(indices, offsets)
        return codes + (x - x.detach()), indices, offsets.square().sum()

    def match(self, rows: Tensor, present: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the nearest code of each row, and its index: the first half of a forward pass."""
        codebook = read_map(self.codebook, self._updates, self.moves)
        indices = nearest(rows, codebook)[:, 0]
        codes = embedding(indices, codebook)
        if present is None:
            return codes, indices
        return torch.where(present[:, None], codes, 0.0), torch.where(present, indices, -1)

    def learn(self, indices: Tensor, offsets: Tensor) -> None:
        """If the codebook `moves`, take a step towards the rows that lie at ``offsets`` from these codes."""
        if self.moves:
            with no_autocast(offsets.device):
                self._step(tally(self.codebook, indices, offsets.detach().to(self.codebook.dtype)))

    def _step(self, tallies: Tensor) -> None:
        """Take one step, unless the batch was empty or the result is not finite."""
        codebook, placing = self.codebook, self.clock == 0
        if not free_to_read(placing) or placing:
            self._adopt(placing & (codebook[0] != self.drawn).any())
        if self.sync:
            codebook, (tallies,) = add_across_ranks(codebook, [tallies])
        wins = tallies[:, 0, -1].long()
        count, settled = wins.sum(), self.clock >= self.anneal_steps * self._full_step
        whole = torch.where(settled, self.num_codes, self._full_step)
        share = (count.to(codebook.dtype) / whole).clamp_max(1)
        offsets, weights = pull(codebook, tallies, self._spread)
        new = {"idle": (self.idle + count).masked_fill_(wins > 0, 0)}
        if self.decay is None:
            new["rate"], new["drift"] = self._follow(offsets, share)
            keep = torch.exp(-share * new["rate"])
            # Aiming ahead keeps up with a young encoder. Codes that trail it hide its finer dimensions.
            offsets = offsets.addcmul(offsets, new["rate"].masked_fill(placing, 0), value=0.25)
        else:
            keep = (share.new_zeros(()) + self.decay) ** share
        new["mass"] = weights.addcmul(keep, self.mass).clamp_min(1e-19)
        moved = codebook.addcdiv(offsets, new["mass"][:, None])
        dead = new["idle"] > _PATIENCE * self.num_codes
        if self.radius > 0 and (not free_to_read(dead) or dead.any()):
            moved = revive(moved, tallies, dead & settled, self.lattice)
        if self.metric == "cosine":
            moved = normalize(moved, "unit")
        finite = torch.linalg.vector_norm(moved, torch.inf) < torch.inf  # an empty batch has given 0 / 0
        self.codebook.copy_(torch.where(finite, moved, codebook))
        for name, value in new.items():
            getattr(self, name).copy_(torch.where(finite, value, getattr(self, name)))
        self.clock.add_(finite * count.clamp_max(self._full_step))
        self.skipped_updates.add_((count > 0) & ~finite)
        self._updates.add_(1)

    def _spread(self, x: Tensor) -> Tensor:
        return spread(x, self.lattice, self.topology, self.current_radius(), self.wrap)

    def _follow(self, offsets: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next ``rate`` and ``drift``, given the batch's pull and its share of a whole step.

        Batches that pull the same way show that the codes trail the features, and raise the rate. Once
        their pulls are only noise, it falls.
        """
        direction = offsets / torch.linalg.vector_norm(offsets).clamp_min(1e-19)
        agreement = (direction * self.drift).sum() - 0.06
        rate = self.rate * torch.exp(share * agreement * (self.rate + 0.5) * 0.1)
        return rate.clamp(_SLOWEST, _FASTEST), direction.addcmul(0.8**share, self.drift)

    def current_radius(self) -> Tensor:
        """Return the width of the neighbourhood in the next step."""
        final = self.mass.new_zeros(()) + self.radius  # a sum, which a compiler follows through a schedule
        if self.anneal_steps == 0:
            return final
        done = (self.clock.to(final.dtype) / (self.anneal_steps * self._full_step)).clamp_max(1)
        return final.clamp_min(max(self.lattice) / 4) ** (1 - done) * final**done

    def decode(self, indices: Tensor) -> Tensor:
        """Return the vectors that go with these indices. The index -1 gives zeros."""
        return self._as_features(self.look_up(indices), self._dtype)

    def look_up(self, indices: Tensor) -> Tensor:
        """Return the rows of ``codebook`` at these indices, with no projection. The index -1 gives zeros."""
        indices = self._checked(indices)
        codes = embedding(torch.where(indices == -1, 0, indices), self.codebook)
        return torch.where(indices[..., None] == -1, 0.0, codes)

    def coordinates(self, indices: Tensor) -> Tensor:
        """Return each index's row and column on the lattice, ``(..., 2)``. The index -1 gives (-1, -1)."""
        indices, columns = self._checked(indices)[..., None], self.lattice[1]
        return torch.where(indices == -1, -1, torch.cat([indices // columns, indices % columns], -1))

    def usage(self, indices: Tensor) -> Usage:
        """Return the `Usage` ``(counts, used, perplexity)`` of indices of any shape, skipping -1."""
        indices = self._checked(indices).flatten()
        counts = indices.new_zeros(self.num_codes + 1).index_add(0, indices + 1, torch.ones_like(indices))[1:]
        entropy = torch.special.entr(counts / counts.sum().clamp_min(1)).sum()
        return Usage(counts, (counts > 0).sum() / self.num_codes, entropy.exp())

    def _admit(self, name: str, value: Any) -> None:
        if name in ("topology", "wrap"):
            layout: dict[str, Any] = {"topology": self.topology, "wrap": self.wrap, name: value}
            check_wrap(self.lattice, **layout)
