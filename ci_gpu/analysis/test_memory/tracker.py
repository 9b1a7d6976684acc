"""Tracks the memory of one run's tests, and emits each test's report once its figures are final."""

from collections import deque
from collections.abc import Mapping

from ci_gpu.analysis.devices.framework_devices import FrameworkDevices
from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.children import Children
from ci_gpu.analysis.test_memory.context import ContextEstimator
from ci_gpu.analysis.test_memory.ended_tests import EndedTests
from ci_gpu.analysis.test_memory.figures import EndedTest, FigureMaker
from ci_gpu.analysis.test_memory.kept import KeptMemory
from ci_gpu.analysis.test_memory.list_views import ListViews, fresh_until_ns
from ci_gpu.analysis.test_memory.outside_allocator import AllocatorUse
from ci_gpu.analysis.test_memory.process_roles import ProcessRoles
from ci_gpu.analysis.test_memory.readings import DriverReadings
from ci_gpu.model.records import Counters, Failure, Mark
from ci_gpu.report.compact_list import replaced
from ci_gpu.report.types import Leak, TestReport


class TestMemoryTracker:
    """Fills in the memory figures of each test's report, and passes the report to `ended`.

    A report is passed on within `wait_ns` of the test's end, because the test's span may be sent after that.
    """

    def __init__(self, ended: EndedTests, devices: FrameworkDevices, wait_ns: int) -> None:
        self.roles = ProcessRoles()
        self.kept = KeptMemory()
        self.children = Children(devices, self._note_proven_peak)
        self.leaks: list[Leak] = []
        # By UUID: the most that the counters prove a process to have held, and the time of that test's
        # midpoint.
        self.proven_peaks: dict[str, tuple[int, int]] = {}
        self._in_use: set[str] = set()  # the devices that have had a process on them
        self._ended = ended
        self._devices = devices
        self._figures = FigureMaker(devices, self.roles)
        self._wait_ns = wait_ns
        self._running: set[DriverReadings] = set()
        self._waiting: deque[EndedTest] = deque()  # in the order of their ends
        self._contexts: dict[tuple[str, str], ContextEstimator] = {}  # by process and the framework's UUID
        self._views = ListViews(devices.by_uuid, self.roles.test_processes)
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
        before = now
        if read_ns and min(read_ns.values()) < since_ns:
            before = now.without(tuple(uuid for uuid, time_ns in read_ns.items() if time_ns < since_ns))
        self._latest_start_ns[mark.process] = mark.time_ns
        readings = DriverReadings(
            mark, before, self._lists_from_ns(mark), self._devices.by_uuid, self.roles, self._views
        )
        if self._running:
            readings.overlapped = True
            # If several tests are running, all are already marked.
            next(iter(self._running)).overlapped = True
        self._running.add(readings)
        self.children.start_test(mark)
        if mark.process:
            self.roles.active.add(mark.process)
        if mark.process and mark.process not in self.roles.test_processes:
            self.roles.test_processes.add(mark.process)
            self._views.forget()
        return readings

    def _lists_from_ns(self, start: Mark) -> int:
        """The latest time at which another process may have freed memory that this process then took."""
        if self._running:
            return start.time_ns
        others_ns = [end_ns for process, end_ns in self._latest_ends_ns.items() if process != start.process]
        return max(others_ns) if others_ns else 0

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
        allocated_uuid = self._allocated_on(end) if end.counters else None
        known_read_ns = read_ns
        if len(now.used_bytes) < len(read_ns):  # some device's memory has become unknown
            known_read_ns = {uuid: read_ns[uuid] for uuid in now.used_bytes}
        end_ns = end.time_ns if report.finished or report.died else None
        readings.choose_basis(end_ns, self._in_use, known_read_ns, allocated_uuid)
        uses = self._allocator_uses(end, readings, now, read_ns)
        if uses:
            self.kept.add_test(report, end)
            report = replaced(report, uuid=self._devices.reported_uuid(allocated_uuid))
        elif process:
            self.roles.active.discard(process)
        children = self.children.end_test(end, readings)
        self._waiting.append(EndedTest(report, end, readings, uses, children, oom_error))
        self.stop_waiting(end.time_ns)
        return uses

    def _note_end_time(self, process: str | None, time_ns: int) -> None:
        """Updates `_latest_ends_ns`. Two entries are enough to find the latest end in another process."""
        self._latest_ends_ns.pop(process, None)  # so that the process moves to the end
        self._latest_ends_ns[process] = time_ns
        if len(self._latest_ends_ns) > 2:
            del self._latest_ends_ns[next(iter(self._latest_ends_ns))]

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
            test.left_bytes = test.readings.left_bytes(test.end, now, start_ns, is_followed=process in busy)

    def stop_waiting(self, time_ns: float) -> None:
        """Emits the reports of tests that are settled, or that have waited long enough by `time_ns`."""
        while self._waiting:
            test = self._waiting[0]
            if not test.is_settled() and time_ns <= test.end.time_ns + self._wait_ns:
                return
            self._waiting.popleft()
            if test.uses:
                self._note_proven_peaks(test)
            report = self._figures.with_memory(test)
            self._ended.add(report, is_measured=report.memory_held_bytes is not None)

    def close(self) -> None:
        """Emits the remaining reports, then counts garbage collected later as its test's own memory."""
        self.stop_waiting(float("inf"))
        if self.kept.has_garbage:
            for index, report in enumerate(self._ended.reports):
                self._ended.reports[index] = self.kept.with_garbage_as_own(report)

    def _note_proven_peaks(self, test: EndedTest) -> None:
        middle_ns = (test.readings.start.time_ns + test.end.time_ns) // 2
        for use in test.uses:
            self._note_proven_peak(use.context.uuid, use.proven_bytes(), middle_ns)

    def _note_proven_peak(self, uuid: str | None, size_bytes: int, time_ns: int) -> None:
        if uuid is not None and size_bytes > self.proven_peaks.get(uuid, (0, 0))[0]:
            self.proven_peaks[uuid] = (size_bytes, time_ns)


def _allocated_bytes(counters: Counters) -> int:
    return lower_bound(counters.own_bytes) + lower_bound(counters.kept_bytes)


def _lacks_list(test: EndedTest, now: Occupancy, uuid: str, *, has_other_workers: bool) -> bool:
    """Whether a reading's process list is too old to show what a test left behind."""
    listed = now.lists.get(uuid)
    if has_other_workers and test.readings.basis == "process":
        return fresh_until_ns(listed) < test.end.time_ns
    return test.needs_list and fresh_until_ns(listed) < 0
