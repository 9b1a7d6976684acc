"""Follows one run's tests from start to end, and tells of each to the trackers that need to know."""

from collections.abc import Mapping

from ci_gpu.analysis.devices.framework_devices import FrameworkDevices
from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.devices.uncached_peaks import AllocatorAtEnd, UncachedPeaks
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.host.use import HostUse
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
from ci_gpu.model.records import Failure, Mark, Processes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import FixtureReport, Leak, TestReport
from ci_gpu.settings.thresholds import idle_use_bytes

_MAX_RUNNING = 1024


class _RunningTest:
    """What has been gathered of a test that has not ended. Only what lies wholly inside it counts."""

    def __init__(self, start: Mark, worker: int | None, readings: DriverReadings) -> None:
        self.start = start
        self.worker = worker
        self.readings = readings
        self.utilization = UtilizationMeter()
        self.host: HostUse | None = None
        self.refusal: Failure | None = None  # the error with which it ran out of memory

    def report(self, end: Mark, offset_ns: int, *, is_abandoned: bool) -> TestReport:
        """Makes its report, as yet without memory."""
        died = end.outcome == DIED
        report = TestReport(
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
            packing=self.start.packing,
            booked_need_bytes=self.start.booked_need_bytes,
            first_uuid=self.start.first_uuid,
            samples=self.utilization.samples,
            utilization_max=self.utilization.max,
            finished=not died and not is_abandoned,
            died=died,
            overlapped=self.readings.overlapped,
        )
        return report._replace(**self.host.figures()) if self.host else report


class RunTests:
    """One run's tests. Where a method takes `read_ns`, that says when each device's latest reading began."""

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
        """What tests left live until their sessions ended."""
        return self._memory.leaks

    @property
    def proven_peaks(self) -> Mapping[str, tuple[int, int]]:
        """For each device, the most that the counters prove to have been held of it, and about when."""
        return self._memory.proven_peaks

    def begin_job(self, now: Occupancy) -> None:
        """Notes what was taken before the job began, and so is no test's."""
        self._memory.roles.before_job = now

    def start(self, mark: Mark, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        """Begins a test. One that its process has not ended gives way to it."""
        key = mark.process or mark.name
        if key in self._running:
            self._abandon(key, mark.time_ns, now, read_ns)
        elif len(self._running) >= _MAX_RUNNING:
            self._abandon(next(iter(self._running)), mark.time_ns, now, read_ns)
        readings = self._memory.start(mark, now, read_ns)
        self._running[key] = _RunningTest(mark, self._ended.worker_of(mark.process), readings)
        self.peaks.start_test(mark.process)

    def end(self, mark: Mark, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        """Ends the test that a mark names by its process, or else by its id."""
        key = mark.process or mark.name
        if key not in self._running:
            key = next((other for other, test in self._running.items() if test.start.name == mark.name), key)
        test = self._running.get(key)
        if test and mark.name in ("", test.start.name):
            del self._running[key]
            self._end(test, test.report(mark, self._offset_ns, is_abandoned=False), mark, now, read_ns)

    def _abandon(self, key: str, time_ns: int, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        test = self._running.pop(key)
        end = Mark(time_ns, "test_end")
        self._end(test, test.report(end, self._offset_ns, is_abandoned=True), end, now, read_ns)

    def _end(
        self, test: _RunningTest, report: TestReport, end: Mark, now: Occupancy, read_ns: Mapping[str, int]
    ) -> None:
        allocators = []
        for use in self._memory.end(report, end, test.readings, test.refusal, now, read_ns):
            context = use.context
            if context.uuid is not None:
                allocators.append(AllocatorAtEnd(context.uuid, use.counters, lower_bound(context.size_bytes)))
        fullest = {
            uuid: (peaks.fullest.size_bytes, peaks.fullest.time_ns)
            for uuid, peaks in test.readings.peaks.items()
        }
        if report.finished or report.died:  # without an end, its process's cache is unknown
            self.peaks.end_test(test.start.process, test.start.time_ns, allocators, fullest)

    def add_fixture(self, mark: Mark) -> None:
        """Notes what a shared fixture's set-up took of its fullest device."""
        worker = self._ended.worker_of(mark.process)
        if worker is None or not mark.counters:
            return
        counters = max(mark.counters, key=lambda counters: lower_bound(counters.kept_bytes))
        uuid = self.devices.reported_uuid(self.devices.uuid_of(counters))
        kept_bytes = lower_bound(counters.kept_bytes)
        self._ended.add_fixture(FixtureReport(mark.name, worker, uuid, counters.own_bytes, kept_bytes))

    def add_freed(self, mark: Mark) -> None:
        """Takes a `kept` mark, which says what has become of an earlier test's memory."""
        self._memory.kept.add_freed(mark)

    def end_session(self, mark: Mark) -> None:
        """Notes that a process has run its last test."""
        self._memory.end_session(mark)
        self.peaks.end_session(mark.process, mark.time_ns)

    def add_failure(self, failure: Failure, now: Occupancy) -> None:
        """Takes a known error that a test did not catch."""
        if failure.failure == "out_of_memory" and failure.process in self._running:
            self._running[failure.process].refusal = failure
        self._holdings.add(failure, now, {key: test.readings for key, test in self._running.items()})

    def add_load(self, load: Load | None, start_ns: int) -> None:
        """Takes the devices' utilization in a tick that began at that time."""
        for test in self._running.values():
            if test.start.time_ns <= start_ns:
                test.utilization.add_sample(load)

    def add_host(self, sample: HostSample) -> None:
        """Takes a sample of the host."""
        for test in self._running.values():
            if test.start.time_ns > sample.start_ns:
                continue
            if test.host is None:
                test.host = HostUse()
            test.host.add(sample)

    def add_list(self, listed: Processes) -> None:
        """Takes a device's list of processes, ahead of the reading that it goes with."""
        self._memory.roles.add_list(listed)

    def add_change(self, now: Occupancy, uuid: str, start_ns: int) -> None:
        """Notes that a reading has found a device's used memory changed, ahead of that reading."""
        if now.used_bytes[uuid] > idle_use_bytes(self.devices.by_uuid[uuid]):
            self._memory.add_device_in_use(uuid)
        self.peaks.add_change(now, uuid, start_ns)

    def add_memory(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        """Takes a reading that began at that time. `read` has the used bytes of the devices that it read."""
        self._memory.add_reading(now, read, start_ns)
        if self._holdings.pending:
            self._holdings.add_reading(now, read, start_ns)

    def stop_waiting(self, time_ns: int) -> None:
        """Reports the tests that have waited in vain, until that time, for a reading after their end."""
        self._memory.stop_waiting(time_ns)

    def has_process_on(self, uuid: str, now: Occupancy, time_ns: int) -> bool:
        """Whether a process that has run tests is still on a device."""
        if self.peaks.allocators_on(uuid, now, time_ns):
            return True
        identities = [holder.lineage[0] for holder in processes_on(now.lists, uuid) if holder.lineage]
        return not self._memory.roles.test_processes.isdisjoint(identities)

    def close(self, end_ns: int, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        """Ends the run, with the tests that are still going on."""
        for key in list(self._running):
            self._abandon(key, end_ns, now, read_ns)
        self._memory.close()
        self._holdings.close()
        self.peaks.close()
