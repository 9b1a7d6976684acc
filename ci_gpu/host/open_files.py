"""Keeps open the files of /proc that are read at every tick, since opening one costs more than reading it."""

import os

_MAX_OPEN = 64
_READ_BYTES = 4096


class OpenFiles:
    """Reads files from their start, and keeps the most recently opened ones open."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}  # by path, the oldest first

    def __del__(self) -> None:
        """Closes the files."""
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def read_page(self, path: str) -> bytes:
        """Returns a file's first 4 KiB, or no bytes if it cannot be read."""
        if path in self._descriptors:
            try:
                if text := os.pread(self._descriptors[path], _READ_BYTES, 0):
                    return text
            except OSError:
                pass
            # An open file fails once its process has gone, but the path may now belong to another process.
            os.close(self._descriptors.pop(path))
        if len(self._descriptors) >= _MAX_OPEN:
            os.close(self._descriptors.pop(next(iter(self._descriptors))))
        try:
            self._descriptors[path] = os.open(path, os.O_RDONLY)
            return os.pread(self._descriptors[path], _READ_BYTES, 0)
        except OSError:
            return b""
