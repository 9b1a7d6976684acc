"""Writes the messages of `ci_gpu.recording.inbox`."""

from __future__ import annotations

import os
from contextlib import suppress

from .real import calls, encode_json, now_ns, read_bytes

_BETWEEN_WAKES_NS = 50_000_000  # the sampler looks again by itself, twice this long after a message
_CAREFUL = os.O_NONBLOCK | os.O_NOFOLLOW
_TO_MESSAGES = os.O_WRONLY | os.O_APPEND | _CAREFUL
_TO_WAKE = os.O_RDWR | _CAREFUL  # as its own reader, it gets no SIGPIPE


class Sender:
    """Sends a process's messages to the sampler. It keeps no descriptor that a test could close or reuse."""

    def __init__(self, inbox: str) -> None:
        self._messages_path = f"{inbox}/messages"
        self._wake_path = f"{inbox}/wake"
        self._next_wake_ns = 0
        self._identities: dict[int, str | None] = {}  # by pid, since a test may fork

    def identity(self) -> str | None:
        """This process, as `ci_gpu.system.procfs.identity` names it from any PID namespace."""
        pid = calls.getpid()
        if pid not in self._identities:
            self._identities[pid] = None
            with suppress(OSError):
                start_ticks = int(read_bytes("/proc/self/stat").rpartition(b") ")[2].split()[19])
                self._identities[pid] = f"{pid}:{start_ticks}"
        return self._identities[pid]

    def send(self, kind: str, name: str, process: str | None, **fields: object) -> None:
        """Sends one message. Raises OSError."""
        members = "," + encode_json(fields)[1:-1] if fields else ""
        self.send_encoded(kind, name, process, members)

    def send_encoded(self, kind: str, name: str, process: str | None, members: str = "") -> None:
        """Sends one message whose further fields are JSON already, each after a comma.

        This is the fast path for each test: an encoder would take five times as long.
        """
        time_ns = now_ns()
        line = f'"steady_ns":{time_ns},"kind":"{kind}","name":{encode_json(name)},"process":"{process or ""}"'
        _append(self._messages_path, _TO_MESSAGES, f"\n{{{line}{members}}}\n".encode())
        if time_ns >= self._next_wake_ns:
            _append(self._wake_path, _TO_WAKE, b".")
            self._next_wake_ns = time_ns + _BETWEEN_WAKES_NS


def _append(path: str, flags: int, data: bytes) -> None:
    descriptor = calls.open(path, flags)
    try:
        calls.write(descriptor, data)
    finally:
        calls.close(descriptor)
