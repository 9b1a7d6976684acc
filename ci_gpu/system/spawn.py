"""Starts ci-gpu's own child processes, and carries messages to and from them."""

import fcntl
import marshal
import os
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

FIRST_PASSED_DESCRIPTOR = 3
_LENGTH_BYTES = 4  # a message is its length, and then its payload
_PICKLE_START = pickle.PROTO[0]  # No payload of `marshal` starts with this byte.
_READ_BYTES = 65536

# The child gets this process's import path, so neither the job's PYTHONPATH nor its checkout can add code.
# It takes ci-gpu itself from where this process has it, even if that path has another release first.
# The child's arguments are the module, the first descriptor to close, ci-gpu's place, and the import path.
# Imports leave next to no garbage, so the collector skips what they make.
_BOOTSTRAP = (
    "import gc,os,sys;os.closerange(int(sys.argv[2]),2**31-1);"
    "sys.path[:]=sys.argv[3:4];import ci_gpu;sys.path[:]=sys.argv[4:];"
    "gc.disable();module=__import__(sys.argv[1],fromlist=['main']);gc.freeze();gc.enable();"
    "module.main()"
)


def spawn_module(
    module: str, environ: Mapping[str, str], descriptors: Sequence[int], *, keep_stderr: bool = False
) -> int:
    """Runs `module.main()` in a new process with a session of its own, and returns its pid.

    The process inherits `descriptors` as numbers 3, 4 and so on. The job's descriptors are not passed on.
    """
    first_unused = FIRST_PASSED_DESCRIPTOR + len(descriptors)
    # Duplicate the descriptors above the target numbers first, so that one dup2 cannot overwrite another.
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, first_unused) for descriptor in descriptors]
    passing = [
        (os.POSIX_SPAWN_DUP2, copy, target) for target, copy in enumerate(copies, FIRST_PASSED_DESCRIPTOR)
    ]
    shares_stderr = keep_stderr and os.get_inheritable(2)
    silenced_streams = (0, 1) if shares_stderr else (0, 1, 2)
    silencing = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in silenced_streams]
    package_root = os.path.abspath(os.path.join(__file__, "../../.."))
    arguments = [module, str(first_unused), package_root, *_import_path(environ)]
    try:
        return os.posix_spawn(
            sys.executable,
            [sys.executable, *_interpreter_flags(), "-c", _BOOTSTRAP, *arguments],
            environ,
            file_actions=[*passing, *silencing],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGTERM, signal.SIGCHLD),
        )
    finally:
        for copy in copies:
            os.close(copy)


def _interpreter_flags() -> list[str]:
    """Returns flags for an isolated Python that treats bytecode files as this one does."""
    flags = ["-I", "-S"]
    if sys.dont_write_bytecode:
        flags.append("-B")
    if sys.pycache_prefix:
        flags += ["-X", f"pycache_prefix={sys.pycache_prefix}"]
    return flags


def _import_path(environ: Mapping[str, str]) -> list[str]:
    """Returns this process's import path, with the job's folders last.

    They are not dropped, since ci-gpu's dependencies may be in one of them.
    """
    job_folders = {"", ".", environ.get("PWD", ""), *environ.get("PYTHONPATH", "").split(":")}
    return sorted(dict.fromkeys(sys.path), key=lambda folder: folder in job_folders)


def has_exited(child_pid: int) -> bool:
    """Whether a child has ended. If it has, it is reaped. It never waits."""
    try:
        reaped_pid, _ = os.waitpid(child_pid, os.WNOHANG)
    except ChildProcessError:  # The host program has already reaped the child.
        return True
    return reaped_pid != 0


def send_message(descriptor: int, message: object) -> None:
    """Writes one object to a pipe whose other end has a `MessageReader`."""
    try:  # A tick's message has only built-in types, for which `marshal` saves each end a third.
        payload = marshal.dumps(message)  # type: ignore[arg-type]
    except ValueError:
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    unsent = len(payload).to_bytes(_LENGTH_BYTES, "big") + payload
    while unsent:
        unsent = unsent[os.write(descriptor, unsent) :]


class MessageReader:
    """Reads the objects that one of ci-gpu's own processes sends over a private pipe."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._buffer = b""
        self._waiting: list[Any] = []

    def read_some(self) -> list[Any]:
        """Reads once, and returns the messages that are complete. Raises EOFError once the sender is gone."""
        chunk = os.read(self.descriptor, _READ_BYTES)
        if not chunk:
            raise EOFError
        self._buffer += chunk
        messages = []
        while self._buffer:
            end = _LENGTH_BYTES + int.from_bytes(self._buffer[:_LENGTH_BYTES], "big")
            if len(self._buffer) < end:
                break
            payload = self._buffer[_LENGTH_BYTES:end]
            messages.append(pickle.loads(payload) if payload[0] == _PICKLE_START else marshal.loads(payload))
            self._buffer = self._buffer[end:]
        return messages

    def has_waiting(self) -> bool:
        """Whether `read_one` has a buffered message, which polling the descriptor would not show."""
        return bool(self._waiting)

    def read_one(self) -> Any:
        """Waits for the next message and returns it. Raises EOFError once the sender is gone."""
        while not self._waiting:
            self._waiting = self.read_some()
        return self._waiting.pop(0)
