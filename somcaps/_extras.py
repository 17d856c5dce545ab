"""Import an optional package, or say what to install."""

import importlib
from types import ModuleType


def need(package: str, extra: str, purpose: str, error: type[Exception], install: str = "") -> ModuleType:
    """Return the package, or raise ``error`` with a message that names it and its extra.

    ``install`` is the name that pip knows it by, if that is another.
    """
    try:
        return importlib.import_module(package)
    except ImportError as cause:
        name = install or package
        raise error(
            f"{purpose} needs {name}: pip install {name}, or install somcaps with its {extra} extra"
        ) from cause
