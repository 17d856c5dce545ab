"""A vector quantiser whose codebook is a self-organising map."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from somcaps._checks import (
    check_choice,
    check_dtype,
    check_flag,
    check_int,
    check_mask,
    check_number,
    check_vectors,
)
from somcaps._options import Option
from somcaps._precision import autocasting, no_autocast, wide_dtype, widen
from somcaps._saving import allow_saving
from somcaps._state import MovingMap
from somcaps.functional.lattice import TOPOLOGIES, Topology, check_wrap, spreader
from somcaps.ops.codebook import average, revive, tally
from somcaps.ops.modes import free_to_read
from somcaps.ops.nearest import nearest
from somcaps.ops.norms import normalize
from somcaps.ops.recomputation import read_map
from somcaps.ops.sync import add_across_ranks
from somcaps.routing.som_rule import check_lattice

#: A code is dead once it has won none of this many features for each code.
_PATIENCE = 16
_kept_spreader = lru_cache(8)(spreader)


class Quantized(NamedTuple):
    """The output of `SOMQuantizer`.

    Attributes:
        vectors: The nearest codes, ``(..., dim)``, with a straight-through gradient; 0 where masked.
        indices: Their row-major indices, ``(...)``; -1 where masked.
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


class SOMQuantizer(MovingMap):
    """Replace each feature by the nearest code of a self-organising map.

    In training, each forward pass then moves the codes, without gradient. A code is a moving average of the
    features that it wins and, with less weight, of those that its neighbours on the lattice win. So
    neighbouring indices decode alike. The first batch places all codes, and a code that has long won nothing
    moves in with the neighbour that fits worst.

    A small batch counts as a fraction of a step. A whole step takes a feature for every eight codes while the
    radius falls, and one for each code afterwards.

    Args:
        dim: The size of a feature.
        lattice: ``(rows, columns)`` of codes. One row makes a chain.
        metric: "cosine" gives the features and the codes unit length first.
        radius: The final width of the neighbourhood, in steps of the lattice. A wider one orders the codes
            better and fits worse. At 0 the lattice plays no part, and codes may die.
        anneal_steps: Steps in which the width falls to ``radius``, from a quarter of the longer side.
        decay: The share of the moving averages that outlasts a step.
        topology: "hexagonal" gives a code six neighbours.
        wrap: Join the lattice's opposite edges, into a torus or a ring.
        frozen: Keep the codebook still in training mode too.
        sync: Add the update up over all processes of the default group, if there is one.

    Each option from ``radius`` on is also an attribute, which may be set between steps.

    Shape:
        - features: ``(..., dim)``.
        - mask: ``(...)``, True where a feature is present.
        - output: `Quantized` ``(vectors, indices, loss)``, in the features' type, or float32 under autocast.

    Attributes:
        codebook: The codes, ``(rows * columns, dim)``: a buffer, never below float32.
        skipped_updates: Updates dropped because they were not finite.

    Examples:
        >>> quantizer = SOMQuantizer(16, (32, 32)).eval()
        >>> vectors, indices, loss = quantizer(torch.randn(4, 49, 16))
        >>> indices.shape, torch.equal(quantizer.decode(indices), vectors)
        (torch.Size([4, 49]), True)
    """

    dim: int
    lattice: tuple[int, int]
    metric: str
    radius: float
    anneal_steps: int
    decay: float
    topology: Topology = "rectangular"
    wrap: bool = False
    codebook: Tensor
    mass: Tensor
    #: The features learnt from, counting at most `_full_step` in a batch.
    clock: Tensor
    #: The features since each code last won.
    idle: Tensor

    _wide = ("codebook", "mass")
    _options: ClassVar = {
        "dim": Option(check_int, fixed=True),
        "lattice": Option(check_lattice, fixed=True),
        "metric": Option(check_choice, ("euclidean", "cosine"), fixed=True),
        "radius": Option(check_number, 0),
        "anneal_steps": Option(check_int, 0),
        "decay": Option(_check_decay),
        "topology": Option(check_choice, TOPOLOGIES),
        "wrap": Option(check_flag),
    }

    def __init__(
        self,
        dim: int,
        lattice: tuple[int, int],
        *,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        radius: float = 0.3,
        anneal_steps: int = 50,
        decay: float = 0.8,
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
        self._dtype = check_dtype(dtype) or torch.get_default_dtype()  # of what `decode` returns
        mass = torch.empty(self.num_codes, device=device, dtype=wide_dtype(dtype))
        self.register_buffer("codebook", mass.new_empty(self.num_codes, self.dim))
        self.register_buffer("mass", mass)
        self.register_buffer("clock", mass.new_empty((), dtype=torch.int64))
        self.register_buffer("idle", torch.empty_like(mass, dtype=torch.int64))
        self.reset_parameters()

    @property
    def num_codes(self) -> int:
        """The number of codes."""
        return self.lattice[0] * self.lattice[1]

    @property
    def _full_step(self) -> int:
        return (self.num_codes + 7) // 8

    def reset_parameters(self) -> None:
        """Forget the codebook and the schedule, so that the next batch starts the map again."""
        # Without mass, these codes only share out the first batch, by its directions.
        self.codebook.copy_(normalize(torch.randn_like(self.codebook), "unit"))
        self.codebook.mul_(1.0 if self.metric == "cosine" else 0.01)
        for state in (self.mass, self.clock, self.idle):
            state.zero_()
        self._begin()

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Quantized:
        if check_vectors("features", features).shape[-1:] != (self.dim,):
            raise ValueError(f"features must have shape (..., {self.dim}), got {tuple(features.shape)}")
        if features.device != self.codebook.device:
            raise ValueError(
                f"features must be on the layer's device, {self.mass.device}, got {features.device}"
            )
        x = widen(features)
        dtype = x.dtype if autocasting(x.device) else features.dtype
        if mask is not None:
            x = torch.where(check_mask(mask, x.shape[:-1])[..., None], x, 0.0)
        if self.metric == "cosine":
            x = normalize(x, "unit")
        updating = self.moves
        codebook = read_map(self.codebook, self._updates, updating)
        points = x.detach().reshape(-1, self.dim)
        winners = nearest(points, codebook)[:, 0]
        indices, codes = winners.reshape(x.shape[:-1]), embedding(winners, codebook).reshape(x.shape)
        present = torch.ones_like(winners, dtype=codebook.dtype)
        if mask is not None:
            indices, codes = torch.where(mask, indices, -1), torch.where(mask[..., None], codes, 0.0)
            present = mask.reshape(-1).to(codebook.dtype)
        errors = (x - codes).square().reshape(-1, self.dim).sum(1)
        if updating:
            with no_autocast(x.device):
                points, misses = points.to(codebook.dtype), errors.detach().to(codebook.dtype)
                self._learn(codebook, tally(points, winners, misses, present, self.num_codes))
        loss = errors.sum() / (present.sum().clamp_min(1) * self.dim)
        return Quantized((codes + (x - x.detach())).to(dtype), indices, loss.to(dtype))

    def _learn(self, codebook: Tensor, tallies: Tensor) -> None:
        """Take one step, unless the batch was empty or the result is not finite."""
        if self.sync:
            codebook, (tallies,) = add_across_ranks(codebook, [tallies])
        # Where values are free to read, the final neighbourhood is reused and needless reviving skipped.
        wins, eager = tallies[:, 0, -1].long(), free_to_read(tallies)
        count = wins.sum()
        idle = torch.where(wins > 0, 0, self.idle + count)
        settled = self.clock >= self.anneal_steps * self._full_step
        make, radius = (
            (_kept_spreader, self.radius) if eager and settled else (spreader, self.current_radius())
        )
        spread = make(self.lattice, self.topology, radius, self.wrap, codebook.dtype, codebook.device)
        share = count.to(codebook.dtype) / torch.where(settled, self.num_codes, self._full_step)
        keep = (share.new_zeros(()) + self.decay) ** share.clamp_max(1)
        moved, mass = average(codebook, self.mass, tallies, spread, keep)
        dead = idle > _PATIENCE * self.num_codes
        if not eager or dead.any():
            moved = revive(moved, tallies, dead & settled & (radius > 0), self.lattice, self.wrap)
        if self.metric == "cosine":
            moved = normalize(moved, "unit")
        finite = moved.abs().amax().isfinite()
        taken = finite & (count > 0)
        self.codebook.copy_(torch.where(taken, moved, codebook))
        self.mass.copy_(torch.where(taken, mass, self.mass))
        self.idle.copy_(torch.where(taken, idle, self.idle))
        self.clock.add_(taken * count.clamp_max(self._full_step))
        self.skipped_updates.add_(~finite)
        self._updates.add_(1)

    def current_radius(self) -> Tensor:
        """Return the width of the neighbourhood in the next step."""
        final = self.mass.new_zeros(()) + self.radius  # a sum, which a compiler follows through a schedule
        if self.anneal_steps == 0:
            return final
        done = (self.clock.to(final.dtype) / (self.anneal_steps * self._full_step)).clamp_max(1)
        return final.clamp_min(max(self.lattice) / 4) ** (1 - done) * final**done

    def decode(self, indices: Tensor) -> Tensor:
        """Return the codes ``(..., dim)`` of indices ``(...)``. The index -1 gives zeros."""
        indices = self._checked(indices)
        codes = embedding(torch.where(indices == -1, 0, indices), self.codebook)
        return torch.where(indices[..., None] == -1, 0.0, codes).to(self._dtype)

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

    def _checked(self, indices: Any) -> Tensor:
        """Return the indices as int64. Their range is checked only where that waits for no device."""
        kind = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        if isinstance(kind, str) or kind.is_floating_point or kind.is_complex or kind == torch.bool:
            raise TypeError(f"indices must be an integer tensor, got {kind}")
        indices = indices.long()
        if free_to_read(indices) and (wrong := (indices < -1) | (indices >= self.num_codes)).any():
            raise ValueError(f"indices must be from -1 to {self.num_codes - 1}, got {int(indices[wrong][0])}")
        return indices

    def _admit(self, name: str, value: Any) -> None:
        if name in ("topology", "wrap"):
            layout: dict[str, Any] = {"topology": self.topology, "wrap": self.wrap, name: value}
            check_wrap(self.lattice, **layout)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SOMQuantizer":
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.codebook.device)).dtype
        return super()._apply(fn, recurse)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **named: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **named)
        if prefix + "codebook" in state_dict and local_metadata.get("assign_to_params_buffers"):
            self._dtype = state_dict[prefix + "codebook"].dtype

    def extra_repr(self) -> str:
        defaults = SOMQuantizer.__init__.__kwdefaults__ or {}
        names = [name for name in self._known if name in defaults and getattr(self, name) != defaults[name]]
        return ", ".join([f"{self.dim}, {self.lattice}", *[f"{n}={getattr(self, n)!r}" for n in names]])
