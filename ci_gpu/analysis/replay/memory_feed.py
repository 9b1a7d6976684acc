"""Tracks a run's used memory and process lists, from ticks and from the reads between ticks."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.devices.track import DeviceTrack
from ci_gpu.analysis.replay.phases import Phases
from ci_gpu.analysis.replay.run_tests import RunTests
from ci_gpu.analysis.replay.ticks import Tick
from ci_gpu.model.meters import Load
from ci_gpu.model.records import MemoryReads, Processes, Sample
from ci_gpu.report.types import MemoryUse


class _Reads:
    """One memory read, or several consecutive reads with the same result."""

    def __init__(
        self,
        starts_ns: Sequence[int],
        duration_ns: int,
        used_bytes: Mapping[str, int],
        loads: tuple[Load | None, ...] = (),
    ) -> None:
        self.starts_ns = starts_ns  # when each read began
        self.duration_ns = duration_ns  # how long each read took
        self.used_bytes = used_bytes  # by UUID
        self.loads = loads  # one load for a tick, and none for a read between ticks


class MemoryFeed:
    """Forwards each memory read to the device tracks, the phases and the tests.

    A read is forwarded only after its end time, when it is known which tests and phase contain it. Most reads
    repeat the previous one. A repeat is forwarded as the same object, so that receivers can skip it with an
    identity check.
    """

    def __init__(self, tracks: Mapping[str, DeviceTrack], phases: Phases, tests: RunTests) -> None:
        self.pending: list[_Reads] = []  # reads that have not been forwarded yet
        self.now = Occupancy()
        self.read_ns: dict[str, int] = {}  # by UUID: when the device's latest read began
        self._tracks = tracks
        self._phases = phases
        self._tests = tests
        self._latest_bytes: Mapping[str, int] = {}  # the result of the latest read, by UUID
        self._fullest_bytes = 0  # the largest value in `_latest_bytes`
        # By UUID: process lists that take effect at the device's next read.
        self._next_lists: dict[str, Processes] = {}
        self._before_job: Occupancy | None = None

    def add_tick(self, tick: Tick) -> None:
        """Queues a tick."""
        if tick.lacks_memory:
            self.forget(tick.uuids)
        if tick.is_spread_out:
            self.pending += _reads_by_device(tick.sample, tick.load)
        else:
            self.pending.append(
                _Reads((tick.time_ns,), tick.sample.duration_ns, tick.used_bytes, (tick.load,))
            )

    def add_reads(self, reads: MemoryReads) -> None:
        """Queues reads that were made between ticks."""
        starts_ns = (reads.time_ns, *reads.repeats_ns)
        self.pending.append(_Reads(starts_ns, reads.duration_ns, reads.used_bytes))

    def add_list(self, listed: Processes) -> None:
        """Queues a device's process list, which takes effect at the device's next read."""
        self._next_lists[listed.uuid] = listed

    def advance(self, time_ns: int) -> None:
        """Forwards the reads that had finished by `time_ns`. Call this before each record."""
        pending = self.pending
        self.pending = []
        for reads in pending:
            starts_ns = reads.starts_ns
            finished_count = bisect_right(starts_ns, time_ns - reads.duration_ns)
            if finished_count:
                self._forward(reads, finished_count)
            if finished_count < len(starts_ns):
                reads.starts_ns = starts_ns[finished_count:]
                self.pending.append(reads)

    def forget(self, uuids: tuple[str, ...]) -> None:
        """Makes these devices' memory unknown until they are read again."""
        self.now = self.now.without(uuids)
        self._latest_bytes = {}

    def begin_job(self) -> None:
        """Records the memory in use before the watched command began."""
        if self._before_job is not None:
            return
        self._before_job = self.now
        self._tests.begin_job(self.now)
        for uuid, track in self._tracks.items():
            memory_use = self.now.memory_use(uuid)
            if memory_use:
                track.add_use_before_job(memory_use)

    def end_job(self, time_ns: int) -> None:
        """Records the memory that the watched command left in use."""
        for uuid, track in self._tracks.items():
            growth = self._growth_over_job(uuid, time_ns)
            if growth:
                track.add_left_by_job(growth)

    def _forward(self, reads: _Reads, finished_count: int) -> None:
        """Forwards the first few of some equal reads."""
        start_ns = reads.starts_ns[0]
        changed_uuids: Sequence[str] = ()
        # Reads that a record has split are the same object, which saves comparing them.
        if reads.used_bytes is not self._latest_bytes and reads.used_bytes != self._latest_bytes:
            changed_uuids = self._change(reads.used_bytes, start_ns + reads.duration_ns)
        if self._next_lists:
            self._apply_lists()
        for uuid in changed_uuids:
            self._tests.add_change(self.now, uuid, start_ns)
        if self._latest_bytes:
            self._add_latest(start_ns)
            last_start_ns = reads.starts_ns[finished_count - 1]
            if finished_count > 1:  # between two records, only the first and the last of the repeats matter
                self._add_latest(last_start_ns)
            self.read_ns.update(dict.fromkeys(self._latest_bytes, last_start_ns))
        for load in reads.loads:
            self._tests.add_load(load, start_ns)

    def _add_latest(self, start_ns: int) -> None:
        self._tests.add_memory(self.now, self._latest_bytes, start_ns)
        self._phases.add_memory(self._fullest_bytes, start_ns)

    def _change(self, used_bytes: Mapping[str, int], time_ns: int) -> list[str]:
        """Applies a read that differs from the last, and returns the UUIDs whose memory changed."""
        earlier_bytes = self.now.used_bytes
        latest_bytes = used_bytes
        if not used_bytes.keys() <= self._tracks.keys():
            latest_bytes = {uuid: size for uuid, size in used_bytes.items() if uuid in self._tracks}
        self._latest_bytes = latest_bytes
        self._fullest_bytes = max(latest_bytes.values()) if latest_bytes else 0
        self.now = Occupancy({**earlier_bytes, **latest_bytes}, self.now.lists)
        changed_uuids = []
        for uuid, size_bytes in latest_bytes.items():
            if size_bytes == earlier_bytes.get(uuid):
                continue
            changed_uuids.append(uuid)
            self._tracks[uuid].add_memory(time_ns, size_bytes)
        return changed_uuids

    def _apply_lists(self) -> None:
        """Applies the queued process lists of the devices that the latest read covered."""
        lists = self._next_lists
        if lists.keys() <= self._latest_bytes.keys():  # the usual case, which saves looking at each device
            self._next_lists = {}
        else:
            lists = {uuid: lists.pop(uuid) for uuid in self._latest_bytes if uuid in lists}
        if not lists:
            return
        self.now = Occupancy(self.now.used_bytes, {**self.now.lists, **lists})
        for listed in lists.values():
            self._tests.add_list(listed)

    def _growth_over_job(self, uuid: str, end_ns: int) -> MemoryUse | None:
        """A device's growth in used memory over the job, or None unless the job certainly caused it."""
        if self._before_job is None:
            return None
        # Require a read made at the job's end: at the last tick, the job may have been about to free
        # everything.
        if self.read_ns.get(uuid, 0) < end_ns:
            return None
        # Under `pytest --ci-gpu` the job ends before pytest exits, so pytest's memory is not left behind.
        if self._tests.has_process_on(uuid, self.now, end_ns):
            return None
        before = self._before_job.memory_use(uuid)
        after = self.now.memory_use(uuid)
        if before is None or after is None:
            return None
        if self._may_be_shared(uuid, after):
            return None
        return after._replace(used_bytes=max(0, after.used_bytes - before.used_bytes))

    def _may_be_shared(self, uuid: str, memory_use: MemoryUse) -> bool:
        """Whether a neighbour is on the device, or may be because its list is out of date."""
        listed = self.now.lists.get(uuid)
        if listed and listed.outdated:
            return self._tracks[uuid].has_had_neighbour
        return any(process.owner == "foreign" for process in memory_use.processes)


def _reads_by_device(sample: Sample, load: Load | None) -> list[_Reads]:
    """Splits a sample whose devices were read at different times into one read for each device.

    A last entry carries the sample's load, and spans all those times.
    """
    reads = []
    for reading in sample.readings:
        start_ns = reading.read_start_ns or sample.time_ns
        size_bytes = reading.memory_used_bytes
        used_bytes = {} if size_bytes is None else {reading.uuid: size_bytes}
        reads.append(_Reads((start_ns,), sample.time_of(reading) - start_ns, used_bytes))
    first_start_ns = min(read.starts_ns[0] for read in reads)
    last_end_ns = max(map(sample.time_of, sample.readings))
    reads.append(_Reads((first_start_ns,), last_end_ns - first_start_ns, {}, (load,)))
    return reads
