"""An estimator's file: NumPy's zip of arrays, one of which is JSON with the rest. Nothing is pickled."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from somcaps._files import write_atomically

_FORMAT = 2


def save(path: Path, kind: str, contents: dict[str, Any]) -> None:
    """Write the file whole, or not at all."""
    arrays: dict[str, Any] = {}

    def stored(array: np.ndarray) -> str:
        arrays[name := str(len(arrays))] = array
        return name

    def encoded(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": stored(value.cpu().numpy())}
        if isinstance(value, np.ndarray):
            return {"objects": encoded(list(value))} if value.dtype == object else {"array": stored(value)}
        if isinstance(value, np.random.RandomState):
            return {"random": encoded(value.get_state())}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, dict):
            return {"dict": [[name, encoded(each)] for name, each in value.items()]}
        if isinstance(value, (list, tuple)):
            items = [encoded(each) for each in value]
            return items if isinstance(value, list) else {"tuple": items}
        return value.item() if isinstance(value, np.generic) else value

    arrays["somcaps"] = np.frombuffer(json.dumps([_FORMAT, kind, encoded(contents)]).encode(), np.uint8)
    np.savez(buffer := io.BytesIO(), **arrays)
    write_atomically(path, buffer.getvalue())


def _random_state(state: Any) -> np.random.RandomState:
    found = np.random.RandomState()
    found.set_state(state)
    return found


def load(path: Path, kind: str) -> dict[str, Any]:
    """Return what `save` was given, with tensors on the CPU."""
    arrays: Any
    readers: dict[str, Any] = {
        "tensor": lambda name: torch.from_numpy(arrays[name]),
        "array": lambda name: arrays[name],
        "objects": lambda items: np.array(items, dtype=object),
        "random": _random_state,
        "device": torch.device,
        "dict": dict,
        "tuple": tuple,
    }

    def decoded(entry: dict[str, Any]) -> Any:
        [(tag, value)] = entry.items()
        return readers[tag](value)

    buffer = io.BytesIO(path.read_bytes())
    try:
        # NumPy stops reading at the length in an array's header, which can be short of the checksum.
        if (damaged := zipfile.ZipFile(buffer).testzip()) is not None:
            raise ValueError(f"the checksum of {damaged} is wrong")
        buffer.seek(0)
        arrays = np.load(buffer, allow_pickle=False)
        header = arrays["somcaps"].tobytes()
        version, saved_kind, _ = json.loads(header)
        if version <= _FORMAT and saved_kind == kind:
            return json.loads(header, object_hook=decoded)[2]
    except Exception as error:  # a damaged archive raises errors of many kinds
        raise ValueError(f"{path} is damaged, or is not a saved map: {error}") from error
    if version > _FORMAT:
        raise ValueError(f"{path} has format {version}, and this somcaps reads format {_FORMAT}; upgrade it")
    raise ValueError(f"{path} holds a {saved_kind}, not a {kind}; open it with {saved_kind}.load")
