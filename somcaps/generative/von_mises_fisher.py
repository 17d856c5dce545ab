"""The von Mises-Fisher distribution on the unit sphere."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from somcaps._checks import check_number, check_vectors
from somcaps._precision import wide_dtype, widen
from somcaps.functional import length, normalize
from somcaps.generative._exact import back, exact
from somcaps.generative._vmf_angle import draw_angle
from somcaps.generative._vmf_normaliser import log_peak, mean_length


class _UnitSphere(constraints.Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        # Loose enough for a float32 vector that was converted to float64.
        tolerance = 1e-4 if value.element_size() >= 4 else 1e-2
        return (length(widen(value)) - 1).abs() <= tolerance


class _FiniteNonnegative(constraints.Constraint):
    def check(self, value: Tensor) -> Tensor:
        return value.isfinite() & (value >= 0)


class VonMisesFisher(Distribution):
    """Unit vectors x with ``log p(x) = log C(concentration) + concentration * loc . x``.

    `rsample` has unbiased first derivatives by both parameters. `torch.distributions.kl_divergence`
    takes two of these; a concentration of 0 gives the uniform distribution.

    With kappa the concentration and I the modified Bessel function,
    ``C = kappa ** (dim / 2 - 1) / ((2 pi) ** (dim / 2) * I[dim / 2 - 1](kappa))``.

    Args:
        loc: The mean direction, ``(..., dim)`` with ``dim`` at least 2. It is scaled to unit length.
        concentration: Kappa, at least 0: a number, or a tensor that broadcasts with ``(...)``.
        validate_args: As in `torch.distributions.Distribution`.

    Examples:
        >>> sphere = VonMisesFisher(torch.tensor([0.0, 0.0, 1.0]), 1.0)
        >>> sphere.log_prob(torch.tensor([1.0, 0.0, 0.0])), sphere.rsample((5,)).shape
        (tensor(-2.6925), torch.Size([5, 3]))
    """

    arg_constraints = {"loc": _UnitSphere(), "concentration": _FiniteNonnegative()}  # noqa: RUF012
    support = _UnitSphere()
    has_rsample = True

    def __init__(self, loc: Tensor, concentration: Tensor | float, validate_args: bool | None = None) -> None:
        check_vectors("loc", loc)
        if loc.dim() == 0 or loc.shape[-1] < 2:
            raise ValueError(f"loc must have shape (..., dim) with dim at least 2, got {tuple(loc.shape)}")
        if not isinstance(concentration, Tensor):
            concentration = widen(loc).new_full((), check_number("concentration", concentration, 0))
        try:
            batch = torch.broadcast_shapes(loc.shape[:-1], concentration.shape)
        except RuntimeError:
            raise ValueError(
                f"concentration must broadcast with loc's batch shape {tuple(loc.shape[:-1])}, "
                f"got shape {tuple(concentration.shape)}"
            ) from None
        self.loc = normalize(loc, "unit").expand(*batch, -1)
        # Kept unexpanded too, so that one kappa for a large batch costs one normaliser.
        self._kappa = concentration.to(loc.device, wide_dtype(loc.dtype))
        self.concentration = self._kappa.expand(batch)
        super().__init__(batch, loc.shape[-1:], validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> "VonMisesFisher":
        new = self._get_checked_instance(VonMisesFisher, _instance)
        VonMisesFisher.__init__(new, self.loc.expand(*batch_shape, -1), self._kappa, validate_args=False)
        new._validate_args = self._validate_args
        return new

    @property
    def mode(self) -> Tensor:
        """The mean direction, at unit length."""
        return self.loc

    @property
    def mean(self) -> Tensor:
        """The expected vector, which lies inside the sphere."""
        return back(self._mean_length().unsqueeze(-1), self.loc) * self.loc

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log density by the sphere's surface measure, in float32 or wider."""
        if self._validate_args:
            self._validate_sample(value)
        # On the sphere this is 1 - loc . value, without the cancellation that a large kappa magnifies.
        gap = (widen(value) - widen(self.loc)).square().sum(-1) / 2
        return back(self._log_peak(), gap) - self._kappa * gap

    def entropy(self) -> Tensor:
        """Return the entropy in nats, by the sphere's surface measure."""
        entropy = exact(self._kappa) * (1 - self._mean_length()) - self._log_peak()
        return back(entropy, self._kappa).expand(self.batch_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw unit vectors ``(*sample_shape, ..., dim)`` that pass gradients to both parameters."""
        shape = self._extended_shape(torch.Size(sample_shape))
        loc = normalize(exact(self.loc), "unit")
        angle = draw_angle(exact(self._kappa), shape[-1], shape[:-1]).unsqueeze(-1)
        around = normalize(
            torch.randn(*shape[:-1], shape[-1] - 1, dtype=loc.dtype, device=loc.device), "unit"
        )
        # Carry a tangent at the nearer end of the first axis over to loc; the farther end may be opposite it.
        first, rest = loc[..., :1], loc[..., 1:]
        pole = torch.where(first < 0, -1.0, 1.0)
        along = (around * rest).sum(-1, keepdim=True)
        tangent = torch.cat([-pole * along, around - along * rest / (1 + pole * first)], -1)
        return back(angle.cos() * loc + angle.sin() * tangent, self.loc)

    def _log_peak(self) -> Tensor:
        return log_peak(exact(self._kappa), self.event_shape[0])

    def _mean_length(self) -> Tensor:
        return mean_length(exact(self._kappa), self.event_shape[0])


@register_kl(VonMisesFisher, VonMisesFisher)
def _kl_divergence(p: VonMisesFisher, q: VonMisesFisher) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"p and q must have the same dim, got {p.event_shape[0]} and {q.event_shape[0]}")
    mean, gap = p._mean_length(), (exact(p.loc) - exact(q.loc)).square().sum(-1) / 2
    spread = (exact(q._kappa) - exact(p._kappa)) * (1 - mean)
    divergence = p._log_peak() - q._log_peak() + spread + exact(q._kappa) * mean * gap
    # Rounding can leave it just below zero. Only the value is raised, so that derivatives there stay right.
    return back(divergence - divergence.detach().clamp_max(0), p._kappa)
