"""Works out how full each device would have been without the memory that frameworks had freed and cached."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.observations import Uncached
from ci_gpu.model.devices import Device
from ci_gpu.model.records import Counters
from ci_gpu.model.units import NS_PER_S

_EXITS_WITHIN_NS = 5 * NS_PER_S  # a process is assumed to exit within this time after its session ends


class AllocatorAtEnd(NamedTuple):
    """The state of one of a process's allocators at the end of a test."""

    uuid: str
    counters: Counters
    context_bytes: int  # the memory that the process is known to hold outside the allocator

    @property
    def reserved_bytes(self) -> int:
        """The allocator's live memory plus its cache."""
        return lower_bound(self.counters.end_reserved_bytes)

    @property
    def cache_bytes(self) -> int:
        """The memory that the allocator has reserved but is not using."""
        return max(0, self.reserved_bytes - self.counters.end_bytes)


class UncachedPeaks:
    """Tracks the peak memory of one run's devices, excluding the frameworks' caches.

    A reading made during a test is evaluated when the test ends, because only then do the test's counters
    show the size of the cache.
    """

    def __init__(self, devices: Mapping[str, Device]) -> None:
        self.by_uuid: dict[str, Uncached] = {}
        self.counted: set[str] = set()  # the devices on which a framework has had counters
        self._devices = devices
        self._running: set[str | None] = set()  # the processes that are running a test
        # By UUID and process, until the process releases its memory.
        self._allocators: dict[str, dict[str, AllocatorAtEnd]] = {}
        self._session_ends_ns: dict[str | None, int] = {}  # by process
        # By UUID: the highest usage and its time, while the device has no known allocator.
        self._peaks_without_allocator: dict[str, tuple[int, int]] = {}

    def add_change(self, now: Occupancy, uuid: str, time_ns: int) -> None:
        """Records a change in a device's used memory."""
        used_bytes = now.used_bytes[uuid]
        allocators = self.allocators_on(uuid, now, time_ns)
        if not allocators:
            if used_bytes > self._peaks_without_allocator.get(uuid, (0, 0))[0]:
                self._peaks_without_allocator[uuid] = (used_bytes, time_ns)
        elif not self._running:
            self._update_peak(
                uuid, used_bytes - sum(allocator.cache_bytes for allocator in allocators), time_ns
            )

    def start_test(self, process: str | None) -> None:
        """Notes that a process has begun a test."""
        if not self._running:
            self.close()  # the readings so far predate every cache, so count them in full
        self._running.add(process)

    def end_test(
        self,
        process: str | None,
        start_ns: int,
        allocators: Sequence[AllocatorAtEnd],
        fullest_on: Callable[[str], tuple[int, int]],
    ) -> None:
        """Updates the peaks for a test that has ended.

        `fullest_on` gives a device's highest reading during the test, and the time of that reading.
        """
        self._running.discard(process)
        for allocator in allocators:
            self._allocators.setdefault(allocator.uuid, {})[process or ""] = allocator
            self.counted.add(allocator.uuid)
            self._peaks_without_allocator.pop(allocator.uuid, None)
            self._update_peak(
                allocator.uuid, allocator.counters.least_peak_bytes + allocator.context_bytes, start_ns
            )
        for uuid, by_process in self._allocators.items():
            if by_process:
                own = [allocator.counters for allocator in allocators if allocator.uuid == uuid]
                others = [allocator for other, allocator in by_process.items() if other != process]
                self._add_reading_less_caches(uuid, own, others, *fullest_on(uuid))

    def _add_reading_less_caches(
        self, uuid: str, own: list[Counters], others: list[AllocatorAtEnd], used_bytes: int, time_ns: int
    ) -> None:
        """Updates the peak from a reading, less the largest possible caches of all processes."""
        reserved_bytes = sum(lower_bound(c.most_reserved_bytes or c.end_reserved_bytes) for c in own)
        live_bytes = sum(counters.least_peak_bytes for counters in own)
        cache_bytes = max(0, reserved_bytes - live_bytes)
        cache_bytes += sum(allocator.cache_bytes for allocator in others)
        torch_bytes = 0
        if any(counters.framework == "torch" for counters in own):
            torch_bytes = reserved_bytes + sum(allocator.reserved_bytes for allocator in others)
        self._update_peak(uuid, used_bytes - cache_bytes, time_ns, torch_bytes)

    def end_session(self, process: str | None, time_ns: int) -> None:
        """Notes that a process has run its last test."""
        self._session_ends_ns[process] = time_ns

    def close(self) -> None:
        """Counts in full the readings of devices on which no allocator has been seen."""
        while self._peaks_without_allocator:
            uuid, (used_bytes, time_ns) = self._peaks_without_allocator.popitem()
            self._update_peak(uuid, used_bytes, time_ns)

    def allocators_on(self, uuid: str, now: Occupancy, time_ns: int) -> list[AllocatorAtEnd]:
        """The allocators on a device whose processes have not released their memory."""
        by_process = self._allocators.get(uuid)
        if not by_process:
            return []
        for process in by_process.keys() - self._running:
            if self._is_gone(process, by_process[process], now, time_ns):
                del by_process[process]
        return list(by_process.values())

    def _is_gone(self, process: str, allocator: AllocatorAtEnd, now: Occupancy, time_ns: int) -> bool:
        if time_ns > self._session_ends_ns.get(process, time_ns) + _EXITS_WITHIN_NS:
            return True
        used_bytes = now.used_bytes.get(allocator.uuid)
        if used_bytes is None:
            return False
        listed_bytes = now.held_by(process, allocator.uuid, self._devices[allocator.uuid])
        return listed_bytes == 0 or used_bytes < allocator.reserved_bytes

    def _update_peak(self, uuid: str, live_bytes: int, time_ns: int, torch_bytes: int = 0) -> None:
        peak = self.by_uuid.get(uuid)
        if peak is None or live_bytes > peak.least_bytes or torch_bytes > peak.torch_reserved_bytes:
            self.by_uuid[uuid] = Uncached(live_bytes, time_ns, torch_bytes).higher(peak)
