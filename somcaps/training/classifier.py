"""A trained model that knows its classes, and how to prepare an image."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from somcaps._checks import check_flag
from somcaps._modes import evaluating
from somcaps.datasets.own import Levels, reading_pictures, unlabelled, upright
from somcaps.models import CapsNet
from somcaps.models.reference import DecodingCapsNet
from somcaps.routed import Routed
from somcaps.training import decoding, drawing
from somcaps.training.error import TrainingError
from somcaps.training.evaluation import Evaluation
from somcaps.training.exporting import to_onnx
from somcaps.training.folders import write_result
from somcaps.training.loop import device_of, score
from somcaps.training.samples import labelled_sample


class Prediction(NamedTuple):
    """An image's path, or its place among the arrays; its most probable class; and that probability."""

    path: str
    label: str
    probability: float


class Classifier(nn.Module):
    """What `fit` and `load_model` return. Called, it takes images from 0 to 1 to a `Routed` of scores.

    The methods take images as people have them, and run in eval mode on the device that the model is on.

    Attributes:
        classes: The name of each output.
        image_shape: The channels, height and width that it takes.
        pixel_range: The stored numbers that it takes for black and for white, if training named them.
        metrics: From `fit`, what ``metrics.json`` holds.
        logit_scale: What takes its scores to logits. It is 1, unless the model trained with the margin loss.
    """

    classes: tuple[str, ...]
    image_shape: Any
    metrics: dict[str, Any] | None = None
    logit_scale: float = 1.0
    pixel_range: tuple[float, float] | None = None

    @property
    def preprocessing(self) -> dict[str, Any]:
        """How a picture becomes the model's input."""
        return decoding.describe(self.image_shape, self.pixel_range)

    def _read(self, images: Any, skip_unreadable: bool) -> decoding.Decoded:
        found = decoding.decode(unlabelled(images, self.image_shape[0]), self.image_shape, self.pixel_range)
        decoding.report("images", [found], skip=skip_unreadable, stored=self.pixel_range)
        return found

    def probabilities(self, images: Any) -> Tensor:
        """Return each class's probability, ``(N, classes)``, for what `predict` takes."""
        with evaluating(self):
            found = [logits.softmax(1).cpu() for logits in score(self, self._read(images, False).images)]
        return torch.cat(found) if found else torch.zeros(0, len(self.classes))

    def predict(self, images: Any, *, skip_unreadable: bool = False) -> list[Prediction]:
        """Return the most probable class of each image.

        Args:
            images: A path, bytes, an open file, a Pillow image, an array or a tensor, or a list of them.
            skip_unreadable: Warn of files that cannot be read, in place of raising `DataError`.
        """
        found = self._read(images, skip_unreadable)
        best: list[tuple[int, float]] = []
        with evaluating(self):
            for logits in score(self, found.images):
                chances, indices = logits.softmax(1).max(1)
                best += zip(indices.tolist(), chances.tolist(), strict=True)
        return [
            Prediction(name, self.classes[at], p) for name, (at, p) in zip(found.names, best, strict=True)
        ]

    def evaluate(
        self,
        data: Any,
        labels: Any = None,
        *,
        skip_unreadable: bool = False,
        label_column: str | None = None,
        affine: bool = False,
    ) -> Evaluation:
        """Score the model on anything that `fit` takes: its test split, else its validation split, else all.

        An integer label is the class of that name if the classes are numbers, and otherwise an index. With
        ``affine``, each image is first turned, sheared, stretched and moved, the same way on every call.
        """
        sample = labelled_sample(self, data, labels, label_column, skip_unreadable)
        with evaluating(self):
            return (sample.distorted() if check_flag("affine", affine) else sample).evaluate(self)

    def regions(self, image: Any) -> Image.Image:
        """Return one image beside a copy that is lit where its capsules voted for the predicted class.

        A position's brightness is its capsules times the gradient of the class's lead over the mean score.
        With "som" routing these add up to that lead exactly; otherwise they are a first-order estimate.
        """
        examples = list(unlabelled(image, self.image_shape[0]))
        if len(examples) != 1:
            raise ValueError(f"image must be one image, got {len(examples)}")
        pixels = self._read([examples[0].picture], False).images.read()
        with evaluating(self):
            votes, logits = self._votes(pixels.to(device_of(self)) / 255)
        with reading_pictures():
            photo = upright(examples[0].picture, Levels(self.pixel_range))
        if isinstance(photo, np.ndarray):
            photo = Image.fromarray(photo.transpose(1, 2, 0) if len(photo) == 3 else photo[0]).convert("RGB")
        chance, best = logits.softmax(0).max(0)
        return drawing.regions(photo, votes.cpu(), f"{float(chance):.0%} {self.classes[best]}")

    def _votes(self, image: Tensor) -> tuple[Tensor, Tensor]:
        raise TrainingError("regions are drawn only for the nets that somcaps builds, not for your own model")

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file, once onnxruntime has given the model's own scores with it.

        Its input is ``images``, and its outputs are ``scores`` and ``probabilities``, for any batch size.
        Its metadata has ``classes`` and ``preprocessing`` as JSON.
        """
        model = self if device_of(self).type == "cpu" else copy.deepcopy(self).cpu()
        about = {"classes": self.classes, "preprocessing": self.preprocessing}
        with evaluating(model):
            write_result(
                Path(os.path.expanduser(path)), ".onnx", lambda: to_onnx(model, self.image_shape, about)
            )


class CapsClassifier(CapsNet, Classifier):
    """A `CapsNet`, with the same parts and state dict."""

    def __init__(self, net: CapsNet, classes: tuple[str, ...]) -> None:
        super().__init__(net.backbone, net.primary, net.head, net.scale, image_shape=net.image_shape)
        self.classes = classes

    def _votes(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return what each position adds to the best logit's lead over the mean one, and the logits.

        That is its capsules times their gradient, which is exact where the head is linear, as "som" is.
        """
        with torch.no_grad():
            features = self.backbone(image)
            children = self.primary(features)
        with torch.inference_mode(False), torch.enable_grad():
            children = children.clone().requires_grad_()
            logits = self.logit_scale * self.class_capsules(children).scores[0]
            (gradient,) = torch.autograd.grad(logits.max() - logits.mean(), children)
        grid = self.primary.grid_size(*features.shape[2:])
        return (children.detach() * gradient).reshape(*grid, -1).sum(2), logits.detach()


class DecodingClassifier(CapsClassifier, DecodingCapsNet):
    """A `CapsClassifier` that keeps its net's decoder."""

    def __init__(self, net: CapsNet, classes: tuple[str, ...]) -> None:
        super().__init__(net, classes)
        self.decoder = net.get_submodule("decoder")


class CustomClassifier(Classifier):
    """The user's own ``model``, which may return logits, a `Routed`, or an object with ``logits``."""

    def __init__(self, model: nn.Module, image_shape: tuple[int, ...], classes: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.image_shape, self.classes = model, image_shape, classes

    def forward(self, images: Tensor) -> Routed:
        # A model that calls `view` fails on channels-last images, which `contiguous` can leave as they are.
        output = self.model(images.clone(memory_format=torch.contiguous_format))
        if isinstance(output, Routed):
            return output
        scores = getattr(output, "logits", output)
        if not isinstance(scores, Tensor):
            raise TypeError(f"model must return a tensor of logits or a Routed, got {type(output).__name__}")
        return Routed(scores, scores.new_zeros(*scores.shape, 0))

    def reconstruct(self, routed: Routed, target: Tensor | None = None) -> Tensor:
        return self.model.reconstruct(routed, target)  # type: ignore[operator]
