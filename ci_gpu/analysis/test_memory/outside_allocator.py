"""Sorts the driver's readings of a test's process into the parts of an `OutsideAllocator`."""

from collections.abc import Collection

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.context import ContextEstimator
from ci_gpu.analysis.test_memory.estimate import OutsideAllocator
from ci_gpu.analysis.test_memory.process_roles import (
    ProcessRoles,
    ProcessShare,
    held_bytes,
    is_of_fixture,
    pids_of,
    processes_on,
)
from ci_gpu.analysis.test_memory.readings import DriverReadings
from ci_gpu.model.devices import Process
from ci_gpu.model.meters import known
from ci_gpu.model.records import Counters, Mark
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_CONTEXT_BYTES, MOST_USUAL_OUTSIDE_BYTES


class AllocatorUse:
    """One test's use of one allocator, with what the driver showed of its process on that device."""

    def __init__(
        self, counters: Counters, end: Mark, context: ContextEstimator, readings: DriverReadings
    ) -> None:
        """To be made as the test ends, before `context` has been told of it."""
        self.counters = counters
        self.context = context
        self._end = end
        self._overlapped = readings.overlapped
        self._outside_before_bytes = lower_bound(context.size_bytes)
        self._outside_after_bytes: int | None = None  # if that was settled as the test ended
        self._earlier_pids: set[int] | None = None  # on the device as the test began
        self._shares: list[ProcessShare] = []  # in the readings that may have the test's peak
        self._share_before = ProcessShare()  # which stands in where there is no such reading
        self._unlisted_bytes = 0  # the device's use, where no list of processes gives sizes
        self._detached_bytes = 0  # what came to the device outside any test's process tree
        self._has_neighbour = False

    def take_readings(self, readings: DriverReadings, roles: ProcessRoles) -> None:
        """Finds the test's process in its readings, once `context` has been told of the test."""
        uuid = self.context.uuid
        if uuid is None:
            return
        if self.context.is_settled:
            self._outside_after_bytes = self.context.size_bytes
        earlier = processes_on(readings.lists_before, uuid)
        if uuid in readings.lists_before:
            self._earlier_pids = pids_of(earlier)
        if uuid in readings.peaks:
            self._take_peaks(uuid, readings, roles)
        if not self._shares and len(earlier) > 1:
            self._share_before = self._share(Occupancy(lists=readings.lists_before), uuid, roles)

    def _take_peaks(self, uuid: str, readings: DriverReadings, roles: ProcessRoles) -> None:
        process = self.context.process
        peaks = readings.peaks[uuid]
        shares = [self._share(peak.moment, uuid, roles) for peak in known([peaks.fullest, peaks.own])]
        self._shares = [share for share in shares if share != ProcessShare()]
        processes = processes_on(roles.latest_lists, uuid)
        if held_bytes(holder for holder in processes if process in holder.lineage):  # else all is unexplained
            self._detached_bytes = peaks.unexplained_growth_bytes
        if not self._overlapped:
            self._unlisted_bytes = roles.unlisted_bytes(peaks.fullest.moment, uuid, process)
            self._has_neighbour = any(holder.owner == "foreign" for holder in processes)

    def _share(self, moment: Occupancy, uuid: str, roles: ProcessRoles) -> ProcessShare:
        least_bytes = lower_bound(self.counters.least_reserved_bytes)
        most_bytes = lower_bound(self.counters.most_reserved_bytes)
        return roles.share(moment, uuid, self.context.process, (least_bytes, most_bytes))

    @property
    def has_servers(self) -> bool:
        """Whether its process may have had a subprocess on the device."""
        return any(share.subprocesses or share.unidentified for share in (*self._shares, self._share_before))

    def outside(self, after: Occupancy | None) -> OutsideAllocator:
        """Works out what lay outside the allocator. `after` is a reading from after the test's end."""
        lasting_pids: set[int] = set()
        if after is not None and self.context.uuid is not None:
            lasting_pids = pids_of(processes_on(after.lists, self.context.uuid))
        shares = self._shares or [self._servers_around(None if after is None else lasting_pids)]
        candidates = [self._outside_in(share, lasting_pids) for share in shares]
        return self._with_unlisted(max(candidates, key=lambda outside: outside.sampled_bytes))

    def proven_bytes(self) -> int:
        """The most that the counters and the context prove its process to have held at one moment."""
        reserved_bytes = self.counters.most_reserved_bytes
        if reserved_bytes is None or self.counters.alone_peak_bytes is None:  # an old recording has a bound
            reserved_bytes = self.counters.least_peak_bytes
        context_bytes, process_bytes = self._context_bytes()
        # What goes beyond a usual context may have come after the allocator's peak.
        return reserved_bytes + context_bytes if process_bytes <= MOST_USUAL_OUTSIDE_BYTES else reserved_bytes

    def _servers_around(self, lasting_pids: Collection[int] | None) -> ProcessShare:
        """The servers that were there before the test, less those that are known to have gone since."""

        def may_have_stayed(server: Process) -> bool:
            return lasting_pids is None or server.pid in lasting_pids or self._is_of_own_fixture(server)

        subprocesses = list(filter(may_have_stayed, self._share_before.subprocesses))
        unidentified = list(filter(may_have_stayed, self._share_before.unidentified))
        return ProcessShare(None, subprocesses, unidentified)

    def _outside_in(self, share: ProcessShare, lasting_pids: Collection[int]) -> OutsideAllocator:
        """What one reading shows."""
        temporary_bytes = self._detached_bytes
        own_servers_bytes = 0
        other_servers_bytes = 0
        for holder in (*share.subprocesses, *share.unidentified):
            size_bytes = held_bytes([holder])
            if self._is_of_own_fixture(holder):
                own_servers_bytes += size_bytes
            elif not self._was_started_by_test(holder):
                other_servers_bytes += size_bytes
            elif holder.pid in lasting_pids:
                own_servers_bytes += size_bytes
            else:
                temporary_bytes += size_bytes
        tree_peak_bytes = None
        if share.own_bytes is not None:
            tree_peak_bytes = share.own_bytes + temporary_bytes + own_servers_bytes
        context_bytes, process_bytes = self._context_bytes()
        libraries_bytes = self._beyond_reserved_bytes(share) - process_bytes
        if libraries_bytes > EXACT_WITHIN_BYTES:
            temporary_bytes += libraries_bytes
        return OutsideAllocator(
            context_bytes,
            process_bytes,
            temporary_bytes,
            own_servers_bytes,
            other_servers_bytes,
            tree_peak_bytes,
        )

    def _with_unlisted(self, outside: OutsideAllocator) -> OutsideAllocator:
        """Adds what a reading without processes' sizes shows beyond all that is accounted for."""
        if self.counters.most_reserved_bytes is None:
            return outside
        excess_bytes = self._unlisted_bytes - self.counters.most_reserved_bytes - outside.total_bytes
        if excess_bytes <= MOST_CONTEXT_BYTES:
            return outside
        if self._has_neighbour:
            return outside._replace(other_servers_bytes=outside.other_servers_bytes + excess_bytes)
        return outside._replace(temporary_bytes=outside.temporary_bytes + excess_bytes, tree_peak_bytes=None)

    def _was_started_by_test(self, holder: Process) -> bool:
        """An unidentified process counts only if it is known to have come while this test ran alone."""
        if self._earlier_pids is None:
            return bool(holder.lineage)
        if holder.pid in self._earlier_pids:
            return False
        return bool(holder.lineage) or not self._overlapped

    def _is_of_own_fixture(self, holder: Process) -> bool:
        return is_of_fixture(holder, self.context.process, self._end.fixture_ticks)

    def _beyond_reserved_bytes(self, share: ProcessShare) -> int:
        """The least that a reading shows outside the allocator."""
        if share.own_bytes is None or self.counters.most_reserved_bytes is None:
            return 0
        return share.own_bytes - self.counters.most_reserved_bytes

    def _context_bytes(self) -> tuple[int, int]:
        """What the process would have outside the allocator with this test alone, and what it did have."""
        size_bytes = self._outside_after_bytes
        if size_bytes is None:
            size_bytes = self.context.size_bytes
        if size_bytes is None:
            return 0, MOST_CONTEXT_BYTES
        if size_bytes <= MOST_USUAL_OUTSIDE_BYTES:
            return size_bytes, size_bytes
        # So much is some test's own doing, as with a communicator. It is this one's as far as it grew in it.
        before_bytes = self._outside_before_bytes
        seen_bytes = max(map(self._beyond_reserved_bytes, self._shares), default=0)
        growth_bytes = max(0, min(seen_bytes, size_bytes) - before_bytes)
        usual_bytes = before_bytes if before_bytes <= MOST_USUAL_OUTSIDE_BYTES else 0
        return usual_bytes + growth_bytes, size_bytes
