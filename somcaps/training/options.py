"""The options of a net's head: those of its router's constructor, and ``m``, which picks shared votes."""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from somcaps import CapsuleLayer, ReducedVotes, SharedVotes
from somcaps._checks import check_choice, check_int, check_pair
from somcaps.models import ROUTERS, CapsNet

_WORDS = {"true": True, "false": False, "none": None}
_SET_BY_THE_NET = ("num_parents", "dim", "device", "dtype")
# Dynamic routing's `logits` is a tensor, whose shape follows from the net. So a word stands for it.
_LOGITS = ("random", "learnt")
# Stands for the number of classes until the data is read, and is kept out of messages.
_ANY_COUNT = 1009


def parse(text: str) -> Any:
    """Return the value that a command line spells: a number, true, false, none, a word, or several."""
    text = text.strip("()[] ")
    if "," in text:
        return tuple(parse(part) for part in text.split(",") if part.strip())
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return _WORDS.get(text.lower(), text.strip("'\""))


def defaults(routing: str) -> dict[str, Any]:
    """Return every option of a head with this router, and its default."""
    parameters = inspect.signature(ROUTERS[routing]).parameters
    return {name: each.default for name, each in parameters.items() if name not in _SET_BY_THE_NET} | {
        "m": None
    }


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # a checkpoint cannot hold numpy's numbers
    return tuple(map(_plain, value)) if isinstance(value, (list, tuple, range)) else value


def checked(routing: str, options: Any, num_classes: int | None = None) -> dict[str, Any]:
    """Return the options as plain values, once a head has been built with them."""
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, got {options!r}")
    known, found = defaults(routing), {}
    for name, value in options.items():
        if name not in known:
            raise ValueError(f"options {name!r} does not exist; {routing} routing has {', '.join(known)}")
        value = _plain(value)
        lone = isinstance(known[name], tuple) and isinstance(value, (int, float))
        found[name] = (value,) if lone else value
    if found:
        try:
            if num_classes is None:
                lattice = found.get("lattice")
                num_classes = _ANY_COUNT if lattice is None else math.prod(check_pair("lattice", lattice))
            with torch.device("meta"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the real one gives them
                _head(ReducedVotes(1, 8, num_classes, 16), 1, ROUTERS[routing], found)
        except (TypeError, ValueError) as error:
            cause = re.sub(rf"[ =]{_ANY_COUNT}\b", "", str(error))
            raise type(error)(f"options for {routing} routing: {cause}") from None
    return found


def _head(
    votes: Any, children: int, router: Callable[..., nn.Module], options: dict[str, Any]
) -> CapsuleLayer:
    options, (parents, dim) = dict(options), votes.vote_shape
    if (m := options.pop("m", None)) is not None:
        votes = SharedVotes(children, votes.child_dim, check_int("m", m), dim, gain=votes.gain)
    if (word := options.get("logits")) is not None:
        check_choice("logits", word if isinstance(word, str) else "numbers", _LOGITS)
        logits = torch.randn(children * (m or 1), parents)
        options["logits"] = nn.Parameter(logits) if word == "learnt" else logits
    return CapsuleLayer(votes, router(parents, dim, **options))


def apply(net: CapsNet, router: Callable[..., nn.Module], options: dict[str, Any]) -> None:
    """Build the net's head again, with these options."""
    with torch.no_grad():
        children = net.eval().primary_capsules(torch.zeros(1, *net.image_shape or ())).shape[1]
    net.head = _head(net.head.votes, children, router, options)
    net.train()
