"""Everything that decides the result of a run."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from somcaps import CapsuleLayer, PrimaryCaps, ScoreScale, SOMRouting, TiedVotes
from somcaps._checks import check_choice, check_flag, check_int, check_number, check_pair
from somcaps.models import ROUTERS, CapsNet, conv_backbone, conv_capsnet, sabour_capsnet, thesis_net
from somcaps.training import options
from somcaps.training.photo_net import photo_net

#: The published data sets, and the number of classes in each.
DATASETS = {"mnist": 10, "fashion-mnist": 10, "multimnist": 10, "cifar10": 10, "smallnorb": 5}
MODELS = ("conv", "thesis", "photo")
PRECISIONS = ("float32", "bfloat16")
#: The ``dataset`` of a run on the user's own images, and the ``model`` of one that trains the user's own.
OWN, CUSTOM = "own", "custom"
MIN_SIDE, MAX_SIDE = 8, 2048
#: The share of the user's own images that is held out, unless they have a validation split.
VALIDATION_SHARE = 0.2
#: The reconstruction's weight in the code of Sabour et al. is 0.0005, beside a twentieth of our margin loss.
RECONSTRUCTION = 0.01

_CHOICES: dict[str, Collection[str]] = {
    "dataset": (*DATASETS, OWN),
    "model": (*MODELS, "sabour", CUSTOM),
    "routing": ROUTERS,
    "precision": PRECISIONS,
    "loss": ("cross-entropy", "margin"),
    "optimizer": ("adamw", "adam", "nadam"),
    "schedule": ("triangle", "constant", "exponential"),
}


class Coarse(nn.Module):
    """Average a feature map down to at most ``grid`` rows and columns."""

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, features: Tensor) -> Tensor:
        window = [math.ceil(size / self.grid) for size in features.shape[2:]]
        return features if window == [1, 1] else F.avg_pool2d(features, window, ceil_mode=True)


def _checked_range(value: Any) -> tuple[float, float]:
    if not isinstance(value, Collection) or isinstance(value, str) or len(value) != 2:
        raise TypeError(f"pixel_range must be two numbers, for black and for white, got {value!r}")
    low, high = (check_number("pixel_range", each) for each in value)
    if low >= high:
        raise ValueError(f"pixel_range must run from low to high, got {low:g} to {high:g}")
    return low, high


@dataclass(frozen=True)
class Recipe:
    """The settings of a run. Checkpoints store them, and a new field must not change a stored run."""

    dataset: str = "mnist"
    validation: bool = False
    validation_share: float | None = None
    limit: int | None = None
    # Up to 0.3, a published data set validated on `limit` images, and not on the share of that many.
    shrink_validation: bool = True
    seed: int = 0
    # The model; see `conv_capsnet` and `options`. `glorot` starts the weights as the thesis's code does.
    model: str = "conv"
    routing: str = "som"
    stages: tuple[tuple[int, ...], ...] = ((24, 24), (48, 48))
    pool: bool = False
    num_types: int = 6
    dim: int = 16
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    score_scale: bool = True
    glorot: bool = False
    # See `Objective`.
    loss: str = "cross-entropy"
    label_smoothing: float = 0.1
    reconstruction: float = 0.0
    # See `make_optimizer` and `learning_rate`.
    epochs: int = 5
    batch_size: int = 128
    lr: float = 6e-3
    weight_decay: float = 0.05
    precision: str = "float32"
    optimizer: str = "adamw"
    muon: bool = False
    schedule: str = "triangle"
    # Keep the epoch of lowest validation loss, and stop when `patience` more have not beaten it.
    keep_best: bool = False
    patience: int | None = None
    # See `distort`.
    shift: int = 0
    warp: float = 0.0
    flip: bool = False
    erase: int = 0
    seamless: bool = False
    # See `reframe`.
    zoom: float = 0.0
    light: float = 0.0
    # Weigh each image by the inverse of its class's size.
    balance: bool = False
    # For the user's own images. A fine-tuned backbone learns at `backbone_lr_share` of `lr`.
    image_size: int | tuple[int, int] | None = None
    pixel_range: tuple[float, float] | None = None
    grid: int = 8
    label_column: str | None = None
    skip_unreadable: bool = False
    backbone: str | None = None
    fine_tune: bool = False
    backbone_lr_share: float = 0.005

    def __post_init__(self) -> None:
        if self.validation_share is None:
            self._set("validation_share", VALIDATION_SHARE if self.dataset == OWN else 0.0)
        self._check_values()
        self._set("options", options.checked(self.routing, self.options, DATASETS.get(self.dataset)))
        self._check_combinations()
        for name, value in vars(self).items():  # a checkpoint cannot hold numpy's numbers
            if hasattr(value, "item"):
                self._set(name, value.item())

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_values(self) -> None:
        for name, allowed in _CHOICES.items():
            check_choice(name, getattr(self, name), allowed)
        for name, minimum in {
            "seed": 0,
            "epochs": 1,
            "batch_size": 2,
            "shift": 0,
            "erase": 0,
            "grid": 1,
        }.items():
            check_int(name, getattr(self, name), minimum)
        for name, minimum in {"limit": 2, "patience": 1}.items():
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), minimum)
        for name in (
            "weight_decay",
            "label_smoothing",
            "reconstruction",
            "warp",
            "light",
            "backbone_lr_share",
        ):
            check_number(name, getattr(self, name), 0)
        for flag in (each.name for each in fields(self) if each.type is bool):
            check_flag(flag, getattr(self, flag))
        for name in ("zoom", "validation_share"):
            if check_number(name, getattr(self, name), 0) >= 1:
                raise ValueError(f"{name} must be below 1, got {getattr(self, name)}")
        for name in ("label_column", "backbone"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, str) and value):
                raise ValueError(f"{name} must be a name, got {value!r}")
        if self.image_size is not None:
            if max(size := check_pair("image_size", self.image_size, MIN_SIDE)) > MAX_SIDE:
                raise ValueError(f"image_size must be at most {MAX_SIDE}, got {self.image_size}")
            self._set("image_size", size[0] if size[0] == size[1] else size)
        if self.pixel_range is not None:
            self._set("pixel_range", _checked_range(self.pixel_range))
        # Near the top of float32, AdamW raises its own error before any loss can show the divergence.
        if check_number("lr", self.lr, 0, strict=True) > 1e6:
            raise ValueError(f"lr must be at most 1e+06, got {self.lr}")

    def _check_combinations(self) -> None:
        if self.fine_tune and self.backbone is None:
            raise ValueError("fine_tune needs a backbone")
        for name in ("backbone", "options", "glorot") if self.model == CUSTOM else ():
            if getattr(self, name):
                raise ValueError(f"{name} cannot go with a model of your own")
        if self.reconstruction and self.model not in ("sabour", CUSTOM):
            raise ValueError("reconstruction needs a model with a decoder")
        if self.muon and self.optimizer == "nadam":
            raise ValueError("muon cannot go with the optimizer 'nadam'")
        if self.watches and self.dataset != OWN and not (self.validation or self.validation_share):
            raise ValueError(f"{self.watches} needs a validation split; add --validation-share 0.1")

    @property
    def watches(self) -> str | None:
        """The name of a setting that acts on the validation loss, if one does."""
        return "keep_best" if self.keep_best else "patience" if self.patience else None

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and the width that were asked for."""
        return None if self.image_size is None else check_pair("image_size", self.image_size)

    @property
    def borrows_weights(self) -> bool:
        """Whether part of the model was not built by somcaps, and may hold weights that it never uses."""
        return self.backbone is not None or self.model == CUSTOM

    def described(self) -> dict[str, Any]:
        """Return the settings, with None for those that say nothing of the net that is trained."""
        sizes = {"stages", "pool", "num_types", "dim"}
        unused = {
            "conv": {"model", "stages", "pool"} if self.backbone else set(),
            "photo": {"pool"},
            "thesis": sizes,
            "sabour": {*sizes, "score_scale"},
            CUSTOM: {*sizes, "routing", "options", "score_scale", "glorot", "grid"},
        }[self.model]
        unused |= set() if self.dataset == OWN else {"grid"}
        unused |= {"label_smoothing"} if self.loss == "margin" else set()
        return asdict(self) | dict.fromkeys(unused)

    def build(
        self, image_shape: tuple[int, ...], num_classes: int, base: tuple[nn.Module, int] | None = None
    ) -> CapsNet:
        """Return the untrained model, on the ``base`` of a backbone and its width if there is one."""
        net = self._net(image_shape, num_classes, base)
        if self.options:
            thesis = (self.model, self.routing) == ("thesis", "som")
            options.apply(net, SOMRouting.thesis if thesis else ROUTERS[self.routing], self.options)
        if not self.score_scale:
            net.scale = nn.Identity()
        if self.glorot:
            _start_as_the_thesis(net.primary if base else net, net.head.votes.weight)  # type: ignore[union-attr,arg-type]
        return net

    def _net(self, shape: tuple[int, ...], classes: int, base: tuple[nn.Module, int] | None) -> CapsNet:
        if self.dataset == OWN:
            # The votes are tied across positions, so that the head does not grow with the images.
            backbone, width = base or (
                conv_backbone(shape[0], self.stages, pool=self.pool),
                self.stages[-1][-1],
            )
            backbone.coarse = Coarse(self.grid)  # a Sequential runs it last
            votes = TiedVotes(8, classes, self.dim, num_types=self.num_types)
            head = CapsuleLayer(votes, ROUTERS[self.routing](classes, self.dim))
            primary = PrimaryCaps(width, self.num_types, 8, kernel_size=1)
            return CapsNet(backbone, primary, head, ScoreScale(), image_shape=shape)
        if self.model == "thesis":
            return thesis_net(shape, classes, routing=self.routing)
        if self.model == "sabour":
            return sabour_capsnet(shape, classes, routing=self.routing)
        size = {name: getattr(self, name) for name in ("routing", "stages", "num_types", "dim")}
        if self.model == "photo":
            return photo_net(shape, classes, **size)
        return conv_capsnet(shape, classes, pool=self.pool, **size)


def _start_as_the_thesis(net: nn.Module, matrices: Tensor) -> None:
    """Draw convolutions as Keras does, and vote matrices ``(J, D, I, Di)`` with variance 2 / (I Di)."""
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    nn.init.normal_(matrices, std=math.sqrt(2 / math.prod(matrices.shape[2:])))
