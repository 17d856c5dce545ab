"""`SOMQuantizer`'s training pass, a feature and a code at a time."""

import math

import torch

from tests.references.lattice import influence


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def around(code, lattice):
    """Return the codes in the square of nine around this one."""
    row, column = divmod(code, lattice[1])
    places = [divmod(other, lattice[1]) for other in range(math.prod(lattice))]
    return [other for other, (r, c) in enumerate(places) if abs(r - row) <= 1 and abs(c - column) <= 1]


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
    share = min(1, len(x) / (codes if done == 1 else whole))
    near = influence(codes, layer.lattice, layer.topology, radius, layer.wrap)
    pulls, weights = torch.zeros_like(codebook), torch.zeros_like(mass)
    for code in range(codes):
        for point, winner, error in zip(x, won, errors, strict=True):
            weight = 1 if winner == code else near[code, winner] * error / errors.mean()
            pulls[code] += weight * (point - codebook[code])
            weights[code] += weight
    if layer.decay is None:
        rate, drift, direction = state["rate"], state["drift"], pulls / pulls.norm()
        rate *= math.exp(share * ((direction * drift).sum() - 0.06) * (rate + 0.5) / 10)
        rate.clamp_(1e-4, 2)
        drift.copy_(0.8**share * drift + direction)
        decay, ahead = math.exp(-rate), (1 + rate / 4 if clock else 1)
    else:
        decay, ahead = layer.decay, 1
    for code in range(codes):
        mass[code] = max(decay**share * mass[code] + weights[code], 1e-19)
        codebook[code] += ahead * pulls[code] / mass[code]
        idle[code] = 0 if code in won else idle[code] + len(x)
        if done == 1 and radius and idle[code] > 16 * codes:
            worst = max(around(code, layer.lattice), key=lambda other: errors[won == other].sum())
            if worst in won:
                codebook[code] = errors[won == worst] @ x[won == worst] / errors[won == worst].sum()
    if layer.metric == "cosine":
        codebook.copy_(unit(codebook))
    clock += min(len(x), whole)
    return outputs, state
