"""Scans a command's output for a GPU out-of-memory error, while passing the output on unchanged."""

import os
import select
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ci_gpu.packing.out_of_memory import OOM_KINDS, kind_in_output

_STDOUT = 1
_STDERR = 2
_CHUNK_BYTES = 1 << 20  # no less than a pipe holds, so that one read empties it
_TAIL_BYTES = 200_000


class OutputWatch:
    """Replaces this process's stdout and stderr with pipes, which a command then inherits."""

    def __init__(self) -> None:
        self._destinations: dict[int, int] = {}  # maps each pipe's read end to the original stream
        self._tail = b""

    @property
    def has_seen_oom(self) -> bool:
        """Whether the end of the output contains a framework's GPU out-of-memory error."""
        return kind_in_output(self._tail.decode(errors="replace")) in OOM_KINDS

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Relays the output of a command that runs within this context.

        A terminal is left alone, since programs would treat a pipe differently.
        """
        originals = {stream: os.dup(stream) for stream in (_STDOUT, _STDERR) if _is_file_or_pipe(stream)}
        stop_reader, stop_writer = os.pipe()
        relay = threading.Thread(target=self._relay, args=(stop_reader,), daemon=True)
        try:
            self._redirect(originals)
            relay.start()
            yield
        finally:
            for stream, original in originals.items():
                os.dup2(original, stream)
            os.write(stop_writer, b".")
            if relay.ident:
                relay.join()
            self._hand_over()

    def _redirect(self, originals: dict[int, int]) -> None:
        """Replaces each stream with a pipe. Streams with the same destination share a pipe, to keep order."""
        if len(originals) == 2 and os.path.sameopenfile(*originals.values()):
            self._replace_with_pipe(_STDOUT, originals[_STDOUT])
            os.dup2(_STDOUT, _STDERR)
            return
        for stream, original in originals.items():
            self._replace_with_pipe(stream, original)

    def _replace_with_pipe(self, stream: int, original: int) -> None:
        reader, writer = os.pipe()
        self._destinations[reader] = original
        os.dup2(writer, stream)
        os.close(writer)

    def _relay(self, stop_reader: int) -> None:
        """Passes output on until something is written to the pipe of `stop_reader`."""
        ready: list[int] = []
        while stop_reader not in ready:
            ready = select.select([stop_reader, *self._destinations], [], [])[0]
            for reader in ready:
                if reader != stop_reader:
                    self._pass_on(reader)

    def _pass_on(self, reader: int) -> None:
        """Copies what is in a pipe to its destination, and closes a pipe that has ended."""
        chunk = os.read(reader, _CHUNK_BYTES)
        self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
        # If the write fails, close the pipe, so that the command sees a closed output as it would without
        # ci-gpu.
        with suppress(OSError):
            if chunk:
                _write_all(self._destinations[reader], chunk)
                return
        del self._destinations[reader]
        os.close(reader)

    def _hand_over(self) -> None:
        """Starts a `cat` process to relay each pipe that is still open.

        A background process that the command has left behind may keep writing after ci-gpu has exited.
        """
        for reader in select.select(list(self._destinations), [], [], 0)[0]:
            self._pass_on(reader)
        for reader, destination in self._destinations.items():
            with suppress(OSError):
                subprocess.Popen(["cat"], stdin=reader, stdout=destination, stderr=subprocess.DEVNULL)


def _is_file_or_pipe(stream: int) -> bool:
    try:
        os.fstat(stream)
    except OSError:
        return False
    return not os.isatty(stream)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])  # the runner may have made it non-blocking
        with suppress(BlockingIOError):
            data = data[os.write(descriptor, data) :]
