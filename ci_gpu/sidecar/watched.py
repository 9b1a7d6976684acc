"""Finds and monitors the watched process. The run ends when this process exits."""

import contextlib
import os
from typing import NamedTuple

from ci_gpu.host.callers import is_subshell
from ci_gpu.model.errors import UserError
from ci_gpu.system import procfs


class WatchedProcess(NamedTuple):
    """A process that a sidecar watches. Its start time distinguishes it from a later user of its pid."""

    pid: int
    start_ticks: int | None  # None where /proc hides it

    @classmethod
    def find(cls, pid: int) -> "WatchedProcess":
        """Looks up the process that has this pid now."""
        process = procfs.stat(pid)
        return cls(pid, process.start_ticks if process else None)

    def identity(self) -> str:
        """Returns its `procfs.identity`, or "" if it cannot be seen."""
        process = procfs.stat(self.pid)
        return procfs.identity(process) if process else ""

    def has_ended(self) -> bool:
        """Whether the process has exited. This is also true for a zombie, and if the pid has been reused."""
        if self.start_ticks is not None:
            process = procfs.running_stat(self.pid)
            if process is None:
                return True
            return process.start_ticks != self.start_ticks
        try:
            os.kill(self.pid, 0)
        except (ProcessLookupError, OverflowError):
            return True
        except PermissionError:
            pass
        return False

    def open_descriptor(self) -> int | None:
        """Opens a pidfd, which becomes readable when the process exits. Returns None if unsupported."""
        with contextlib.suppress(AttributeError, OSError):
            return os.pidfd_open(self.pid)
        return None


def calling_shell_pid() -> int:
    """Returns the parent's pid, or that of the shell above a subshell such as `$(ci-gpu start 2>log)`."""
    for process in procfs.ancestry(os.getppid()):
        if not is_subshell(process):
            return process.pid
    return os.getppid()


def find_running(pid: int) -> WatchedProcess | None:
    """Looks up a process to watch, and raises UserError if it is not running.

    Returns None for pid 0, which is the parent pid of a process that `docker exec` started.
    """
    watched = WatchedProcess.find(pid) if pid else None
    if watched and watched.has_ended():
        raise UserError(f"nothing is sampled: process {pid} is not running")
    return watched
