"""A router that holds a map of parents."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from somcaps._checks import check_dtype
from somcaps._precision import widen
from somcaps.routing.base import Router


class MapRouter(Router):
    """A router that starts from a map of parents: a buffer, drawn from U(-1, 1), never below float32."""

    takes_shared_votes = True
    parents: Tensor

    def __init__(
        self,
        num_parents: int,
        dim: int,
        *,
        total_weight: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_parents, dim, total_weight=total_weight)
        parents = torch.empty(num_parents, dim, device=device, dtype=check_dtype(dtype))
        self.register_buffer("parents", widen(parents))

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.parents, -1.0, 1.0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MapRouter":
        # `.half()` would round the map, and then round every small update away.
        before = self.parents
        super()._apply(fn, recurse)
        if self.parents.element_size() < 4:
            self.parents = before.to(self.parents.device, torch.float32)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.parents.element_size() < 4:  # `assign=True` takes the stored type
            self.parents = widen(self.parents)
