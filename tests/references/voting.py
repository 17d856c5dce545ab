"""The vote layers, one matrix at a time."""

import torch


def cast_votes(children, weight, shared):
    """Return ``(B, I, K, D)``, or ``(B, I * K, 1, D)`` if shared, for matrices ``(K, D, I, Di)``."""
    columns, _, num_children, _ = weight.shape
    rows = [[children[:, i] @ weight[k, :, i].T for k in range(columns)] for i in range(num_children)]
    if shared:
        rows = [[vote] for row in rows for vote in row]
    return torch.stack([torch.stack(row, 1) for row in rows], 1)


def cast_tied_votes(children, weight):
    """Return ``(B, I, K, D)`` for matrices ``(K, D, T, Di)``."""
    types = [i % weight.shape[2] for i in range(children.shape[1])]
    return cast_votes(children, weight[:, :, types], False)


def cast_matrix_votes(grid, weight, coordinates):
    """Return the votes of poses ``(B, rows, columns, T, side²)`` by matrices ``(T, J, side, side)``."""
    _, rows, columns, types, _ = grid.shape
    side, votes = weight.shape[-1], []
    for row in range(rows):
        for column in range(columns):
            place = torch.zeros(side, side, dtype=grid.dtype)
            if coordinates:
                place[0, -1], place[1, -1] = (row + 0.5) / rows, (column + 0.5) / columns
            for kind in range(types):
                pose = grid[:, row, column, kind].unflatten(1, (side, side))
                votes.append(torch.stack([(pose @ matrix + place).flatten(1) for matrix in weight[kind]], 1))
    return torch.stack(votes, 1)
