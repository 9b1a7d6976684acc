"""Finds the processes that have begun since the last look."""

import os

from ci_gpu.system import procfs

_MOST_PROBES = 256
_LOOKS_PER_LISTING = 10


class NewPids:
    """Pids are handed out in order, so trying the latest costs far less than listing a big host's /proc."""

    def __init__(self) -> None:
        self.seen: set[int] = set()  # some may have ended since the last listing
        self._latest_pid = self._looks = 0

    def take(self) -> list[int]:
        """The first call gives every process."""
        earlier = self._latest_pid
        self._latest_pid = _latest_pid()
        self._looks += 1
        # The listing also makes up for a kernel or an lxcfs whose latest pid is not true.
        if 0 < earlier <= self._latest_pid <= earlier + _MOST_PROBES and self._looks % _LOOKS_PER_LISTING:
            pids = [pid for pid in range(earlier + 1, self._latest_pid + 1) if procfs.cpu_ns(pid) is not None]
            self.seen.update(pids)
            return pids
        before = self.seen
        self.seen = set(map(int, filter(str.isdecimal, os.listdir("/proc"))))
        return sorted(self.seen - before)


def _latest_pid() -> int:
    return int(procfs.read_page("/proc/loadavg").rpartition(b" ")[2] or 0)
