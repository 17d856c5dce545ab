"""Votes beside their squares, for a rule that fits variances."""

import torch
from torch import Tensor

from somcaps.ops import dispatch, tied
from somcaps.ops.norms import gain, rescale
from somcaps.ops.resizing import resize
from somcaps.ops.update import divisor
from somcaps.votes.base import Votes
from somcaps.votes.stored import StoredVotes
from somcaps.votes.tied import TiedFactors


class StoredMoments:
    """From the materialised votes."""

    def __init__(self, votes: Votes) -> None:
        self._votes = votes.tensor()
        if votes.parent_mask is not None:
            self._votes = torch.where(votes.parent_mask[:, None, :, None], self._votes, 0.0)

    def lengths(self) -> Tensor:
        """Return the length of each child's votes at all present parents together, ``(B, N)``."""
        return resize(self._votes.flatten(2), "length")

    def divided(self, scale: Tensor) -> Votes:
        """Return the votes over ``scale`` ``(B, N or 1, 1)`` beside their squares, ``(B, N, J, 2 D)``."""
        poses = (self._votes / scale.unsqueeze(-1)).transpose(1, 2)  # parents first, as the products want
        return StoredVotes(torch.cat([poses, poses.square()], -1).transpose(1, 2))


def _products(x: Tensor) -> Tensor:
    """Return all products of two entries, as ``(..., shifts, size)``: entry i times entry i - shift."""
    return x.unsqueeze(-2) * torch.stack([x.roll(shift, -1) for shift in range(x.shape[-1] // 2 + 1)], -2)


class TiedMoments:
    """With no votes formed: the square of a vote is linear in the products of its child's entries."""

    def __init__(self, children: Tensor, weight: Tensor, parent_mask: Tensor | None) -> None:
        self._children, self._parent_mask = children, parent_mask
        self._weight, self._unit = rescale(weight, (0, 1, 2, 3))

    def lengths(self) -> Tensor:
        by_type = self._weight.transpose(1, 2)
        gram = (by_type.mT @ by_type).flatten(1)
        gram = gram.sum(0, keepdim=True) if self._parent_mask is None else self._parent_mask.to(gram) @ gram
        children, scale = rescale(tied.by_type(self._children, self._weight))
        gram = gram.unflatten(1, (children.shape[1], children.shape[3], children.shape[3]))
        squared = ((children @ gram) * children).sum(-1, keepdim=True)
        lengths = squared * gain(squared, scale, "unit") * scale * self._unit
        return lengths.transpose(1, 2).flatten(1)

    def divided(self, scale: Tensor) -> Votes:
        children, size = self._children / scale * self._unit[0], self._weight.shape[3]
        # A pair is counted twice, unless the shift already yields it both ways round.
        pairs = _products(self._weight).unbind(-2)
        squares = torch.cat([x if 2 * shift % size == 0 else 2 * x for shift, x in enumerate(pairs)], -1)
        pad = torch.nn.functional.pad
        weight = torch.cat([pad(self._weight, (0, squares.shape[3])), pad(squares, (size, 0))], 1)
        return TiedFactors(torch.cat([children, _products(children).flatten(2)], -1), weight)


def moments_of(votes: Votes) -> StoredMoments | TiedMoments:
    """Return the cheaper of the two for these votes."""
    if isinstance(votes, TiedFactors) and (factors := votes.factors()) and dispatch.ties_moments(*factors):
        return TiedMoments(*factors, votes.parent_mask)
    return StoredMoments(votes)


def poses_and_activations(votes: Votes, poses: bool) -> tuple[Votes, Tensor, Tensor]:
    """Return what `EMRouting` fits: the poses beside their squares, the activations, and the poses' unit."""
    moments, mask = moments_of(votes), votes.parent_mask
    present = votes.shape[2] if mask is None else mask.sum(1, keepdim=True).clamp_min(1).to(votes.dtype)
    lengths = moments.lengths()
    activations = votes.counts() if poses else lengths * votes.counts()
    activations = activations / divisor(activations.sum(1, keepdim=True))
    if poses:
        lengths = (activations * lengths).sum(1, keepdim=True)
    scale = (divisor(lengths) / (present * votes.shape[3]) ** 0.5).unsqueeze(-1)
    return moments.divided(scale), activations * present, scale
