"""The steps of SOM routing: parents compete for votes, then move toward what they won."""

from collections.abc import Sequence

import torch  # noqa: F401 (the examples use it)
from torch import Tensor

from somcaps._checks import check_choice, check_int, check_vectors
from somcaps.ops import winners as plain
from somcaps.ops.update import divisor, som_update, win_ratio
from somcaps.ops.winners import WINNERS, Winners

__all__ = ["Winners", "divisor", "rank_masks", "rank_weights", "som_update", "win_ratio", "winner_mask"]


def rank_masks(similarity: Tensor, ranks: int, winners: Winners = "hard") -> list[Tensor]:
    """Return one mask for each of the best ``ranks`` parents of every vote.

    Hard masks are one-hot constants, and the lowest index wins a tie. Soft winners have no ranks:
    each mask is the same, and passes gradients.

    Args:
        similarity: Shape ``(..., parents)``, as is each mask.
        ranks: The winner and its neighbours; at most the number of parents.
        winners: See :func:`winner_mask`.
    """
    check_choice("winners", winners, WINNERS)
    if check_vectors("similarity", similarity).dim() == 0:
        raise ValueError("similarity must have shape (..., parents), got ()")
    num_parents = similarity.shape[-1]
    if check_int("ranks", ranks) > num_parents:
        raise ValueError(f"ranks must be at most the number of parents, {num_parents}, got {ranks}")
    return plain.rank_masks(similarity, ranks, winners)


def winner_mask(similarity: Tensor, winners: Winners = "hard") -> Tensor:
    """Return how much each parent wins each vote.

    Args:
        similarity: Shape ``(..., parents)``, as is the result.
        winners: "hard" marks the most similar parent, the first among equals. "softmax" shares the
            vote among the parents. "tanh" is twice that less one, so unlike parents are pushed away.

    Examples:
        >>> winner_mask(torch.tensor([[1.0, 3.0, 3.0], [0.0, 0.0, 0.0]]))
        tensor([[0., 1., 0.],
                [1., 0., 0.]])
    """
    return rank_masks(similarity, 1, winners)[0]


def rank_weights(masks: Sequence[Tensor], thetas: Sequence[float]) -> Tensor:
    """Return each parent's neighbourhood weight: ``thetas[k]`` for the parent of rank ``k``.

    Args:
        masks: From :func:`rank_masks`, one for each theta.
        thetas: The weight of the winner, then of each runner-up.

    Examples:
        >>> rank_weights(rank_masks(torch.tensor([-3.0, -1.0, -2.0]), 2), (1.0, 0.2))
        tensor([0.0000, 1.0000, 0.2000])
    """
    if not thetas or len(masks) != len(thetas):
        raise ValueError(f"thetas must hold one weight for each of the {len(masks)} masks, got {len(thetas)}")
    return plain.neighbourhood(masks, thetas)
