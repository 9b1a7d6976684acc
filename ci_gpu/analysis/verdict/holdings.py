"""Records who held a device's memory when an error occurred. The replay feeds this module."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.analysis.devices.framework_devices import FrameworkDevices
from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.observations import FailureReport, Holding
from ci_gpu.analysis.test_memory.kept import KeptMemory
from ci_gpu.analysis.test_memory.process_roles import (
    ProcessRoles,
    held_bytes,
    is_of_fixture,
    pids_of,
    processes_on,
)
from ci_gpu.analysis.test_memory.readings import DriverReadings
from ci_gpu.model.devices import Process
from ci_gpu.model.meters import known
from ci_gpu.model.records import Counters, Failure
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, idle_use_bytes

_MAX_FAILURES = 10_000
_MAX_UNRECOGNIZED = 5_000  # so that a flood of failed assertions leaves room for a known error
_MOST_NAMED_TESTS = 3


class _PendingFailure(NamedTuple):
    """A failure that awaits the next reading, and the state just before the failure."""

    failure: Failure
    uuid: str | None
    before: Occupancy
    running: Mapping[str, DriverReadings]  # the running tests, by process
    inherited: Sequence[Holding]  # memory left by earlier tests in the same process


class HoldingsAtFailures:
    """Builds a FailureReport for each failure.

    It uses the readings both before and after the failure, because either may miss the state at that moment.
    """

    def __init__(
        self,
        reports: list[FailureReport],
        devices: FrameworkDevices,
        roles: ProcessRoles,
        kept: KeptMemory,
        offset_ns: int,
    ) -> None:
        self.pending: list[_PendingFailure] = []  # failures that await their device's next reading
        self._reports = reports
        self._devices = devices
        self._roles = roles
        self._kept = kept
        self._offset_ns = offset_ns
        self._fullest: dict[str, Occupancy] = {}  # by UUID: the last moment at which the device was fullest

    def add_change(self, now: Occupancy, uuid: str) -> None:
        """Notes that a device's used memory has changed."""
        fullest = self._fullest.get(uuid)
        if fullest is None or now.used_bytes[uuid] >= fullest.used_bytes[uuid]:
            self._fullest[uuid] = now

    def add(self, failure: Failure, now: Occupancy, running: Mapping[str, DriverReadings]) -> None:
        """Records a failure. `running` holds the running tests, by process."""
        limit = _MAX_UNRECOGNIZED if failure.failure == "unrecognized" else _MAX_FAILURES
        if len(self._reports) + len(self.pending) >= limit:
            return
        if failure.counters is None:
            self.pending.append(_PendingFailure(failure, self._device_of(failure, now), now, running, ()))
            return
        uuid = self._devices.uuid_of(failure.counters)
        inherited = self._inherited(failure.process, failure.counters)
        self.pending.append(_PendingFailure(failure, uuid, now, running, [inherited]))

    def add_reading(self, now: Occupancy, read: Mapping[str, int], start_ns: int) -> None:
        """Reports the pending failures for which this is the first later reading of their device."""
        earlier = self.pending
        self.pending = []
        for pending in earlier:
            covers_device = pending.uuid is None or pending.uuid in read
            if covers_device and pending.failure.time_ns <= start_ns:
                self._report(pending, [pending.before, now])
            else:
                self.pending.append(pending)

    def close(self) -> None:
        """Reports the failures that no reading has followed."""
        for pending in self.pending:
            self._report(pending, [pending.before])
        self.pending = []

    def _inherited(self, process: str | None, counters: Counters) -> Holding:
        """The memory that earlier tests left live, naming them if they account for at least half of it."""
        size_bytes = min(counters.inherited_bytes, counters.end_bytes)
        by_test = self._kept.holders_of(process, counters)
        if sum(by_test.values()) * 2 < size_bytes:
            return Holding("earlier", size_bytes)
        tests = [test for test in by_test if by_test[test] > MEMORY_NOISE_BYTES]
        tests.sort(key=by_test.__getitem__, reverse=True)
        return Holding("earlier", size_bytes, tuple(tests[:_MOST_NAMED_TESTS]))

    def _device_of(self, failure: Failure, now: Occupancy) -> str | None:
        """The device of an error that came without counters, or None if it could be one of several."""
        devices = self._devices.by_uuid
        # A process that has a mask of its own calls its device 0. Any other number is one of the job's mask.
        if failure.ordinal and failure.ordinal < len(devices):
            return list(devices)[failure.ordinal]
        with_process = [uuid for uuid in devices if _is_listed(failure.process, now, uuid)]
        used_bytes = now.used_bytes
        if failure.seen_in == "log":
            used_bytes = {uuid: moment.used_bytes[uuid] for uuid, moment in self._fullest.items()}
        in_use = [uuid for uuid, used in used_bytes.items() if used > idle_use_bytes(devices[uuid])]
        candidates = with_process or in_use or list(devices)
        return candidates[0] if len(candidates) == 1 else None

    def _report(self, pending: _PendingFailure, moments: list[Occupancy]) -> None:
        failure = pending.failure
        uuid = pending.uuid
        used_bytes = None
        others: list[Holding] = []
        moments = [moment for moment in moments if uuid in moment.used_bytes]
        if uuid in self._fullest and moments and failure.seen_in == "log":
            used_bytes = self._fullest[uuid].used_bytes[uuid]
            others = self._at_fullest(pending, uuid, end=moments[-1])
        elif uuid is not None and moments:
            used_bytes = max(moment.used_bytes[uuid] for moment in moments)
            others = max((self._others(pending, uuid, moment) for moment in moments), key=_total_bytes)
        holdings = [*pending.inherited, *_capped_by_error(others, failure)]
        holdings = [holding for holding in holdings if holding.size_bytes > MEMORY_NOISE_BYTES]
        holdings.sort(key=lambda holding: -holding.size_bytes)
        error = failure._replace(time_ns=failure.time_ns + self._offset_ns)
        self._reports.append(
            FailureReport(error, self._devices.reported_uuid(uuid), used_bytes, tuple(holdings))
        )

    def _at_fullest(self, pending: _PendingFailure, uuid: str, end: Occupancy) -> list[Holding]:
        """The holdings when the device was fullest, for an error whose time and process are unknown.

        A process that was gone by the `end` may be the one that failed, so it is never blamed.
        """
        lasting_pids = pids_of(processes_on(end.lists, uuid))
        holdings = []
        ended: list[Process] = []
        for holding in self._others(pending, uuid, self._fullest[uuid]):
            if not holding.processes:
                holdings.append(holding)
                continue
            lasting = tuple(process for process in holding.processes if process.pid in lasting_pids)
            holdings.append(holding._replace(size_bytes=held_bytes(lasting), processes=lasting))
            ended += [each for each in holding.processes if each not in lasting and each.owner == "job"]
        return [*holdings, Holding("ended", held_bytes(ended), processes=tuple(ended))]

    def _others(self, pending: _PendingFailure, uuid: str, moment: Occupancy) -> list[Holding]:
        """The holdings, in one reading, of all processes except one whose counters the error has."""
        roles = self._roles.by_role(moment, uuid, pending.failure.process)
        if roles is None:
            before_bytes = min(self._roles.before_job.used_bytes.get(uuid, 0), moment.used_bytes[uuid])
            was_taken = before_bytes > idle_use_bytes(self._devices.by_uuid[uuid])
            return [Holding("neighbour", before_bytes)] if was_taken else []
        subprocesses = roles.get("subprocess", [])
        own = [holder for holder in subprocesses if _is_of_failed_test(holder, pending, uuid)]
        workers = roles.get("worker", [])
        working = [holder for holder in workers if self._is_working(holder, pending, uuid)]
        left_over = [holder for holder in (*subprocesses, *workers) if holder not in (*own, *working)]
        processes = known(map(self._roles.test_process_of, working))
        tests = [pending.running[process].start.name for process in processes if process in pending.running]
        unknown = roles.get("unknown", [])
        if "own" not in roles and pending.failure.seen_in != "log":
            unknown = _without_failed_process(unknown, pending.failure.counters)
        groups = {
            Holding("subprocess", 0): own,
            Holding("earlier", 0): left_over,
            Holding("worker", 0, tuple(tests)): working,
            Holding("neighbour", 0): roles.get("neighbour", []),
            Holding("job", 0): roles.get("job", []),
            Holding("unknown", 0): unknown,
            Holding("own", 0): [] if pending.failure.counters else roles.get("own", []),
        }
        return [
            holding._replace(size_bytes=held_bytes(group), processes=tuple(group))
            for holding, group in groups.items()
        ]

    def _is_working(self, holder: Process, pending: _PendingFailure, uuid: str) -> bool:
        """Whether a process is a worker or a running test's subprocess, rather than a leftover server."""
        if not holder.lineage or holder.lineage[0] in self._roles.test_processes:
            return True
        test_process = self._roles.test_process_of(holder)
        if test_process is None or test_process not in pending.running:
            return False
        if pending.failure.seen_in != "exit":
            return True
        # The failed process may belong to that same test, and then a server from before the test is not its.
        return holder.pid not in pids_of(processes_on(pending.running[test_process].lists_before, uuid))


