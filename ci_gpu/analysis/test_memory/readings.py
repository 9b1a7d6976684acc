"""Gathers the driver's readings made wholly within one test, and derives its peak, start and end memory."""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Literal, NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy, unexplained_bytes
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.process_roles import ProcessRoles, processes_on
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import highest
from ci_gpu.model.records import Mark, Processes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.compact_list import replaced
from ci_gpu.report.types import TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, idle_use_bytes

_EDGE_SHARE = 0.25  # the share of a test's duration, at each end, in which a reading may miss its memory
# If readings are further apart than this, a change between them may be the next test's.
_MOST_APART_NS = NS_PER_S // 2
_unlisted_bytes = attrgetter("unlisted_bytes")


class MemoryReading(NamedTuple):
    """One memory size read from a device, with a snapshot of all devices at that moment."""

    size_bytes: int
    time_ns: int
    moment: Occupancy


class DevicePeaks:
    """The highest readings of one device during one test."""

    def __init__(self, first: MemoryReading, idle_bytes: int) -> None:
        self.first = first
        self.idle_bytes = idle_bytes  # the device's usage with no process on it
        self.fullest = first  # the highest reading of the whole device
        # The highest reading of the test's process plus its subprocesses.
        self.own: MemoryReading | None = None
        self.listed_bytes: int | None = None  # the device's highest usage while its process list was current
        self.unlisted_bytes: int | None = None  # the device's highest usage while its process list was stale
        # "Unexplained" memory is in no test's process tree. It grows during a test that starts a detached
        # server.
        self.least_unexplained_bytes: int | None = None
        self.unexplained_growth_bytes = 0

    def add_unexplained(self, size_bytes: int) -> None:
        """Records the memory that one process list attributes to neither a neighbour nor a test."""
        if self.least_unexplained_bytes is None or size_bytes <= self.least_unexplained_bytes:
            self.least_unexplained_bytes = size_bytes
            return
        growth_bytes = size_bytes - self.least_unexplained_bytes
        if growth_bytes > max(self.idle_bytes, self.unexplained_growth_bytes):
            self.unexplained_growth_bytes = growth_bytes


