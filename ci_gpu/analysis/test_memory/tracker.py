"""Follows the memory of one run's tests, and hands in each one's report once its figures are settled."""

from collections import deque
from collections.abc import Mapping

from ci_gpu.analysis.devices.framework_devices import FrameworkDevices
from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.context import ContextEstimator
from ci_gpu.analysis.test_memory.ended_tests import EndedTests
from ci_gpu.analysis.test_memory.estimate import MemoryEstimate, estimate, sampled, with_estimates
from ci_gpu.analysis.test_memory.kept import KeptMemory
from ci_gpu.analysis.test_memory.outside_allocator import AllocatorUse
from ci_gpu.analysis.test_memory.process_roles import ProcessRoles, processes_on
from ci_gpu.analysis.test_memory.readings import DriverReadings, is_stale
from ci_gpu.model.meters import highest
from ci_gpu.model.records import Counters, Failure, Mark
from ci_gpu.report.types import Leak, TestReport
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES


class _EndedTest:
    """A test that waits for the readings after its end."""

    def __init__(
        self,
        report: TestReport,
        end: Mark,
        readings: DriverReadings,
        uses: list[AllocatorUse],
        refusal: Failure | None,
    ) -> None:
        self.report = report
        self.end = end
        self.readings = readings
        self.uses = uses
        self.refusal = refusal  # the error with which it ran out of memory
        self.after: Occupancy | None = None  # the first reading after its end
        # That reading tells what it left, and which of its process's servers have lasted.
        server_uuids = [use.context.uuid for use in uses if use.has_servers]
        self.needs_list = bool(server_uuids)
        self.awaited_uuid = next(iter(server_uuids), readings.uuid) if report.finished else None

    def is_settled(self) -> bool:
        """Whether later readings would change none of its figures."""
        return self.awaited_uuid is None and all(use.context.is_settled for use in self.uses)


