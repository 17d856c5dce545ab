"""Build the model that a recipe describes."""

import warnings

import torch
from torch import nn

from somcaps import ConvDecoder, DenseDecoder
from somcaps._checks import check_int
from somcaps.models.reference import DecodingCapsNet
from somcaps.training.backbone import Pretrained
from somcaps.training.classifier import CapsClassifier, Classifier, CustomClassifier, DecodingClassifier
from somcaps.training.loop import device_of
from somcaps.training.recipe import CUSTOM, Recipe

# A checkpoint takes 12 bytes for each, so no run can write one that is too large to read.
MAX_PARAMETERS = 80_000_000
MAX_BORROWED_PARAMETERS = 350_000_000
# This puts the margins, 0.9 and 0.1, as far apart as the logits of those two probabilities.
MARGIN_LOGIT_SCALE = 5.5


def check_size(model: nn.Module, recipe: Recipe, image_shape: tuple[int, ...]) -> None:
    """Refuse a model whose checkpoint could not be read again."""
    limit = MAX_BORROWED_PARAMETERS if recipe.borrows_weights else MAX_PARAMETERS
    if recipe.keep_best and recipe.borrows_weights:  # which takes 4 bytes more
        limit = limit * 3 // 4
    if (size := sum(p.numel() for p in model.parameters())) > limit:
        raise ValueError(
            f"images of shape {image_shape} need a model of {size:,} parameters, over the limit of {limit:,}"
        )


def _ready(model: Classifier, recipe: Recipe) -> Classifier:
    model.pixel_range = recipe.pixel_range
    if recipe.loss == "margin":
        model.logit_scale = MARGIN_LOGIT_SCALE
    return model


def build(
    recipe: Recipe, shape: tuple[int, ...], classes: tuple[str, ...], base: Pretrained | None
) -> Classifier:
    """Return the recipe's untrained net, on the pretrained ``base`` if there is one."""
    below = None if base is None else (base, check_int("width", base.description["width"]))
    net = recipe.build(shape, len(classes), below)
    kind = DecodingClassifier if isinstance(net, DecodingCapsNet) else CapsClassifier
    return _ready(kind(net, classes), recipe)


def wrap(recipe: Recipe, shape: tuple[int, ...], classes: tuple[str, ...], own: nn.Module) -> Classifier:
    """Return the user's own model as a classifier."""
    return _ready(CustomClassifier(own, shape, classes), recipe)


def new(
    recipe: Recipe,
    image_shape: tuple[int, ...],
    classes: tuple[str, ...],
    base: Pretrained | None,
    own: nn.Module | None,
) -> Classifier:
    """Return the untrained model: the user's ``own``, a head on the pretrained ``base``, or a whole net."""
    if own is not None:
        model = wrap(recipe, image_shape, classes, own)
        _check_decoder(own, recipe)
    else:
        if base is None:
            with torch.device("meta"), warnings.catch_warnings():  # which takes no memory
                warnings.simplefilter("ignore")  # the real one gives them
                check_size(recipe.build(image_shape, len(classes)), recipe, image_shape)
        model = build(recipe, image_shape, classes, base)
    check_size(model, recipe, image_shape)
    if own is not None or recipe.options:
        _try_out(model, recipe)
    return model


def _check_decoder(own: nn.Module, recipe: Recipe) -> None:
    if recipe.reconstruction and not hasattr(own, "reconstruct"):
        raise ValueError("reconstruction needs a model with a method reconstruct(routed, labels)")
    if not recipe.reconstruction and any(isinstance(m, DenseDecoder | ConvDecoder) for m in own.modules()):
        warnings.warn(
            "The model's decoder is not trained. That takes a method reconstruct(routed, labels), and "
            "reconstruction above 0.",
            stacklevel=5,
        )


@torch.no_grad()
def _try_out(model: Classifier, recipe: Recipe) -> None:
    if not any(p.requires_grad for p in model.parameters()):
        raise ValueError("the model has no parameter to train")
    shape, wanted = (2, *model.image_shape), (2, len(model.classes))
    try:
        scores, capsules = model.eval()(torch.zeros(shape, device=device_of(model)))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"the model fails on images of shape {shape}: {error}") from error
    if (got := tuple(scores.shape)) != wanted:
        raise ValueError(f"the model must return scores of shape {wanted}, one for each class, got {got}")
    lengths = capsules.shape[:-1] == scores.shape and torch.allclose(scores, capsules.norm(dim=-1), 1e-3, 0)
    if recipe.model == CUSTOM and recipe.loss != "margin" and lengths and 0 < scores.max() < 1:
        warnings.warn(
            "The model's scores are the lengths of its capsules, which make weak logits; pass loss='margin', "
            "or end the model with a ScoreScale.",
            stacklevel=6,
        )