class DriverReadings:
    """The driver's readings during one test.

    The test's memory is that of its own processes if the process lists show it (basis "process"), and
    otherwise that of the whole device (basis "device").
    """

    def __init__(
        self,
        start: Mark,
        before: Occupancy,
        lists_from_ns: int,
        devices: Mapping[str, Device],
        roles: ProcessRoles,
    ) -> None:
        """`before` is the snapshot just before the test. Lists older than `lists_from_ns` are stale."""
        self.start = start
        self.before = before
        self.lists_before = roles.latest_lists
        self.overlapped = False  # another test ran at the same time
        self.peaks: dict[str, DevicePeaks] = {}  # by UUID
        self.basis: Literal["process", "device"] | None = None  # None if the readings give no usable figures
        self.uuid: str | None = None  # the device that the test's figures describe
        self._devices = devices
        self._roles = roles
        self._lists_from_ns = lists_from_ns
        # Every list so far has shown what the test's processes hold.
        self._are_own_known = start.process is not None
        self._last = Occupancy()
        self._last_read: Mapping[str, int] = {}
        self._last_ns = 0

    def add(self, now: Occupancy, read: Mapping[str, int], time_ns: int) -> None:
        """Adds a reading that began at `time_ns`. `read` maps the UUIDs that it covers to used bytes."""
        self._last_ns = time_ns
        if now is self._last and read is self._last_read:  # most readings repeat the one before
            return
        lists = now.lists
        last_lists = self._last.lists
        for uuid, used_bytes in read.items():
            listed = lists.get(uuid)
            if used_bytes != self._last_read.get(uuid) or listed is not last_lists.get(uuid):
                self._add_change(uuid, MemoryReading(used_bytes, time_ns, now), listed)
        self._last = now
        self._last_read = read

    def _add_change(self, uuid: str, reading: MemoryReading, listed: Processes | None) -> None:
        size_bytes, time_ns, moment = reading
        peaks = self.peaks.get(uuid)
        if peaks is None:
            peaks = DevicePeaks(reading, idle_use_bytes(self._devices[uuid]))
            self.peaks[uuid] = peaks
            listed_before = self.lists_before.get(uuid)
            if listed_before is not listed:  # saves going through the same list twice
                self._add_unexplained(peaks, listed_before)
        # On a tie prefer the later reading, whose process list is fresher.
        elif size_bytes >= peaks.fullest.size_bytes:
            peaks.fullest = reading
        self._add_unexplained(peaks, listed)
        if is_stale(listed, self._lists_from_ns):
            peaks.unlisted_bytes = highest(peaks.unlisted_bytes, size_bytes)
            return
        if peaks.listed_bytes is None or size_bytes > peaks.listed_bytes:
            peaks.listed_bytes = size_bytes
        own_bytes = self._tree_bytes(moment, uuid)
        if own_bytes is None:
            self._are_own_known = False
        elif peaks.own is None or own_bytes > peaks.own.size_bytes:
            peaks.own = reading if own_bytes == size_bytes else MemoryReading(own_bytes, time_ns, moment)

    def _add_unexplained(self, peaks: DevicePeaks, listed: Processes | None) -> None:
        if listed is None or listed.processes is None:
            return
        peaks.add_unexplained(unexplained_bytes(listed, self._roles.test_processes))
        # This memory may be the test's, and only the device's total includes it.
        if peaks.unexplained_growth_bytes:
            self._are_own_known = False

    def choose_basis(
        self,
        end_ns: int | None,
        in_use: Collection[str],
        read_ns: Mapping[str, int],
        allocated_uuid: str | None,
    ) -> None:
        """Sets `basis` and `uuid`, or leaves them None if the readings cannot be trusted for this test.

        The device is `allocated_uuid`, on which the test allocated the most, or else the device with the
        highest reading. `in_use` holds the devices that have had a process on them, and `read_ns` says when
        each device was last read.
        """
        if not self.peaks:
            return
        readable = self._readable(read_ns)
        needed = _devices_to_read(readable, in_use)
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

    def _readable(self, read_ns: Mapping[str, int]) -> list[str]:
        """The devices of those vendors of which the test has a reading."""
        if read_ns.keys() <= self.peaks.keys():  # the usual case, which saves looking up the vendors
            return list(read_ns)
        vendors = {self._devices[uuid].vendor for uuid in self.peaks}
        return [uuid for uuid in read_ns if self._devices[uuid].vendor in vendors]

    def _peaks_bytes(self, basis: Literal["process", "device"]) -> dict[str, int]:
        if basis == "device":
            return {uuid: peaks.fullest.size_bytes for uuid, peaks in self.peaks.items()}
        return {uuid: peaks.own.size_bytes for uuid, peaks in self.peaks.items() if peaks.own}

    def _possible_basis(self, needed: Collection[str]) -> Literal["process", "device"] | None:
        """Chooses "process" unless the test may have peaked while the process list was stale."""
        if not self._are_own_known:
            return "device"
        own_peaks_bytes = self._peaks_bytes("process")
        own_bytes = max(own_peaks_bytes.values(), default=None)
        unlisted_bytes = max(filter(None, map(_unlisted_bytes, self.peaks.values())), default=0)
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
        """Whether a device was read away from the test's edges.

        At its very start a test has not allocated its memory yet, and at its very end it has freed it.
        """
        if uuid not in self.peaks:
            return False
        if end_ns is None:
            return True
        edge_ns = (end_ns - self.start.time_ns) * _EDGE_SHARE
        is_early_enough = self.peaks[uuid].first.time_ns <= end_ns - edge_ns
        return is_early_enough and read_ns[uuid] >= self.start.time_ns + edge_ns

    def with_levels(self, report: TestReport, after: Occupancy | None) -> TestReport:
        """Fills in the test's peak, start and end memory. `after` is the first reading after its end."""
        if self.uuid is None:
            return report
        peaks = self.peaks[self.uuid]
        peak = peaks.own if self.basis == "process" else peaks.fullest
        assert peak
        # Use the lower of the two readings around each boundary: the higher may include an adjacent test's
        # memory.
        start_bytes = min(self._levels(self.before, peaks.first.moment), default=None)
        end_bytes = min(self._levels(self._last, after), default=None) if report.finished else None
        return replaced(
            report,
            memory_basis=self.basis,
            uuid=self._devices[self.uuid].uuid,
            memory_peak_bytes=peak.size_bytes,
            memory_peak_time_ns=report.start_ns + peak.time_ns - self.start.time_ns,
            memory_start_bytes=start_bytes,
            memory_end_bytes=end_bytes,
        )

    def left_bytes(self, end: Mark, after: Occupancy, after_ns: int, *, is_followed: bool) -> int | None:
        """The test's net growth in memory, excluding caches and shared fixtures. None if that is unknown.

        `after` is the first reading after the test, made at `after_ns`. `is_followed` says that the process
        had already begun another test by then.
        """
        if self.uuid is None:
            return None
        if not self._is_growth_attributable(self.uuid, end):
            return None
        with_own = not end.has_cache  # with a cache, only the subprocesses' growth is meaningful
        starts = self._levels(self.before, self.peaks[self.uuid].first.moment, with_own=with_own)
        ends = self._levels(self._last, after, with_own=with_own)
        if not starts or not self._levels(after, with_own=with_own):
            return None
        left_bytes = max(0, min(ends) - starts[0])
        if left_bytes <= MEMORY_NOISE_BYTES:
            return left_bytes
        if is_followed and self._may_have_changed_hands(ends, after_ns):
            return None
        return left_bytes

    def _is_growth_attributable(self, uuid: str, end: Mark) -> bool:
        """Whether growth in memory over the test can be blamed on the test itself."""
        if end.sets_up_shared or end.outcome in ("failed", "error"):
            return False
        if self.basis != "device":
            return True
        # The whole device's growth may be due to a cache, another test or a neighbour.
        if end.has_cache or self.overlapped:
            return False
        return not any(other.owner == "foreign" for other in processes_on(self._last.lists, uuid))

    def _may_have_changed_hands(self, ends_bytes: list[int], after_ns: int) -> bool:
        """Whether the test may have freed its memory unseen, and the next test allocated as much.

        `ends_bytes` has the known levels just before and just after the test's end.
        """
        if after_ns - self._last_ns <= _MOST_APART_NS:
            return False
        return len(ends_bytes) < 2 or max(ends_bytes) - min(ends_bytes) > MEMORY_NOISE_BYTES

    def _levels(self, *moments: Occupancy | None, with_own: bool = True) -> list[int]:
        """The test's memory in each snapshot, skipping the snapshots that do not show it."""
        assert self.uuid
        levels_bytes = []
        for moment in moments:
            if moment is None:
                continue
            if self.basis == "device":
                size_bytes = moment.used_bytes.get(self.uuid)
            else:
                size_bytes = self._tree_bytes(moment, self.uuid, with_own=with_own)
            if size_bytes is not None:
                levels_bytes.append(size_bytes)
        return levels_bytes

    def _tree_bytes(self, moment: Occupancy, uuid: str, *, with_own: bool = True) -> int | None:
        if self.start.process is None:
            return None
        return moment.held_by(self.start.process, uuid, self._devices[uuid], with_own=with_own)


