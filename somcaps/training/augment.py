"""Random changes to a batch of images, drawn on their device from its global generator."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def sampling_mode(device: torch.device, *, smooth: bool) -> str:
    """Return the mode of `grid_sample`. MPS has only bilinear, which is exact for whole pixels too."""
    return "bilinear" if device.type == "mps" else "bicubic" if smooth else "nearest"


def _grid(rows: list[list[Tensor]], images: Tensor) -> Tensor:
    matrix = torch.stack([torch.stack(row, 1) for row in rows], 1).to(images.dtype)
    return F.affine_grid(matrix, list(images.shape), align_corners=False)


def distort(
    images: Tensor,
    *,
    shift: int = 0,
    warp: float = 0.0,
    flip: bool = False,
    erase: int = 0,
    spared: float = 0.0,
    seamless: bool = False,
    edges: str | None = None,
) -> Tensor:
    """Return ``(B, C, H, W)`` images, each changed in its own way.

    Args:
        images: Floats from 0, the background, to 1.
        shift: Move by up to this many whole pixels each way.
        warp: At 1, rotate by up to 20 degrees, shear by up to 0.2 and stretch each axis by up to 20%.
        flip: Mirror half of the images.
        erase: Blank a square of this side in half of the images.
        spared: The share of the images that is not warped.
        seamless: For images with no background: reflect at the edges, and blank with the mean colour.
        edges: The ``padding_mode`` of `grid_sample`, in place of the one that ``seamless`` picks.
    """
    batch, _, height, width = images.shape
    if batch == 0:
        return images
    device = images.device
    if shift or warp or flip:
        amounts = warp * (2 * torch.rand(4, batch, device=device) - 1)
        if warp and spared:
            amounts *= torch.rand(batch, device=device) >= spared
        angle, shear, stretch_x, stretch_y = amounts
        cos, sin = (angle * math.radians(20)).cos(), (angle * math.radians(20)).sin()
        # The matrix takes output positions to input positions, so it holds the inverse of each stretch.
        across, down = 1 / (1 + 0.2 * stretch_x), 1 / (1 + 0.2 * stretch_y)
        if flip:
            across = across * (2 * torch.randint(2, (batch,), device=device) - 1)
        right, up = 2 * torch.randint(-shift, shift + 1, (2, batch), device=device)
        rows = [
            [across * cos, across * (0.2 * shear * cos - sin), right / width],
            [down * sin, down * (0.2 * shear * sin + cos), up / height],
        ]
        mode = sampling_mode(device, smooth=bool(warp))
        edges = edges or ("reflection" if seamless else "zeros")
        images = F.grid_sample(images, _grid(rows, images), mode, padding_mode=edges, align_corners=False)
        images = images.clamp(0, 1)
    if erase:
        inside = torch.rand(batch, 1, 1, 1, device=device) < 0.5
        for axis in (torch.arange(height, device=device)[:, None], torch.arange(width, device=device)):
            start = torch.randint(len(axis), (batch, 1, 1, 1), device=device) - erase // 2
            inside = inside & (axis >= start) & (axis < start + erase)
        blank = images.mean((2, 3), keepdim=True) if seamless else 0.0
        images = torch.where(inside, blank, images)
    return images


def reframe(images: Tensor, *, zoom: float = 0.0, light: float = 0.0) -> Tensor:
    """Return ``(B, C, H, W)`` images as another photograph might show them. No background colour is assumed.

    Args:
        images: Floats from 0 to 1.
        zoom: Show a window whose side is from ``1 - zoom`` to ``1 + zoom / 4`` times the image's, moved, and
            turned by up to ``30 * zoom`` degrees. Beyond the image, its edge is repeated.
        light: Change the brightness and the contrast, each by up to this share.
    """
    (batch, _, height, width), device = images.shape, images.device
    if batch and zoom:
        side = 1 - zoom + 1.25 * zoom * torch.rand(batch, device=device)
        angle, stretch, right, down = 2 * torch.rand(4, batch, device=device) - 1
        cos, sin = (angle * math.radians(30 * zoom)).cos(), (angle * math.radians(30 * zoom)).sin()
        across, along = side * (1 + zoom / 4 * stretch), side / (1 + zoom / 4 * stretch)
        room = (1 - side).clamp(min=0) + zoom / 4
        rows = [
            [across * cos, -along * sin * height / width, room * right],
            [across * sin * width / height, along * cos, room * down],
        ]
        grid = _grid(rows, images)
        # This is padding_mode="border", which MPS lacks.
        grid[..., 0].clamp_(1 / width - 1, 1 - 1 / width)
        grid[..., 1].clamp_(1 / height - 1, 1 - 1 / height)
        images = F.grid_sample(images, grid, "bilinear", align_corners=False)
    if batch and light:
        brightness, contrast = 1 + light * (2 * torch.rand(2, batch, 1, 1, 1, device=device) - 1)
        mean = images.mean((1, 2, 3), keepdim=True)
        images = (((images - mean) * contrast + mean) * brightness).clamp(0, 1)
    return images
