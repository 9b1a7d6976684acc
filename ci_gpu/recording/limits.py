"""Limits the memory used to read a stored file. All readers of stored files use this limit."""

import mmap

from ci_gpu.model.errors import UserError
from ci_gpu.model.units import MIB, format_size

MAX_GROWTH_BYTES = 384 * MIB
_READ_BYTES_PER_CHECK = MIB // 4


class TooLarge(UserError):
    """Raised when a file exceeds one of the limits on reading."""


class MemoryLimit:
    """Rejects a file once the process's resident memory has grown too much while reading it.

    Growth is measured because file size predicts it poorly: three bytes of JSON can become a kilobyte.
    """

    def __init__(self) -> None:
        self._start_bytes: int | None = None
        self._unchecked_bytes = 0

    def count(self, read_bytes: int) -> None:
        """Accounts for bytes that were read, and raises TooLarge if the process has grown too much."""
        self._unchecked_bytes += read_bytes
        if self._unchecked_bytes < _READ_BYTES_PER_CHECK:
            return
        self._unchecked_bytes = 0
        used_bytes = _resident_bytes()
        if self._start_bytes is None:
            self._start_bytes = used_bytes
        if used_bytes - self._start_bytes > MAX_GROWTH_BYTES:
            raise TooLarge(f"reading it takes over {format_size(MAX_GROWTH_BYTES)} of memory")


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb") as statm:
            return int(statm.read().split()[1]) * mmap.PAGESIZE
    except OSError:  # Without /proc, only the limits on counts and sizes apply.
        return 0
