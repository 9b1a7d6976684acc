"""Follows one process's allocator on one device, and what that process holds outside it."""

from collections import deque

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.test_memory.holders import Holders, Share
from ci_gpu.analysis.test_memory.kept import KeptMemory
from ci_gpu.model.records import Counters
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MEMORY_NOISE_BYTES

_EXITS_WITHIN_NS = 5 * NS_PER_S  # of its session's end
_MAX_RANGES = 64


class AllocatorTrack:
    """Estimates a process's memory outside its allocator: the context, and other libraries' own.

    That is the driver's figure less the reserved bytes. The two are read at different moments, so a
    reading is held against the whole range that was reserved.
    """

    def __init__(self, process: str, uuid: str | None, since_ns: int) -> None:
        self.process = process
        self.uuid = uuid
        self.latest = Counters()
        self.kept = KeptMemory()
        self.outside_bytes: int | None = None
        self.is_firm = False  # a reading has left no room for doubt about `outside_bytes`...
        self.is_upper_bound = False  # ...or its process could not be told from others
        self.share: Share | None = None  # by the latest reading
        self.read_ns = since_ns - 1
        self.session_end_ns: int | None = None
        self._ranges: deque[tuple[int, int, int | None]] = deque(maxlen=_MAX_RANGES)  # end, least, most
        self._ranges_from_ns = since_ns

    @property
    def cache_bytes(self) -> int:
        """As its latest test left it."""
        return max(0, (self.latest.end_reserved_bytes or 0) - self.latest.end_bytes)

    def add(self, counters: Counters, end_ns: int) -> None:
        self.latest = counters
        reserved_bytes = (counters.least_reserved_bytes or 0, counters.most_reserved_bytes)
        if self._ranges and self._ranges[-1][1:] == reserved_bytes:
            self._ranges.pop()
        elif len(self._ranges) == _MAX_RANGES:
            self._ranges_from_ns = self._ranges[0][0]
        self._ranges.append((end_ns, *reserved_bytes))

    def add_reading(self, now: Occupancy, read_ns: int, holders: Holders) -> None:
        """Call it only while the process runs no test, so that the counters cover all the time since."""
        if read_ns <= self.read_ns or read_ns < self._ranges_from_ns or not self.uuid:
            return
        end_bytes = self.latest.end_reserved_bytes
        ranges = [each[1:] for each in self._ranges if each[0] > read_ns] or [(end_bytes or 0, end_bytes)]
        if any(most is None for _, most in ranges):
            return
        least_bytes = min(least for least, _ in ranges)
        most_bytes = max(most or 0 for _, most in ranges)
        share = holders.share(now, self.uuid, self.process, (least_bytes, most_bytes))
        if share and self._is_handed_over(share.own_bytes - most_bytes, now):
            return
        if share and share.own_bytes >= max(least_bytes, MEMORY_NOISE_BYTES):  # else it has no context
            self.share = share
            self.read_ns = read_ns
            self._narrow(share.own_bytes - most_bytes, share.own_bytes - least_bytes, is_sure=share.is_sure)
            if share.pid is not None:
                holders.by_driver_pid[share.pid] = self.process

    def _is_handed_over(self, outside_bytes: int, now: Occupancy) -> bool:
        """Whether the list may still show a cache that another process has taken since, to the byte."""
        listed = now.lists.get(self.uuid or "")
        latest = self.latest
        freed_bytes = (latest.most_reserved_bytes or 0) - (latest.end_reserved_bytes or 0)
        is_from_test = listed is not None and bool(self._ranges) and listed.time_ns < self._ranges[-1][0]
        return is_from_test and EXACT_WITHIN_BYTES < freed_bytes <= outside_bytes

    def _narrow(self, least_bytes: int, most_bytes: int, *, is_sure: bool) -> None:
        known_bytes = self.outside_bytes
        if not is_sure and known_bytes is not None and not self.is_upper_bound:
            return
        if least_bytes >= 0 and most_bytes - least_bytes <= EXACT_WITHIN_BYTES:
            self.outside_bytes = least_bytes
            self.is_firm = is_sure
            self.is_upper_bound = not is_sure
        elif is_sure and known_bytes is not None and not self.is_upper_bound:
            self.outside_bytes = min(max(known_bytes, least_bytes), most_bytes)
            self.is_firm |= abs(least_bytes - known_bytes) <= MEMORY_NOISE_BYTES
        elif (
            is_sure and least_bytes > MEMORY_NOISE_BYTES
        ):  # so it was read at about the most that it reserved
            self.outside_bytes = least_bytes
            self.is_upper_bound = False

    def is_gone(self, now: Occupancy, time_ns: int, holders: Holders) -> bool:
        """Whether a process that runs no test has given its memory back."""
        if self.session_end_ns is not None and time_ns > self.session_end_ns + _EXITS_WITHIN_NS:
            return True
        used_bytes = now.used_bytes.get(self.uuid or "")
        if used_bytes is None:
            return False
        roles = holders.by_role(now, self.uuid or "", self.process)
        is_unlisted = roles is not None and "own" not in roles and "unknown" not in roles
        return is_unlisted or used_bytes < (self.latest.end_reserved_bytes or 0)
