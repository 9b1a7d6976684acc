"""Sorts the processes on a device by what they are to one process that runs tests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.model.devices import Process
from ci_gpu.model.meters import known
from ci_gpu.model.records import Processes
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_USUAL_OUTSIDE_BYTES

Role = Literal["own", "subprocess", "worker", "neighbour", "job", "unknown"]


class ProcessShare(NamedTuple):
    """The part of a device that one reading shows to be a test process's."""

    own_bytes: int | None = None  # None if the reading does not tell
    subprocesses: Sequence[Process] = ()
    unidentified: Sequence[Process] = ()  # in a PID namespace: subprocesses, or a neighbour that came late


class ProcessRoles:
    """Knows the processes that run tests, and finds them in the driver's lists.

    In a PID namespace the driver's pids mean nothing, so a process is found by what it has reserved.
    """

    def __init__(self) -> None:
        self.before_job = Occupancy()
        self.latest_lists: Mapping[str, Processes] = {}  # of those that could be read; replaced, not changed
        self.test_processes: set[str] = set()  # all that have run a test
        self.active: set[str] = set()  # those that run a test, or have an allocator between two
        self._finished_beside: dict[str, set[str]] = {}  # xdist's workers all stay until the last is done
        self._by_driver_pid: dict[int, str] = {}  # those that were found by their size

    def add_list(self, listed: Processes) -> None:
        """Takes a device's list of processes."""
        if listed.processes is not None:
            self.latest_lists = {**self.latest_lists, listed.uuid: listed}

    def end_session(self, process: str) -> None:
        """Notes that a process has run its last test."""
        self.active.discard(process)
        self._finished_beside.pop(process, None)
        for other in self.active:
            self._finished_beside.setdefault(other, set()).add(process)

    def by_role(self, now: Occupancy, uuid: str, process: str | None) -> dict[Role, list[Process]] | None:
        """Sorts a device's processes by role. None unless the driver has listed them with their sizes."""
        processes = processes_on(now.lists, uuid)
        if not processes or not all(holder.memory_bytes for holder in processes):
            return None
        earlier_pids = pids_of(processes_on(self.before_job.lists, uuid))
        roles: dict[Role, list[Process]] = {}
        for holder in processes:
            role = self._role(holder, process, was_there_before=holder.pid in earlier_pids)
            roles.setdefault(role, []).append(holder)
        return roles

    def test_process_of(self, holder: Process) -> str | None:
        """The process that runs tests which this one is, or is below."""
        if not holder.lineage:
            return self._by_driver_pid.get(holder.pid)
        return next((ancestor for ancestor in holder.lineage if ancestor in self.test_processes), None)

    def _role(self, holder: Process, process: str | None, *, was_there_before: bool) -> Role:
        if process in holder.lineage:
            return "own" if holder.lineage[0] == process else "subprocess"
        test_process = self.test_process_of(holder)
        if test_process:
            return "own" if test_process == process else "worker"
        if holder.owner == "job":
            return "job"
        return "neighbour" if holder.owner == "foreign" or was_there_before else "unknown"

    def time_of_sizes(self, now: Occupancy, uuid: str, process: str, read_ns: int) -> int:
        """The time for which a reading's list is sure to be right.

        A list stays in force while the device's use does not change, but workers can swap memory unseen.
        """
        listed = now.lists.get(uuid)
        return listed.time_ns if listed and self._has_other_workers(process) else read_ns

    def share(self, now: Occupancy, uuid: str, process: str, reserved_bytes: tuple[int, int]) -> ProcessShare:
        """Finds a process in a reading, given the least and the most that its allocator had reserved."""
        roles = self.by_role(now, uuid, process)
        if roles is None:
            return ProcessShare(self._lone_process_bytes(now, uuid, process))
        unidentified = [holder for holder in roles.get("unknown", ()) if not holder.lineage]
        own_bytes: int | None
        if "own" in roles:
            own_bytes = held_bytes(roles["own"])
        else:
            candidates = _of_fitting_size(unidentified, *reserved_bytes)
            if not candidates:
                return ProcessShare()
            own_bytes = self._choose(candidates, process, reserved_bytes)
            unidentified.remove(candidates[-1])
        workers = self.active | self._finished_beside.get(process, set())
        if len(unidentified) <= len(workers - {process, *self._by_driver_pid.values()}):
            unidentified = []  # they are the other workers
        return ProcessShare(own_bytes, roles.get("subprocess", ()), unidentified)

    def _choose(self, candidates: list[Process], process: str, reserved_bytes: tuple[int, int]) -> int | None:
        """The process's size, if all candidates have about the same. A certain match is remembered."""
        least_bytes, most_bytes = reserved_bytes
        if len(candidates) == 1 and least_bytes == most_bytes > 0:
            self._by_driver_pid[candidates[0].pid] = process
        largest_bytes = held_bytes(candidates[-1:])
        return largest_bytes if largest_bytes - held_bytes(candidates[:1]) <= EXACT_WITHIN_BYTES else None

    def _lone_process_bytes(self, now: Occupancy, uuid: str, process: str) -> int | None:
        """Where no process has a size, all that came since the job began is that of its only process."""
        listed = now.lists.get(uuid)
        if listed and listed.outdated:
            return None
        if self._has_other_workers(process) or len(processes_on(now.lists, uuid)) > 1:
            return None
        if uuid not in now.used_bytes or uuid not in self.before_job.used_bytes:
            return None
        return now.used_bytes[uuid] - self.before_job.used_bytes[uuid]

    def unlisted_bytes(self, now: Occupancy, uuid: str, process: str) -> int:
        """A device's use less others' last known, if this reading's list has no sizes. Otherwise 0."""
        if self.by_role(now, uuid, process) is not None or self._has_other_workers(process):
            return 0
        roles = self.by_role(now._replace(lists=self.latest_lists), uuid, process) or {}
        others = [*roles.get("worker", ()), *roles.get("neighbour", ()), *roles.get("job", ())]
        return now.used_bytes[uuid] - max(held_bytes(others), self.before_job.used_bytes.get(uuid, 0))

    def chargeable_bytes(
        self, now: Occupancy, uuid: str, process: str | None, *, overlapped: bool
    ) -> int | None:
        """A device's use less what is known to be others'. None if other tests have an unknown part."""
        used_bytes = now.used_bytes[uuid]
        roles = self.by_role(now, uuid, process)
        if roles is None:
            return None if overlapped else max(0, used_bytes - self.before_job.used_bytes.get(uuid, 0))
        if overlapped and not all(holder.lineage for holder in roles.get("unknown", ())):
            return None
        return max(0, used_bytes - held_bytes([*roles.get("worker", ()), *roles.get("neighbour", ())]))

    def _has_other_workers(self, process: str) -> bool:
        return any(other != process for other in self.active)


