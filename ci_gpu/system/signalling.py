"""Sends a signal to one particular process, and never to a later process that has the same pid."""

import contextlib
import os
import signal

from ci_gpu.system import procfs


def is_running(process: procfs.Stat) -> bool:
    """Whether this very process is still running. A zombie is not, and nor is a later user of its pid."""
    current = procfs.running_stat(process.pid)
    return current is not None and current.start_ticks == process.start_ticks


def send_signal(process: procfs.Stat, number: int) -> bool:
    """Signals a process. Returns False if it has ended, or if that is not permitted."""
    if not procfs.shows_own_pid_namespace():
        return False
    # A pidfd stays bound to one process, so a check that follows its opening cannot be outdated.
    pidfd = None
    with contextlib.suppress(AttributeError, OSError):  # Linux has had pidfds since 5.3.
        pidfd = os.pidfd_open(process.pid)
    try:
        if not is_running(process):
            return False
        if pidfd is None:
            os.kill(process.pid, number)
        else:
            signal.pidfd_send_signal(pidfd, number)
    except OSError:
        return False
    finally:
        if pidfd is not None:
            os.close(pidfd)
    return True
