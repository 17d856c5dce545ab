"""File writes that happen whole or not at all."""

import contextlib
import os
import re
import time
import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Write ``data`` so that a reader, or a crash, finds either the old file or all of the new one.

    The folder must exist. If several processes write at once, the last to finish wins.

    Raises:
        OSError: If the write fails. The error names ``path``, which is left as it was.
    """
    # Not tempfile: its files are private to their owner, whatever the umask.
    temporary = path.parent / f".somcaps-{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def clear_leftovers(folder: Path, *, locked: bool = False) -> None:
    """Remove the temporary files of writes that were killed.

    Args:
        locked: The folder is ours alone, and no write is under way. Otherwise files of the last hour stay.
    """
    # Version 0.1.0 left out the prefix. Elsewhere such a name might be another program's.
    pattern = re.compile(r"\.(somcaps-)" + "?" * locked + r"[0-9a-f]{32}\.tmp")
    with contextlib.suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                if locked or time.time() - (folder / name).stat().st_mtime > 3600:
                    (folder / name).unlink()
