"""The launches for one shape of layer, worked out once. They depend on no timing, so results repeat."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from somcaps.ops.gpu.launching import Launch, blocks, padded, precision, shared_memory


class Tile(NamedTuple):
    """A product's samples and columns in a tile, Triton's options, and how many programs to aim for."""

    samples: int
    columns: int
    warps: int
    stages: int
    programs: int


#: Chosen so that nothing spills, and not by time. `python -m benchmarks.tiles` times others on a GPU.
TILES = {
    "similarity": Tile(64, 64, 4, 2, 256),
    "gather": Tile(64, 64, 4, 1, 512),
    "scatter": Tile(64, 64, 4, 2, 256),
    "outer": Tile(32, 64, 4, 2, 512),
}
# A loop is split, at the price of a launch to add its parts up, only into pieces at least this long.
_SHORTEST = 16


def split(across: int, along: int, programs: int, shortest: int = _SHORTEST) -> tuple[tuple[int, int], int]:
    """Return a grid of ``across`` programs for each part of a loop of ``along`` turns, and a part's turns."""
    span = max(blocks(along, max(programs // across, 1)), shortest)
    return (across, blocks(along, span)), span


class Plan:
    """Makes each launch for B samples of I children of size K, T types, and J parents of size D."""

    def __init__(self, shape: tuple[int, ...], precision: str, device: torch.device) -> None:
        self.B, self.I, self.K, self.J, self.D, self.T = shape
        self.DT, self._device = min(padded(self.D, 16), 32), device
        self._sizes: dict[str, Any] = {"B": self.B, "I": self.I, "J": self.J, "K": self.K, "D": self.D}
        self._sizes |= {"DT": self.DT, "PRECISION": precision}
        self._launches: dict[tuple[Any, ...], Launch] = {}

    def launch(self, *name_and_options: Any) -> Launch:
        """Return what the method of this name makes of these options."""
        if (found := self._launches.get(name_and_options)) is None:
            name, *options = name_and_options
            found = self._launches[name_and_options] = getattr(self, f"_{name}")(*options)
        return found

    def _tiles(self, name: str) -> tuple[int, int, int, dict[str, Any]]:
        """Return the tiles of samples and of children, the programs to aim for, and the constants."""
        tile, width = TILES[name], padded(self.K)
        children = max(tile.columns // width, 1)
        fixed: dict[str, Any] = {"BT": tile.samples, "IT": children, "KT": width}
        fixed |= {"num_warps": tile.warps, "num_stages": tile.stages}
        if name != "outer":
            fixed["types"] = None if self.T == self.I else self.T
        return blocks(self.B, tile.samples), blocks(self.I, children), tile.programs, self._sizes | fixed

    def _similarity(self, softmax: bool) -> Launch:
        samples, children, programs, fixed = self._tiles("similarity")
        grid, span = split(samples * children, self.J, 1 if softmax else programs, 1)
        return Launch("products:similarity", grid, span=span, SOFTMAX=softmax, **fixed)

    def _gather(self) -> Launch:
        samples, children, programs, fixed = self._tiles("gather")
        grid, span = split(samples * self.J * blocks(self.D, self.DT), children, programs, 2)
        return Launch("products:gather", grid, span=span, **fixed)

    def _scatter(self, steps: int, first: int) -> Launch:
        samples, children, programs, fixed = self._tiles("scatter")
        grid, span = split(samples * children, self.J, programs)
        return Launch("products:scatter", grid, span=span, STEPS=steps, FIRST=first, **fixed)

    def _outer(self, steps: int, first: int) -> Launch:
        samples, _, programs, fixed = self._tiles("outer")
        # Children that are a whole number of tiles and of types apart have the same matrices.
        period = None if self.T == self.I else math.lcm(self.T, fixed["IT"])
        across = blocks(period or self.I, fixed["IT"]) * self.J * blocks(self.D, self.DT)
        grid, span = split(across, samples * blocks(self.I, period or self.I), programs)
        return Launch("products:outer", grid, period=period, span=span, STEPS=steps, FIRST=first, **fixed)

    def _compete(self, parents: int, shared: bool, ranks: int, winners: str, use_similarity: bool) -> Launch:
        rounds, held, width = self.J if shared else 1, padded(parents, 16), padded(self.K, 16)
        # The largest tile of samples that fits in shared memory beside the map. Three TF32 products hold each
        # factor in two parts, of four bytes an entry.
        room = shared_memory(self._device) // 8 - held * width
        samples = next((samples for samples in (64, 32) if samples * max(held, width) < room), 16)
        grid, span = split(self.I * rounds, blocks(self.B, samples), 1024, 2)
        fixed = self._sizes | {"BT": samples, "KT": width, "num_stages": 1}
        fixed |= {"J": parents, "JT": held, "DT": max(4096 // (held * width), 1)}
        options = {"SHARED": shared, "RANKS": ranks, "WINNERS": winners, "USE_SIMILARITY": use_similarity}
        return Launch("maps:compete", grid, rounds=rounds, span=span, **fixed, **options)

    def _rows(self, kernel: str, norm: str | None, accumulate: bool | None = None) -> Launch:
        options = {} if accumulate is None else {"ACCUMULATE": accumulate}
        return rows(kernel, self.B * self.J, self.D, 128, NORM=norm, **options)


def rows(kernel: str, count: int, dim: int, entries: int, **fixed: Any) -> Launch:
    """Return a launch of `kernels.rows`, with about this many entries for each program."""
    each = max(entries // padded(dim), 1)
    return Launch(f"rows:{kernel}", (blocks(count, each), 1), D=dim, RT=each, DT=padded(dim), **fixed)


@lru_cache(256)
def _plan(children: torch.Size, weight: torch.Size, precision: str, device: torch.device, dtype: Any) -> Plan:
    return Plan((*children, *weight[:3]), precision, device)


def plan(children: Tensor, weight: Tensor) -> Plan:
    """Return the plan for these factors."""
    return _plan(children.shape, weight.shape, precision(), children.device, children.dtype)
