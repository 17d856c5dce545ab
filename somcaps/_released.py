"""What the files of earlier releases need in order to open. Importing it hands that to the loaders."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from somcaps._saving import upgrade_module, upgrade_state
from somcaps._state import MapModule
from somcaps.layers import conv
from somcaps.layers.losses import MarginLoss
from somcaps.layers.quantizer import SOMQuantizer
from somcaps.routed import Routed, capsules_of
from somcaps.routing import base, som_rule
from somcaps.routing.som import THESIS, SOMRouting


@upgrade_module.register
def _unpickle_router(router: base.Router) -> None:
    vars(router).pop("_checks", None)  # format 1


@upgrade_module.register
def _unpickle_loss(loss: MarginLoss) -> None:
    if not hasattr(loss, "weight"):  # format 1
        loss.register_buffer("weight", None)


@upgrade_module.register
def _unpickle_map(module: MapModule) -> None:
    if "settings" not in module._buffers:  # formats 1 to 3
        module.register_buffer("settings", module.encode_settings())


@upgrade_module.register
def _unpickle_som_router(router: som_rule.SOMRouter) -> None:
    state = vars(router)
    if "_rule" in state:  # format 1
        state.update(vars(state.pop("_rule")))
    for old, new in ("_form", "rule"), ("_columns", "columns"):  # formats 1 and 2
        if old in state:
            state[new] = state.pop(old)
    if isinstance(router, SOMRouting):  # formats 1 to 3
        state.setdefault("capsules", "map")
    router.thetas = router.thetas
    _unpickle_router(router)
    _unpickle_map(router)


@upgrade_state.register
def _add_settings(module: MapModule, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Formats 1 to 3 had no ``settings``. Only a fitted map told its layout, in the metadata."""
    nodes = state.get(prefix + "parents", state.get(prefix + "codebook"))
    if prefix + "settings" in state or not isinstance(nodes, Tensor):
        return
    known = dict(metadata.get("fit", {}))
    if "columns" in known:
        metadata["columns"] = known.pop("columns")
    if isinstance(module, SOMRouting):
        # Nodes of length 1 tell of the two options that the manual gave together, if the router has neither.
        unit = not nodes.is_meta and bool(((nodes.float().norm(dim=-1) - 1).abs() < 1e-4).all())
        advised = unit and module.metric == "dot" and {"parent_norm", "reduction"} <= set(module.automatic)
        known |= {"parent_norm": "unit", "reduction": "sum"} if advised else THESIS
        known["capsules"] = "map"
    state[prefix + "settings"] = module.encode_settings(**known)


@upgrade_state.register
def _add_drift(layer: SOMQuantizer, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    if prefix + "rate" not in state and {prefix + "codebook", prefix + "clock"} <= state.keys():  # format 3
        codes = state[prefix + "codebook"]
        state[prefix + "rate"] = codes.new_full((1,), 0.22)  # that of its decay, 0.8
        state[prefix + "drift"], state[prefix + "drawn"] = codes.new_zeros(codes.shape), codes[0].clone()
    _add_settings(layer, state, prefix, metadata)


@upgrade_module.register
def _unpickle_quantizer(layer: SOMQuantizer) -> None:
    if "rate" not in layer._buffers:  # format 3
        layer.project_in = layer.project_out = None
        _add_drift(layer, layer._buffers, "", {})


def keep_thesis_net_scores(router: SOMRouting, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Have `thesis_net`'s router follow a state dict. In formats 1 to 3 it had a norm, and summed."""
    if prefix + "parents" in state:
        router.parent_norm = router.reduction = "auto"  # type: ignore[assignment]
        state.setdefault(prefix + "settings", router.encode_settings(parent_norm="unit", reduction="sum"))


class SOMRule:
    """Where a SOM router of format 1 has its options."""


def _check_option(check: Callable[..., Any], name: str, limits: tuple, keywords: dict, value: Any) -> Any:
    """Format 1 kept one of these with each router, for each of its options."""
    return check(name, value, *limits, **keywords)


class ConvCapsuleLayer(conv.CapsuleConv2d):
    """The convolution of formats 1 to 3 that takes and gives flat lists of capsules, for its pickles."""

    in_grid: tuple[int, int]
    dilation = (1, 1)

    def _grid(self, x: Any, flat: int) -> Any:
        return x if x is None or x.dim() != flat else x.unflatten(1, (*self.in_grid, self.num_types))

    def forward(self, children: Any, mask: Tensor | None = None, *, weights: Tensor | None = None) -> Routed:
        found = super().forward(self._on_grid(children), self._grid(mask, 2), weights=self._grid(weights, 2))
        return Routed(found.scores.flatten(1), found.capsules.flatten(1, -2))

    def assignments(self, children: Any, mask: Any = None, *, weights: Tensor | None = None) -> Tensor:
        return super().assignments(
            self._on_grid(children), self._grid(mask, 2), weights=self._grid(weights, 2)
        )

    def output_mask(self, mask: Tensor) -> Tensor:
        return super().output_mask(self._grid(mask, 2)).flatten(1)

    def _on_grid(self, x: Tensor | Routed) -> Tensor | Routed:
        grid = self._grid(capsules_of(x), 3)
        return Routed(self._grid(x.scores, 2), grid) if isinstance(x, Routed) else grid


# A pickle finds each of these by the module that it was in.
for _module, _old in (som_rule, SOMRule), (base, _check_option), (conv, ConvCapsuleLayer):
    setattr(_module, _old.__name__, _old)
