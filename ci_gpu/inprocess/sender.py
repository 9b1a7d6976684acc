"""Sends messages to the sampler, in the format that `ci_gpu.recording.inbox` reads."""

from __future__ import annotations

import os
from contextlib import suppress

from .real import calls, encode_json, now_ns, read_bytes

# Wake the sampler at most this often. No message is missed, because the sampler checks again by itself twice
# this long after a message.
_WAKE_INTERVAL_NS = 50_000_000
_SAFE_FLAGS = os.O_NONBLOCK | os.O_NOFOLLOW
_MESSAGES_FLAGS = os.O_WRONLY | os.O_APPEND | _SAFE_FLAGS
_WAKE_FLAGS = os.O_RDWR | _SAFE_FLAGS  # Opening the FIFO for reading too prevents SIGPIPE.


class Sender:
    """Sends a process's messages to the sampler. It keeps no descriptor that a test could close or reuse."""

    def __init__(self, inbox: str) -> None:
        self._messages_path = f"{inbox}/messages"
        self._wake_path = f"{inbox}/wake"
        self._next_wake_ns = 0
        self._identities: dict[int, str | None] = {}  # by pid, since a test may fork

    def identity(self) -> str | None:
        """Returns this process's id in the format of `procfs.identity`, which is valid in any PID namespace.

        The result is None if /proc cannot be read.
        """
        pid = calls.getpid()
        if pid not in self._identities:
            self._identities[pid] = None
            with suppress(OSError):
                fields_after_name = read_bytes("/proc/self/stat").rpartition(b") ")[2].split()
                start_ticks = int(fields_after_name[19])  # `starttime`, which is field 22 in proc(5)
                self._identities[pid] = f"{pid}:{start_ticks}"
        return self._identities[pid]

    def send(self, kind: str, name: str, process: str | None, **fields: object) -> None:
        """Sends one message. Raises OSError if it cannot be written."""
        members = "," + encode_json(fields)[1:-1] if fields else ""
        self.send_encoded(kind, name, process, members)

    def send_encoded(self, kind: str, name: str, process: str | None, members: str = "") -> None:
        """Sends one message whose extra fields are already encoded as JSON members, each after a comma.

        This is the fast path for each test: an encoder would take five times as long.
        """
        time_ns = now_ns()
        line = f'"steady_ns":{time_ns},"kind":"{kind}","name":{encode_json(name)},"process":"{process or ""}"'
        _append(self._messages_path, _MESSAGES_FLAGS, f"\n{{{line}{members}}}\n".encode())
        if time_ns >= self._next_wake_ns:
            _append(self._wake_path, _WAKE_FLAGS, b".")
            self._next_wake_ns = time_ns + _WAKE_INTERVAL_NS


def _append(path: str, flags: int, data: bytes) -> None:
    descriptor = calls.open(path, flags)
    try:
        calls.write(descriptor, data)
    finally:
        calls.close(descriptor)
