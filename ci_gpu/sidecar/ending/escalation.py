"""Ends a set of processes and their descendants, with signals that are harder and harder to ignore."""

import signal
import time
from collections.abc import Callable

from ci_gpu.host.callers import is_shell
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.ending.grace import GraceClock
from ci_gpu.sidecar.ending.job_processes import with_descendants
from ci_gpu.system import procfs
from ci_gpu.system.signalling import is_running, send_signal

_POLL_S = 0.05


class Escalation:
    """The ending of some processes. While `is_hurried` is true, they get no time to end by themselves."""

    def __init__(self, processes: list[procfs.Stat], is_hurried: Callable[[], bool]) -> None:
        self._processes = processes  # parents before their children
        self._is_hurried = is_hurried

    def interrupt(self) -> None:
        """Sends SIGINT to the programs that handle it, as Ctrl-C would, and lets them write their reports.

        The job's outer shells are frozen meanwhile. A script must not go on to its next command, and if it
        ended now, the CI system would not wait for those reports.
        """
        outer_shells = _outer_shells(self._processes)
        for shell in outer_shells:
            send_signal(shell, signal.SIGSTOP)
        programs = [process for process in self._processes if process not in outer_shells]
        listeners = [process for process in programs if _has_sigint_in(process, "SigCgt")]
        awaited = [process for process in listeners if not _has_sigint_in(process, "SigBlk")]
        # Children first, so that a wrapper such as `ci-gpu run` can see that it need not pass the signal on.
        for process in reversed(listeners):
            send_signal(process, signal.SIGINT)
        self._wait_for(awaited, timeouts.AFTER_SIGINT_AT_MOST_S, GraceClock(awaited))

    def terminate(self) -> None:
        """Sends SIGTERM to all, and waits briefly."""
        self._processes = with_descendants(self._processes)
        signalled = [process for process in self._processes if send_signal(process, signal.SIGTERM)]
        for process in signalled:
            send_signal(process, signal.SIGCONT)  # a stopped process handles no signal
        self._wait_for(signalled, timeouts.AFTER_SIGTERM_S)

    def kill(self) -> list[procfs.Stat]:
        """Sends SIGKILL to all. Returns the survivors: other users' processes, or those stuck in a driver."""
        # Freeze them first, because a child that is forked while its parent dies could not be traced.
        self._processes = with_descendants(self._processes)
        for process in self._processes:
            send_signal(process, signal.SIGSTOP)
        self._processes = list({*self._processes, *with_descendants(self._processes)})
        signalled = [process for process in self._processes if send_signal(process, signal.SIGKILL)]
        self._wait_for(signalled, timeouts.AFTER_SIGKILL_S)
        # In a hurry there is no time to see whether the signal works, and it nearly always does.
        presumed_dead = signalled if self._is_hurried() else []
        survivors = [
            process for process in filter(is_running, self._processes) if process not in presumed_dead
        ]
        return list({process.pid: process for process in survivors}.values())

    def _wait_for(
        self, processes: list[procfs.Stat], timeout_s: float, grace: GraceClock | None = None
    ) -> None:
        """Waits until the processes are gone, the timeout has passed, or they have used up their grace."""
        start_s = time.monotonic()
        while any(map(is_running, processes)):
            allowed_s = timeouts.AFTER_SIGNAL_IF_HURRIED_S if self._is_hurried() else timeout_s
            if time.monotonic() - start_s >= allowed_s:
                return
            time.sleep(_POLL_S)
            if grace and grace.used_s() >= timeouts.AFTER_SIGINT_S:
                return


def _outer_shells(processes: list[procfs.Stat]) -> list[procfs.Stat]:
    """Returns the shells that no program among the processes waits for."""
    inner_pids = {process.pid for process in processes}
    shells = []
    for process in processes:
        if process.parent_pid not in inner_pids and is_shell(process.pid):
            shells.append(process)
            inner_pids.remove(process.pid)
    return shells


def _has_sigint_in(process: procfs.Stat, mask_name: str) -> bool:
    """Whether SIGINT is in one of the masks of signals in /proc/PID/status."""
    words = procfs.status_field(process.pid, mask_name)
    if not words:
        return False
    return bool(int(words[0], 16) & 1 << (signal.SIGINT - 1))
