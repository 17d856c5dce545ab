"""Import an optional package, or say what to install."""

import importlib
from types import ModuleType


def need(package: str, extra: str, purpose: str, error: type[Exception]) -> ModuleType:
    """Return the package, or raise ``error`` with a message that names it and its extra."""
    try:
        return importlib.import_module(package)
    except ImportError as cause:
        raise error(
            f"{purpose} needs {package}: pip install {package}, or install somcaps with its {extra} extra"
        ) from cause
