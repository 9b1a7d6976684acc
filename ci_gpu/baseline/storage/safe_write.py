"""Lets several jobs update one file without losing changes, even on a network file system."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from ci_gpu.model.errors import UserError
from ci_gpu.recording.locks import try_lock, wait_until
from ci_gpu.settings.timeouts import BASELINE_LOCK_S


@contextmanager
def locked(lock_path: str) -> Iterator[None]:
    """Holds an exclusive lock on a lock file, and removes the file on exit.

    Raises UserError if another process holds the lock for too long.
    """
    descriptor = -1

    def take_lock() -> bool:
        nonlocal descriptor
        descriptor = _open_lock(lock_path)
        # The previous holder may have unlinked the file since it was opened, which makes the lock worthless.
        is_taken = try_lock(descriptor, fcntl.LOCK_EX) and os.fstat(descriptor).st_nlink > 0
        if not is_taken:
            os.close(descriptor)
        return is_taken

    if not wait_until(take_lock, BASELINE_LOCK_S):
        raise UserError(f"another process has held {lock_path} for {BASELINE_LOCK_S} s")
    try:
        yield
    finally:
        os.unlink(lock_path)
        os.close(descriptor)


def replace_file(path: str, data: bytes) -> None:
    """Replaces a file atomically, so that readers never see a partial file. Permissions are preserved."""
    folder, name = os.path.split(path)
    with tempfile.TemporaryDirectory(prefix=f".{name}.", dir=folder) as scratch:
        new_path = os.path.join(scratch, name)
        with open(new_path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            os.chmod(new_path, os.stat(path).st_mode)
        os.replace(new_path, path)


def _open_lock(path: str) -> int:
    """Opens the lock file for writing, which NFS locks require, or read-only if writing is not permitted."""
    is_read_only = os.path.exists(path) and not os.access(path, os.W_OK)
    flags = os.O_RDONLY if is_read_only else os.O_RDWR
    return os.open(path, flags | os.O_CREAT, 0o666)
