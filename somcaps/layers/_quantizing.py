"""What both quantisers do around their codes: masks, the channels' axis, projections and types."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from somcaps._checks import check_choice, check_dtype, check_flag, check_int, check_mask, check_vectors
from somcaps._options import Configured, Option, optional
from somcaps._precision import autocasting, widen
from somcaps.ops.modes import free_to_read
from somcaps.routing.som_rule import check_lattice


class Quantizing(Configured):
    """A layer that replaces features by codes. A subclass sees them as rows, in the space of its codes."""

    dim: int
    lattice: tuple[int, int]
    metric: str
    codebook_dim: int | None = None
    channels_first: bool = False
    project_in: nn.Linear | None
    project_out: nn.Linear | None

    _options: ClassVar = {
        "dim": Option(check_int, fixed=True),
        "lattice": Option(check_lattice, fixed=True),
        "metric": Option(check_choice, ("euclidean", "cosine"), fixed=True),
        "codebook_dim": Option(optional, check_int, fixed=True),
        "channels_first": Option(check_flag),
    }

    def _build_projections(self, groups: int, device: Any, dtype: torch.dtype | None) -> None:
        self._dtype = check_dtype(dtype) or torch.get_default_dtype()  # of what `decode` returns
        self.project_in = self.project_out = None
        if self.codebook_dim is not None:  # with no bias, what is masked stays 0
            self.project_in = nn.Linear(self.dim, groups * self.codebook_dim, False, device, dtype)
            self.project_out = nn.Linear(groups * self.codebook_dim, self.dim, False, device, dtype)

    @property
    def num_codes(self) -> int:
        """The number of codes in a codebook."""
        return self.lattice[0] * self.lattice[1]

    def _quantize(self, x: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the vectors and the indices of the rows of ``x``, and their summed squared error."""
        raise NotImplementedError

    def _answer(self, features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the vectors, the indices and the loss."""
        axis = slice(1, 2) if self.channels_first else slice(-1, None)
        if check_vectors("features", features).shape[axis] != (self.dim,):
            wanted = f"(batch, {self.dim}, ...)" if self.channels_first else f"(..., {self.dim})"
            raise ValueError(f"features must have shape {wanted}, got {tuple(features.shape)}")
        if features.device != (device := next(self.buffers()).device):
            raise ValueError(f"features must be on the layer's device, {device}, got {features.device}")
        x = features.movedim(1, -1) if self.channels_first else features
        shape, x, present = x.shape[:-1], x.reshape(-1, self.dim), None
        if mask is not None:
            sizes = list(zip(getattr(mask, "shape", ())[::-1], shape[::-1], strict=False))
            fits = all(got == wanted or got == 1 for got, wanted in sizes)
            fits = fits and isinstance(mask, Tensor) and mask.dim() <= len(shape)
            present = check_mask(mask.expand(shape) if fits else mask, shape).reshape(-1)
            x = torch.where(present[:, None], x, 0.0)
        x = widen(x if self.project_in is None else self.project_in(x))
        vectors, indices, error = self._quantize(x, present)
        if not self.training:  # a valid index would hide a NaN
            indices = torch.where(x.isfinite().all(1).view(-1, *[1] * (indices.dim() - 1)), indices, -1)
        count = torch.sym_max(x.shape[0], 1) if present is None else present.sum().clamp_min(1)
        dtype = widen(features).dtype if autocasting(device) else features.dtype
        vectors = self._as_features(vectors.reshape(*shape, x.shape[1]), dtype)
        return vectors, indices.reshape((*shape, *indices.shape[1:])), (error / count / x.shape[1]).to(dtype)

    def _as_features(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        if self.project_out is not None:
            codes = self.project_out(codes.to(self.project_out.weight.dtype))
        return (codes.movedim(-1, 1) if self.channels_first and codes.dim() > 1 else codes).to(dtype)

    def _checked(self, indices: Any) -> Tensor:
        """Return the indices as int64. Their range is checked only where that waits for no device."""
        kind = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        if isinstance(kind, str) or kind.is_floating_point or kind.is_complex or kind == torch.bool:
            raise TypeError(f"indices must be an integer tensor, got {kind}")
        indices = indices.long()
        if free_to_read(indices) and (wrong := (indices < -1) | (indices >= self.num_codes)).any():
            raise ValueError(f"indices must be from -1 to {self.num_codes - 1}, got {int(indices[wrong][0])}")
        return indices

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._dtype = fn(next(self.buffers()).new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **named: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **named)
        codebook = state_dict.get(prefix + next(self.named_buffers())[0])
        if codebook is not None and local_metadata.get("assign_to_params_buffers"):
            self._dtype = codebook.dtype
