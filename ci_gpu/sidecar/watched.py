"""The process whose end ends the run."""

import contextlib
import os
from typing import NamedTuple

from ci_gpu.host.callers import is_subshell
from ci_gpu.model.errors import UserError
from ci_gpu.system import procfs


class WatchedProcess(NamedTuple):
    pid: int
    start_ticks: int | None  # None where /proc hides it

    @classmethod
    def find(cls, pid: int) -> "WatchedProcess":
        process = procfs.stat(pid)
        return cls(pid, process.start_ticks if process else None)

    def identity(self) -> str:
        process = procfs.stat(self.pid)
        return procfs.identity(process) if process else ""

    def has_ended(self) -> bool:
        """A zombie has, and so has one whose pid now belongs to another process."""
        if self.start_ticks is not None:
            process = procfs.stat(self.pid)
            return process is None or process.ended or process.start_ticks != self.start_ticks
        try:
            os.kill(self.pid, 0)
        except (ProcessLookupError, OverflowError):
            return True
        except PermissionError:
            pass
        return False

    def open_descriptor(self) -> int | None:
        """One that is readable once the process has ended, where the kernel offers that."""
        with contextlib.suppress(AttributeError, OSError):
            return os.pidfd_open(self.pid)
        return None


def calling_shell_pid() -> int:
    """The parent, or the shell above it where that is a subshell such as `$(ci-gpu start 2>log)`."""
    for process in procfs.ancestry(os.getppid()):
        if not is_subshell(process):
            return process.pid
    return os.getppid()


def find_running(pid: int) -> WatchedProcess | None:
    """None for pid 0, which is the parent of a process that `docker exec` started."""
    watched = WatchedProcess.find(pid) if pid else None
    if watched and watched.has_ended():
        raise UserError(f"nothing is sampled: process {pid} is not running")
    return watched
