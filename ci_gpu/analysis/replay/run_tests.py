"""Tracks one run's tests from start to end, and notifies the trackers that depend on them."""

from collections.abc import Mapping

from ci_gpu.analysis.devices.framework_devices import FrameworkDevices
from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.devices.uncached_peaks import AllocatorAtEnd, UncachedPeaks
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.host.use import HostFigures, HostUse
from ci_gpu.analysis.observations import FailureReport
from ci_gpu.analysis.test_memory.ended_tests import EndedTests
from ci_gpu.analysis.test_memory.process_roles import processes_on
from ci_gpu.analysis.test_memory.readings import DriverReadings
from ci_gpu.analysis.test_memory.tracker import TestMemoryTracker
from ci_gpu.analysis.verdict.holdings import HoldingsAtFailures
from ci_gpu.inprocess.constants import DIED
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import Load, UtilizationMeter
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import ChildMemory, Failure, Mark, Processes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import FixtureReport, Leak, TestReport
from ci_gpu.settings.thresholds import idle_use_bytes

_MAX_RUNNING = 1024


class _RunningTest:
    """The data gathered so far for a running test. Only samples wholly within the test count."""

    def __init__(self, start: Mark, worker: int | None, readings: DriverReadings) -> None:
        self.start = start
        self.worker = worker
        self.readings = readings
        self.utilization = UtilizationMeter()
        self.host: HostUse | None = None
        self.oom_error: Failure | None = None  # the test's out-of-memory error, if any

    def report(self, end: Mark, offset_ns: int, *, is_abandoned: bool) -> TestReport:
        """Builds the test's report, with the memory figures left empty."""
        died = end.outcome == DIED
        return TestReport(
            id=self.start.name,
            outcome=None if died else end.outcome,
            start_ns=self.start.time_ns + offset_ns,
            duration_ns=max(end.time_ns - self.start.time_ns, 0),
            utilization_mean=self.utilization.mean,
            memory_peak_bytes=None,
            memory_basis=None,
            memory_start_bytes=None,
            memory_end_bytes=None,
            framework_peak_bytes=end.framework_peak_bytes,
            uuid=None,
            unseen_work=end.unseen_work,
            worker=self.worker,
            rank=self.start.rank,
            process=self.start.process,
            session=self.start.session,
            runner=self.start.runner,
            packing=self.start.packing,
            booked_need_bytes=self.start.booked_need_bytes,
            first_uuid=self.start.first_uuid,
            samples=self.utilization.samples,
            utilization_max=self.utilization.max,
            finished=not died and not is_abandoned,
            died=died,
            overlapped=self.readings.overlapped,
            **(self.host.figures() if self.host else HostFigures()),
        )


