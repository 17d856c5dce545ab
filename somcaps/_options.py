"""The one way in which a module's options are checked: when they are assigned, in a constructor or later."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from somcaps._saving import upgrade_module


class Option:
    """An attribute whose every value passes through ``check(name, value, *limits, **keywords)``.

    A ``fixed`` one is built into the module's tensors or parts, so that a new value would be ignored.
    """

    def __init__(self, check: Callable[..., Any], *limits: Any, fixed: bool = False, **keywords: Any) -> None:
        self.check, self.limits, self.fixed, self.keywords = check, limits, fixed, keywords


class Configured(nn.Module):
    """A module whose class lists its `Option`s in ``_options``. They are read as plain attributes."""

    _options: ClassVar[dict[str, Option]] = {}

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        bases = [vars(base).get("_options") for base in reversed(cls.__mro__) if issubclass(base, Configured)]
        cls._known = {name: each for table in bases if type(table) is dict for name, each in table.items()}

    _known: dict[str, Option] = {}  # noqa: RUF012 (those of all base classes too)

    def __init__(self) -> None:
        super().__init__()
        if torch.empty(0).is_meta:
            self._built_on_meta = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        upgrade_module(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_hf_initialized" and self.__dict__.pop("_built_on_meta", False):
            self._finish_loading()
        option = self._known.get(name)
        if isinstance(option, Option):
            value = option.check(name, value, *option.limits, **option.keywords)
            if option.fixed and self.__dict__.get(name, value) != value:
                raise AttributeError(
                    f"{name} is fixed at {self.__dict__[name]!r} once a {type(self).__name__} is built, "
                    f"got {value!r}; build another"
                )
            self._admit(name, value)
        super().__setattr__(name, value)

    def _finish_loading(self) -> None:
        """Finish transformers' ``from_pretrained``: draw what it did not load, and check the rest.

        It builds on the meta device, sets a flag on each tensor that it loads, and then on each module.
        """
        own = [*self.parameters(recurse=False), *self.buffers(recurse=False)]
        if any(x.is_meta for x in own):
            self._built_on_meta = True
        elif any(not hasattr(x, "_is_hf_initialized") and x._version == 0 for x in own):
            tensors = [*self.named_parameters(), *self.named_buffers()]
            loaded = {name: x.clone() for name, x in tensors if hasattr(x, "_is_hf_initialized")}
            self.reset_parameters()
            self.load_state_dict(loaded, strict=False)

    def reset_parameters(self) -> None:
        """Draw the module's state afresh, which by default is that of its parts."""
        for part in self.children():
            parts: Any = part if isinstance(part, (nn.Sequential, nn.ModuleList)) else [part]
            for each in parts:
                if hasattr(each, "reset_parameters"):
                    each.reset_parameters()

    def extra_repr(self) -> str:
        """Return the options among the constructor's arguments, unless they have their defaults."""
        shown = []
        for name, argument in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name, argument.default)
            if name in self._known and value != argument.default:
                shown.append(f"{value}" if argument.default is argument.empty else f"{name}={value!r}")
        return ", ".join(shown)

    def _admit(self, name: str, value: Any) -> None:
        """Refuse a checked value that does not go with the other options, or pass it on to a part."""

    def _configure(self, **options: Any) -> None:
        """Assign these options, in order."""
        for name, value in options.items():
            setattr(self, name, value)


def optional(name: str, value: Any, check: Callable[..., Any], *limits: Any) -> Any:
    """Let None through, and check anything else."""
    return None if value is None else check(name, value, *limits)
