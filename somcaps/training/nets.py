"""Build the model that a recipe describes."""

import torch
from torch import nn

from somcaps.training.backbone import Pretrained
from somcaps.training.classifier import CapsClassifier, Classifier, CustomClassifier
from somcaps.training.loop import device_of
from somcaps.training.recipe import Recipe

# A checkpoint takes 12 bytes for each, so no run can write one that is too large to read.
MAX_PARAMETERS = 80_000_000
MAX_BORROWED_PARAMETERS = 350_000_000


class DoesNotFit(ValueError):
    """The model does not suit the images or the classes, or is too large to store."""


def check_size(model: nn.Module, recipe: Recipe, image_shape: tuple[int, ...]) -> None:
    """Refuse a model whose checkpoint could not be read again."""
    limit = MAX_BORROWED_PARAMETERS if recipe.borrows_weights else MAX_PARAMETERS
    if (size := sum(p.numel() for p in model.parameters())) > limit:
        raise DoesNotFit(
            f"images of shape {image_shape} need a model of {size:,} parameters, over the limit of {limit:,}"
        )


def new(
    recipe: Recipe,
    image_shape: tuple[int, ...],
    classes: tuple[str, ...],
    base: Pretrained | None,
    own: nn.Module | None,
) -> Classifier:
    """Return the untrained model: the user's ``own``, a head on the pretrained ``base``, or a whole net."""
    if own is not None:
        model: Classifier = CustomClassifier(own, image_shape, classes)
        _try_out(model)
    elif base is not None:
        model = CapsClassifier(
            recipe.build(image_shape, len(classes), (base, base.description["width"])), classes
        )
    else:
        try:
            with torch.device("meta"):  # which takes no memory
                outline = recipe.build(image_shape, len(classes))
        except ValueError as error:
            raise DoesNotFit(str(error)) from error
        check_size(outline, recipe, image_shape)
        model = CapsClassifier(recipe.build(image_shape, len(classes)), classes)
    check_size(model, recipe, image_shape)
    return model


@torch.no_grad()
def _try_out(model: Classifier) -> None:
    if not any(p.requires_grad for p in model.parameters()):
        raise DoesNotFit("the model has no parameter to train")
    shape, wanted = (2, *model.image_shape), (2, len(model.classes))
    try:
        got = tuple(model.eval()(torch.zeros(shape, device=device_of(model))).scores.shape)
    except (RuntimeError, ValueError) as error:
        raise DoesNotFit(f"the model fails on images of shape {shape}: {error}") from error
    if got != wanted:
        raise DoesNotFit(f"the model must return scores of shape {wanted}, one for each class, got {got}")
