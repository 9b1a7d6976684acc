"""Splits the driver's readings of a test's process into the fields of an `OutsideAllocator`."""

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
    """One test's use of one allocator, combined with the driver's readings of its process on that device."""

    def __init__(
        self, counters: Counters, end: Mark, context: ContextEstimator, readings: DriverReadings
    ) -> None:
        """Create this when the test ends, before calling `context.add_test`."""
        self.counters = counters
        self.context = context
        self._end = end
        self._overlapped = readings.overlapped
        self._outside_before_bytes = lower_bound(context.size_bytes)
        # The context's size, if it was settled when the test ended.
        self._outside_after_bytes: int | None = None
        self._earlier_pids: set[int] | None = None  # the pids on the device when the test began, if known
        # The process's share in each reading that may hold the test's peak.
        self._shares: list[ProcessShare] = []
        self._share_before = ProcessShare()  # the share before the test, used if `_shares` is empty
        self._unlisted_bytes = 0  # the device's usage, if the process list gives no sizes
        self._detached_bytes = 0  # memory that appeared during the test outside every test's process tree
        self._has_neighbour = False

    def take_readings(self, readings: DriverReadings, roles: ProcessRoles) -> None:
        """Finds the test's process in the test's readings. Call this after `context.add_test`."""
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
        shares = [self._share(peak.occupancy, uuid, roles) for peak in known([peaks.fullest, peaks.own])]
        self._shares = [share for share in shares if share != ProcessShare()]
        processes = processes_on(roles.latest_lists, uuid)
        # If the test's process is not in the list, its own memory looks unexplained too.
        if held_bytes(holder for holder in processes if process in holder.lineage):
            self._detached_bytes = peaks.unexplained_growth_bytes
        if not self._overlapped:
            self._unlisted_bytes = roles.unlisted_bytes(peaks.fullest.occupancy, uuid, process)
            self._has_neighbour = any(holder.owner == "foreign" for holder in processes)

    def _share(self, moment: Occupancy, uuid: str, roles: ProcessRoles) -> ProcessShare:
        least_bytes = lower_bound(self.counters.least_reserved_bytes)
        most_bytes = lower_bound(self.counters.most_reserved_bytes)
        return roles.share(moment, uuid, self.context.process, (least_bytes, most_bytes))

    @property
    def has_servers(self) -> bool:
        """Whether the test's process may have had a subprocess on the device."""
        return any(share.subprocesses or share.unidentified for share in (*self._shares, self._share_before))

    def outside(self, after: Occupancy | None) -> OutsideAllocator:
        """Estimates the memory outside the allocator. `after` is a reading from after the test's end."""
        lasting_pids: set[int] = set()
        if after is not None and self.context.uuid is not None:
            lasting_pids = pids_of(processes_on(after.lists, self.context.uuid))
        shares = self._shares or [self._servers_around(None if after is None else lasting_pids)]
        candidates = [self._outside_in(share, lasting_pids) for share in shares]
        return self._with_unlisted(max(candidates, key=lambda outside: outside.sampled_bytes))

    def proven_bytes(self) -> int:
        """The largest amount that the counters and the context prove the process to have held at once."""
        reserved_bytes = self.counters.most_reserved_bytes
        # An old recording has only an upper bound on the reserved peak.
        if reserved_bytes is None or self.counters.alone_peak_bytes is None:
            reserved_bytes = self.counters.least_peak_bytes
        context_bytes, process_bytes = self._context_bytes()
        # Count only a context of usual size: anything larger may have been allocated after the allocator's
        # peak.
        return reserved_bytes + context_bytes if process_bytes <= MOST_USUAL_OUTSIDE_BYTES else reserved_bytes

    def _servers_around(self, lasting_pids: Collection[int] | None) -> ProcessShare:
        """The servers that existed before the test, except those that are known to have exited since."""

        def may_have_stayed(server: Process) -> bool:
            return lasting_pids is None or server.pid in lasting_pids or self._is_of_own_fixture(server)

        subprocesses = list(filter(may_have_stayed, self._share_before.subprocesses))
        unidentified = list(filter(may_have_stayed, self._share_before.unidentified))
        return ProcessShare(None, subprocesses, unidentified)

    def _outside_in(self, share: ProcessShare, lasting_pids: Collection[int]) -> OutsideAllocator:
        """Classifies the memory in one reading. `lasting_pids` are still on the device after the test."""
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
        """Adds the memory that a reading without per-process sizes shows beyond what is accounted for."""
        if self.counters.most_reserved_bytes is None:
            return outside
        excess_bytes = self._unlisted_bytes - self.counters.most_reserved_bytes - outside.total_bytes
        if excess_bytes <= MOST_CONTEXT_BYTES:
            return outside
        if self._has_neighbour:
            return outside._replace(other_servers_bytes=outside.other_servers_bytes + excess_bytes)
        return outside._replace(temporary_bytes=outside.temporary_bytes + excess_bytes, tree_peak_bytes=None)

    def _was_started_by_test(self, holder: Process) -> bool:
        """Whether the test started this process.

        An unidentified process counts only if it is known to have appeared while this test ran alone.
        """
        if self._earlier_pids is None:
            return bool(holder.lineage)
        if holder.pid in self._earlier_pids:
            return False
        return bool(holder.lineage) or not self._overlapped

    def _is_of_own_fixture(self, holder: Process) -> bool:
        return is_of_fixture(holder, self.context.process, self._end.fixture_ticks)

    def _beyond_reserved_bytes(self, share: ProcessShare) -> int:
        """A lower bound on the process's memory outside the allocator in one reading."""
        if share.own_bytes is None or self.counters.most_reserved_bytes is None:
            return 0
        return share.own_bytes - self.counters.most_reserved_bytes

    def _context_bytes(self) -> tuple[int, int]:
        """The process's memory outside the allocator, as (if it had run only this test, actual)."""
        size_bytes = self._outside_after_bytes
        if size_bytes is None:
            size_bytes = self.context.size_bytes
        if size_bytes is None:
            return 0, MOST_CONTEXT_BYTES
        if size_bytes <= MOST_USUAL_OUTSIDE_BYTES:
            return size_bytes, size_bytes
        # This is more than a usual context, so some test allocated it, for example for an NCCL communicator.
        # Charge this test only for the growth during the test.
        before_bytes = self._outside_before_bytes
        seen_bytes = max(map(self._beyond_reserved_bytes, self._shares), default=0)
        growth_bytes = max(0, min(seen_bytes, size_bytes) - before_bytes)
        usual_bytes = before_bytes if before_bytes <= MOST_USUAL_OUTSIDE_BYTES else 0
        return usual_bytes + growth_bytes, size_bytes