def _is_listed(process: str | None, now: Occupancy, uuid: str) -> bool:
    return any(holder.lineage[:1] == (process,) for holder in processes_on(now.lists, uuid))


def _is_of_failed_test(subprocess: Process, pending: _PendingFailure, uuid: str) -> bool:
    """Whether the subprocess was started by the failed test, or by a shared fixture that it uses."""
    failure = pending.failure
    if failure.process is None or failure.process not in pending.running:
        return True
    earlier = processes_on(pending.running[failure.process].lists_before, uuid)
    is_new = subprocess.pid not in pids_of(earlier)
    return is_new or is_of_fixture(subprocess, failure.process, failure.fixture_ticks)


def _without_failed_process(unknown: list[Process], counters: Counters | None) -> list[Process]:
    """Removes the failed process from the processes of unknown owner.

    In a PID namespace the failed process is unidentified, so it is taken to be the process closest in size to
    what it had reserved. Without counters it could be any of them, so the result is empty.
    """
    unidentified = [holder for holder in unknown if not holder.lineage]
    if not unidentified:
        return unknown
    if counters is None:
        return []
    reserved_bytes = lower_bound(counters.end_reserved_bytes)
    own = min(unidentified, key=lambda holder: abs(held_bytes([holder]) - reserved_bytes))
    return [holder for holder in unknown if holder is not own]


def _capped_by_error(others: list[Holding], failure: Failure) -> list[Holding]:
    """Caps each holding at the memory that, by the error's own figures, other processes could hold."""
    if failure.total_bytes is None or failure.free_bytes is None:
        return others
    rest_bytes = failure.total_bytes - failure.free_bytes
    if failure.counters is not None:
        rest_bytes -= lower_bound(failure.counters.end_reserved_bytes)
    else:
        rest_bytes -= lower_bound(failure.live_bytes)
    return [
        each
        if each.holder in ("own", "ended")
        else each._replace(size_bytes=min(each.size_bytes, rest_bytes))
        for each in others
    ]


def _total_bytes(holdings: list[Holding]) -> int:
    return sum(holding.size_bytes for holding in holdings)