def processes_on(lists: Mapping[str, Processes], uuid: str) -> tuple[Process, ...]:
    """The processes that are known to be on a device."""
    listed = lists.get(uuid)
    if listed is None or listed.processes is None:
        return ()
    return listed.processes


def pids_of(processes: Iterable[Process]) -> set[int]:
    """The driver's pids of these processes."""
    return {process.pid for process in processes}


def held_bytes(processes: Iterable[Process]) -> int:
    """The sum of the sizes that are known of these processes."""
    return sum(known(process.memory_bytes for process in processes))


def is_of_fixture(holder: Process, process: str | None, fixture_ticks: Sequence[Sequence[int]]) -> bool:
    """Whether a process, or its ancestor below the test's, began while one of those fixtures was set up."""
    if process not in holder.lineage:
        return False
    for identity in holder.lineage[: holder.lineage.index(process)]:
        start_ticks = identity.partition(":")[2]
        if not start_ticks.isdecimal():
            continue
        if any(first <= int(start_ticks) <= last for first, last in fixture_ticks):
            return True
    return False


def _of_fitting_size(processes: list[Process], least_bytes: int, most_bytes: int) -> list[Process]:
    """Those that could be a process with so much reserved, from the smallest to the largest."""
    large_enough = [process for process in processes if held_bytes([process]) >= least_bytes]
    large_enough.sort(key=lambda process: held_bytes([process]))
    most_usual_bytes = most_bytes + MOST_USUAL_OUTSIDE_BYTES
    usual = [process for process in large_enough if held_bytes([process]) <= most_usual_bytes]
    return usual or large_enough[:1]
