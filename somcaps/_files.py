"""File writes that happen whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_LEFTOVERS = ".somcaps-" + "[0-9a-f]" * 32 + ".*"


def write_atomically(path: Path, data: bytes) -> None:
    """Write ``data`` so that a reader, or a crash, finds either the old file or all of the new one.

    The folder must exist. A link is written through, an old file keeps its mode, and what killed writes have
    left in the folder is removed. If several processes write at once, the last to finish wins.

    Raises:
        OSError: If the write fails. The error names ``path``, which is left as it was.
    """
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _replace(path: Path, data: bytes) -> None:
    path.parent.stat()  # or the lock would make a missing folder
    for leftover in path.parent.glob(_LEFTOVERS):
        with suppress(OSError), _claimed(leftover):
            pass
    # Not tempfile: its files are private to their owner, whatever the umask.
    with _claimed(path.parent / f".somcaps-{uuid.uuid4().hex}.tmp", wait=True) as temporary:
        # Whoever opened it before it had the old file's mode could go on reading.
        mode = 0o600 if path.exists() else 0o666
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError, AttributeError):  # Windows has no groups
            os.chown(temporary, -1, path.stat().st_gid)
            os.chown(temporary, path.stat().st_uid, -1)
        with suppress(OSError):  # there is no old file, or its file system has no modes
            shutil.copymode(path, temporary)
        os.replace(temporary, path)


@contextmanager
def _claimed(name: Path, wait: bool = False) -> Iterator[Path]:
    """Yield a temporary file's path under a lock, which dies with its process, and then remove both."""
    temporary, lock = name.with_suffix(".tmp"), name.with_suffix(".lock")
    with FileLock(lock, timeout=-1 if wait else 0):
        try:
            yield temporary
        finally:
            for each in (temporary, lock):
                with suppress(OSError):  # Windows removes a lock only on release
                    each.unlink()
