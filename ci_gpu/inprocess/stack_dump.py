"""Lets the sidecar ask this process for its Python stacks, by a real-time signal.

The stacks go to a file that has no name, and the sidecar reads that file through /proc. There are two
signals, because `faulthandler` can crash a process by reading the frames of a thread that runs Python code.

The start-up hook imports this module in every process, so it imports only modules that are built in.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import faulthandler
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The main thread answers this signal between two bytecodes. That is always safe, but C code never answers.
BETWEEN_BYTECODES = 53
# Any thread answers this signal at once, even if a call into C holds the GIL.
AT_ONCE = 55
# Nobody uses the signal in between. If it has a handler, then native code has replaced all handlers.
CANARY = 54
# High numbers, so that the job's own files get the same descriptors as without ci-gpu.
DESCRIPTORS = range(200, 208)
FILE_PREFIX = "/dev/shm/ci-gpu-stacks-"  # followed by the pid
END_OF_ANSWER = b"\0"  # follows the stacks that the main thread writes between bytecodes

_set_handler = _signal.signal
_register = faulthandler.register


class _Dump:
    """The file that takes this process's stacks."""

    def __init__(self) -> None:
        self._descriptor = -1
        self._status: os.stat_result | None = None
        # Keep references, because a test may have mocked these functions when a signal comes.
        self._fstat = os.fstat
        self._write = os.write
        self._dump_traceback = faulthandler.dump_traceback

    def open(self) -> int:
        """Opens a new file in place of any inherited one, and returns its descriptor. Raises OSError."""
        self.close()
        path = f"{FILE_PREFIX}{os.getpid()}-{os.urandom(4).hex()}"  # containers may share /dev/shm
        lowest = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.unlink(path)
            self._status = self._fstat(lowest)
            self._descriptor = os.dup2(lowest, self._free_descriptor(), inheritable=False)
        finally:
            os.close(lowest)
        return self._descriptor

    def close(self) -> None:
        """Closes the file. Without the file, the sidecar sends no signal."""
        if self._is_in_place():
            os.close(self._descriptor)
        self._status = None

    def write_stacks(self, _number: int, _frame: object) -> None:
        """Handles BETWEEN_BYTECODES. The signal may be old, if a long call into C has only just returned."""
        try:
            if self._is_in_place():
                self._dump_traceback(self._descriptor, True)
                self._write(self._descriptor, END_OF_ANSWER)
        except Exception:  # such as RecursionError, which would be raised in the job's own code
            return

    def _is_in_place(self) -> bool:
        """Whether the descriptor is still this file's. The job may have closed it, and reused its number."""
        status = self._status_of(self._descriptor)
        if status is None or self._status is None:
            return False
        return (status.st_dev, status.st_ino) == (self._status.st_dev, self._status.st_ino)

    def _free_descriptor(self) -> int:
        for descriptor in DESCRIPTORS:
            if self._status_of(descriptor) is None:
                return descriptor
        raise OSError("no descriptor is free")

    def _status_of(self, descriptor: int) -> "os.stat_result | None":
        try:
            return self._fstat(descriptor)
        except OSError:
            return None


class _Handlers:
    """Installs the two handlers, and gives them up for good if the job wants one of their signals."""

    def __init__(self) -> None:
        self._dump = _Dump()
        self._is_installed = False
        self._is_given_up = False

    def arm(self) -> None:
        """Raises OSError if there can be no file, and ValueError outside the main thread."""
        if self._is_given_up:
            return
        if not self._is_installed:
            if any(_signal.getsignal(number) != _signal.SIG_DFL for number in (BETWEEN_BYTECODES, AT_ONCE)):
                return
            _set_handler(BETWEEN_BYTECODES, self._dump.write_stacks)
            _signal.signal = self._set_handler_for_job
            faulthandler.register = self._register_for_job
            self._is_installed = True
        _register(AT_ONCE, self._dump.open(), all_threads=True)

    def _set_handler_for_job(self, signalnum: int, handler: object, /) -> object:
        """Stands in for the function behind `signal.signal`, since /proc cannot show whose a handler is."""
        self._give_way(signalnum)
        return _set_handler(signalnum, handler)

    def _register_for_job(self, signum: int, *args: "Any", **kwargs: "Any") -> None:
        """Stands in for `faulthandler.register`, which would send the stacks to a file of the job's."""
        self._give_way(signum)
        _register(signum, *args, **kwargs)

    def _give_way(self, number: int) -> None:
        if number in (BETWEEN_BYTECODES, AT_ONCE):
            self._is_given_up = True
            self._dump.close()


_handlers = _Handlers()


def arm() -> None:
    """Makes this process answer the sidecar's signals. Call it at start-up, and again after a fork.

    It never raises. If it fails, the process has no file in place, and so gets no signal.
    """
    try:
        _handlers.arm()
    except (OSError, ValueError, RuntimeError):
        return
