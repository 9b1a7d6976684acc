"""Tracks the memory of one run's tests, and emits each test's report once its figures are final."""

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
from ci_gpu.analysis.test_memory.own_devices import own_uuids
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
        oom_error: Failure | None,
    ) -> None:
        self.report = report
        self.end = end
        self.readings = readings
        self.uses = uses
        self.oom_error = oom_error  # the test's out-of-memory error, if any
        self.after: Occupancy | None = None  # the first reading after its end
        # That reading shows what the test left behind, and which of its process's servers are still running.
        server_uuids = [use.context.uuid for use in uses if use.has_servers]
        self.needs_list = bool(server_uuids)  # that reading must have a current process list
        # The device whose next reading the test is waiting for, if any.
        self.awaited_uuid = next(iter(server_uuids), readings.uuid) if report.finished else None

    def is_settled(self) -> bool:
        """Whether the test's figures are final, so that later readings cannot change them."""
        return self.awaited_uuid is None and all(use.context.is_settled for use in self.uses)


class TestMemoryTracker:
    """Fills in the memory figures of each test's report, and passes the report to `ended`.

    A report is passed on within `wait_ns` of the test's end, because the test's span may be sent after that.
    """

    def __init__(self, ended: EndedTests, devices: FrameworkDevices, wait_ns: int) -> None:
        self.roles = ProcessRoles()
        self.kept = KeptMemory()
        self.leaks: list[Leak] = []
        # By UUID: the most that the counters prove a process to have held, and the time of that test's
        # midpoint.
        self.proven_peaks: dict[str, tuple[int, int]] = {}
        self._in_use: set[str] = set()  # the devices that have had a process on them
        self._ended = ended
        self._devices = devices
        self._wait_ns = wait_ns
        self._running: set[DriverReadings] = set()
        self._waiting: deque[_EndedTest] = deque()  # in the order of their ends
        self._contexts: dict[tuple[str, str], ContextEstimator] = {}  # by process and the framework's UUID
        self._latest_start_ns: dict[str | None, int] = {}  # by process
        # The end times of the last two processes to end a test.
        self._latest_ends_ns: dict[str | None, int] = {}

    def add_device_in_use(self, uuid: str) -> None:
        """Records that a device's usage has risen above its idle level."""
        self._in_use.add(uuid)

    def start(self, mark: Mark, now: Occupancy, read_ns: Mapping[str, int]) -> DriverReadings:
        """Begins to gather a test's readings. `read_ns` says when each device's latest reading began."""
        # Discard old readings. Otherwise, memory that an earlier test allocated since would be charged to
        # this test.
        since_ns = max(mark.time_ns - self._wait_ns, self._latest_start_ns.get(mark.process, 0))
        before = now.without(tuple(uuid for uuid, time_ns in read_ns.items() if time_ns < since_ns))
        self._latest_start_ns[mark.process] = mark.time_ns
        readings = DriverReadings(mark, before, self._lists_from_ns(mark), self._devices.by_uuid, self.roles)
        if self._running:
            readings.overlapped = True
            # If several tests are running, all are already marked.
            next(iter(self._running)).overlapped = True
        self._running.add(readings)
        if mark.process:
            self.roles.test_processes.add(mark.process)
            self.roles.active.add(mark.process)
        return readings

    def _lists_from_ns(self, start: Mark) -> int:
        """The latest time at which another process may have freed memory that this process then took."""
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
        oom_error: Failure | None,
        now: Occupancy,
        read_ns: Mapping[str, int],
    ) -> list[AllocatorUse]:
        """Ends a test, and returns its use of each allocator. `report` is complete except for memory."""
        process = readings.start.process
        self._running.remove(readings)
        self._note_end_time(process, end.time_ns)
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
        self._waiting.append(_EndedTest(report, end, readings, uses, oom_error))
        self.stop_waiting(end.time_ns)
        return uses

    def _note_end_time(self, process: str | None, time_ns: int) -> None:
        """Updates `_latest_ends_ns`. Two entries are enough to find the latest end in another process."""
        self._latest_ends_ns.pop(process, None)  # so that the process moves to the end
        self._latest_ends_ns[process] = time_ns
        self._latest_ends_ns = dict(list(self._latest_ends_ns.items())[-2:])

    def _allocated_on(self, end: Mark) -> str | None:
        """The UUID of the device on which the test's counters show the largest allocation."""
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
        """Records as leaks the memory still live after a process's last test and a garbage collection."""
        if mark.process:
            self.roles.end_session(mark.process)
        for counters in mark.counters:
            uuid = self._devices.reported_uuid(self._devices.uuid_of(counters))
            for test_id, size_bytes in self.kept.take_leaks(mark.process, counters).items():
                self.leaks.append(Leak(test_id, uuid, size_bytes, self._ended.worker_of(mark.process)))

    def add_reading(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        """Adds a reading that began at `start_ns`. `read` maps the UUIDs that it covers to used bytes."""
        if self._waiting:
            self.stop_waiting(start_ns)
            self._add_to_waiting(now, read, start_ns)
            self.stop_waiting(start_ns)
        for readings in self._running:
            if readings.start.time_ns <= start_ns:
                readings.add(now, read, start_ns)

    def _add_to_waiting(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        """Gives a reading to the ended tests that are waiting for one, and to their context estimators."""
        busy = {readings.start.process for readings in self._running}
        for context in {use.context: None for test in self._waiting for use in test.uses}:
            if context.uuid in read and context.process not in busy:
                context.add_reading(now, start_ns)
        for test in self._waiting:
            uuid = test.awaited_uuid
            if uuid is None or uuid not in read:
                continue
            if start_ns < test.end.time_ns:
                continue
            process = test.readings.start.process
            if _lacks_list(test, now, uuid, has_other_workers=bool(busy - {process})):
                continue
            test.after = now
            test.awaited_uuid = None
            left_bytes = test.readings.left_bytes(test.end, now, start_ns, is_followed=process in busy)
            test.report = test.report._replace(memory_left_bytes=left_bytes)

    def stop_waiting(self, time_ns: float) -> None:
        """Emits the reports of tests that are settled, or that have waited long enough by `time_ns`."""
        while self._waiting:
            test = self._waiting[0]
            if not test.is_settled() and time_ns <= test.end.time_ns + self._wait_ns:
                return
            self._waiting.popleft()
            self._note_proven_peaks(test)
            report = self._with_memory(test)
            self._ended.add(report, is_measured=report.memory_held_bytes is not None)

    def close(self) -> None:
        """Emits the remaining reports, then counts garbage collected later as its test's own memory."""
        self.stop_waiting(float("inf"))
        if self.kept.has_garbage:
            for index, report in enumerate(self._ended.reports):
                self._ended.reports[index] = self.kept.with_garbage_as_own(report)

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
        # An unmatched allocator may be on any device, which would then count twice.
        if None not in counted_uuids:
            estimates += self._by_readings(test, report.memory_peak_bytes, counted_uuids)
        if test.end.left_torch_idle:
            estimates = _with_idle_torch(estimates)
        if len(estimates) > 1:
            report = report._replace(own_uuids=own_uuids(estimates, test.readings))
        return with_estimates(report, estimates) if estimates else report

    def _by_counters(self, test: _EndedTest, use: AllocatorUse) -> MemoryEstimate:
        uuid = use.context.uuid
        oom_need_bytes = None
        if test.oom_error:
            at_oom = test.oom_error.counters or use.counters
            if self._devices.uuid_of(at_oom) == uuid:
                oom_need_bytes = _oom_need_bytes(test.oom_error, at_oom)
        return estimate(
            self._devices.reported_uuid(uuid), use.counters, use.outside(test.after), oom_need_bytes
        )

    def _by_readings(
        self, test: _EndedTest, peak_bytes: int | None, counted_uuids: set[str | None]
    ) -> list[MemoryEstimate]:
        """Estimates the test's memory on the devices for which its process has no counters."""
        readings = test.readings
        sizes_bytes: dict[str | None, int | None] = {}
        for uuid in readings.peaks:
            if uuid in counted_uuids or uuid == readings.uuid:
                continue
            size_bytes = self._other_device_bytes(readings, uuid)
            if lower_bound(size_bytes) > MOST_CONTEXT_BYTES:
                sizes_bytes[uuid] = size_bytes
        if readings.uuid is None:
            if not test.uses:  # its peak may be on an unread device, so discard the other devices' sizes
                sizes_bytes = {None: _peak_without_counters_bytes(test)}
        elif readings.uuid not in counted_uuids:
            if readings.basis == "device":
                peak_bytes = self._chargeable_bytes(readings, readings.uuid)
            sizes_bytes[readings.uuid] = highest(peak_bytes, _peak_without_counters_bytes(test))
        return [
            sampled(self._devices.reported_uuid(uuid), size_bytes)
            for uuid, size_bytes in sizes_bytes.items()
            if size_bytes is not None
        ]

    def _other_device_bytes(self, readings: DriverReadings, uuid: str) -> int | None:
        """The test's memory on a secondary device, from the process lists or else the device's growth."""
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
    """Whether a reading's process list is too old to show what a test left behind."""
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
    """A lower bound on the need of a test without counters, from its end mark or out-of-memory error."""
    if test.uses:
        return None
    peak_bytes = test.end.framework_peak_bytes
    if peak_bytes == 0:  # release 0.1 recorded only this peak, and wrote 0 if the test had none
        peak_bytes = None
    oom_error = test.oom_error
    if oom_error is None or not oom_error.requested_bytes:
        return peak_bytes
    return highest(peak_bytes, _oom_need_bytes(oom_error, oom_error.counters or Counters()))


def _oom_need_bytes(oom_error: Failure, counters: Counters) -> int:
    """The memory that a test had allocated when it ran out, plus the size of the failed request."""
    live_bytes = max(0, counters.end_bytes - counters.inherited_bytes)
    return live_bytes + lower_bound(oom_error.requested_bytes)


def _with_idle_torch(estimates: list[MemoryEstimate]) -> list[MemoryEstimate]:
    """Sets own and kept memory to 0 for a test in which PyTorch allocated nothing.

    The estimates are left as they are if the readings show more than a context.
    """
    need_bytes = max((lower_bound(device.need_bytes) for device in estimates), default=0)
    if need_bytes == 0:
        return [MemoryEstimate(None, own_bytes=0, kept_bytes=0, need_bytes=0, basis="exact", held_bytes=0)]
    if need_bytes <= MOST_CONTEXT_BYTES:
        return [device._replace(own_bytes=0, kept_bytes=0) for device in estimates]
    return estimates
