"""Gathers the driver's readings made wholly within one test, and derives its peak, start and end memory."""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Literal

from ci_gpu.analysis.devices.occupancy import Occupancy, unexplained_bytes
from ci_gpu.analysis.test_memory.device_peaks import DevicePeaks, Moment
from ci_gpu.analysis.test_memory.list_views import ListView, ListViews
from ci_gpu.analysis.test_memory.process_roles import ProcessRoles, processes_on
from ci_gpu.model.devices import Device
from ci_gpu.model.records import Mark
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.compact_list import replaced
from ci_gpu.report.types import TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_EDGE_SHARE = 0.25  # the share of a test's duration, at each end, in which a reading may miss its memory
# If readings are further apart than this, a change between them may be the next test's.
_MOST_APART_NS = NS_PER_S // 2
_NOTHING_READ = Occupancy()
_is_own_known = attrgetter("is_own_known")
_unlisted_bytes = attrgetter("unlisted_bytes")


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
        views: ListViews,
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
        self._views = views
        self._lists_from_ns = lists_from_ns
        self._last = _NOTHING_READ
        self._last_read: Mapping[str, int] = {}
        self._last_ns = 0
        # The test's memory around its start, and at its last reading, as far as the readings show it.
        self._starts_bytes: list[int] = []
        self._last_bytes: list[int] = []

    def add(self, now: Occupancy, read: Mapping[str, int], time_ns: int) -> None:
        """Adds a reading that began at `time_ns`. `read` maps the UUIDs that it covers to used bytes."""
        self._last_ns = time_ns
        if now is self._last and read is self._last_read:  # most readings repeat the one before
            return
        moment = Moment(time_ns, now)
        for view in self._views.changed(self.start.process, now, read, self._last, self._last_read):
            uuid = view.uuid
            if uuid in self.peaks:
                self.peaks[uuid].add(view, moment, self._lists_from_ns)
                continue
            before_bytes = view.unexplained_bytes
            listed_before = self.lists_before.get(uuid)
            if listed_before is not view.listed:  # saves going through the same list twice
                before_bytes = unexplained_bytes(listed_before, self._roles.test_processes)
            self.peaks[uuid] = DevicePeaks(view, moment, self._lists_from_ns, before_bytes)
        self._last = now
        self._last_read = read

    def fullest_on(self, uuid: str) -> tuple[int, int]:
        """A device's highest reading and its time, or zeros if it was not read."""
        peaks = self.peaks.get(uuid)
        return (peaks.fullest_bytes, peaks.fullest.time_ns) if peaks else (0, 0)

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
        if not self.peaks.keys() >= needed:
            return
        peaks_bytes = {uuid: peaks.own_bytes for uuid, peaks in self.peaks.items() if peaks.own}
        basis = self._possible_basis(needed, peaks_bytes)
        if basis is None:
            return
        if basis == "device":
            peaks_bytes = {uuid: peaks.fullest_bytes for uuid, peaks in self.peaks.items()}
        uuid = max(peaks_bytes, key=peaks_bytes.__getitem__)
        seems_unused = peaks_bytes[uuid] <= self.peaks[uuid].idle_bytes
        if seems_unused and not all(self._was_read_midway(other, end_ns, read_ns) for other in readable):
            return
        uuid = allocated_uuid or uuid
        if uuid in peaks_bytes:
            self.basis = basis
            self.uuid = uuid
            self._starts_bytes = self._levels(self.before) + self._level_in(self.peaks[uuid].first_view)
            if uuid in self._last.used_bytes:
                self._last_bytes = self._level_in(self.peaks[uuid].last_view)

    def _readable(self, read_ns: Mapping[str, int]) -> set[str]:
        """The devices of those vendors of which the test has a reading."""
        if read_ns.keys() <= self.peaks.keys():  # the usual case, which saves looking up the vendors
            return set(read_ns)
        vendors = {self._devices[uuid].vendor for uuid in self.peaks}
        return {uuid for uuid in read_ns if self._devices[uuid].vendor in vendors}

    def _possible_basis(
        self, needed: set[str], own_peaks_bytes: Mapping[str, int]
    ) -> Literal["process", "device"] | None:
        """Chooses "process" unless the test may have peaked while the process list was stale."""
        if self.start.process is None or not all(map(_is_own_known, self.peaks.values())):
            return "device"
        own_bytes = max(own_peaks_bytes.values()) if own_peaks_bytes else None
        unlisted_bytes = max(map(_unlisted_bytes, self.peaks.values()))
        if own_bytes is not None and unlisted_bytes <= own_bytes + MEMORY_NOISE_BYTES:
            return "process"
        if self._has_device_to_itself():
            return "device"
        if own_bytes is None or not own_peaks_bytes.keys() >= needed:
            return None
        may_be_higher = any(peaks.may_have_peaked_unlisted(own_bytes) for peaks in self.peaks.values())
        return None if may_be_higher else "process"

    def _has_device_to_itself(self) -> bool:
        if self.overlapped:
            return False
        uuid = max(self.peaks, key=lambda uuid: self.peaks[uuid].fullest_bytes)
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

    def with_levels(self, report: TestReport, after: Occupancy | None, left_bytes: int | None) -> TestReport:
        """Fills in the test's peak, start, end and left memory. `after` is the first reading after it."""
        if self.uuid is None:
            return report
        peaks = self.peaks[self.uuid]
        peak = peaks.own if self.basis == "process" else peaks.fullest
        assert peak
        ends_bytes = self._last_bytes + self._levels(after) if report.finished else []
        # Use the lower of the two readings around each boundary: the higher may include an adjacent test's
        # memory.
        return replaced(
            report,
            memory_basis=self.basis,
            uuid=self._devices[self.uuid].uuid,
            memory_peak_bytes=peaks.own_bytes if self.basis == "process" else peaks.fullest_bytes,
            memory_peak_time_ns=report.start_ns + peak.time_ns - self.start.time_ns,
            memory_start_bytes=min(self._starts_bytes) if self._starts_bytes else None,
            memory_end_bytes=min(ends_bytes) if ends_bytes else None,
            memory_left_bytes=left_bytes,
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
        starts_bytes = self._starts_bytes
        last_bytes = self._last_bytes
        if end.has_cache:  # then only the subprocesses' growth is meaningful
            starts_bytes = self._levels(self.before, self.peaks[self.uuid].first.occupancy, with_own=False)
            last_bytes = self._levels(self._last, with_own=False)
        after_bytes = self._levels(after, with_own=not end.has_cache)
        if not starts_bytes or not after_bytes:
            return None
        ends_bytes = last_bytes + after_bytes
        left_bytes = max(0, min(ends_bytes) - starts_bytes[0])
        if left_bytes <= MEMORY_NOISE_BYTES:
            return left_bytes
        if is_followed and self._may_have_changed_hands(ends_bytes, after_ns):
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

    def _level_in(self, view: ListView) -> list[int]:
        """Like `_levels`, for a reading that has a view. It saves going through the process list again."""
        size_bytes = view.own_bytes if self.basis == "process" else view.used_bytes
        return [] if size_bytes is None else [size_bytes]

    def _levels(self, *snapshots: Occupancy | None, with_own: bool = True) -> list[int]:
        """The test's memory in each snapshot, skipping the snapshots that do not show it."""
        uuid = self.uuid
        process = self.start.process
        assert uuid
        levels_bytes = []
        for snapshot in snapshots:
            if snapshot is None:
                continue
            if self.basis == "process" and process is not None:
                size_bytes = snapshot.held_by(process, uuid, self._devices[uuid], with_own=with_own)
            else:
                size_bytes = snapshot.used_bytes.get(uuid)
            if size_bytes is not None:
                levels_bytes.append(size_bytes)
        return levels_bytes


def _devices_to_read(readable: set[str], in_use: Collection[str]) -> set[str]:
    """The devices that must have been read during a test: those in use, or all if none is in use.

    A reading of an idle device says nothing about a test that ran on a different device.
    """
    return readable.intersection(in_use) or readable