class TestMemoryTracker:
    """Gives each test's report its memory, and passes it on to `ended`.

    It does so within `wait_ns` of the test's end, as the test's span may be sent after that.
    """

    def __init__(self, ended: EndedTests, devices: FrameworkDevices, wait_ns: int) -> None:
        self.roles = ProcessRoles()
        self.kept = KeptMemory()
        self.leaks: list[Leak] = []
        # By UUID: the most that the counters prove a process to have held, and the middle of that test.
        self.proven_peaks: dict[str, tuple[int, int]] = {}
        self._in_use: set[str] = set()  # the devices that have had a process on them
        self._ended = ended
        self._devices = devices
        self._wait_ns = wait_ns
        self._running: set[DriverReadings] = set()
        self._waiting: deque[_EndedTest] = deque()  # in the order of their ends
        self._contexts: dict[tuple[str, str], ContextEstimator] = {}  # by process and the framework's UUID
        self._latest_start_ns: dict[str | None, int] = {}  # by process
        self._latest_ends_ns: dict[str | None, int] = {}  # of the last two processes to end a test

    def add_device_in_use(self, uuid: str) -> None:
        """Notes that a device has shown more than it does with no process on it."""
        self._in_use.add(uuid)

    def start(self, mark: Mark, now: Occupancy, read_ns: Mapping[str, int]) -> DriverReadings:
        """Begins to gather a test's readings. `read_ns` says when each device's latest reading began."""
        # What an earlier test took after the last reading would otherwise be charged to this one.
        since_ns = max(mark.time_ns - self._wait_ns, self._latest_start_ns.get(mark.process, 0))
        before = now.without(tuple(uuid for uuid, time_ns in read_ns.items() if time_ns < since_ns))
        self._latest_start_ns[mark.process] = mark.time_ns
        readings = DriverReadings(mark, before, self._lists_from_ns(mark), self._devices.by_uuid, self.roles)
        if self._running:
            readings.overlapped = True
            next(iter(self._running)).overlapped = True  # any others have met it already
        self._running.add(readings)
        if mark.process:
            self.roles.test_processes.add(mark.process)
            self.roles.active.add(mark.process)
        return readings

    def _lists_from_ns(self, start: Mark) -> int:
        """The latest time at which another process may have handed memory over to this one."""
        if self._running:
            return start.time_ns
        return max(
            (ns for process, ns in self._latest_ends_ns.items() if process != start.process), default=0
        )

    def end(
        self,
        report: TestReport,
        end: Mark,
        readings: DriverReadings,
        refusal: Failure | None,
        now: Occupancy,
        read_ns: Mapping[str, int],
    ) -> list[AllocatorUse]:
        """Takes a test that has ended, with all of its report but the memory. Returns its allocators."""
        process = readings.start.process
        self._running.remove(readings)
        self._latest_ends_ns.pop(process, None)
        self._latest_ends_ns = dict([*self._latest_ends_ns.items(), (process, end.time_ns)][-2:])
        allocated_uuid = self._allocated_on(end)
        known_read_ns = {uuid: read_ns[uuid] for uuid in now.used_bytes}
        end_ns = end.time_ns if report.finished or report.died else None
        readings.choose_basis(end_ns, self._in_use, known_read_ns, allocated_uuid)
        uses = self._allocator_uses(end, readings, now, read_ns)
        if uses:
            self.kept.add_test(report, end)
            report = report._replace(uuid=self._devices.reported_uuid(allocated_uuid))
        elif process:
            self.roles.active.discard(process)
        self._waiting.append(_EndedTest(report, end, readings, uses, refusal))
        self.stop_waiting(end.time_ns)
        return uses

    def _allocated_on(self, end: Mark) -> str | None:
        """The device on which a test's counters show the most of its own."""
        used = [counters for counters in end.counters if counters.is_used]
        if not used:
            return None
        return self._devices.uuid_of(max(used, key=_allocated_bytes))

    def _allocator_uses(
        self, end: Mark, readings: DriverReadings, now: Occupancy, read_ns: Mapping[str, int]
    ) -> list[AllocatorUse]:
        process = readings.start.process
        if process is None:
            return []
        uses = []
        for counters in end.counters:
            key = (process, counters.uuid)
            if key not in self._contexts:
                self._contexts[key] = ContextEstimator(process, self._devices.uuid_of(counters), self.roles)
            context = self._contexts[key]
            use = AllocatorUse(counters, end, context, readings)
            context.add_test(counters, end.time_ns, now, read_ns.get(context.uuid or "", -1))
            use.take_readings(readings, self.roles)
            uses.append(use)
        return uses

    def end_session(self, mark: Mark) -> None:
        """Notes as leaks what has outlasted a process's last test, and a collection of garbage."""
        if mark.process:
            self.roles.end_session(mark.process)
        for counters in mark.counters:
            uuid = self._devices.reported_uuid(self._devices.uuid_of(counters))
            for test_id, size_bytes in self.kept.take_leaks(mark.process, counters).items():
                self.leaks.append(Leak(test_id, uuid, size_bytes))

    def add_reading(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        """Takes a reading that began at `start_ns`. `read` has the used bytes of the devices that it read."""
        if self._waiting:
            self.stop_waiting(start_ns)
            self._add_to_waiting(now, read, start_ns)
            self.stop_waiting(start_ns)
        for readings in self._running:
            if readings.start.time_ns <= start_ns:
                readings.add(now, read, start_ns)

    def _add_to_waiting(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        busy = {readings.start.process for readings in self._running}
        for context in {use.context: None for test in self._waiting for use in test.uses}:
            if context.uuid in read and context.process not in busy:
                context.add_reading(now, start_ns)
        for test in self._waiting:
            uuid = test.awaited_uuid
            if uuid is None or uuid not in read or start_ns < test.end.time_ns:
                continue
            if _lacks_list(test, now, uuid, has_other_workers=bool(busy - {test.readings.start.process})):
                continue
            test.after = now
            test.awaited_uuid = None
            is_followed = test.readings.start.process in busy
            left_bytes = test.readings.left_bytes(test.end, now, start_ns, is_followed=is_followed)
            test.report = test.report._replace(memory_left_bytes=left_bytes)

    def stop_waiting(self, time_ns: float) -> None:
        """Hands in the tests that are settled, and those that have waited long enough by that time."""
        while self._waiting:
            test = self._waiting[0]
            if not test.is_settled() and time_ns <= test.end.time_ns + self._wait_ns:
                return
            self._waiting.popleft()
            self._note_proven_peaks(test)
            report = self._with_memory(test)
            self._ended.add(report, is_measured=report.memory_held_bytes is not None)

    def close(self) -> None:
        """Hands in all tests, and counts as each one's own the garbage that it turned out to have left."""
        self.stop_waiting(float("inf"))
        if self.kept.has_garbage:
            for place, report in enumerate(self._ended.reports):
                self._ended.reports[place] = self.kept.with_garbage_as_own(report)

    def _note_proven_peaks(self, test: _EndedTest) -> None:
        for use in test.uses:
            uuid = use.context.uuid
            size_bytes = use.proven_bytes()
            if uuid is not None and size_bytes > self.proven_peaks.get(uuid, (0, 0))[0]:
                self.proven_peaks[uuid] = (size_bytes, (test.readings.start.time_ns + test.end.time_ns) // 2)

    def _with_memory(self, test: _EndedTest) -> TestReport:
        report = test.readings.with_levels(test.report, test.after)
        if _shows_subprocess(test.readings):
            report = report._replace(unseen_work="subprocess")
        estimates = [self._by_counters(test, use) for use in test.uses]
        counted_uuids = {use.context.uuid for use in test.uses}
        if None not in counted_uuids:  # else any of the devices may be that allocator's
            estimates += self._by_readings(test, report.memory_peak_bytes, counted_uuids)
        if test.end.left_torch_idle:
            estimates = _with_idle_torch(estimates)
        return with_estimates(report, estimates) if estimates else report

    def _by_counters(self, test: _EndedTest, use: AllocatorUse) -> MemoryEstimate:
        uuid = use.context.uuid
        refused_bytes = None
        if test.refusal:
            at_refusal = test.refusal.counters or use.counters
            if self._devices.uuid_of(at_refusal) == uuid:
                refused_bytes = _refused_bytes(test.refusal, at_refusal)
        return estimate(
            self._devices.reported_uuid(uuid), use.counters, use.outside(test.after), refused_bytes
        )

    def _by_readings(
        self, test: _EndedTest, peak_bytes: int | None, counted_uuids: set[str | None]
    ) -> list[MemoryEstimate]:
        """Estimates what the test took of the devices on which its process has no counters."""
        readings = test.readings
        sizes_bytes: dict[str | None, int | None] = {}
        for uuid in readings.peaks:
            if uuid in counted_uuids or uuid == readings.uuid:
                continue
            size_bytes = self._other_device_bytes(readings, uuid)
            if lower_bound(size_bytes) > MOST_CONTEXT_BYTES:
                sizes_bytes[uuid] = size_bytes
        if readings.uuid is None and not test.uses:
            sizes_bytes = {None: _peak_without_counters_bytes(test)}  # its peak may be on an unread device
        elif readings.uuid is not None and readings.uuid not in counted_uuids:
            if readings.basis == "device":
                peak_bytes = self._chargeable_bytes(readings, readings.uuid)
            sizes_bytes[readings.uuid] = highest(peak_bytes, _peak_without_counters_bytes(test))
        return [
            sampled(self._devices.reported_uuid(uuid), size_bytes)
            for uuid, size_bytes in sizes_bytes.items()
            if size_bytes is not None
        ]

    def _other_device_bytes(self, readings: DriverReadings, uuid: str) -> int | None:
        """What the test had of another device than its fullest: by the lists, or else by the growth."""
        peaks = readings.peaks[uuid]
        if peaks.own is not None and peaks.own.size_bytes > MOST_CONTEXT_BYTES:
            return peaks.own.size_bytes
        if readings.basis == "process" or uuid not in readings.before.used_bytes:
            return None
        growth_bytes = peaks.fullest.size_bytes - readings.before.used_bytes[uuid]
        return min(growth_bytes, lower_bound(self._chargeable_bytes(readings, uuid)))

    def _chargeable_bytes(self, readings: DriverReadings, uuid: str) -> int | None:
        moment = readings.peaks[uuid].fullest.moment
        process = readings.start.process
        return self.roles.chargeable_bytes(moment, uuid, process, overlapped=readings.overlapped)


def _allocated_bytes(counters: Counters) -> int:
    return lower_bound(counters.own_bytes) + lower_bound(counters.kept_bytes)


def _lacks_list(test: _EndedTest, now: Occupancy, uuid: str, *, has_other_workers: bool) -> bool:
    """Whether a reading's list of processes is too old to tell what a test left."""
    listed = now.lists.get(uuid)
    if has_other_workers and test.readings.basis == "process":
        return is_stale(listed, test.end.time_ns)
    return test.needs_list and is_stale(listed, 0)


def _shows_subprocess(readings: DriverReadings) -> bool:
    """Whether a subprocess of the test's process was on a device at the test's peak."""
    for uuid, peaks in readings.peaks.items():
        processes = processes_on(peaks.fullest.moment.lists, uuid)
        if any(readings.start.process in holder.lineage[1:] for holder in processes):
            return True
    return False


def _peak_without_counters_bytes(test: _EndedTest) -> int | None:
    """What a test is known to have needed though no counters measured it."""
    if test.uses:
        return None
    refused_bytes = None
    if test.refusal and test.refusal.requested_bytes:
        refused_bytes = _refused_bytes(test.refusal, test.refusal.counters or Counters())
    # Release 0.1 recorded only the framework's peak, and 0 where the test had none.
    return highest(test.end.framework_peak_bytes or None, refused_bytes)


def _refused_bytes(refusal: Failure, counters: Counters) -> int:
    """What a test had allocated when it ran out of memory, and what it asked for then."""
    live_bytes = max(0, counters.end_bytes - counters.inherited_bytes)
    return live_bytes + lower_bound(refusal.requested_bytes)


def _with_idle_torch(estimates: list[MemoryEstimate]) -> list[MemoryEstimate]:
    """Gives no own memory to a test in which PyTorch allocated nothing, unless more than a context shows."""
    need_bytes = max((lower_bound(device.need_bytes) for device in estimates), default=0)
    if need_bytes == 0:
        return [MemoryEstimate(None, own_bytes=0, kept_bytes=0, need_bytes=0, basis="exact", held_bytes=0)]
    if need_bytes <= MOST_CONTEXT_BYTES:
        return [device._replace(own_bytes=0, kept_bytes=0) for device in estimates]
    return estimates
