"""What `torch.compile` must ask once, as it traces, and not put in its graph."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def constant(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
