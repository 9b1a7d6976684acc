"""Finds the processes that have started since the last check."""

import os

from ci_gpu.host.open_files import OpenFiles
from ci_gpu.system import procfs

_UNKNOWN_PID = 0  # Some kernels also report 0 as the latest pid.
_MAX_TRIED_PIDS = 256
# /proc is listed periodically anyway, because some kernels and lxcfs report a wrong latest pid.
_CHECKS_PER_LISTING = 10
_CHECKS_PER_LISTING_ONCE_TRUSTED = 60


class NewPids:
    """Finds new processes, mostly without listing /proc.

    Pids are handed out in order, so trying the latest ones costs far less than a listing on a big host.
    """

    def __init__(self) -> None:
        self.seen: set[int] = set()  # some may have ended since the last listing
        self._latest_pid = _UNKNOWN_PID
        self._checks = 0
        self._checks_per_listing = _CHECKS_PER_LISTING
        self._files = OpenFiles()

    def take(self) -> list[int]:
        """Returns the pids that are new since the last call. The first call gives every process."""
        earlier_pid = self._latest_pid
        last_word = self._files.read_page("/proc/loadavg").rpartition(b" ")[2]
        self._latest_pid = int(last_word) if last_word else _UNKNOWN_PID
        self._checks += 1
        new_count = self._latest_pid - earlier_pid  # below 0 if the pids have wrapped around
        can_try_each = earlier_pid != _UNKNOWN_PID and 0 <= new_count <= _MAX_TRIED_PIDS
        if not can_try_each or self._checks % self._checks_per_listing == 0:
            earlier = self.seen
            self.seen = procfs.all_pids()
            return sorted(self.seen - earlier)
        if new_count == 0:
            return []
        candidates = range(earlier_pid + 1, self._latest_pid + 1)
        pids = [pid for pid in candidates if procfs.cpu_ns(pid) is not None]
        if self._checks_per_listing == _CHECKS_PER_LISTING and any(map(_exists, candidates)):
            # The latest pid has led to a real process or thread, so this kernel reports it truly.
            self._checks_per_listing = _CHECKS_PER_LISTING_ONCE_TRUSTED
        self.seen.update(pids)
        return pids

    def forget(self) -> None:
        """Makes the next `take` give every process again."""
        self.seen = set()
        self._latest_pid = _UNKNOWN_PID


def _exists(pid: int) -> bool:
    """Whether a process or a thread has this id."""
    return os.path.exists(f"/proc/{pid}")
