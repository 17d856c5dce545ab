import cmath

import numpy as np
import torch

SQUARE = [(1, 1), (3, 1), (3, 3), (1, 3)]
TRIANGLE = [(1, 2), (3, 1), (3, 3)]
KITE = [(0, 0), (2, 1), (5, 0), (2, -1.5), (3, 3)]
HOUSE = [(0, 0), (4, 0), (4, 3), (2, 5), (0, 3)]
ARROW = [(0, 0), (5, 2), (0, 4), (1.5, 2)]

GUIDED = [{"method": "ransac"}, {"method": "sinkhorn"}, {"method": "mixture"}]
RANDOM = [{"method": "sinkhorn", "start": "random"}, {"method": "mixture", "start": "random"}]


def name(options):
    return "-".join(options.values())


def tensors(result):
    """What a result of any release holds for each scene."""
    names = ("objects", "unexplained", "responsibilities", "poses", "parts", "presence", "elbo", "latents")
    return {name: getattr(result, name) for name in names if getattr(result, name) is not None}


def posed(template, centre, radius, angle):
    """The template with this centre, root-mean-square radius and rotation."""
    parts = torch.view_as_complex(torch.tensor(template, dtype=torch.float64))
    parts = parts - parts.mean()
    parts = parts / parts.abs().square().mean().sqrt()
    return torch.view_as_real(complex(*centre) + cmath.rect(radius, angle) * parts).float()


def design(parts):
    """The paper's F matrices, (N, 2, 4)."""
    return torch.stack([parts.new_tensor([[1, 0, x, y], [0, 1, y, -x]]) for x, y in parts.tolist()])


def place(template, centre, radius, angle=0.0):
    """`posed`, as an array in double precision."""
    parts = np.asarray(template, float) @ [1, 1j]
    parts = parts - parts.mean()
    parts = complex(*centre) + cmath.rect(radius, angle) * parts / np.sqrt(np.mean(np.abs(parts) ** 2))
    return np.stack([parts.real, parts.imag], 1)
