"""Sorts the driver's readings of one test's process into the parts of a `Sighting`."""

from collections.abc import Collection, Iterable

from ci_gpu.analysis.test_memory.allocator_track import AllocatorTrack
from ci_gpu.analysis.test_memory.estimate import Sighting
from ci_gpu.analysis.test_memory.holders import Holders, Share, is_of_fixture, total_bytes
from ci_gpu.analysis.test_memory.readings import TestReadings
from ci_gpu.model.devices import Process
from ci_gpu.model.records import Counters
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_CONTEXT_BYTES, MOST_USUAL_OUTSIDE_BYTES


class CountedTest:
    """One test on one allocator. Its sighting may have to wait for a reading that comes after it."""

    def __init__(
        self, counters: Counters, allocator: AllocatorTrack, test: TestReadings, holders: Holders
    ) -> None:
        """To be made before the allocator has this test's last reading."""
        self.counters = counters
        self.allocator = allocator
        self._test = test
        self._outside_before_bytes = allocator.outside_bytes or 0
        self._earlier_servers = _pids(allocator.share.subprocesses if allocator.share else ())
        self._shares: list[Share] = []  # of the readings that may have the test's peak
        self._earlier_pids: set[int] | None = None  # on the device as the test began
        self._unlisted_bytes = 0  # the device's use, where no list of processes gives sizes
        self._unexplained_bytes = 0
        self._has_neighbour = False
        if allocator.uuid in test.fullest:
            self._take_readings(test, allocator.uuid, holders)

    def _take_readings(self, test: TestReadings, uuid: str, holders: Holders) -> None:
        process = self.allocator.process
        reserved_bytes = (self.counters.least_reserved_bytes or 0, self.counters.most_reserved_bytes or 0)
        if earlier := test.before.memory_use(uuid):
            self._earlier_pids = _pids(earlier.processes)
        if not test.overlapped:
            self._unlisted_bytes = holders.unlisted_bytes(test.fullest[uuid], uuid, process)
            self._has_neighbour = holders.has_neighbour(uuid)
        for moment in test.moments(uuid):
            if share := holders.share(moment, uuid, process, reserved_bytes):
                self._shares.append(share)
                if test.is_listed_by_lineage(moment, uuid):
                    self._unexplained_bytes = test.unexplained_growth_bytes(uuid)

    @property
    def is_settled(self) -> bool:
        """Whether later readings would change nothing."""
        has_subprocesses = self._earlier_servers or any(share.subprocesses for share in self._shares)
        return self.allocator.is_firm and (self._was_read_since or not has_subprocesses)

    @property
    def _was_read_since(self) -> bool:
        return self._test.end is None or self.allocator.read_ns >= self._test.end.time_ns

    def sighting(self, lasting_pids: Collection[int]) -> Sighting:
        """`lasting_pids` are those that were still on the device after the test."""
        sightings = [self._sighting(share, lasting_pids) for share in self._shares]
        seen = max(sightings, key=lambda each: each.passing_bytes + each.lasting_bytes, default=None)
        if seen is None:
            seen = self._sighting(self._servers_around(), lasting_pids)._replace(tree_bytes=None)
        if self.counters.most_reserved_bytes is None:
            return seen
        explained_bytes = self.counters.most_reserved_bytes + seen.outside_bytes
        explained_bytes += seen.passing_bytes + seen.lasting_bytes + seen.others_bytes
        excess_bytes = self._unlisted_bytes - explained_bytes
        if excess_bytes <= MOST_CONTEXT_BYTES:
            return seen
        if self._has_neighbour:
            return seen._replace(others_bytes=seen.others_bytes + excess_bytes)
        return seen._replace(passing_bytes=seen.passing_bytes + excess_bytes, tree_bytes=None)

    def _sighting(self, share: Share, lasting_pids: Collection[int]) -> Sighting:
        context_bytes, outside_bytes = self._outside()
        earlier_pids = self._earlier_servers | (self._earlier_pids or set())
        passing: list[Process] = []
        lasting: list[Process] = []
        others: list[Process] = []
        for each in share.subprocesses:
            if self._is_of_own_fixture(each):
                lasting.append(each)
            elif each.pid in earlier_pids:
                others.append(each)
            else:
                (lasting if each.pid in lasting_pids else passing).append(each)
        for each in share.doubtful:
            # Alone on the device, a process that came during the test is taken for its subprocess.
            is_new = self._earlier_pids is not None and each.pid not in earlier_pids
            if not is_new or self._test.overlapped:
                others.append(each)
            else:
                (lasting if each.pid in lasting_pids else passing).append(each)
        subprocess_bytes = total_bytes(passing) + self._unexplained_bytes
        library_bytes = self._beyond_allocator_bytes(share) - outside_bytes
        return Sighting(
            context_bytes,
            outside_bytes,
            passing_bytes=subprocess_bytes + (library_bytes if library_bytes > EXACT_WITHIN_BYTES else 0),
            lasting_bytes=total_bytes(lasting),
            others_bytes=total_bytes(others),
            tree_bytes=share.own_bytes + subprocess_bytes + total_bytes(lasting),
        )

    def _servers_around(self) -> Share:
        """For a test that no reading fell in: the subprocesses that were there before it and after it."""
        share = self.allocator.share
        if share is None:
            return Share(0)
        servers = tuple(each for each in share.subprocesses if each.pid in self._earlier_servers)
        room_bytes = self._unlisted_bytes - (self.counters.least_reserved_bytes or 0)
        if self._unlisted_bytes and total_bytes(servers) > room_bytes:  # they have ended since
            servers = ()
        return Share(0, servers, share.doubtful)

    def _is_of_own_fixture(self, holder: Process) -> bool:
        ticks = self._test.end.fixture_ticks if self._test.end else ()
        return is_of_fixture(holder, self.allocator.process, ticks)

    def _beyond_allocator_bytes(self, share: Share) -> int:
        if self.counters.most_reserved_bytes is None or not share.is_sure:
            return 0
        return share.own_bytes - self.counters.most_reserved_bytes

    def _outside(self) -> tuple[int, int]:
        """What would lie outside the allocator with this test alone, and the most that did."""
        known_bytes = self.allocator.outside_bytes
        if known_bytes is None:
            return 0, MOST_CONTEXT_BYTES
        if self.allocator.is_upper_bound:
            return 0, known_bytes
        if known_bytes <= MOST_USUAL_OUTSIDE_BYTES:
            return known_bytes, known_bytes
        # So much is some test's own doing, as with a communicator. It is this one's as far as it grew now.
        seen_bytes = max(map(self._beyond_allocator_bytes, self._shares), default=0)
        growth_bytes = max(0, min(seen_bytes, known_bytes) - self._outside_before_bytes)
        was_usual = self._outside_before_bytes <= MOST_USUAL_OUTSIDE_BYTES
        return growth_bytes + (self._outside_before_bytes if was_usual else 0), known_bytes


def _pids(processes: Iterable[Process]) -> set[int]:
    return {process.pid for process in processes}
