"""The constellation benchmark's scenes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from somcaps._checks import check_dtype, check_int, check_number
from somcaps.generative.constellation.templates import check_templates, to_complex

SQUARE = ((1, 1), (3, 1), (3, 3), (1, 3))
TRIANGLE = ((1, 2), (3, 1), (3, 3))


class ConstellationScenes(NamedTuple):
    """B scenes with M slots each, and the truth about them.

    Attributes:
        points: ``(B, M, 2)``, in [-1, 1]; zero in an empty slot.
        mask: ``(B, M)``, True where a slot holds a point.
        objects: ``(B, M)``, each point's object; -1 for clutter and empty slots.
        parts: ``(B, M)``, each point's part, counted through all the templates; -1 likewise.
        templates: The templates, as given.
    """

    points: Tensor
    mask: Tensor
    objects: Tensor
    parts: Tensor
    templates: list[Tensor]


def sample_constellations(
    num_scenes: int,
    *,
    sigma: float = 0.0,
    templates: Sequence[Any] = (SQUARE, TRIANGLE, SQUARE),
    clutter: int = 0,
    missing: int = 0,
    spread: float = 24.0,
    seed: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> ConstellationScenes:
    """Draw scenes as in the benchmark of Nazabal, Tsagkas and Williams (2023).

    Each object is present with probability 0.5, and no scene is empty. A template is centred, given noise,
    rotated by up to a quarter turn either way, scaled by ``s ~ U(1, 4)`` and shifted by ``U(0, spread) / s``
    along each axis. One map takes all the scenes into [-1, 1], and the points are shuffled.

    Args:
        num_scenes: Scenes to draw.
        sigma: Standard deviation of the noise, in the templates' units.
        templates: One array of shape ``(parts, 2)`` for each object: by default a square, a triangle and a
            square, each 2 wide.
        clutter: Stray points to add to each scene, uniform over the region that the scenes cover.
        missing: Parts to remove from each scene, at random.
        spread: How far apart objects may lie, in the templates' units.
        seed: Gives the same scenes on any device. By default, PyTorch's global generator is used.
        device: Where to put the result.
        dtype: The points' type.

    Examples:
        >>> sample_constellations(8, sigma=0.1, clutter=2, seed=0).points.shape
        torch.Size([8, 13, 2])
    """
    num_scenes, sigma = check_int("num_scenes", num_scenes), check_number("sigma", sigma, 0)
    clutter, missing = check_int("clutter", clutter, 0), check_int("missing", missing, 0)
    spread, tensors = check_number("spread", spread, 0), check_templates(templates)
    check_dtype(dtype)
    smallest = min(len(template) for template in tensors)
    if missing >= smallest:
        raise ValueError(f"missing must be below the smallest template's {smallest} parts, got {missing}")
    generator = None if seed is None else torch.Generator().manual_seed(check_int("seed", seed, 0))
    device, dtype = device or torch.get_default_device(), dtype or torch.get_default_dtype()

    def uniform(*shape: int) -> Tensor:
        return torch.rand(num_scenes, *shape, generator=generator, dtype=torch.float64)

    with torch.device("cpu"):
        raw = [to_complex(template.cpu().double()) for template in tensors]
        parts = torch.cat([template - template.mean() for template in raw])
        owner = torch.repeat_interleave(torch.tensor([len(template) for template in raw]))
        present = uniform(len(raw)) < 0.5
        while not present.any(1).all():
            present = torch.where(present.any(1, keepdim=True), present, uniform(len(raw)) < 0.5)
        noise = torch.randn(num_scenes, len(parts), 2, generator=generator, dtype=torch.float64)
        scale = 1 + 3 * uniform(len(raw))
        turn = torch.polar(scale, math.pi * (uniform(len(raw)) - 0.5))
        shift = spread * to_complex(uniform(len(raw), 2)) / scale
        points = torch.view_as_real(shift[:, owner] + turn[:, owner] * (parts + sigma * to_complex(noise)))
        mask = present[:, owner]
        low, high = points[mask].min(), points[mask].max()
        points = 2 * (points - low) / (high - low) - 1

        mask = mask.scatter(1, (uniform(len(parts)) + mask).topk(missing).indices, False)
        points = torch.cat([points, 2 * uniform(clutter, 2) - 1], dim=1)
        mask = torch.nn.functional.pad(mask, (0, clutter), value=True)
        order = uniform(mask.shape[1]).argsort(1)
        points, mask = points.take_along_dim(order[..., None], 1), mask.gather(1, order)
        part = order.masked_fill(~mask | (order >= len(parts)), -1)
        objects = owner[part].masked_fill(part < 0, -1)
    points = points.masked_fill(~mask[..., None], 0).to(dtype).to(device)
    return ConstellationScenes(points, mask.to(device), objects.to(device), part.to(device), tensors)
