"""Writes messages into the sampler's inbox, in the format that `ci_gpu.recording.inbox` reads.

The start-up hook loads this module into every process, so it imports only what Python has loaded by then.
"""

import os
import posix
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import SimpleNamespace

    Namespace = SimpleNamespace
else:
    Namespace = type(sys.implementation)  # the same class, without importing `types`

VARIABLES_AT_START = posix.environ.copy()
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_CHUNK_BYTES = 1 << 12  # A larger buffer would make the heap grow and shrink again, at each start of Python.
# Wake the sampler at most this often. No message is missed, because the sampler checks again by itself twice
# this long after a message.
_WAKE_INTERVAL_NS = 50_000_000
_SAFE_FLAGS = os.O_NONBLOCK | os.O_NOFOLLOW
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK
APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | _SAFE_FLAGS
_WAKE_FLAGS = os.O_RDWR | _SAFE_FLAGS  # Opening the FIFO for reading too prevents SIGPIPE.


# The system's functions, saved before any test can mock them. `real.py` explains why.
system = Namespace(
    open=os.open,
    read=os.read,
    write=os.write,
    close=os.close,
    getpid=os.getpid,
    getppid=os.getppid,
    clock_gettime_ns=time.clock_gettime_ns,
)


class Mailbox:
    """A process's way into the inbox. It keeps no descriptor that the job could close or reuse."""

    def __init__(self, inbox: str) -> None:
        self.inbox = inbox
        self._messages_path = f"{inbox}/messages"
        self._wake_path = f"{inbox}/wake"
        self._next_wake_ns = 0
        self._identities: dict[int, str | None] = {}  # by pid, since the process may fork

    def identity(self) -> "str | None":
        """Returns this process's id in the format of `procfs.identity`, which is valid in any PID namespace.

        The result is None if /proc cannot be read.
        """
        pid = system.getpid()
        if pid not in self._identities:
            self._identities[pid] = _identity(pid, "/proc/self/stat")
        return self._identities[pid]

    def post(self, kind: str, process: "str | None", members: str) -> None:
        """Sends one message, whose other fields are JSON members, each after a comma. Raises OSError."""
        time_ns = now_ns()
        line = f'\n{{"steady_ns":{time_ns},"kind":"{kind}","process":"{process or ""}"{members}}}\n'
        _append(self._messages_path, APPEND_FLAGS, line.encode())
        if time_ns >= self._next_wake_ns:
            _append(self._wake_path, _WAKE_FLAGS, b".")
            self._next_wake_ns = time_ns + _WAKE_INTERVAL_NS


def identity_of(pid: int) -> "str | None":
    """Returns another process's id in the format of `procfs.identity`, or None if it cannot be seen."""
    return _identity(pid, f"/proc/{pid}/stat")


def now_ns() -> int:
    """The time since boot, which is the same for all processes and containers of a host."""
    time_ns: int = system.clock_gettime_ns(_CLOCK)
    return time_ns


def read_variable(name: str) -> str:
    """Returns an environment variable, or "" if it is not set.

    This is the fast path to the data of `os.environ`, which raises two exceptions for each missing variable.
    """
    value = posix.environ.get(name.encode())
    return os.fsdecode(value) if value else ""


def read_bytes(path: str) -> bytes:
    """Reads a whole file. Raises OSError if the file cannot be read."""
    descriptor = system.open(path, _READ_FLAGS)
    try:
        return read_to_end(descriptor)
    finally:
        system.close(descriptor)


def read_to_end(descriptor: int) -> bytes:
    """Reads the rest of an open file."""
    chunks: list[bytes] = []
    while chunk := system.read(descriptor, _CHUNK_BYTES):
        chunks.append(chunk)
    return b"".join(chunks)


def _identity(pid: int, stat_path: str) -> "str | None":
    try:
        fields_after_name = read_bytes(stat_path).rpartition(b") ")[2].split()
    except OSError:
        return None
    start_ticks = int(fields_after_name[19])  # `starttime`, which is field 22 in proc(5)
    return f"{pid}:{start_ticks}"


def _append(path: str, flags: int, data: bytes) -> None:
    descriptor = system.open(path, flags)
    try:
        system.write(descriptor, data)
    finally:
        system.close(descriptor)
