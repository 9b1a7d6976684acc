"""Gathers what each test's estimate needs, waits for the readings that settle it, and fills in its report."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.replay.ended_tests import EndedTests
from ci_gpu.analysis.test_memory.allocator_track import AllocatorTrack
from ci_gpu.analysis.test_memory.estimate import Estimate, estimate, sampled
from ci_gpu.analysis.test_memory.holders import Holders, uuid_for
from ci_gpu.analysis.test_memory.live_peaks import LivePeaks
from ci_gpu.analysis.test_memory.readings import TestReadings
from ci_gpu.analysis.test_memory.sighting import CountedTest
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import highest
from ci_gpu.model.records import Counters, Failure, Mark
from ci_gpu.report.types import Leak, TestReport
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES

_Estimates = list[tuple[str | None, Estimate]]  # each with its device's UUID, if that is known


class _Unsettled(NamedTuple):
    """A test whose report is to be put right once there has been another reading."""

    test: TestReadings
    report: TestReport
    place: int | None


class Tracker:
    """The tests of one run that await their figures.

    Those are settled within `settles_within_ns` of the test's end, as its span may be sent after that.
    """

    def __init__(self, ended: EndedTests, devices: dict[str, Device], settles_within_ns: int) -> None:
        self.holders = Holders()
        self.peaks = LivePeaks(self.holders)
        self.leaks: list[Leak] = []
        self._ended = ended
        self._devices = devices
        self._settles_within_ns = settles_within_ns
        self._allocators: dict[str, dict[tuple[str, int], AllocatorTrack]] = {}  # by process
        self._counted: dict[TestReadings, list[CountedTest]] = {}
        self._unsettled: deque[_Unsettled] = deque()
        self._uuids: dict[tuple[str, str], str | None] = {}

    def start(self, test: TestReadings) -> None:
        if process := test.start.process:
            self.holders.test_processes.add(process)
            self.holders.active.add(process)
        self.peaks.start_test(test.start.process)

    def end(self, test: TestReadings, now: Occupancy, read_ns: Mapping[str, int]) -> None:
        assert test.end
        process = test.start.process
        counted = []
        self._settle(test.end.time_ns)
        for counters, allocator in self._pair(process, test.end.counters, test.start.time_ns):
            counted.append(CountedTest(counters, allocator, test, self.holders))
            allocator.add(counters, test.end.time_ns)
            allocator.kept.add_test(test.start.name, counters, has_passed=test.end.outcome == "passed")
            allocator.add_reading(now, read_ns.get(allocator.uuid or "", 0), self.holders)
        self.peaks.end_test(test, counted)
        if counted:
            self._counted[test] = counted
        else:
            self.holders.active.discard(process or "")

    def end_session(self, mark: Mark) -> None:
        """What has outlasted the last test, and a collection of garbage, is a leak."""
        self.holders.end_session(mark.process or "")
        for counters, allocator in self._pair(mark.process, mark.counters, mark.time_ns):
            allocator.session_end_ns = mark.time_ns
            allocator.kept.fall_to(counters.end_bytes)
            uuid = self.listed_uuid(allocator.uuid)
            self.leaks += [Leak(p.test, uuid, p.size_bytes) for p in allocator.kept.parts if p.is_leak]
            allocator.kept.parts = []

    def add_reading(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        if self._unsettled or self._counted:
            self._settle(start_ns)
            for allocator in self.peaks.idle_allocators():
                if allocator.uuid in read:
                    allocator.add_reading(now, start_ns, self.holders)

    def append(self, test: TestReadings, report: TestReport) -> int | None:
        """Adds the test's report, with its need, to those that have ended. Returns its place there."""
        if test in self._counted and not all(each.is_settled for each in self._counted[test]):
            place = self._ended.add(report, is_measured=True)
            self._unsettled.append(_Unsettled(test, report, place))
            return place
        report = self._with_figures(test, report)
        return self._ended.add(report, is_measured=report.memory_held_bytes is not None)

    def close(self) -> None:
        self._settle(1 << 63)
        self.peaks.close()

    def allocator_of(self, process: str | None, counters: Counters) -> AllocatorTrack | None:
        allocators = self._allocators.get(process or "", {}).items()
        return next((allocator for (uuid, _), allocator in allocators if uuid == counters.uuid), None)

    def uuid_of(self, counters: Counters) -> str | None:
        key = (counters.uuid, counters.pci_address)
        if not self._uuids.get(key):
            self._uuids[key] = uuid_for(counters, self._devices)
        return self._uuids[key]

    def allocated_on(self, end: Mark) -> str | None:
        """The device on which a test's counters show the most of its own."""
        used = [counters for counters in end.counters if counters.is_used]
        most = max(used, key=lambda each: (each.own_bytes or 0) + (each.kept_bytes or 0), default=None)
        return self.uuid_of(most) if most else None

    def listed_uuid(self, uuid: str | None) -> str | None:
        return uuid and self._devices[uuid].uuid

    def _pair(
        self, process: str | None, all_counters: tuple[Counters, ...], time_ns: int
    ) -> list[tuple[Counters, AllocatorTrack]]:
        if not all_counters or not process:
            return []
        allocators = self._allocators.setdefault(process, {})
        pairs = []
        names: list[str] = []
        for counters in all_counters:
            key = (counters.uuid, names.count(counters.uuid))  # two frameworks may share a device
            names.append(counters.uuid)
            if key not in allocators:
                allocators[key] = AllocatorTrack(process, self.uuid_of(counters), time_ns)
            pairs.append((counters, allocators[key]))
        return pairs

    def _settle(self, time_ns: int) -> None:
        while self._unsettled:
            test, report, place = self._unsettled[0]
            is_due = time_ns > (test.end or test.start).time_ns + self._settles_within_ns
            if not is_due and not all(each.is_settled for each in self._counted[test]):
                break
            self._unsettled.popleft()
            report = self._with_figures(test, report if place is None else self._ended.reports[place])
            if place is not None:
                self._ended.reports[place] = report

    def _with_figures(self, test: TestReadings, report: TestReport) -> TestReport:
        counted = self._counted.pop(test, [])
        estimates: _Estimates = [(each.allocator.uuid, self._estimate(test, each)) for each in counted]
        counted_uuids = {uuid for uuid, _ in estimates}
        if not counted or (test.uuid and not counted_uuids & {test.uuid, None}):
            estimates += self._sampled(test, report.memory_peak_bytes)
        if counted and None not in counted_uuids:
            estimates += self._elsewhere(test, counted_uuids)
        if test.end and test.end.left_torch_idle:
            estimates = _with_idle_torch(estimates)
        if not estimates:
            return report
        listed = [(self.listed_uuid(uuid), figures) for uuid, figures in estimates]
        if test.end and not report.uuid:
            report = report._replace(uuid=self.listed_uuid(self.allocated_on(test.end)))
        return _filled(report, listed)

    def _estimate(self, test: TestReadings, counted: CountedTest) -> Estimate:
        uuid = counted.allocator.uuid
        seen = counted.sighting(test.pids_after(uuid))
        figures = estimate(counted.counters, seen)
        self.peaks.add_need(uuid, figures.need_bytes, test.start.time_ns)
        refusal = test.refusal
        if refusal is None or (refusal.counters and self.uuid_of(refusal.counters) != uuid):
            return figures
        return estimate(counted.counters, seen, _refused_peak_bytes(refusal, counted.counters))

    def _sampled(self, test: TestReadings, size_bytes: int | None) -> _Estimates:
        """The figures of the device on which the readings show the most."""
        if test.basis == "device":
            moment = test.fullest[test.uuid]
            process = test.start.process
            size_bytes = self.holders.chargeable_bytes(moment, test.uuid, process, overlapped=test.overlapped)
        if test.end and test.end.framework_peak_bytes and not test.end.counters:  # as release 0.1 recorded it
            size_bytes = max(size_bytes or 0, test.end.framework_peak_bytes)
        if test.refusal and test.refusal.requested_bytes:
            size_bytes = max(size_bytes or 0, _refused_peak_bytes(test.refusal, Counters()))
        return [] if size_bytes is None else [(test.uuid or None, sampled(size_bytes))]

    def _elsewhere(self, test: TestReadings, counted: set[str | None]) -> _Estimates:
        """What its subprocesses took of the devices on which its own process has no counters."""
        estimates: _Estimates = []
        process = test.start.process
        for uuid, moment in test.fullest.items():
            if uuid in counted or uuid == test.uuid or moment.used_bytes[uuid] <= MOST_CONTEXT_BYTES:
                continue
            size_bytes = moment.held_by(process or "", uuid, self._devices[uuid])
            if size_bytes is None and uuid in test.before.used_bytes:
                charged_bytes = self.holders.chargeable_bytes(
                    moment, uuid, process, overlapped=test.overlapped
                )
                size_bytes = min(charged_bytes or 0, moment.used_bytes[uuid] - test.before.used_bytes[uuid])
            if size_bytes and size_bytes > MOST_CONTEXT_BYTES:
                estimates.append((uuid, sampled(size_bytes)))
        return estimates


