"""The state of a module that holds a map: its nodes, the options that give them meaning, and its counters."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from somcaps._checks import check_flag
from somcaps._options import Configured, Option
from somcaps._precision import widen
from somcaps._saving import upgrade_state

# A state dict holds an option as the index of its value here, so a new value goes at the end.
_VALUES: dict[str, tuple[Any, ...]] = {
    "metric": ("dot", "euclidean", "cosine"),
    "topology": ("rectangular", "hexagonal"),
    "wrap": (False, True),
    "parent_norm": (None, "squash", "tanh", "unit"),
    "reduction": ("mean", "sum"),
    "capsules": ("map", "pose"),
}


class MapModule(Configured):
    """A module with a map, which stays in float32 or wider and is not loaded where it would be misread.

    Attributes:
        settings: The lattice's rows and columns, then the other options that give the nodes their meaning,
            as integers. Being a buffer, it passes through safetensors.
    """

    #: The buffers that 16 bits would spoil, the nodes first.
    _wide: ClassVar[tuple[str, ...]]
    _stored: ClassVar[tuple[str, ...]] = ("metric", "topology", "wrap")
    lattice: Any
    settings: Tensor

    def encode_settings(self, **changes: Any) -> Tensor:
        """Return the ``settings`` of this module, or of one like it with some other options."""
        options = {name: getattr(self, name) for name in ("lattice", *self._stored)} | changes
        codes = [_VALUES[name].index(options[name]) if name in self._stored else -1 for name in _VALUES]
        nodes = getattr(self, self._wide[0])
        return torch.tensor([*(options["lattice"] or (0, 0)), *codes], device=nodes.device)

    def _begin(self) -> None:
        """Make the buffers that go with new nodes."""
        with torch.inference_mode(False):  # or a load in inference mode would end all training
            self.register_buffer("settings", self.encode_settings())

    def _take_settings(self, stored: dict[str, Any]) -> None:
        """Refuse nodes that were learnt under another metric or, if we have one, on another lattice."""
        names = ("metric",) if self.lattice is None else ("metric", "lattice", "topology", "wrap")
        if differing := [name for name in names if getattr(self, name) != stored[name]]:
            wanted = ", ".join(f"{name}={stored[name]!r}" for name in differing)
            got = ", ".join(f"{name}={getattr(self, name)!r}" for name in differing)
            raise RuntimeError(
                f"this state dict holds a map with {wanted}, and the {type(self).__name__} has {got}; build "
                f"it with those options, or copy the nodes alone into its {self._wide[0]}"
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # An option may have been set since the buffer was made, and weight averaging rounds integers down.
        destination[prefix + "settings"] = self.encode_settings()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **named: Any
    ) -> None:
        upgrade_state(self, state_dict, prefix, local_metadata)
        codes = state_dict.get(prefix + "settings")
        if isinstance(codes, Tensor) and codes.shape == self.settings.shape and not codes.is_meta:
            rows, columns, *rest = map(round, codes.tolist())
            options = {
                name: _VALUES[name][code] for name, code in zip(_VALUES, rest, strict=True) if code >= 0
            }
            self._take_settings(options | {"lattice": (rows, columns) if rows else None})
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **named)
        for name in self._buffers.keys() & self._wide:  # `assign=True` takes the stored type
            self._buffers[name] = widen(getattr(self, name))
        if prefix + self._wide[0] in state_dict:
            self._begin()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `.half()` would round the map, and then round every small update away.
        before = {name: getattr(self, name) for name in self._buffers.keys() & self._wide}
        super()._apply(fn, recurse)
        for name, wide in before.items():
            if (narrow := getattr(self, name)).element_size() < 4:
                self._buffers[name] = wide.to(narrow.device, torch.float32)
        return self


class MovingMap(MapModule):
    """A module whose forward pass moves its map. Its counters are not stored, and restart with new nodes."""

    frozen: bool
    sync: bool
    skipped_updates: Tensor
    _updates: Tensor

    _options: ClassVar = {"frozen": Option(check_flag), "sync": Option(check_flag)}

    @property
    def moves(self) -> bool:
        """Whether a forward pass would move the map."""
        return self.training and not self.frozen

    def _counters(self) -> dict[str, tuple[int, ...]]:
        """Return the name and the shape of each counter."""
        return {"skipped_updates": (), "_updates": ()}

    def _begin(self) -> None:
        super()._begin()
        with torch.inference_mode(False):
            for name, shape in self._counters().items():
                self.register_buffer(name, self.settings.new_zeros(shape), persistent=False)

    def _replicate_for_data_parallel(self) -> Any:
        if self.moves:
            warnings.warn(
                f"DataParallel throws away the updates that its replicas make to {type(self).__name__}'s "
                "map; use DistributedDataParallel.",
                stacklevel=2,
            )
        return super()._replicate_for_data_parallel()
