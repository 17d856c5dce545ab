"""`SOMQuantizer`'s training pass, a feature and a code at a time."""

import math

import torch

from tests.references.lattice import influence


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def beside(code, lattice, wrap):
    """Return the codes above, below, left and right."""
    (rows, columns), (row, column) = lattice, divmod(code, lattice[1])
    places = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
    return [
        r % rows * columns + c % columns for r, c in places if wrap or (0 <= r < rows and 0 <= c < columns)
    ]


def quantize(layer, features):
    """Return the outputs for ``features`` ``(N, D)``, and the state that the layer should have next."""
    state = {name: value.clone() for name, value in layer.state_dict().items()}
    codebook, mass, clock, idle = (state[name] for name in ("codebook", "mass", "clock", "idle"))
    x = unit(features) if layer.metric == "cosine" else features
    won = torch.stack([(codebook - point).norm(dim=1).argmin() for point in x.detach()])
    outputs = x + (codebook[won] - x).detach(), won, (x - codebook[won]).square().mean()

    x, codes = x.detach(), len(codebook)
    errors, whole = (x - codebook[won]).square().sum(1), math.ceil(codes / 8)
    done = min(1, int(clock) / whole / layer.anneal_steps) if layer.anneal_steps else 1
    radius = max(max(layer.lattice) / 4, layer.radius) ** (1 - done) * layer.radius**done
    keep = layer.decay ** min(1, len(x) / (codes if done == 1 else whole))
    near = influence(codes, layer.lattice, layer.topology, radius, layer.wrap)
    for code in range(codes):
        total, mass[code] = keep * mass[code] * codebook[code], keep * mass[code]
        for point, winner, error in zip(x, won, errors, strict=True):
            weight = 1 if winner == code else near[code, winner] * error / errors.mean()
            total, mass[code] = total + weight * point, mass[code] + weight
        if mass[code] > 1e-100:
            codebook[code] = total / mass[code]
        idle[code] = 0 if code in won else idle[code] + len(x)
        if done == 1 and radius and idle[code] > 16 * codes:
            worst = max(beside(code, layer.lattice, layer.wrap), key=lambda other: errors[won == other].sum())
            if worst in won:
                codebook[code] = errors[won == worst] @ x[won == worst] / errors[won == worst].sum()
    if layer.metric == "cosine":
        codebook.copy_(unit(codebook))
    clock += min(len(x), whole)
    return outputs, state
