"""How full each device would have been without the memory that frameworks had freed and kept."""

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.test_memory.allocator_track import AllocatorTrack
from ci_gpu.analysis.test_memory.holders import Holders
from ci_gpu.analysis.test_memory.readings import TestReadings
from ci_gpu.analysis.test_memory.sighting import CountedTest
from ci_gpu.report.types import Uncached


class LivePeaks:
    """A reading inside a test is judged at that test's end, when its counters are known."""

    def __init__(self, holders: Holders) -> None:
        self.by_uuid: dict[str, Uncached] = {}
        self.counted: set[str] = set()  # the devices on which a framework has had counters
        self._holders = holders
        self._running: set[str | None] = set()
        self._allocators: dict[AllocatorTrack, None] = {}  # those whose process still has its memory
        self._unjudged: dict[str, tuple[int, int]] = {}  # the highest use of a device that has none, and when

    def idle_allocators(self) -> list[AllocatorTrack]:
        return [allocator for allocator in self._allocators if allocator.process not in self._running]

    def add_change(self, now: Occupancy, uuid: str, time_ns: int) -> None:
        used_bytes = now.used_bytes[uuid]
        if not self._allocators or not (allocators := self._still_on(uuid, now, time_ns)):
            if used_bytes > self._unjudged.get(uuid, (0, 0))[0]:
                self._unjudged[uuid] = (used_bytes, time_ns)
        elif not self._running:
            live_bytes = used_bytes - sum(allocator.cache_bytes for allocator in allocators)
            self._raise(uuid, live_bytes, time_ns)

    def start_test(self, process: str | None) -> None:
        if not self._running:
            self.close()
        self._running.add(process)

    def end_test(self, test: TestReadings, counted: list[CountedTest]) -> None:
        self._running.discard(test.start.process)
        for each in counted:
            self._allocators[each.allocator] = None
            if uuid := each.allocator.uuid:
                self.counted.add(uuid)
                self._unjudged.pop(uuid, None)
        for uuid in {allocator.uuid for allocator in self._allocators if allocator.uuid}:
            own = [each.counters for each in counted if each.allocator.uuid == uuid]
            others = [a for a in self._allocators if a.uuid == uuid and a.process != test.start.process]
            reserved_bytes = sum(c.most_reserved_bytes or c.end_reserved_bytes or 0 for c in own)
            used_bytes = test.fullest[uuid].used_bytes[uuid] if uuid in test.fullest else 0
            least_bytes = used_bytes - max(0, reserved_bytes - sum(c.least_peak_bytes for c in own))
            least_bytes -= sum(allocator.cache_bytes for allocator in others)
            if any(counters.framework == "torch" for counters in own):
                reserved_bytes += sum(allocator.latest.end_reserved_bytes or 0 for allocator in others)
            else:
                reserved_bytes = 0
            self._raise(uuid, least_bytes, test.fullest_ns.get(uuid, 0), reserved_bytes)

    def add_need(self, uuid: str | None, need_bytes: int | None, time_ns: int) -> None:
        """A test's need has the peak that fell between two readings."""
        if uuid and need_bytes:
            self._raise(uuid, need_bytes, time_ns)

    def has_test_process(self, now: Occupancy, uuid: str, time_ns: int) -> bool:
        memory_use = now.memory_use(uuid)
        own = (each.lineage[0] for each in (memory_use.processes if memory_use else ()) if each.lineage)
        return bool(self._still_on(uuid, now, time_ns)) or not self._holders.test_processes.isdisjoint(own)

    def close(self) -> None:
        while self._unjudged:
            uuid, (used_bytes, time_ns) = self._unjudged.popitem()
            self._raise(uuid, used_bytes, time_ns)

    def _still_on(self, uuid: str, now: Occupancy, time_ns: int) -> list[AllocatorTrack]:
        for allocator in self.idle_allocators():
            if allocator.uuid in (uuid, None) and allocator.is_gone(now, time_ns, self._holders):
                del self._allocators[allocator]
        return [allocator for allocator in self._allocators if allocator.uuid == uuid]

    def _raise(self, uuid: str, live_bytes: int, time_ns: int, torch_bytes: int = 0) -> None:
        self.by_uuid[uuid] = Uncached(live_bytes, time_ns, torch_bytes).higher(self.by_uuid.get(uuid))
