"""Notes who held a device's memory when a test was refused some."""

from collections.abc import Mapping

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.test_memory.holders import is_of_fixture, total_bytes
from ci_gpu.analysis.test_memory.readings import TestReadings
from ci_gpu.analysis.test_memory.tracker import Tracker
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.records import Counters, Failure
from ci_gpu.report.types import FailureReport, Holding
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, idle_use_bytes

_MAX_FAILURES = 10_000


class _Pending:
    """A failure, and how things stood just before it."""

    def __init__(self, failure: Failure, now: Occupancy, running: Mapping[str, TestReadings]) -> None:
        self.failure = failure
        self.before = now
        self.running = {process: test.start.name for process, test in running.items()}
        self.test = running.get(failure.process or "")
        self.inherited: list[Holding] = []
        self.uuid: str | None = None


class Failures:
    """The readings on both sides of a failure are looked at, since either may have missed its moment."""

    def __init__(
        self, reports: list[FailureReport], devices: Mapping[str, Device], needs: Tracker, offset_ns: int
    ) -> None:
        self.pending: list[_Pending] = []
        self._reports = reports
        self._devices = devices
        self._needs = needs
        self._offset_ns = offset_ns

    def add(self, failure: Failure, now: Occupancy, running: Mapping[str, TestReadings]) -> None:
        if len(self._reports) + len(self.pending) >= _MAX_FAILURES:
            return
        pending = _Pending(failure, now, running)
        counters = failure.counters
        if pending.test and failure.failure == "out_of_memory":
            pending.test.refusal = failure
        pending.uuid = self._needs.uuid_of(counters) if counters else self._only_device_in_use(now)
        if counters and counters.inherited_bytes > MEMORY_NOISE_BYTES:
            allocator = self._needs.allocator_of(failure.process, counters)
            parts = sorted(allocator.kept.parts if allocator else [], reverse=True)
            size_bytes = min(counters.inherited_bytes, counters.end_bytes)
            is_named = sum(part.size_bytes for part in parts) * 2 >= size_bytes
            pending.inherited = [Holding("earlier", size_bytes, tuple(p.test for p in parts[:3] if is_named))]
        self.pending.append(pending)

    def add_reading(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        for pending in [p for p in self.pending if p.failure.time_ns <= start_ns and p.uuid in (*read, None)]:
            self.pending.remove(pending)
            self._report(pending, [pending.before, now])

    def close(self) -> None:
        while self.pending:
            pending = self.pending.pop(0)
            self._report(pending, [pending.before])

    def _only_device_in_use(self, now: Occupancy) -> str | None:
        in_use = [u for u, used in now.used_bytes.items() if used > idle_use_bytes(self._devices[u])]
        candidates = in_use or list(self._devices)
        return candidates[0] if len(candidates) == 1 else None

    def _report(self, pending: _Pending, moments: list[Occupancy]) -> None:
        failure = pending.failure
        uuid = pending.uuid
        counters = pending.failure.counters or Counters()
        moments = [moment for moment in moments if uuid in moment.used_bytes]
        holdings = [self._holdings(pending, uuid, moment) for moment in moments if uuid]
        others = max(holdings, key=lambda each: sum(holding.size_bytes for holding in each), default=[])
        if failure.total_bytes is not None and failure.free_bytes is not None:
            # Nobody held more than the error itself leaves unaccounted for.
            rest_bytes = failure.total_bytes - failure.free_bytes - (counters.end_reserved_bytes or 0)
            others = [each._replace(size_bytes=min(each.size_bytes, rest_bytes)) for each in others]
        held = [each for each in (*pending.inherited, *others) if each.size_bytes > MEMORY_NOISE_BYTES]
        self._reports.append(
            FailureReport(
                failure._replace(time_ns=failure.time_ns + self._offset_ns),
                self._needs.listed_uuid(uuid),
                max((moment.used_bytes[uuid or ""] for moment in moments), default=None),
                tuple(sorted(held, key=lambda holding: -holding.size_bytes)),
            )
        )

    def _holdings(self, pending: _Pending, uuid: str, moment: Occupancy) -> list[Holding]:
        holders = self._needs.holders
        process = pending.failure.process
        roles = holders.by_role(moment, uuid, process)
        if roles is None:
            before_bytes = min(holders.before_job.used_bytes.get(uuid, 0), moment.used_bytes[uuid])
            return (
                [Holding("neighbour", before_bytes)]
                if before_bytes > idle_use_bytes(self._devices[uuid])
                else []
            )
        at_start = pending.test.before.memory_use(uuid) if pending.test else None
        old_pids = {each.pid for each in at_start.processes} if at_start else set()
        subprocesses = roles.get("subprocess", [])
        workers = roles.get("worker", [])
        ticks = pending.failure.fixture_ticks
        old_pids -= {each.pid for each in subprocesses if is_of_fixture(each, process, ticks)}
        working = [each for each in workers if self._is_working(each, pending)]
        names = [pending.running.get(holders.test_process_of(each) or "") for each in working]
        groups: dict[Holding, list[Process]] = {
            Holding("subprocess", 0): [each for each in subprocesses if each.pid not in old_pids],
            Holding("earlier", 0): [
                *(each for each in subprocesses if each.pid in old_pids),
                *(each for each in workers if each not in working),
            ],
            Holding("worker", 0, tuple(filter(None, names))): working,
            Holding("neighbour", 0): roles.get("neighbour", []),
            Holding("job", 0): roles.get("job", []),
            Holding("unknown", 0): self._strangers(roles.get("unknown", []), pending, "own" in roles),
        }
        return [
            h._replace(size_bytes=total_bytes(group), processes=tuple(group)) for h, group in groups.items()
        ]

    def _is_working(self, holder: Process, pending: _Pending) -> bool:
        """A server that an ended test's process left running is not."""
        process = self._needs.holders.test_process_of(holder)
        return process in pending.running or process in holder.lineage[:1] or not holder.lineage

    @staticmethod
    def _strangers(unknown: list[Process], pending: _Pending, has_found_own: bool) -> list[Process]:
        """In a PID namespace the failed process is among them, as the one nearest to its own size."""
        nameless = [each for each in unknown if not each.lineage]
        counters = pending.failure.counters
        if has_found_own or not nameless:
            return unknown
        if not counters:
            return []
        own = min(
            nameless, key=lambda each: abs((each.memory_bytes or 0) - (counters.end_reserved_bytes or 0))
        )
        return [each for each in unknown if each is not own]
