"""Follows a run's used memory and its processes, from ticks and from the reads between them."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.devices.track import DeviceTrack
from ci_gpu.analysis.replay.phases import Phases
from ci_gpu.analysis.test_memory.attribution import Attribution
from ci_gpu.model.meters import Load
from ci_gpu.model.records import Processes
from ci_gpu.report.types import MemoryUse
from ci_gpu.settings.thresholds import idle_use_bytes


class Read(NamedTuple):
    """One read, or several that gave the same. Each began at one of `starts_ns`, and took the duration."""

    starts_ns: Sequence[int]
    duration_ns: int
    used_bytes: Mapping[str, int]
    loads: tuple[Load | None, ...] = ()  # a sample has one


class MemoryFeed:
    """A read is passed on once its time is over, when it is known which tests and phase it lies in.

    Most repeat the one before. They are passed on as the same object, which is quick to notice.
    """

    def __init__(self, tracks: Mapping[str, DeviceTrack], phases: Phases, tests: Attribution) -> None:
        self.now = Occupancy()
        self.read_ns: dict[str, int] = {}  # when each device's latest reading began
        self.under_way: list[Read] = []
        self._tracks = tracks
        self._phases = phases
        self._tests = tests
        self._read: Mapping[str, int] = {}
        self._fullest_bytes = 0
        self._changed: list[str] = []
        self._next_lists: dict[str, Processes] = {}  # each belongs to its device's next reading
        self._before_job: Occupancy | None = None

    def advance(self, time_ns: int) -> None:
        """To be called before each record. Between two records, only the first and last repeats matter."""
        reads = self.under_way
        self.under_way = []
        for read in reads:
            starts_ns, duration_ns, used_bytes, loads = read
            due = bisect_right(starts_ns, time_ns - duration_ns)
            if due:
                self._add(used_bytes, starts_ns[0], duration_ns)
                if due > 1:
                    self._add(used_bytes, starts_ns[due - 1], duration_ns)
                for load in loads:
                    self._tests.add_load(load, starts_ns[0])
            if due < len(starts_ns):
                self.under_way.append(Read(starts_ns[due:], duration_ns, used_bytes, loads) if due else read)

    def add_list(self, listed: Processes) -> None:
        self._next_lists[listed.uuid] = listed
        if not listed.outdated and listed.uuid in self._tracks:
            self._tracks[listed.uuid].add_processes(listed.processes)

    def _add(self, read: Mapping[str, int], start_ns: int, duration_ns: int) -> None:
        if read != self._read:
            self._change(read, start_ns + duration_ns)
        if self._next_lists:
            self._take_lists()
        while self._changed:
            self._tests.needs.peaks.add_change(self.now, self._changed.pop(), start_ns)
        if self._read:
            self.read_ns.update(dict.fromkeys(self._read, start_ns))
            self._tests.add_memory(self.now, self._read, start_ns)
            self._phases.add_memory(self._fullest_bytes, start_ns)

    def _change(self, read: Mapping[str, int], time_ns: int) -> None:
        earlier = self.now.used_bytes
        self._read = {u: used for u, used in read.items() if u in self._tracks}
        self.now = Occupancy({**earlier, **self._read}, self.now.lists)
        for uuid, used in self._read.items():
            if used != earlier.get(uuid):
                self._changed.append(uuid)
                track = self._tracks[uuid]
                track.add_memory(time_ns, used)
                if uuid not in self._tests.in_use and used > idle_use_bytes(track.device):
                    self._tests.in_use.add(uuid)
        self._fullest_bytes = max(self._read.values(), default=0)

    def _take_lists(self) -> None:
        if lists := {uuid: self._next_lists.pop(uuid) for uuid in self._read if uuid in self._next_lists}:
            self.now = Occupancy(self.now.used_bytes, {**self.now.lists, **lists})
            for listed in lists.values():
                self._tests.add_list(listed)

    def forget(self, uuids: tuple[str, ...]) -> None:
        """These devices' memory is unknown from now on."""
        self.now = self.now.without(uuids)
        self._read = {}

    def begin_job(self) -> None:
        if self._before_job is None:
            self._before_job = self._tests.needs.holders.before_job = self.now
            for uuid, track in self._tracks.items():
                track.before_job = _fuller(track.before_job, self.now.memory_use(uuid))

    def end_job(self, time_ns: int) -> None:
        """Only a read at the end counts: at the last tick, the job may have been about to free it all."""
        for uuid, track in self._tracks.items():
            if self._before_job is None or self.read_ns.get(uuid, 0) < time_ns:
                continue
            before = self._before_job.memory_use(uuid)
            after = self.now.memory_use(uuid)
            # Under `pytest --ci-gpu` the job ends before pytest does.
            has_test_process = self._tests.needs.peaks.has_test_process(self.now, uuid, time_ns)
            if before and after and not has_test_process and not self._may_be_shared(uuid, after):
                growth = after._replace(used_bytes=max(0, after.used_bytes - before.used_bytes))
                track.left_by_job = _fuller(track.left_by_job, growth)

    def _may_be_shared(self, uuid: str, memory_use: MemoryUse) -> bool:
        listed = self.now.lists.get(uuid)
        if listed and listed.outdated:
            return self._tracks[uuid].has_had_neighbour
        return any(process.owner == "foreign" for process in memory_use.processes)


def _fuller(a: MemoryUse | None, b: MemoryUse | None) -> MemoryUse | None:
    return max(a, b, key=lambda memory_use: memory_use.used_bytes) if a and b else a or b