def _refused_peak_bytes(refusal: Failure, at_end: Counters) -> int:
    """What a test had allocated when it ran out of memory, and what it asked for then."""
    counters = refusal.counters or at_end
    live_bytes = max(0, counters.end_bytes - counters.inherited_bytes)
    return live_bytes + (refusal.requested_bytes or 0)


def _with_idle_torch(estimates: _Estimates) -> _Estimates:
    """For a test in which PyTorch allocated nothing, unless the readings show more than a context."""
    if not any(figures.need_bytes for _, figures in estimates):
        return [(None, Estimate(0, 0, 0, "exact", 0))]
    if all((figures.need_bytes or 0) <= MOST_CONTEXT_BYTES for _, figures in estimates):
        return [(uuid, figures._replace(own_bytes=0, kept_bytes=0)) for uuid, figures in estimates]
    return estimates


def _filled(report: TestReport, estimates: _Estimates) -> TestReport:
    """The report with each figure of its fullest device. A figure is unknown if it is on any device."""
    all_figures = [figures for _, figures in estimates]
    fullest = max(all_figures, key=lambda figures: (figures.need_bytes or 0, figures.basis != "exact"))
    most_needs_bytes = [figures.most_need_bytes for figures in all_figures]
    is_need_known = not any(most_needs_bytes)
    # A device on which only a subprocess worked has no own memory. The need then stands for the test's.
    owns_bytes = [
        figures.own_bytes for figures in all_figures if figures.need_bytes != 0 or figures.own_bytes == 0
    ]
    needs_bytes: dict[str, int] = {}
    held_bytes: dict[str, int] = {}
    for uuid, figures in estimates:
        if uuid and figures.need_bytes != 0:
            held_bytes[uuid] = max(held_bytes.get(uuid, 0), figures.held_bytes or 0)
        if uuid and figures.need_bytes:
            needs_bytes[uuid] = max(needs_bytes.get(uuid, 0), figures.need_bytes)
    return report._replace(
        memory_own_bytes=None if None in owns_bytes else highest(*owns_bytes),
        memory_kept_bytes=highest(*(figures.kept_bytes for figures in all_figures)),
        memory_need_bytes=fullest.need_bytes if is_need_known else None,
        memory_need_basis=fullest.basis if is_need_known else None,
        memory_held_bytes=highest(*(held_bytes.values() or [figures.held_bytes for figures in all_figures])),
        memory_needs_bytes=needs_bytes if needs_bytes.keys() - {report.uuid} else None,
        memory_held_by_uuid=held_bytes if held_bytes.keys() - {report.uuid} else None,
        most_need_bytes=None if is_need_known else highest(fullest.need_bytes, *most_needs_bytes),
    )
