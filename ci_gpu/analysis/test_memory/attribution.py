"""Gives each test the readings that fell in it. One that spans its start or its end is not its own."""

from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy, unexplained_bytes
from ci_gpu.analysis.host.use import HostUse
from ci_gpu.analysis.replay.ended_tests import EndedTests
from ci_gpu.analysis.test_memory.failures import Failures
from ci_gpu.analysis.test_memory.readings import TestReadings
from ci_gpu.analysis.test_memory.tracker import Tracker
from ci_gpu.inprocess.constants import DIED
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import Load
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Failure, Mark, Processes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import FailureReport, FixtureReport
from ci_gpu.settings.thresholds import LEFT_BEHIND_READS_APART_NS, MEMORY_NOISE_BYTES

_MAX_RUNNING = 1024
_MAX_POSSIBLE_LEAKS = 16  # for each process


class _PossibleLeak(NamedTuple):
    """A test that seems to have left memory, though the next test may have taken it afresh."""

    test: TestReadings
    place: int  # of its report


class Attribution:
    """One run's tests. One that has ended waits for the next reading, which tells what it left."""

    def __init__(
        self,
        ended: EndedTests,
        failures: list[FailureReport],
        devices: dict[str, Device],
        interval_ns: int,
        offset_ns: int,
    ) -> None:
        self.in_use: set[str] = set()  # the devices that have had a process on them
        self._ended = ended.reports
        self._offset_ns = offset_ns
        self._devices = devices
        self._ended_tests = ended
        self._fresh_for_ns = max(interval_ns, NS_PER_S) * 3 // 2  # how near a boundary a reading must be
        self.needs = Tracker(ended, devices, self._fresh_for_ns)
        self._failures = Failures(failures, devices, self.needs, offset_ns)
        self._running: dict[str, TestReadings] = {}  # by process, which runs one test at a time
        self._waiting: list[TestReadings] = []
        self._latest_start_ns: dict[str, int] = {}  # by process
        self._latest_ends: list[tuple[str | None, int]] = []  # of the last two processes, latest first
        self._latest_lists = self.needs.holders.latest_lists
        self._leaks: dict[str | None, list[_PossibleLeak]] = {}  # by process

    def start(self, mark: Mark, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        """`read_ns` says when each device's latest reading began."""
        key = mark.process or mark.name
        if key in self._running or len(self._running) >= _MAX_RUNNING:
            abandoned = self._running.pop(key if key in self._running else next(iter(self._running)))
            self._settle(abandoned, now, read_ns)
            self._report(abandoned, mark.time_ns, None)
        # What an earlier test took after the last reading would otherwise be charged to this one.
        since_ns = max(mark.time_ns - self._fresh_for_ns, self._latest_start_ns.get(mark.process or "", 0))
        if min(read_ns.values(), default=0) < since_ns:
            fresh = {uuid: used for uuid, used in now.used_bytes.items() if read_ns[uuid] >= since_ns}
            now = Occupancy(fresh, now.lists)
        others_end_ns = next((ns for process, ns in self._latest_ends if process != mark.process), 0)
        lists_from_ns = mark.time_ns if self._running else others_end_ns
        test = self._running[key] = TestReadings(mark, now, self._devices, lists_from_ns)
        test.worker = self._ended_tests.worker_of(mark.process)
        test.follows_ns = self._latest_start_ns.get(mark.process or "", 0)
        self._latest_start_ns[mark.process or ""] = mark.time_ns
        self.needs.start(test)
        if len(self._running) > 1:
            test.overlapped = next(iter(self._running.values())).overlapped = True

    def end(self, mark: Mark, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        key = mark.process or mark.name
        if key not in self._running:  # an end need not repeat the process
            key = next((k for k, test in self._running.items() if test.start.name == mark.name), key)
        test = self._running.get(key)
        if test and mark.name in ("", test.start.name):
            test.end = mark
            del self._running[key]
            others = [end for end in self._latest_ends if end[0] != test.start.process]
            self._latest_ends = [(test.start.process, mark.time_ns), *others[:1]]
            self._settle(test, now, read_ns)
            self.needs.end(test, now, read_ns)
            if self._leaks and test.first:
                self._check_leaks(test)
            if test.basis and mark.outcome != DIED:
                self._waiting.append(test)
            else:
                self._report(test, mark.time_ns, None)

    def add_fixture(self, mark: Mark) -> None:
        """Notes what a shared fixture's set-up took of its fullest device."""
        worker = self._ended_tests.worker_of(mark.process)
        if worker is None or not mark.counters:
            return
        counters = max(mark.counters, key=lambda each: each.kept_bytes or 0)
        uuid = self.needs.listed_uuid(self.needs.uuid_of(counters))
        fixture = FixtureReport(mark.name, worker, uuid, counters.own_bytes, counters.kept_bytes or 0)
        self._ended_tests.add_fixture(fixture)

    def add_failure(self, failure: Failure, now: Occupancy) -> None:
        self._failures.add(failure, now, self._running)

    def add_load(self, load: Load | None, start_ns: int) -> None:
        for test in self._running.values():
            if test.start.time_ns <= start_ns:
                test.meter.add_sample(load)

    def add_host(self, sample: HostSample) -> None:
        for test in self._running.values():
            if test.start.time_ns <= sample.start_ns:
                test.host = test.host or HostUse()
                test.host.add(sample)

    def add_list(self, listed: Processes) -> None:
        if listed.processes is None:
            return
        earlier = self._latest_lists.get(listed.uuid, listed)
        self._latest_lists[listed.uuid] = listed
        if self._running:
            sizes_bytes = [unexplained_bytes(each, self._latest_start_ns) for each in (earlier, listed)]
            for test in self._running.values():
                test.add_unexplained(listed.uuid, *sizes_bytes)

    def add_memory(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        self.needs.add_reading(now, read, start_ns)
        if self._failures.pending:
            self._failures.add_reading(now, read, start_ns)
        if self._waiting:
            self._end_waits(now, read, start_ns)
        for test in self._running.values():
            if test.start.time_ns <= start_ns:
                test.add(now, read, start_ns)

    def close(self, end_ns: int, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        for test in self._running.values():
            self._settle(test, now, read_ns)
        for test in (*self._waiting, *self._running.values()):
            self._report(test, end_ns, None)
        self._failures.close()
        self.needs.close()

    def _report(self, test: TestReadings, end_ns: int, after: Occupancy | None) -> int | None:
        return self.needs.append(test, test.report(end_ns, after, self._offset_ns))

    def _settle(self, test: TestReadings, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        """A reading of an idle device says nothing of a test that ran on another."""
        if test.first:
            vendors = {self._devices[uuid].vendor for uuid in test.first}
            readable = [uuid for uuid in now.used_bytes if self._devices[uuid].vendor in vendors]
            needed = [uuid for uuid in readable if uuid in self.in_use] or readable
            test.settle(readable, needed, self._latest_lists, read_ns)
            if test.end and (uuid := self.needs.allocated_on(test.end)):
                test.move_to(uuid)

    def _end_waits(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        waiting = self._waiting
        self._waiting = []
        for test in reversed(waiting):
            assert test.end
            if start_ns - test.end.time_ns > self._fresh_for_ns:
                self._report(test, start_ns, None)
            elif test.uuid in read and start_ns >= test.end.time_ns and not self._lacks_list(test, now):
                if (place := self._report(test, start_ns, now)) is not None:
                    self._note_possible_leak(test, place, now, start_ns)
            else:
                self._waiting.append(test)

    def _lacks_list(self, test: TestReadings, now: Occupancy) -> bool:
        """While other workers go on, only a list from after its end tells what it left."""
        is_shared = test.basis == "process" and any(
            process != test.start.process for process in self._running
        )
        return bool(
            is_shared and test.end and test.is_from_before(now.lists.get(test.uuid), test.end.time_ns)
        )

    def _note_possible_leak(self, test: TestReadings, place: int, after: Occupancy, after_ns: int) -> None:
        """Memory that moved around a test's end may have been freed by it, and taken by the next."""
        report = self._ended[place]
        if (
            (report.memory_left_bytes or 0) <= MEMORY_NOISE_BYTES
            or not test.start.process
            or test.start.process not in self._running
        ):
            return
        levels = test.kept_levels(test.last, after)
        is_level = len(levels) == 2 and max(levels) - min(levels) <= MEMORY_NOISE_BYTES
        if is_level and self._running[test.start.process].follows_ns == test.start.time_ns:
            return  # otherwise a whole test has passed unseen, and the one after it may have taken as much
        if not is_level and (len(levels) < 2 or after_ns - test.last_ns > LEFT_BEHIND_READS_APART_NS):
            self._ended[place] = report._replace(memory_left_bytes=None)
        else:
            leaks = self._leaks.setdefault(test.start.process, [])
            leaks.append(_PossibleLeak(test, place))
            del leaks[:-_MAX_POSSIBLE_LEAKS]

    def _check_leaks(self, later: TestReadings) -> None:
        """Such a test left no more than is still there whenever a later one begins and ends."""
        for leak in self._leaks.pop(later.start.process, ()):
            report = self._ended[leak.place]
            levels = leak.test.kept_levels(later.first.get(leak.test.uuid), later.last)
            growths = [max(0, level - leak.test.left_over_bytes) for level in levels]
            left_bytes = min([report.memory_left_bytes or 0, *growths])
            if left_bytes != report.memory_left_bytes:
                self._ended[leak.place] = report._replace(memory_left_bytes=left_bytes)
            if left_bytes > MEMORY_NOISE_BYTES:
                self._leaks.setdefault(later.start.process, []).append(leak)
