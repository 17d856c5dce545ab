"""Children drawn from a mixture over their parents, with attention for mixing weights."""

import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from somcaps._checks import check_int, check_mask, check_number
from somcaps._options import Option
from somcaps._precision import no_autocast, widen
from somcaps._saving import allow_saving
from somcaps.functional import normalize
from somcaps.generative._descent import descend
from somcaps.generative._exact import back, exact
from somcaps.generative._mixture_em import MixtureEM, log_weights, squared_distances
from somcaps.generative._top_down import TopDown
from somcaps.routed import Routed
from somcaps.votes.base import zero_absent


class MixtureResult(NamedTuple):
    """The parents that `CapsuleMixture.infer` found. Nothing in it carries a gradient.

    Attributes:
        parents: Shape ``(B, J, D)``.
        responsibilities: The probability that each child came from each parent, ``(B, I, J)``.
        log_joint: The log density of children and parents, after annealing and after each step,
            ``(steps + 1, B)``. It never falls.
        converged: Which samples converged within ``max_steps``, ``(B,)``.
    """

    parents: Tensor
    responsibilities: Tensor
    log_joint: Tensor
    converged: Tensor


allow_saving(MixtureResult)


class CapsuleMixture(TopDown):
    """A generative model of children given their parents (after Kiefer et al. 2022).

    Parent j predicts ``m[i, j] = parents[j] @ weight[j, :, i]``. Child i picks a parent with probability
    ``softmax over j of log VonMisesFisher(m[i, j], kappa)(queries[i])``, and is then drawn from
    ``Normal(m[i, j], sigma²)``. The normalisers cancel, which leaves attention:
    ``softmax over j of kappa * cos(queries[i], m[i, j])``.

    Args:
        num_children: The number of children, I.
        child_dim: Their size, Di.
        num_parents: The number of parents, J.
        dim: Their size, D.
        kappa: The concentration. At 0 all parents are equally likely.
        sigma: The standard deviation of a child about its prediction.

    Attributes:
        weight: Shape ``(J, D, I, Di)``, as in `ReducedVotes`.
        queries: Each child's query, ``(I, Di)``; only its direction counts.

    Shape:
        - children: ``(B, I, Di)``, or a `Routed`.
        - parents: ``(B, J, D)``, or a `Routed`.
        - mask: ``(B, I)``, True where a child is present.
        - densities and probabilities come back in float32 or wider.

    Examples:
        >>> model = CapsuleMixture(48, 8, 3, 4)
        >>> children, owners = model.sample(torch.randn(2, 3, 4))
        >>> model.infer(children).parents.shape
        torch.Size([2, 3, 4])
    """

    _options: ClassVar = {"kappa": Option(check_number, 0), "sigma": Option(check_number, 0, strict=True)}

    def __init__(
        self,
        num_children: int,
        child_dim: int,
        num_parents: int,
        dim: int,
        *,
        kappa: float = 1.0,
        sigma: float = 0.1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_children, child_dim, num_parents, dim, device, dtype)
        self.kappa = kappa
        self.sigma = sigma
        self.queries = nn.Parameter(torch.empty(num_children, child_dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.queries)

    def forward(
        self, children: Tensor | Routed, parents: Tensor | Routed, mask: Tensor | None = None
    ) -> Tensor:
        """Return :meth:`log_prob`, for wrappers that call only ``forward``."""
        return self.log_prob(children, parents, mask)

    def mixing_weights(self, parents: Tensor | Routed) -> Tensor:
        """Return the probability that each child picks each parent, ``(B, I, J)``."""
        return log_weights(widen(self.predict(parents)), self._queries()).exp()

    @torch.no_grad()
    def sample(
        self, parents: Tensor | Routed, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw children ``(B, I, Di)``, and return them with the parent that each picked, ``(B, I)``."""
        predictions = self.predict(parents)
        if not predictions.isfinite().all():
            raise ValueError("parents and weight must be finite, got inf or NaN")
        weights = log_weights(widen(predictions), self._queries()).exp()
        owners = torch.multinomial(weights.flatten(0, 1), 1, generator=generator).view(weights.shape[:2])
        means = predictions.take_along_dim(owners[:, :, None, None], 2)[:, :, 0]
        return means + torch.empty_like(means).normal_(std=self.sigma, generator=generator), owners

    def log_prob(
        self, children: Tensor | Routed, parents: Tensor | Routed, mask: Tensor | None = None
    ) -> Tensor:
        """Return the log density of each sample's present children given its parents, ``(B,)``."""
        return zero_absent(self._joint(children, parents, mask).logsumexp(-1), mask).sum(-1)

    def responsibilities(
        self, children: Tensor | Routed, parents: Tensor | Routed, mask: Tensor | None = None
    ) -> Tensor:
        """Return the probability that each child came from each parent, ``(B, I, J)``; 0 if it is absent."""
        return zero_absent(self._joint(children, parents, mask).softmax(-1), mask)

    @torch.no_grad()
    def infer(
        self,
        children: Tensor | Routed,
        mask: Tensor | None = None,
        *,
        max_steps: int = 100,
        tol: float = 1e-6,
    ) -> MixtureResult:
        """Find the most probable parents by EM, under a standard normal prior. This inversion is ours.

        The M step is weighted least squares plus the pull of the mixing weights, shortened wherever
        it would lower the density. EM finds a local maximum. To find a good one it first anneals the
        noise from the children's own size down to ``sigma``. It draws nothing at random.

        Args:
            children: Finite where present.
            mask: True where a child is present.
            max_steps: The most steps to take after annealing.
            tol: A sample stops once a step promises less than this fraction of its log density, taken
                without the normalising constants.
        """
        max_steps, tol = check_int("max_steps", max_steps), check_number("tol", tol, 0)
        children = self._present(children, "batch", mask)
        if not children.isfinite().all():
            raise ValueError("children must be finite where present, got inf or NaN")
        present = torch.ones_like(children[..., 0], dtype=torch.bool) if mask is None else mask
        # At a small sigma, float32 would round the prior out of the normal equations.
        weight, queries = exact(self.weight), exact(self._queries())
        with no_autocast(children.device):
            em = MixtureEM(weight, queries, self.sigma**2, exact(children), present.to(weight.device))
            point, energy, converged = descend(em.slope, em.anneal(), max_steps, tol)
            parents = back(point.unflatten(1, (self.num_parents, self.dim)), self.weight)
            shares = self.responsibilities(children.to(parents.dtype), parents, mask)
        constant = present.sum(-1).to(energy.device).to(energy.dtype) * self._log_normaliser()
        log_joint = constant - point.shape[1] / 2 * math.log(2 * math.pi) - energy
        return MixtureResult(parents, shares, back(log_joint, shares), converged.to(shares.device))

    def _present(self, children: Tensor | Routed, batch: int | str, mask: Tensor | None) -> Tensor:
        children = self._read("children", children, (batch, self.num_children, self.child_dim))
        if mask is not None:
            check_mask(mask, children.shape[:2])
        return widen(zero_absent(children, mask))

    def _joint(self, children: Tensor | Routed, parents: Tensor | Routed, mask: Tensor | None) -> Tensor:
        """Return the log density of each child together with each choice of parent, ``(B, I, J)``."""
        predictions = widen(self.predict(parents))
        children = self._present(children, predictions.shape[0], mask)
        fit = self._log_normaliser() - squared_distances(children, predictions) / (2 * self.sigma**2)
        return log_weights(predictions, self._queries()) + fit

    def _queries(self) -> Tensor:
        return self.kappa * normalize(widen(self.queries), "unit").unsqueeze(1)

    def _log_normaliser(self) -> float:
        return -self.child_dim / 2 * math.log(2 * math.pi * self.sigma**2)
