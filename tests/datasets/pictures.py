"""Small pictures, and folders of them."""

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def picture(seed=0, size=(12, 10), colour=(120, 120, 120)):
    noise = np.random.default_rng(seed).integers(-40, 41, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def put(root, *names):
    """Save a different picture under each name."""
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(root / name, "PNG")
    return root


def colours(root, count=8, seed=0, classes=None):
    """Make a folder for each class, of pictures in its colour and of mixed sizes."""
    for at, (name, colour) in enumerate((classes or COLOURS).items()):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture((seed, at, index), (12, 8 + index % 5), colour).save(root / name / f"{index}.png")
    return root
