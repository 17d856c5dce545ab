"""Pictures of what a decoder draws."""

import torch
from PIL import Image

from somcaps.training import drawing
from somcaps.training.classifier import DecodingClassifier
from somcaps.training.loop import as_input, device_of
from somcaps.training.samples import Sample


@torch.no_grad()
def side_by_side(model: DecodingClassifier, sample: Sample) -> Image.Image:
    """Return the first image of each class, and under it what the capsule of each predicted class draws."""
    labels = sample.labels[:, 0].tolist()
    chosen = torch.tensor([labels.index(label) for label in sorted(set(labels))])
    images = as_input(sample.images[chosen], device_of(model))
    routed = model(images)
    guesses = routed.scores.topk(sample.labels.shape[1]).indices
    rows = [images, *(model.reconstruct(routed, guess) for guess in guesses.unbind(1))]
    titles = [", ".join(model.classes[at] for at in guess) for guess in guesses.tolist()]
    return drawing.gallery(torch.stack(rows), ["image", *["drawn"] * guesses.shape[1]], titles)


@torch.no_grad()
def dimensions(model: DecodingClassifier, sample: Sample) -> Image.Image:
    """Return what the first image's best capsule draws as each of its dimensions moves, as in the paper."""
    scores, capsules = model(as_input(sample.images[:1], device_of(model)))
    best, offsets, rows = int(scores.argmax()), [step / 20 for step in range(-5, 6)], []
    for dimension in range(capsules.shape[2]):
        moved = capsules.new_zeros(len(offsets), *capsules.shape[1:])
        moved[:, best] = capsules[0, best]
        moved[:, best, dimension] += capsules.new_tensor(offsets)
        rows.append(model.decoder(moved))
    names = [f"dimension {at}" for at in range(len(rows))]
    return drawing.gallery(torch.stack(rows), names, [f"{offset:+.2f}" for offset in offsets])