def _devices_to_read(readable: list[str], in_use: Collection[str]) -> list[str]:
    """The devices that must have been read during a test: those in use, or all if none is in use.

    A reading of an idle device says nothing about a test that ran on a different device.
    """
    used = [uuid for uuid in readable if uuid in in_use]
    return used or readable


def is_stale(listed: Processes | None, since_ns: int) -> bool:
    """Whether a process list is marked outdated, or was read before `since_ns`.

    `since_ns` is the latest time at which workers may have exchanged memory without changing the device's
    total.
    """
    if listed is None:
        return False
    if listed.outdated:
        return True
    # A list without `used_bytes` comes from a sampler or a tool that does not refresh lists after such an
    # exchange, so its age is not held against it.
    if not listed.processes or listed.used_bytes is None:
        return False
    return listed.time_ns < since_ns


def _may_have_peaked_unlisted(peaks: DevicePeaks, own_bytes: int) -> bool:
    """Whether a reading with a stale process list shows extra memory that may belong to the test."""
    # One worker can allocate exactly what another frees, so lists explain nothing until they show the test
    # holding memory.
    explained_bytes = lower_bound(peaks.listed_bytes) if own_bytes > peaks.idle_bytes else 0
    most_bytes = max(explained_bytes, own_bytes, peaks.idle_bytes) + MEMORY_NOISE_BYTES
    return lower_bound(peaks.unlisted_bytes) > most_bytes
