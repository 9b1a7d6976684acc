"""The readings that fell wholly inside one test, and the figures that they give it."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.host.use import HostUse
from ci_gpu.inprocess.constants import DIED
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import UtilizationMeter, known
from ci_gpu.model.records import Failure, Mark, Processes
from ci_gpu.report.types import TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, idle_use_bytes

_NO_PEAK = (-1, "")  # bytes, UUID
_EDGE_SHARE = 0.25  # of a test's time, at each end


class _OwnPeak(NamedTuple):
    """The highest reading of a test's own processes on one device."""

    size_bytes: int
    moment: Occupancy
    time_ns: int


class TestReadings:
    """One test. Its memory is that of its own processes where the lists show it, else the device's."""

    def __init__(
        self, start: Mark, before: Occupancy, devices: Mapping[str, Device], lists_from_ns: int
    ) -> None:
        self.start = start
        self.end: Mark | None = None
        self.refusal: Failure | None = None  # of a device's memory
        self.overlapped = False
        self.worker: int | None = None
        self._after: Occupancy | None = None  # the first reading after its end
        self.follows_ns = 0  # the start of the test before it in its process
        self.meter = UtilizationMeter()
        self.host: HostUse | None = None
        self.first: dict[str, Occupancy] = {}  # by the device that was read
        self._first_ns: dict[str, int] = {}
        self.fullest: dict[str, Occupancy] = {}
        self.fullest_ns: dict[str, int] = {}
        self.last: Occupancy | None = None
        self.last_ns = 0
        self.basis: Literal["process", "device"] | None = None  # set by `settle`...
        self.uuid = ""  # ...with the device of the peak
        self.before = before
        self._devices = devices
        self._lists_from_ns = lists_from_ns
        self._read: Mapping[str, int] = {}
        self._device_peak = self._own_peak = _NO_PEAK
        self._own_peaks: dict[str, _OwnPeak] = {}  # by device
        self.left_over_bytes = 0  # the level from which `memory_left_bytes` counts
        self._own_is_known = start.process is not None
        self._listed_peaks_bytes: dict[str, int] = {}  # by device, among readings with an up-to-date list
        self._unlisted_peaks_bytes: dict[str, int] = {}  # among the other readings
        self._least_unexplained_bytes: dict[str, int] = {}
        self._unexplained_growth_bytes: dict[str, int] = {}

    def add(self, now: Occupancy, read: Mapping[str, int], time_ns: int) -> None:
        last = self.last or now
        earlier = self._read
        process = self.start.process
        self.last = now
        self._read = read
        self.last_ns = time_ns
        if read is earlier and last.lists is now.lists:
            return
        for uuid, used_bytes in read.items():
            listed = now.lists.get(uuid)
            if used_bytes == earlier.get(uuid) and last.lists.get(uuid) is listed:
                continue
            self.first.setdefault(uuid, now)
            self._first_ns.setdefault(uuid, time_ns)
            self._note_device(now, uuid, used_bytes, time_ns)
            if listed and (listed.outdated or self.is_from_before(listed, self._lists_from_ns)):
                _raise_to(self._unlisted_peaks_bytes, uuid, used_bytes)
            elif process and self._own_is_known:
                _raise_to(self._listed_peaks_bytes, uuid, used_bytes)
                own_bytes = now.held_by(process, uuid, self._devices[uuid])
                if own_bytes is None:
                    self._own_is_known = False
                elif uuid not in self._own_peaks or own_bytes > self._own_peaks[uuid].size_bytes:
                    self._own_peaks[uuid] = _OwnPeak(own_bytes, now, time_ns)
                    if own_bytes > self._own_peak[0]:
                        self._own_peak = (own_bytes, uuid)

    def _note_device(self, now: Occupancy, uuid: str, used_bytes: int, time_ns: int) -> None:
        # Of equal readings the later has the better list.
        fullest_bytes = self.fullest[uuid].used_bytes[uuid] if uuid in self.fullest else -1
        if used_bytes >= fullest_bytes:
            self.fullest[uuid] = now
            self.fullest_ns[uuid] = time_ns
            if used_bytes > self._device_peak[0]:
                self._device_peak = (used_bytes, uuid)

    def moments(self, uuid: str) -> list[Occupancy]:
        """The readings of a device that may have the test's peak."""
        own_peak = self._own_peaks.get(uuid)
        return [self.fullest[uuid], own_peak.moment] if own_peak else [self.fullest[uuid]]

    def pids_after(self, uuid: str | None) -> set[int]:
        """The processes that are known to have been on a device after the test."""
        memory_use = self._after.memory_use(uuid) if self._after and uuid else None
        return {process.pid for process in memory_use.processes} if memory_use else set()

    def is_listed_by_lineage(self, moment: Occupancy, uuid: str) -> bool:
        memory_use = moment.memory_use(uuid)
        return bool(
            memory_use
            and any(p.memory_bytes and self.start.process in p.lineage for p in memory_use.processes)
        )

    def unexplained_growth_bytes(self, uuid: str) -> int:
        return self._unexplained_growth_bytes.get(uuid, 0)

    @staticmethod
    def is_from_before(listed: Processes | None, time_ns: int) -> bool:
        """Tests that run side by side can hand memory over unseen, so a list from before that is no good.

        A list without `used_bytes` is from a sampler or a tool that would not read another for that.
        """
        return bool(
            listed and listed.processes and listed.used_bytes is not None and listed.time_ns < time_ns
        )

    def add_unexplained(self, uuid: str, earlier_bytes: int, size_bytes: int) -> None:
        """If such memory grows, as a detached server's does, only the device's figure is sure to have it."""
        least_bytes = min(self._least_unexplained_bytes.get(uuid, earlier_bytes), size_bytes)
        self._least_unexplained_bytes[uuid] = least_bytes
        if size_bytes - least_bytes > max(
            idle_use_bytes(self._devices[uuid]), self.unexplained_growth_bytes(uuid)
        ):
            self._own_is_known = False
            self._unexplained_growth_bytes[uuid] = size_bytes - least_bytes

    def settle(
        self,
        readable: Collection[str],
        needed: Collection[str],
        latest_lists: Mapping[str, Processes],
        read_ns: Mapping[str, int],
    ) -> None:
        """Chooses the basis. Without a reading of each of the `needed` devices, the peak is unknown.

        So it is if the test seems to have used nothing, and any device that it could have used went unread,
        or was read only as the test began or ended. `read_ns` says when each was read last.
        """
        if not self.first or not all(uuid in self.first for uuid in needed):
            return
        listed = self._listed_peaks_bytes
        unlisted_peak_bytes = max(self._unlisted_peaks_bytes.values(), default=-1)
        if not self._own_is_known:
            self.basis = "device"
        elif listed and unlisted_peak_bytes <= self._own_peak[0] + MEMORY_NOISE_BYTES:
            self.basis = "process"
        elif not self.overlapped and not self._shares(latest_lists.get(self._device_peak[1])):
            self.basis = "device"  # which is then all its own
        elif listed and all(uuid in listed for uuid in needed) and not self._may_have_peaked_unlisted():
            self.basis = "process"
        peak_bytes, uuid = self._peak
        is_empty = self.basis and peak_bytes <= idle_use_bytes(self._devices[uuid])
        if is_empty and not all(self._was_read_midway(each, read_ns) for each in readable):
            self.basis = None
        self.uuid = uuid if self.basis else ""

    def move_to(self, uuid: str) -> None:
        """Takes its figures from the device on which it allocated, and not from a fuller one."""
        if self.basis == "process" and uuid in self._own_peaks:
            self._own_peak = (self._own_peaks[uuid].size_bytes, uuid)
        elif self.basis == "device" and uuid in self.fullest:
            self._device_peak = (self.fullest[uuid].used_bytes[uuid], uuid)
        else:
            self.basis = None
        self.uuid = uuid if self.basis else ""

    def _may_have_peaked_unlisted(self) -> bool:
        """Whether a reading without a list has memory that the lists do not rule out as the test's."""
        for uuid, used_bytes in self._unlisted_peaks_bytes.items():
            idle_bytes = idle_use_bytes(self._devices[uuid])
            # One worker can take just what another frees, so a list from before the test took any is no use.
            has_seen_its_memory = self._own_peak[0] > idle_bytes
            explained_bytes = self._listed_peaks_bytes.get(uuid, 0) if has_seen_its_memory else 0
            if used_bytes > max(explained_bytes, self._own_peak[0], idle_bytes) + MEMORY_NOISE_BYTES:
                return True
        return False

    def _was_read_midway(self, uuid: str, read_ns: Mapping[str, int]) -> bool:
        """At its very start a test has not taken its memory yet, and at its very end it has freed it."""
        if uuid not in self.first:
            return False
        if self.end is None:
            return True
        edge_ns = (self.end.time_ns - self.start.time_ns) * _EDGE_SHARE
        is_early_enough = self._first_ns[uuid] <= self.end.time_ns - edge_ns
        return is_early_enough and read_ns[uuid] >= self.start.time_ns + edge_ns

    def report(self, end_ns: int, after: Occupancy | None, offset_ns: int) -> TestReport:
        self._after = after
        start = self.start
        end = self.end
        uuid = self.uuid
        died = end is not None and end.outcome == DIED
        finished = end is not None and not died
        start_bytes = end_bytes = left_bytes = None
        if self.basis:
            # Of the two readings around a boundary, the higher may have a neighbouring test's memory in it.
            start_bytes = _lower(self._level(self.before), self._level(self.first[uuid]))
            if end and finished:
                end_bytes = _lower(self._level(self.last), self._level(after))
                left_bytes = None if end.outcome in ("failed", "error") else self._left_bytes(after)
        return TestReport(
            id=start.name,
            start_ns=start.time_ns + offset_ns,
            duration_ns=max((end.time_ns if end else end_ns) - start.time_ns, 0),
            finished=finished,
            outcome=end.outcome if end and not died else None,
            samples=self.meter.samples,
            utilization_mean=self.meter.mean,
            utilization_max=self.meter.max,
            memory_peak_bytes=self._peak[0] if self.basis else None,
            memory_peak_time_ns=self._peak_ns + offset_ns if self.basis else None,
            memory_basis=self.basis,
            uuid=self._devices[uuid].uuid if self.basis else None,
            memory_start_bytes=start_bytes,
            memory_end_bytes=end_bytes,
            memory_left_bytes=left_bytes,
            framework_peak_bytes=end.framework_peak_bytes if end else None,
            worker=self.worker,
            packing=start.packing,
            booked_need_bytes=start.booked_need_bytes,
            first_uuid=start.first_uuid,
            overlapped=self.overlapped,
            died=died,
            **(self.host.figures() if self.host else {}),
        )

    def _left_bytes(self, after: Occupancy | None) -> int | None:
        starts = self.kept_levels(self.before) or self.kept_levels(self.first[self.uuid])
        if not starts or not self.kept_levels(after) or not self._is_alone():
            return None
        self.left_over_bytes = starts[0]
        return max(0, min(self.kept_levels(self.last, after)) - starts[0])

    def kept_levels(self, *moments: Occupancy | None) -> list[int]:
        """The known levels of that memory which is a leak if it stays: no cache, and no shared fixture."""
        end = self.end
        process = self.start.process
        if not end or not (end.has_cache or end.sets_up_shared):
            return known(map(self._level, moments))
        if end.sets_up_shared or self.basis != "process" or not process:
            return []
        device = self._devices[self.uuid]
        return known(m.held_by(process, self.uuid, device, with_own=False) for m in known(moments))

    @property
    def _peak(self) -> tuple[int, str]:
        return self._own_peak if self.basis == "process" else self._device_peak

    @property
    def _peak_ns(self) -> int:
        return self._own_peaks[self.uuid].time_ns if self.basis == "process" else self.fullest_ns[self.uuid]

    def _level(self, moment: Occupancy | None) -> int | None:
        if moment is None:
            return None
        if self.basis == "process" and self.start.process:
            return moment.held_by(self.start.process, self.uuid, self._devices[self.uuid])
        return moment.used_bytes.get(self.uuid)

    def _shares(self, listed: Processes | None) -> bool:
        processes = (listed and listed.processes) or ()
        others = (other for other in processes if self.start.process not in other.lineage)
        return any(other.memory_bytes is None or other.memory_bytes > MEMORY_NOISE_BYTES for other in others)

    def _is_alone(self) -> bool:
        """Whether growth on the memory basis can be nobody else's."""
        memory_use = self.last and self.last.memory_use(self.uuid)
        has_neighbour = memory_use and any(other.owner == "foreign" for other in memory_use.processes)
        return self.basis == "process" or not (self.overlapped or has_neighbour)


def _raise_to(peaks_bytes: dict[str, int], uuid: str, used_bytes: int) -> None:
    peaks_bytes[uuid] = max(used_bytes, peaks_bytes.get(uuid, 0))


def _lower(a: int | None, b: int | None) -> int | None:
    return b if a is None or (b is not None and b < a) else a
