"""Keeps open the files of /proc that are read at every tick, since opening one costs more than reading it."""

import os

_MAX_OPEN = 64
_READ_BYTES = 4096


class OpenFiles:
    """Reads files from their start, and keeps the most recently read ones open."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}  # by path, the least recently read first

    def __del__(self) -> None:
        """Closes the files."""
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def read_page(self, path: str) -> bytes:
        """Returns a file's first 4 KiB, or no bytes if it cannot be read."""
        descriptor = self._descriptors.pop(path, None)
        text = b"" if descriptor is None else self._read_and_keep(path, descriptor)
        if text:
            return text
        # An open file fails once its process has gone, but the path may now belong to another process.
        if len(self._descriptors) >= _MAX_OPEN:
            os.close(self._descriptors.pop(next(iter(self._descriptors))))
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            return b""
        return self._read_and_keep(path, descriptor)

    def _read_and_keep(self, path: str, descriptor: int) -> bytes:
        try:
            text = os.pread(descriptor, _READ_BYTES, 0)
        except OSError:
            text = b""
        if text:
            self._descriptors[path] = descriptor
        else:
            os.close(descriptor)
        return text
