"""What a recipe minimises."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from somcaps.functional import margin_loss, reconstruction_loss
from somcaps.routed import Routed
from somcaps.training.processes import layout
from somcaps.training.recipe import Recipe


def run_model(model: nn.Module, images: Tensor, precision: str) -> Routed:
    """Call the model, in the layout and the precision of training."""
    reduced = precision == "bfloat16"
    with nullcontext() if images.is_meta else torch.autocast(images.device.type, torch.bfloat16, reduced):
        return model(images.contiguous(memory_format=layout(images.device)))


def summed_loss(logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None = None) -> Tensor:
    """Return the cross-entropy of labels ``(B, k)``, averaged over k and added up over the batch.

    Each label competes with the absent classes only. One softmax over both digits of a pair would ask for
    their logits to be equal, which favours heads whose scores saturate. ``weights`` has one for each class.
    """
    own = F.one_hot(labels, logits.shape[1]).bool()
    others = own.any(1, keepdim=True) & ~own
    log_p = logits.unsqueeze(1).masked_fill(others, -math.inf).log_softmax(2).masked_fill(others, 0.0)
    target = (1 - smoothing) * own + smoothing / (logits.shape[1] - labels.shape[1] + 1)
    if weights is not None:
        target = target * weights[labels].unsqueeze(2)
    return -(target * log_p).sum() / labels.shape[1]


class Objective(nn.Module):
    """A model with its loss. It is one module, so that DistributedDataParallel sees the decoder run too."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe

    def forward(self, images: Tensor, labels: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the loss, added up over the batch, and the scores. The labels are ``(B, k)``."""
        recipe = self.recipe
        routed = run_model(self.model, images, recipe.precision)
        scores = routed.scores.float()
        if recipe.loss == "margin":
            present = F.one_hot(labels, scores.shape[1]).sum(1)
            loss = margin_loss(scores, present, weight=weights, reduction="sum")
        else:
            loss = summed_loss(scores, labels, recipe.label_smoothing, weights)
        if recipe.reconstruction:
            routed = type(routed)(scores, routed.capsules.float())
            # Two digits are drawn one by one, and overlaid as the image's own were.
            drawn = [self.model.reconstruct(routed, label) for label in labels.unbind(1)]  # type: ignore[operator]
            error = reconstruction_loss(torch.stack(drawn).sum(0).clamp(max=1), images, reduction="sum")
            loss = loss + recipe.reconstruction * error
        return loss, scores.detach()
