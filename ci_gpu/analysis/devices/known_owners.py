"""Counts the time for which a device's process lists showed who owns its memory."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from math import inf
from operator import attrgetter

from ci_gpu.analysis.devices.columns import Columns
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.meters import known
from ci_gpu.settings.thresholds import idle_use_bytes

_owner = attrgetter("owner")


class KnownOwnersMeter:
    """Matches one device's readings with the process lists that were valid at their times.

    Each list has a limit: it shows the owners while the used memory is at most that. -inf means never, and
    inf means always.
    """

    def __init__(self) -> None:
        self.known_ns = 0
        self.begin_run()

    def begin_run(self) -> None:
        """Forgets the lists of the previous run."""
        self._limit_bytes = -inf  # at the latest reading
        self._latest_limit_bytes = -inf  # of the latest list
        self._changes: deque[tuple[int, float]] = deque()  # the times and limits between the two

    def add_list(self, time_ns: int, processes: tuple[Process, ...] | None, device: Device) -> None:
        """Adds a process list, which is None if it could not be read."""
        limit_bytes = _limit_bytes(processes, device)
        if limit_bytes != self._latest_limit_bytes:
            self._latest_limit_bytes = limit_bytes
            self._changes.append((time_ns, limit_bytes))

    def add(self, columns: Columns, interval_ns: int) -> None:
        """Adds the next readings. The lists up to their times must have been added."""
        start = 0
        while self._changes and self._changes[0][0] <= columns.times_ns[-1]:
            time_ns, limit_bytes = self._changes.popleft()
            stop = bisect_left(columns.times_ns, time_ns, start)
            self.known_ns += self._known_count(columns.memory_used_bytes[start:stop]) * interval_ns
            self._limit_bytes = limit_bytes
            start = stop
        self.known_ns += self._known_count(columns.memory_used_bytes[start:]) * interval_ns

    def _known_count(self, sizes_bytes: Sequence[int | None]) -> int:
        if self._limit_bytes == inf:
            return len(sizes_bytes)
        return sum(size_bytes <= self._limit_bytes for size_bytes in known(sizes_bytes))


def _limit_bytes(processes: tuple[Process, ...] | None, device: Device) -> float:
    if processes is None:
        return -inf
    # A PID namespace may hide processes, so trust an empty list only if the device is idle.
    if not processes:
        return idle_use_bytes(device)
    return -inf if "unknown" in map(_owner, processes) else inf
