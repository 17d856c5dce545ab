"""The operations on votes, each with its forms. `somcaps.ops.dispatch` says which back end to take."""

from typing import Any

import torch
from torch import Tensor

from somcaps.ops import blocked, cpp, dispatch, formed, reference, tied
from somcaps.ops.gpu import forms as gpu
from somcaps.ops.registration import Form, Operator
from somcaps.ops.rule import SoftRule
from somcaps.ops.winners import as_tensor

ITERATE = Operator(
    "iterate",
    "Tensor children, Tensor weight, Tensor? start, Tensor? weights, Tensor? bias, Tensor? numbers, "
    "str? vote_norm, int steps, str? norm, float rate, float sharpness, bool accumulate, bool summed, "
    "bool cosine, str metric, bool detach, str? capsule_norm",
    2,
    reference.iterate,
    {
        "triton": Form(gpu.iterate, gpu.iterate_backward, gpu.iterate_kept, "biK jDtK bjD bi bj N"),
        "cpp": Form(cpp.iterate, cpp.iterate_backward, cpp.iterate_kept),
        "torch": Form(formed.iterate, formed.iterate_backward),
    },
    kept=2,
    options=SoftRule,
)

COMPETE = Operator(
    "compete",
    "Tensor children, Tensor weight, Tensor parents, Tensor thetas, Tensor? weights, "
    "bool shared, str? norm, str winners, bool use_similarity, bool euclidean",
    2,
    reference.compete,
    {"triton": Form(gpu.compete, axes="biK JDtK PD R bi"), "cpp": Form(cpp.compete)},
)


def _product(name: str, third: str, axes: str | None = None) -> Operator:
    forms = {"torch": Form(getattr(blocked, name), getattr(blocked, f"{name}_backward"))}
    if axes is not None:
        forms["triton"] = Form(getattr(gpu, name), getattr(gpu, f"{name}_backward"), axes=f"biK jDtK {axes}")
    return Operator(name, f"Tensor children, Tensor weight, {third}", 1, getattr(reference, name), forms)


#: The products that any rule can be built from, each of the children, the matrices and one more tensor.
PRODUCTS = {
    "similarity": _product("similarity", "Tensor parents", "bjD"),
    "weighted_sum": _product("weighted_sum", "Tensor couplings", "ijb"),
    "distances": _product("distances", "Tensor? parents"),
}
_WHOLE = {name: getattr(blocked, f"whole_{name}") for name in PRODUCTS}


def product(name: str, backend: str, children: Tensor, weight: Tensor, third: Tensor | None) -> Tensor:
    """Return one of `PRODUCTS`. In PyTorch, one that is small enough is plain tensor code."""
    batch, count, child_dim = children.shape
    entries = batch * count * weight.shape[0] * (weight.shape[1] if name == "distances" else child_dim)
    if backend == "torch" and dispatch.fits(entries, (children, weight, third)):
        return _WHOLE[name](children, weight, third)
    return PRODUCTS[name](backend, children, weight, third)


def plain_sum(children: Tensor, weight: Tensor, weights: Tensor | None) -> Tensor:
    """Return each sample's sum of its votes times ``weights`` ``(B, I, 1)``, as one matrix product."""
    children = children if weights is None else children * weights
    if weight.shape[2] != children.shape[1]:
        children = tied.by_type(children, weight).sum(2)
    return torch.unflatten(children.flatten(1) @ weight.flatten(2).flatten(0, 1).t(), 1, weight.shape[:2])


def tied_product(name: str, backend: str, children: Tensor, weight: Tensor, third: Any) -> Tensor:
    """Return `product` for matrices that the children of a type share."""
    if backend != "torch":
        return product(name, backend, children, weight, third)
    if name != "distances":
        return (tied.similarity if name == "similarity" else tied.weighted_sum)(children, weight, third)
    found = product(name, backend, *tied.untie(children, weight, third), None)
    return tied.by_child(found.unflatten(0, (children.shape[0], weight.shape[2])))


def scheduled(rule: SoftRule, like: Tensor) -> tuple[Tensor, SoftRule]:
    """Return a rule's real numbers as a tensor, which a compiled graph can vary, and the rest of it."""
    steps, norm, _, _, *rest = rule  # torch 2.7 cannot trace a slice of a named tuple
    return as_tensor([rule.rate, rule.sharpness], like), SoftRule(steps, norm, 1.0, 1.0, *rest)  # type: ignore[arg-type]
