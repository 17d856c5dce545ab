"""What lets results and fitted maps pass through `torch.save`, `torch.load` and `torch.export.save`."""

from typing import Any

import torch
from torch.utils import _pytree

_LAYOUT = ("lattice", "topology", "wrap")


def allow_saving(kind: type) -> None:
    """Register the named tuple ``kind``. Saved files hold its module and name, so neither may change."""
    _pytree._register_namedtuple(kind, serialized_type_name=f"somcaps.{kind.__name__}")
    torch.serialization.add_safe_globals([kind])


def describe_fit(router: Any, metadata: dict[str, Any]) -> None:
    """Write what gives a fitted map's nodes their meaning to its state dict's metadata, not to new keys."""
    if router.columns is not None:
        metadata["fit"] = {name: getattr(router, name) for name in ("columns", "metric", *_LAYOUT)}


def recall_fit(router: Any, metadata: dict[str, Any], parents: Any) -> None:
    """Take over a fitted map's columns, or refuse a router that would read its nodes differently."""
    fit = metadata.get("fit")
    if fit is None or getattr(parents, "shape", None) != router.parents.shape:  # torch names a wrong shape
        return
    names = ("metric",) if router.lattice is None else ("metric", *_LAYOUT)
    if differing := [name for name in names if getattr(router, name) != fit[name]]:
        wanted = ", ".join(f"{name}={fit[name]!r}" for name in differing)
        got = ", ".join(f"{name}={getattr(router, name)!r}" for name in differing)
        raise RuntimeError(
            f"this state dict holds a map that was fitted with {wanted}, and the router has {got}; build it "
            "with those options, or take the nodes alone with router.parents.copy_(state['parents'])"
        )
    router.columns = list(fit["columns"])
