"""Variational inference: alternate between poses and responsibilities while the noise is annealed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from somcaps.generative.constellation.appearance import Looks
from somcaps.generative.constellation.poses import Poses
from somcaps.generative.constellation.templates import Layout, abs2

FIRST_PRECISION = 500.0
LAST_PRECISION = 1e4
MAX_STEPS = 500
SWEEPS = 2
CONVERGED = 1e-3


@dataclass(frozen=True)
class Problem:
    """Scenes to be explained.

    Responsibilities here have shape ``(B, M + 1, N)``. The paper pads a scene to N points with dummy rows,
    which are all alike, so the last row stands for all of them.
    """

    points: Tensor  # (B, M), complex
    used: Tensor  # (B, M), False for a point that is left out
    layout: Layout
    looks: Looks | None
    mixture: bool

    def select(self, scenes: Tensor) -> "Problem":
        """Keep, or repeat, these scenes."""
        looks = None if self.looks is None else self.looks.select(scenes)
        layout = self.layout
        if layout.parts.dim() == 2:
            layout = layout.with_parts(layout.parts[scenes])
        return replace(self, points=self.points[scenes], used=self.used[scenes], layout=layout, looks=looks)

    def copies(self) -> Tensor:
        """Return how many of the paper's rows each row stands for, ``(B, M + 1, 1)``."""
        dummies = (len(self.layout.owner) - self.used.sum(1, keepdim=True)).clamp_min(0)
        return torch.cat([self.used, dummies], dim=1)[..., None].to(self.points.real.dtype)

    def with_dummies(self, resp: Tensor) -> Tensor:
        """Append to ``resp`` ``(B, M, N)`` a dummy row that is spread over the free parts."""
        free = (1 - resp.sum(1, keepdim=True)).clamp_min(1e-30)
        return torch.cat([resp, free / free.sum(-1, keepdim=True)], dim=1)

    def evaluate(self, resp: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """Fit the poses to ``resp`` at ``precision`` ``(B, 1)``; return the ELBO and the next logits."""
        real, num_parts = resp[:, :-1], resp.shape[-1]
        poses = Poses.given(real, self.points, self.layout, precision)
        logits = poses.errors(self.points, self.layout) * (-precision[..., None] / 2)
        seen = self.used.sum(1).to(resp)
        elbo = (real * logits).sum((1, 2)) + seen * (precision[:, 0] / math.tau).log() - poses.divergence()
        if self.looks is not None:
            _, expected, share = self.looks.posterior(real, self.layout)
            logits, elbo = logits + expected, elbo + share
        if self.mixture:
            counts = 1 + real.sum(1)
            prior = counts.lgamma().sum(1) - (num_parts + seen).lgamma() + math.lgamma(num_parts)
            return elbo + prior - real.xlogy(real).sum((1, 2)), logits + counts.digamma()[:, None]
        return elbo - (self.copies() * resp.xlogy(resp * num_parts)).sum((1, 2)), logits

    def normalise(self, logits: Tensor) -> Tensor:
        """Turn ``logits`` ``(B, M, N)``, measured from the prior's log(1/N), into responsibilities."""
        logits = torch.nn.functional.pad(logits, (0, 0, 0, 1))
        if not self.mixture:
            log_copies = self.copies().log()
            for _ in range(SWEEPS):
                logits = (logits - (logits + log_copies).logsumexp(1, keepdim=True)).log_softmax(-1)
        resp = logits.softmax(-1)
        resp[:, :-1] *= self.used[..., None]
        return resp

    def elbo(self, resp: Tensor) -> Tensor:
        """Return the ELBO ``(B,)`` at the last precision."""
        return self.evaluate(resp, resp.new_full((len(resp), 1), LAST_PRECISION))[0]


def matched_elbo(points: Tensor, seen: Tensor, layout: Layout) -> Tensor:
    """Return the geometric ELBO of sure matches, given each part's point ``(B, N)`` and which are seen.

    It equals `Problem.elbo` and needs no matrix of points by parts.
    """
    weight = LAST_PRECISION * seen.to(points.real)
    poses = Poses.from_sums(weight, weight * points, layout)
    errors = abs2(points - layout.place(poses.shift, poses.turn)) + poses.spread(layout)
    total, number = seen.shape[1], seen.sum(1).to(weight)
    matching = number * math.log(total) - (total - number).xlogy(1 - number / total)
    fit = number * math.log(LAST_PRECISION / math.tau) - (weight * errors).sum(1) / 2
    return fit - poses.divergence() - matching


def anneal(problem: Problem, resp: Tensor, redraw: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Iterate from ``resp`` until each scene has converged at the last precision.

    Args:
        problem: The scenes.
        resp: Where to start.
        redraw: Gives fresh logits for the listed scenes, to restart those that leave an object a lone point.
            Without it the start is trusted and is not annealed, which would only blur it.
    """
    result = resp.clone()
    running = torch.arange(len(resp), device=resp.device)
    precision = resp.new_full((len(resp), 1), LAST_PRECISION if redraw is None else FIRST_PRECISION)
    previous = resp.new_full((len(resp),), -torch.inf)
    for _ in range(MAX_STEPS):
        elbo, logits = problem.evaluate(resp, precision)
        settled = (elbo - previous).abs() < CONVERGED
        done = settled & (precision[:, 0] >= LAST_PRECISION)
        precision = torch.where(settled[:, None], (2 * precision).clamp_max(LAST_PRECISION), precision)
        if redraw is not None:
            stuck = settled & _has_lone_point(resp[:, :-1], problem.layout)
            logits = torch.where(stuck[:, None, None], redraw(running), logits)
            precision, done = precision.masked_fill(stuck[:, None], FIRST_PRECISION), done & ~stuck
        resp, previous = problem.normalise(logits), elbo
        if done.any():
            result[running[done]] = resp[done]
            rest = (~done).nonzero()[:, 0]
            running, resp, precision, previous = running[rest], resp[rest], precision[rest], previous[rest]
            problem = problem.select(rest)
            if len(rest) == 0:
                break
    result[running] = resp
    return result


def anneal_from_random(problem: Problem, restarts: int, seed: int) -> Tensor:
    """Run from several random starts and return each scene's responsibilities with the best ELBO."""
    (batch, count), device = problem.points.shape, problem.points.device
    generator = torch.Generator().manual_seed(seed)

    def draw(runs: Tensor) -> Tensor:
        # Every scene gets the same numbers at the same step, so its place in the batch cannot matter.
        uniform = torch.rand(restarts, count, len(problem.layout.owner), generator=generator, device="cpu")
        return (1 - uniform).log().to(problem.points.real)[runs % restarts]

    runs = torch.arange(batch * restarts, device=device)
    repeated = problem.select(runs // restarts)
    resp = anneal(repeated, repeated.normalise(draw(runs)), draw)
    elbo = repeated.elbo(resp).view(batch, restarts)
    # Restarts often find one answer under different names. The first wins, not the luckiest in rounding.
    best = (elbo >= elbo.amax(1, keepdim=True) - 0.05).byte().argmax(1)
    return resp[runs[::restarts] + best]


def _has_lone_point(resp: Tensor, layout: Layout) -> Tensor:
    sure = layout.per_object((resp.amax(1) > 0.9).to(resp)) > 0
    return (sure & (layout.per_object(resp.sum(1)) < 2)).any(1)
