"""Counts the time that interrupted processes have had to write their reports."""

import time
from collections.abc import Iterable

from ci_gpu.model.units import NS_PER_S
from ci_gpu.system import procfs

_WANTS_TO_RUN = (b"R", b"D")  # the states of a process that runs, or waits for a core or a disk


class GraceClock:
    """A clock that stops while the host keeps one of the processes waiting.

    On a crowded host, the fraction of a second that pytest needs for its report can take ten seconds.
    """

    def __init__(self, processes: Iterable[procfs.Stat]) -> None:
        self._cpu_ns = {process.pid: procfs.cpu_ns(process.pid) for process in processes}
        self._read_s = time.monotonic()
        self._used_s = 0.0

    def used_s(self) -> float:
        """Returns the time used so far. Call it often, since it sees only the processes' present states."""
        now_s = time.monotonic()
        step_s = now_s - self._read_s
        self._read_s = now_s
        for pid, earlier_ns in self._cpu_ns.items():
            process = procfs.running_stat(pid)
            cpu_ns = procfs.cpu_ns(pid)
            self._cpu_ns[pid] = cpu_ns
            if process is None or cpu_ns is None or earlier_ns is None:
                continue
            if process.state in _WANTS_TO_RUN:
                step_s = min(step_s, (cpu_ns - earlier_ns) / NS_PER_S)
        self._used_s += step_s
        return self._used_s
