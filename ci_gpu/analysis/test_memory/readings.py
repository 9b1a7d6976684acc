"""Gathers the driver's readings that fell wholly inside one test, and gives it its peak, start and end."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy, unexplained_bytes
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.process_roles import ProcessRoles, processes_on
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import highest, known
from ci_gpu.model.records import Mark, Processes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, idle_use_bytes

_EDGE_SHARE = 0.25  # of a test's time, at each end
_MOST_APART_NS = NS_PER_S // 2  # between readings further apart, memory that moved may be another test's


class MemoryReading(NamedTuple):
    """One size that was read of a device, with all else that was known at that moment."""

    size_bytes: int
    time_ns: int
    moment: Occupancy


class DevicePeaks:
    """The highest readings of one device during one test."""

    def __init__(self, first: MemoryReading, idle_bytes: int) -> None:
        self.first = first
        self.idle_bytes = idle_bytes  # what the device shows with no process on it
        self.fullest = first  # of the whole device
        self.own: MemoryReading | None = None  # of the test's process with its subprocesses
        self.listed_bytes: int | None = None  # the device's highest with an up-to-date list of processes
        self.unlisted_bytes: int | None = None  # its highest without one
        # Memory in no test's process tree. A detached server's grows in the test that starts it.
        self.least_unexplained_bytes: int | None = None
        self.unexplained_growth_bytes = 0

    def add_unexplained(self, size_bytes: int) -> None:
        """Takes what one list shows to be neither a neighbour's nor any test's."""
        self.least_unexplained_bytes = min(known([self.least_unexplained_bytes, size_bytes]))
        growth_bytes = size_bytes - self.least_unexplained_bytes
        if growth_bytes > max(self.idle_bytes, self.unexplained_growth_bytes):
            self.unexplained_growth_bytes = growth_bytes


class DriverReadings:
    """One test's readings. Its memory is that of its processes where the lists show it, else the device's."""

    def __init__(
        self,
        start: Mark,
        before: Occupancy,
        lists_from_ns: int,
        devices: Mapping[str, Device],
        roles: ProcessRoles,
    ) -> None:
        """`before` has the readings just before the test. A list from before `lists_from_ns` is stale."""
        self.start = start
        self.before = before
        self.lists_before = roles.latest_lists
        self.overlapped = False  # with another test
        self.peaks: dict[str, DevicePeaks] = {}  # by UUID
        self.basis: Literal["process", "device"] | None = None  # None: the readings give it no figures
        self.uuid: str | None = None  # the device of its figures
        self._devices = devices
        self._roles = roles
        self._lists_from_ns = lists_from_ns
        self._are_own_known = start.process is not None  # each list has shown what its processes hold
        self._last = Occupancy()
        self._last_read: Mapping[str, int] = {}
        self._last_ns = 0

    def add(self, now: Occupancy, read: Mapping[str, int], time_ns: int) -> None:
        """Takes a reading that began at that time. `read` has the used bytes of the devices that it read."""
        self._last_ns = time_ns
        if now is self._last and read is self._last_read:  # most readings repeat the one before
            return
        for uuid, used_bytes in read.items():
            has_same_list = now.lists.get(uuid) is self._last.lists.get(uuid)
            if not has_same_list or used_bytes != self._last_read.get(uuid):
                self._add_change(uuid, MemoryReading(used_bytes, time_ns, now))
        self._last = now
        self._last_read = read

    def _add_change(self, uuid: str, reading: MemoryReading) -> None:
        peaks = self.peaks.get(uuid)
        if peaks is None:
            peaks = DevicePeaks(reading, idle_use_bytes(self._devices[uuid]))
            self.peaks[uuid] = peaks
            self._add_unexplained(peaks, self.lists_before.get(uuid))
        if reading.size_bytes >= peaks.fullest.size_bytes:  # of equal readings the later has the better list
            peaks.fullest = reading
        listed = reading.moment.lists.get(uuid)
        self._add_unexplained(peaks, listed)
        if is_stale(listed, self._lists_from_ns):
            peaks.unlisted_bytes = highest(peaks.unlisted_bytes, reading.size_bytes)
            return
        peaks.listed_bytes = highest(peaks.listed_bytes, reading.size_bytes)
        own_bytes = self._tree_bytes(reading.moment, uuid)
        if own_bytes is None:
            self._are_own_known = False
        elif peaks.own is None or own_bytes > peaks.own.size_bytes:
            peaks.own = reading._replace(size_bytes=own_bytes)

    def _add_unexplained(self, peaks: DevicePeaks, listed: Processes | None) -> None:
        if listed is None or listed.processes is None:
            return
        peaks.add_unexplained(unexplained_bytes(listed, self._roles.test_processes))
        if peaks.unexplained_growth_bytes:  # only the device's figure is sure to have it
            self._are_own_known = False

    def choose_basis(
        self,
        end_ns: int | None,
        in_use: Collection[str],
        read_ns: Mapping[str, int],
        allocated_uuid: str | None,
    ) -> None:
        """Decides which readings are the test's figures, if any. `read_ns` says when each device was read.

        They are those of the device on which it allocated the most, or else of the highest reading.
        """
        if not self.peaks:
            return
        vendors = {self._devices[uuid].vendor for uuid in self.peaks}
        readable = [uuid for uuid in read_ns if self._devices[uuid].vendor in vendors]
        # A reading of an idle device says nothing of a test that ran on another.
        needed = [uuid for uuid in readable if uuid in in_use] or readable
        if not self.peaks.keys() >= set(needed):
            return
        basis = self._possible_basis(needed)
        if basis is None:
            return
        peaks_bytes = self._peaks_bytes(basis)
        uuid = max(peaks_bytes, key=peaks_bytes.__getitem__)
        seems_unused = peaks_bytes[uuid] <= self.peaks[uuid].idle_bytes
        if seems_unused and not all(self._was_read_midway(other, end_ns, read_ns) for other in readable):
            return
        uuid = allocated_uuid or uuid
        if uuid in peaks_bytes:
            self.basis = basis
            self.uuid = uuid

    def _peaks_bytes(self, basis: Literal["process", "device"]) -> dict[str, int]:
        if basis == "device":
            return {uuid: peaks.fullest.size_bytes for uuid, peaks in self.peaks.items()}
        return {uuid: peaks.own.size_bytes for uuid, peaks in self.peaks.items() if peaks.own}

    def _possible_basis(self, needed: Collection[str]) -> Literal["process", "device"] | None:
        """Prefers the test's own processes, unless their peak may lie in a reading without a list."""
        if not self._are_own_known:
            return "device"
        own_peaks_bytes = self._peaks_bytes("process")
        own_bytes = max(own_peaks_bytes.values(), default=None)
        unlisted_bytes = max(lower_bound(peaks.unlisted_bytes) for peaks in self.peaks.values())
        if own_bytes is not None and unlisted_bytes <= own_bytes + MEMORY_NOISE_BYTES:
            return "process"
        if self._has_device_to_itself():
            return "device"
        if own_bytes is None or not own_peaks_bytes.keys() >= set(needed):
            return None
        may_be_higher = any(_may_have_peaked_unlisted(peaks, own_bytes) for peaks in self.peaks.values())
        return None if may_be_higher else "process"

    def _has_device_to_itself(self) -> bool:
        if self.overlapped:
            return False
        uuid = max(self.peaks, key=lambda uuid: self.peaks[uuid].fullest.size_bytes)
        processes = processes_on(self._roles.latest_lists, uuid)
        others_bytes = [other.memory_bytes for other in processes if self.start.process not in other.lineage]
        return all(size is not None and size <= MEMORY_NOISE_BYTES for size in others_bytes)

    def _was_read_midway(self, uuid: str, end_ns: int | None, read_ns: Mapping[str, int]) -> bool:
        """At its very start a test has not taken its memory yet, and at its very end it has freed it."""
        if uuid not in self.peaks:
            return False
        if end_ns is None:
            return True
        edge_ns = (end_ns - self.start.time_ns) * _EDGE_SHARE
        is_early_enough = self.peaks[uuid].first.time_ns <= end_ns - edge_ns
        return is_early_enough and read_ns[uuid] >= self.start.time_ns + edge_ns

    def with_levels(self, report: TestReport, after: Occupancy | None) -> TestReport:
        """Gives a report the test's peak, start and end. `after` is the first reading after its end."""
        if self.uuid is None:
            return report
        peaks = self.peaks[self.uuid]
        peak = peaks.own if self.basis == "process" else peaks.fullest
        assert peak
        # Of the two readings around a boundary, the higher may have a neighbouring test's memory in it.
        start_bytes = min(self._levels(self.before, peaks.first.moment), default=None)
        end_bytes = min(self._levels(self._last, after), default=None) if report.finished else None
        return report._replace(
            memory_basis=self.basis,
            uuid=self._devices[self.uuid].uuid,
            memory_peak_bytes=peak.size_bytes,
            memory_peak_time_ns=report.start_ns + peak.time_ns - self.start.time_ns,
            memory_start_bytes=start_bytes,
            memory_end_bytes=end_bytes,
        )

    def left_bytes(self, end: Mark, after: Occupancy, after_ns: int, *, is_followed: bool) -> int | None:
        """How much more the test ended with than it began with, apart from a cache and shared fixtures.

        `is_followed` says that its process had begun another test by the reading `after`.
        """
        if self.uuid is None or end.sets_up_shared:
            return None
        if end.outcome in ("failed", "error"):
            return None
        if self.basis == "device" and self._may_include_others(self.uuid, end):
            return None
        with_own = not end.has_cache
        starts = self._levels(self.before, self.peaks[self.uuid].first.moment, with_own=with_own)
        ends = self._levels(self._last, after, with_own=with_own)
        if not starts or not self._levels(after, with_own=with_own):
            return None
        left_bytes = max(0, min(ends) - starts[0])
        if is_followed and left_bytes > MEMORY_NOISE_BYTES:
            has_moved = len(ends) < 2 or max(ends) - min(ends) > MEMORY_NOISE_BYTES
            if has_moved and after_ns - self._last_ns > _MOST_APART_NS:
                return None  # it may have freed it all, and the next test taken as much
        return left_bytes

    def _may_include_others(self, uuid: str, end: Mark) -> bool:
        """Whether the device's growth may be a cache's, another test's or a neighbour's."""
        has_neighbour = any(other.owner == "foreign" for other in processes_on(self._last.lists, uuid))
        return end.has_cache or self.overlapped or has_neighbour

    def _levels(self, *moments: Occupancy | None, with_own: bool = True) -> list[int]:
        """The test's memory at those of the moments that show it."""
        assert self.uuid
        if self.basis == "device":
            return known(moment.used_bytes.get(self.uuid) for moment in known(moments))
        return known(self._tree_bytes(moment, self.uuid, with_own=with_own) for moment in known(moments))

    def _tree_bytes(self, moment: Occupancy, uuid: str, *, with_own: bool = True) -> int | None:
        if self.start.process is None:
            return None
        return moment.held_by(self.start.process, uuid, self._devices[uuid], with_own=with_own)


def is_stale(listed: Processes | None, since_ns: int) -> bool:
    """Whether a list is out of date, or older than a time at which workers may have swapped memory unseen."""
    if listed is None:
        return False
    if listed.outdated:
        return True
    # A list without `used_bytes` is from a sampler or a tool that would not read another for that.
    if not listed.processes or listed.used_bytes is None:
        return False
    return listed.time_ns < since_ns


def _may_have_peaked_unlisted(peaks: DevicePeaks, own_bytes: int) -> bool:
    """Whether a reading without a list has memory that the lists do not rule out as the test's."""
    # One worker can take just what another frees, so a list from before the test took any is no use.
    explained_bytes = lower_bound(peaks.listed_bytes) if own_bytes > peaks.idle_bytes else 0
    most_bytes = max(explained_bytes, own_bytes, peaks.idle_bytes) + MEMORY_NOISE_BYTES
    return lower_bound(peaks.unlisted_bytes) > most_bytes
