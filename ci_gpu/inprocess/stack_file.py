"""Lets a process give its stacks from inside C code, through `faulthandler` and a file that stays open.

At the signal AT_ONCE, `faulthandler` writes the stacks to the file. It cannot open a file then, so the file
must be open already. The file has no name, and the sidecar reads it through /proc.

A test may forbid descriptors that it does not know, so only two kinds of process hold the file. Both have
unknown descriptors anyway: a process that has imported a GPU framework, and pytest while it keeps a copy of
stderr for its own use of `faulthandler`.
"""

import os

from .imports import call_safely
from .mailbox import Namespace, system
from .stack_dump import AT_ONCE, signals

# High numbers, so that the job's own files get the same descriptors as without ci-gpu.
DESCRIPTORS = range(200, 208)
FILE_PREFIX = "/dev/shm/ci-gpu-stacks-"  # followed by the pid
_CREATE_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL
# More of the system's functions, saved because a test may have mocked them when it forks.
_files = Namespace(dup2=os.dup2, fstat=os.fstat, unlink=os.unlink, urandom=os.urandom)


class _StackFile:
    """The file that takes this process's stacks at AT_ONCE, and the reasons to hold it."""

    def __init__(self) -> None:
        self.has_framework = False
        self.session_count = 0  # of pytest, whose sessions can be nested
        self._descriptor = -1
        self._status: os.stat_result | None = None
        self._has_callbacks = False

    def update(self) -> None:
        """Opens or closes the file, as the reasons require. Without it, the sidecar sends no AT_ONCE."""
        is_wanted = self.has_framework or self.session_count > 0
        if not is_wanted or not signals.is_installed or signals.is_at_once_taken:
            self._close()
        elif not self._is_in_place():
            self._add_callbacks()
            self._open()

    def _add_callbacks(self) -> None:
        """Arranges, once, to be told when the job forks or takes the signal for itself."""
        if not self._has_callbacks:
            self._has_callbacks = True
            signals.on_at_once_taken = self._close
            os.register_at_fork(after_in_child=lambda: call_safely(self._after_fork))

    def _after_fork(self) -> None:
        self.session_count = 0
        self._close()  # it is the parent's
        self.update()

    def _open(self) -> None:
        path = f"{FILE_PREFIX}{system.getpid()}-{_files.urandom(4).hex()}"  # containers may share /dev/shm
        temporary = system.open(path, _CREATE_FLAGS, 0o600)
        try:
            _files.unlink(path)
            descriptor = _free_descriptor()
            signals.register(AT_ONCE, descriptor, all_threads=True)
            self._status = _files.fstat(temporary)
            self._descriptor = _files.dup2(temporary, descriptor, inheritable=False)
        finally:
            system.close(temporary)

    def _close(self) -> None:
        """Closes the file. The handler stays, or a signal that is on its way would kill the process."""
        if self._is_in_place():
            system.close(self._descriptor)
        self._status = None

    def _is_in_place(self) -> bool:
        """Whether the descriptor is still this file's. The job may have closed it, and reused its number."""
        status = _status_of(self._descriptor)
        if status is None or self._status is None:
            return False
        return (status.st_dev, status.st_ino) == (self._status.st_dev, self._status.st_ino)


_file = _StackFile()


def hold_for_framework() -> None:
    """Holds the file from now on, also in forked children. It never raises, and nor do the next two."""
    _file.has_framework = True
    call_safely(_file.update)


def hold_for_session() -> None:
    """Holds the file until `release_for_session`, but not in a forked child."""
    _file.session_count += 1
    call_safely(_file.update)


def release_for_session() -> None:
    """Undoes one `hold_for_session`."""
    _file.session_count = max(0, _file.session_count - 1)
    call_safely(_file.update)


def _free_descriptor() -> int:
    for descriptor in DESCRIPTORS:
        if _status_of(descriptor) is None:
            return descriptor
    raise OSError("no descriptor is free")


def _status_of(descriptor: int) -> "os.stat_result | None":
    try:
        status: os.stat_result = _files.fstat(descriptor)
    except OSError:
        return None
    return status