class RunTests:
    """Tracks one run's tests.

    In all methods, `now` is the current snapshot of the devices, and `read_ns` maps each device's UUID to the
    time at which its latest reading began.
    """

    def __init__(
        self,
        ended: EndedTests,
        failures: list[FailureReport],
        devices: Mapping[str, Device],
        interval_ns: int,
        offset_ns: int,
    ) -> None:
        self.devices = FrameworkDevices(devices)
        self._memory = TestMemoryTracker(ended, self.devices, wait_ns=max(interval_ns, NS_PER_S) * 3 // 2)
        self.peaks = UncachedPeaks(devices)
        self._holdings = HoldingsAtFailures(
            failures, self.devices, self._memory.roles, self._memory.kept, offset_ns
        )
        self._ended = ended
        self._offset_ns = offset_ns
        self._running: dict[str, _RunningTest] = {}  # by process, which runs one test at a time

    @property
    def leaks(self) -> list[Leak]:
        """The memory that tests left live until the end of their sessions."""
        return self._memory.leaks

    @property
    def proven_peaks(self) -> Mapping[str, tuple[int, int]]:
        """By UUID: the peak memory that the counters prove, and its approximate time."""
        return self._memory.proven_peaks

    def begin_job(self, now: Occupancy) -> None:
        """Records the memory in use before the job began, so that no test is charged for it."""
        self._memory.roles.before_job = now

    def start(self, mark: Mark, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        """Begins a test. If its process still has an unfinished test, that test is abandoned."""
        key = mark.process or mark.name
        if key in self._running:
            self._abandon(key, mark.time_ns, now, read_ns)
        elif len(self._running) >= _MAX_RUNNING:
            self._abandon(next(iter(self._running)), mark.time_ns, now, read_ns)
        readings = self._memory.start(mark, now, read_ns)
        self._running[key] = _RunningTest(mark, self._ended.worker_of(mark.process), readings)
        self.peaks.start_test(mark.process)

    def end(self, mark: Mark, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        """Ends the test that a mark identifies, by process or else by test id."""
        key = mark.process or mark.name
        if key not in self._running:
            matching_keys = (other for other, test in self._running.items() if test.start.name == mark.name)
            key = next(matching_keys, key)
        test = self._running.get(key)
        if test is None:
            return
        if mark.name not in ("", test.start.name):
            return  # the mark is for a different test than the one that its process is running
        del self._running[key]
        report = test.report(mark, self._offset_ns, is_abandoned=False)
        self._ended.add_tensors(report.id, report.worker, mark)
        self._end(test, report, mark, now, read_ns)

    def _abandon(self, key: str, time_ns: int, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        test = self._running.pop(key)
        end = Mark(time_ns, "test_end")
        self._end(test, test.report(end, self._offset_ns, is_abandoned=True), end, now, read_ns)

    def _end(
        self, test: _RunningTest, report: TestReport, end: Mark, now: Occupancy, read_ns: Mapping[str, int]
    ) -> None:
        allocators = []
        for use in self._memory.end(report, end, test.readings, test.oom_error, now, read_ns):
            context = use.context
            if context.uuid is not None:
                allocators.append(AllocatorAtEnd(context.uuid, use.counters, lower_bound(context.size_bytes)))
        # An abandoned test has no counters, so the size of its process's cache is unknown.
        if report.finished or report.died:
            self.peaks.end_test(test.start.process, test.start.time_ns, allocators, test.readings.fullest_on)

    def add_fixture(self, mark: Mark) -> None:
        """Records the memory that a shared fixture's set-up used on the device where it kept the most."""
        worker = self._ended.worker_of(mark.process)
        if worker is None or not mark.counters:
            return
        counters = max(mark.counters, key=lambda counters: lower_bound(counters.kept_bytes))
        uuid = self.devices.reported_uuid(self.devices.uuid_of(counters))
        kept_bytes = lower_bound(counters.kept_bytes)
        self._ended.add_fixture(FixtureReport(mark.name, worker, uuid, counters.own_bytes, kept_bytes))
        self._ended.add_tensors(mark.name, worker, mark)

    def add_freed(self, mark: Mark) -> None:
        """Applies a `kept` mark, which reports how much of an earlier test's memory is still live."""
        self._memory.kept.add_freed(mark)

    def end_session(self, mark: Mark) -> None:
        """Notes that a process has run its last test."""
        self._memory.end_session(mark)
        self.peaks.end_session(mark.process, mark.time_ns)

    def add_failure(self, failure: Failure, now: Occupancy) -> None:
        """Records a recognized error that a test did not catch."""
        if failure.failure == "out_of_memory" and failure.process in self._running:
            self._running[failure.process].oom_error = failure
        self._holdings.add(failure, now, {key: test.readings for key, test in self._running.items()})

    def add_load(self, load: Load | None, start_ns: int) -> None:
        """Adds a tick's utilization to the tests that were already running at `start_ns`."""
        for test in self._running.values():
            if test.start.time_ns <= start_ns:
                test.utilization.add_sample(load)

    def add_host(self, sample: HostSample) -> None:
        """Adds a host sample to the tests that were already running when the sample began."""
        for test in self._running.values():
            if test.start.time_ns > sample.start_ns:
                continue
            if test.host is None:
                test.host = HostUse()
            test.host.add(sample)

    def add_list(self, listed: Processes) -> None:
        """Records a device's process list. Call this before adding the reading that it belongs to."""
        self._memory.roles.add_list(listed)
        self._memory.children.add_list(listed)

    def add_child_memory(self, record: ChildMemory) -> None:
        """Records what a test's subprocess has reported of its memory."""
        self._memory.children.add(record)

    def add_change(self, now: Occupancy, uuid: str, start_ns: int) -> None:
        """Records that a device's used memory changed. Call this before `add_memory` for that reading."""
        if now.used_bytes[uuid] > idle_use_bytes(self.devices.by_uuid[uuid]):
            self._memory.add_device_in_use(uuid)
        self.peaks.add_change(now, uuid, start_ns)
        self._holdings.add_change(now, uuid)

    def add_memory(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        """Adds a reading that began at `start_ns`. `read` maps the UUIDs that it covers to used bytes."""
        self._memory.add_reading(now, read, start_ns)
        if self._holdings.pending:
            self._holdings.add_reading(now, read, start_ns)

    def stop_waiting(self, time_ns: int) -> None:
        """Emits the tests whose wait for a reading after their end has timed out by `time_ns`."""
        self._memory.stop_waiting(time_ns)

    def has_process_on(self, uuid: str, now: Occupancy, time_ns: int) -> bool:
        """Whether a process that has run tests is still on a device."""
        if self.peaks.allocators_on(uuid, now, time_ns):
            return True
        identities = [holder.lineage[0] for holder in processes_on(now.lists, uuid) if holder.lineage]
        return not self._memory.roles.test_processes.isdisjoint(identities)

    def close(self, end_ns: int, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        """Ends the run, and abandons the tests that are still running."""
        for key in list(self._running):
            self._abandon(key, end_ns, now, read_ns)
        self._memory.close()
        self._holdings.close()
        self.peaks.close()
