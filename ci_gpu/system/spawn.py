"""Starts ci-gpu's own child processes, and carries messages to and from them."""

import fcntl
import os
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

FIRST_PASSED_DESCRIPTOR = 3
_LENGTH_BYTES = 4

# The child gets this process's import path, so neither the job's PYTHONPATH nor its checkout can add code.
_BOOTSTRAP = (
    "import os,sys;os.closerange(int(sys.argv[2]),2**31-1);sys.path[:]=sys.argv[3:];"
    "__import__(sys.argv[1],fromlist=['main']).main()"
)


def spawn_module(
    module: str, environ: Mapping[str, str], descriptors: Sequence[int], *, keep_stderr: bool = False
) -> int:
    """Runs `module.main()` in a session of its own, with `descriptors` as 3, 4... and none of the job's."""
    first_unused = FIRST_PASSED_DESCRIPTOR + len(descriptors)
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, first_unused) for descriptor in descriptors]
    actions: list[tuple[Any, ...]] = [
        (os.POSIX_SPAWN_DUP2, copy, target) for target, copy in enumerate(copies, FIRST_PASSED_DESCRIPTOR)
    ]
    silenced = (0, 1) if keep_stderr and os.get_inheritable(2) else (0, 1, 2)
    actions += [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in silenced]
    flags = ["-I", "-S", *(["-B"] if sys.dont_write_bytecode else [])]
    if sys.pycache_prefix:
        flags += ["-X", f"pycache_prefix={sys.pycache_prefix}"]
    argv = [sys.executable, *flags, "-c", _BOOTSTRAP, module, str(first_unused), *_import_path(environ)]
    try:
        return os.posix_spawn(
            sys.executable,
            argv,
            environ,
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGTERM, signal.SIGCHLD),
        )
    finally:
        for copy in copies:
            os.close(copy)


def _import_path(environ: Mapping[str, str]) -> list[str]:
    package_root = os.path.abspath(os.path.join(__file__, "../../.."))
    jobs_own = {"", ".", environ.get("PWD", ""), *environ.get("PYTHONPATH", "").split(":")}
    # The job's folders go last and are not dropped: ci-gpu's dependencies may be in one of them.
    return list(dict.fromkeys([*sorted(sys.path, key=jobs_own.__contains__), package_root]))


def send_message(descriptor: int, message: object) -> None:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    frame = len(payload).to_bytes(_LENGTH_BYTES, "big") + payload
    while frame:
        frame = frame[os.write(descriptor, frame) :]


class MessageReader:
    """Messages from a private pipe to one of ci-gpu's own processes."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._buffer = b""
        self._waiting: list[Any] = []

    def read_some(self) -> list[Any]:
        """The messages that one read completes. Raises EOFError once the sender is gone."""
        chunk = os.read(self.descriptor, 65536)
        if not chunk:
            raise EOFError
        self._buffer += chunk
        messages = []
        while len(self._buffer) >= (
            end := _LENGTH_BYTES + int.from_bytes(self._buffer[:_LENGTH_BYTES], "big")
        ):
            messages.append(pickle.loads(self._buffer[_LENGTH_BYTES:end]))
            self._buffer = self._buffer[end:]
        return messages

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def read_one(self) -> Any:
        while not self._waiting:
            self._waiting = self.read_some()
        return self._waiting.pop(0)
