"""Works out the memory figures of a test that has ended, from all that was gathered about it."""

from operator import attrgetter

from ci_gpu.analysis.devices.framework_devices import FrameworkDevices
from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.children import NO_CHILDREN, ChildrenOfTest
from ci_gpu.analysis.test_memory.estimate import (
    MemoryEstimate,
    OutsideAllocator,
    estimate,
    sampled,
    with_estimates,
)
from ci_gpu.analysis.test_memory.outside_allocator import AllocatorUse
from ci_gpu.analysis.test_memory.own_devices import own_uuids
from ci_gpu.analysis.test_memory.process_roles import ProcessRoles
from ci_gpu.analysis.test_memory.readings import DriverReadings
from ci_gpu.analysis.test_memory.with_children import ProcessAlone, with_children
from ci_gpu.model.meters import highest
from ci_gpu.model.records import Counters, Failure, Mark
from ci_gpu.report.compact_list import replaced
from ci_gpu.report.types import TestReport
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES

_is_context_settled = attrgetter("context.is_settled")
_shows_subprocess = attrgetter("shows_subprocess")


class EndedTest:
    """A test that waits for the readings after its end."""

    def __init__(
        self,
        report: TestReport,
        end: Mark,
        readings: DriverReadings,
        uses: list[AllocatorUse],
        children: ChildrenOfTest,
        oom_error: Failure | None,
    ) -> None:
        self.report = report
        self.end = end
        self.readings = readings
        self.uses = uses
        self.children = children
        self.oom_error = oom_error  # the test's out-of-memory error, if any
        self.after: Occupancy | None = None  # the first reading after its end
        self.left_bytes: int | None = None
        # That reading shows what the test left behind, and which of its process's servers are still running.
        server_uuids = [use.context.uuid for use in uses if use.has_servers]
        self.needs_list = bool(server_uuids)  # that reading must have a current process list
        # The device whose next reading the test is waiting for, if any.
        self.awaited_uuid = next(iter(server_uuids), readings.uuid) if report.finished else None

    def is_settled(self) -> bool:
        """Whether the test's figures are final, so that later readings cannot change them."""
        return self.awaited_uuid is None and all(map(_is_context_settled, self.uses))


class FigureMaker:
    """Fills in the memory figures of one run's tests."""

    def __init__(self, devices: FrameworkDevices, roles: ProcessRoles) -> None:
        self._devices = devices
        self._roles = roles

    def with_memory(self, test: EndedTest) -> TestReport:
        """Returns the test's report with its memory figures."""
        if test.end.shares_process or test.readings.start.shares_process:
            return test.report
        report = test.readings.with_levels(test.report, test.after, test.left_bytes)
        has_children = test.children != NO_CHILDREN
        if has_children or any(map(_shows_subprocess, test.readings.peaks.values())):
            report = report._replace(unseen_work="subprocess")
        estimates = [self._by_counters(test, use) for use in test.uses]
        counted_uuids = {use.context.uuid for use in test.uses}
        # An unmatched allocator may be on any device, which would then count twice.
        if None not in counted_uuids:
            estimates += self._by_readings(test, report.memory_peak_bytes, counted_uuids)
        if has_children:
            estimates = with_children(estimates, self._process_alone(test), test.children)
            if estimates and report.uuid is None:
                fullest = max(estimates, key=lambda device: lower_bound(device.need_bytes))
                report = report._replace(uuid=fullest.uuid)
        elif test.end.left_torch_idle:
            estimates = _with_idle_torch(estimates)
        if len(estimates) > 1:
            report = replaced(report, own_uuids=own_uuids(estimates, test.readings))
        return with_estimates(report, estimates) if estimates else report

    def _process_alone(self, test: EndedTest) -> dict[str | None, ProcessAlone]:
        """The figures that the test's process would have without its subprocesses, by the Report's UUID."""
        alone = {}
        for use in test.uses:
            uuid = self._devices.reported_uuid(use.context.uuid)
            outside = use.outside(test.after)
            own_part = OutsideAllocator(outside.context_bytes, outside.process_bytes)
            has_run_out = test.oom_error is not None
            alone[uuid] = ProcessAlone(
                estimate(uuid, use.counters, own_part), outside.context_bytes, has_run_out
            )
        return alone

    def _by_counters(self, test: EndedTest, use: AllocatorUse) -> MemoryEstimate:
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
        self, test: EndedTest, peak_bytes: int | None, counted_uuids: set[str | None]
    ) -> list[MemoryEstimate]:
        """Estimates the test's memory on the devices for which its process has no counters."""
        readings = test.readings
        sizes_bytes: dict[str | None, int | None] = {}
        for uuid, peaks in readings.peaks.items():
            if peaks.fullest_bytes <= MOST_CONTEXT_BYTES and peaks.own_bytes <= MOST_CONTEXT_BYTES:
                continue  # saves a closer look at each device that the test did not use
            if uuid in counted_uuids or uuid == readings.uuid:
                continue
            size_bytes = self._other_device_bytes(readings, uuid)
            if size_bytes is not None and size_bytes > MOST_CONTEXT_BYTES:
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
        if peaks.own_bytes > MOST_CONTEXT_BYTES:
            return peaks.own_bytes
        if readings.basis == "process" or uuid not in readings.before.used_bytes:
            return None
        growth_bytes = peaks.fullest_bytes - readings.before.used_bytes[uuid]
        return min(growth_bytes, lower_bound(self._chargeable_bytes(readings, uuid)))

    def _chargeable_bytes(self, readings: DriverReadings, uuid: str) -> int | None:
        fullest = readings.peaks[uuid].fullest.occupancy
        process = readings.start.process
        return self._roles.chargeable_bytes(fullest, uuid, process, overlapped=readings.overlapped)


def _peak_without_counters_bytes(test: EndedTest) -> int | None:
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
