"""Classifies the processes on a device by their relation to a process that runs tests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.model.devices import Process
from ci_gpu.model.meters import known
from ci_gpu.model.records import Processes
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_USUAL_OUTSIDE_BYTES

# The roles: the test process itself, its descendant, another test process or its descendant, a process
# outside the job, any other process of the job, and a process of unknown owner.
Role = Literal["own", "subprocess", "worker", "neighbour", "job", "unknown"]


class ProcessShare(NamedTuple):
    """The memory and subprocesses that one reading attributes to a test process."""

    own_bytes: int | None = None  # None if the reading does not show it
    subprocesses: Sequence[Process] = ()
    # Processes hidden by a PID namespace: subprocesses, or a neighbour that started late.
    unidentified: Sequence[Process] = ()


class ProcessRoles:
    """Tracks the processes that run tests, and finds them in the driver's process lists.

    Inside a PID namespace the driver's pids match no visible process, so a process is identified by comparing
    its size with what its allocator has reserved.
    """

    def __init__(self) -> None:
        self.before_job = Occupancy()
        # The latest readable list of each device; replaced on update, so it can be kept as a snapshot.
        self.latest_lists: Mapping[str, Processes] = {}
        self.test_processes: set[str] = set()  # every process that has run a test
        # Processes that are running a test, or that hold an allocator between tests.
        self.active: set[str] = set()
        # For each active process, the workers that finished before it; xdist keeps them alive until the last
        # is done.
        self._finished_peers: dict[str, set[str]] = {}
        self._by_driver_pid: dict[int, str] = {}  # test processes that were identified by their size

    def add_list(self, listed: Processes) -> None:
        """Records a device's process list, if it could be read."""
        if listed.processes is not None:
            self.latest_lists = {**self.latest_lists, listed.uuid: listed}

    def end_session(self, process: str) -> None:
        """Notes that a process has run its last test."""
        self.active.discard(process)
        self._finished_peers.pop(process, None)
        for other in self.active:
            self._finished_peers.setdefault(other, set()).add(process)

    def by_role(self, now: Occupancy, uuid: str, process: str | None) -> dict[Role, list[Process]] | None:
        """Groups a device's processes by role. None unless the driver listed them all with sizes."""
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
        """The test process that `holder` is, or descends from. None if there is none."""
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
        """The latest time at which the sizes in a reading's process list are known to be right.

        A list normally stays valid while the device's total usage is unchanged. With several workers it does
        not, because one worker can allocate what another frees without changing the total.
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
        workers = self.active | self._finished_peers.get(process, set())
        if len(unidentified) <= len(workers - {process, *self._by_driver_pid.values()}):
            unidentified = []  # assume that they are the other workers
        return ProcessShare(own_bytes, roles.get("subprocess", ()), unidentified)

    def _choose(self, candidates: list[Process], process: str, reserved_bytes: tuple[int, int]) -> int | None:
        """The process's size if all candidates are about the same size, otherwise None.

        If the match is certain, the candidate's pid is remembered.
        """
        least_bytes, most_bytes = reserved_bytes
        if len(candidates) == 1 and least_bytes == most_bytes > 0:
            self._by_driver_pid[candidates[0].pid] = process
        largest_bytes = held_bytes(candidates[-1:])
        return largest_bytes if largest_bytes - held_bytes(candidates[:1]) <= EXACT_WITHIN_BYTES else None

    def _lone_process_bytes(self, now: Occupancy, uuid: str, process: str) -> int | None:
        """The device's growth since the job began, if `process` is the only process that can have caused it.

        This is the fallback for a list without sizes.
        """
        listed = now.lists.get(uuid)
        if listed and listed.outdated:
            return None
        if self._has_other_workers(process) or len(processes_on(now.lists, uuid)) > 1:
            return None
        return _growth_bytes(self.before_job, now, uuid)

    def unlisted_bytes(self, now: Occupancy, uuid: str, process: str) -> int:
        """The device's usage minus other processes' last known usage, for a reading without sizes.

        Returns 0 if the reading has sizes, or if other workers are active.
        """
        if self.by_role(now, uuid, process) is not None or self._has_other_workers(process):
            return 0
        roles = self.by_role(Occupancy(now.used_bytes, self.latest_lists), uuid, process) or {}
        others = [*roles.get("worker", ()), *roles.get("neighbour", ()), *roles.get("job", ())]
        return now.used_bytes[uuid] - max(held_bytes(others), self.before_job.used_bytes.get(uuid, 0))

    def chargeable_bytes(
        self, now: Occupancy, uuid: str, process: str | None, *, overlapped: bool
    ) -> int | None:
        """The device's usage minus what other workers and neighbours are known to hold.

        Returns None if parallel tests hold an unknown part of it.
        """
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
    """The total memory of those processes whose size is known."""
    return sum(known(process.memory_bytes for process in processes))


def is_of_fixture(holder: Process, process: str | None, fixture_ticks: Sequence[Sequence[int]]) -> bool:
    """Whether `holder` is a subprocess of `process` that a shared fixture started, or descends from one.

    `fixture_ticks` holds the (first, last) clock ticks of each fixture's set-up. They are compared with the
    start time in each process identity, which has the form "pid:start_ticks".
    """
    if process not in holder.lineage:
        return False
    for identity in holder.lineage[: holder.lineage.index(process)]:
        start_ticks = identity.partition(":")[2]
        if not start_ticks.isdecimal():
            continue
        if any(first <= int(start_ticks) <= last for first, last in fixture_ticks):
            return True
    return False


def _growth_bytes(before: Occupancy, after: Occupancy, uuid: str) -> int | None:
    """The change in a device's used memory, or None unless both snapshots include the device."""
    if uuid not in before.used_bytes or uuid not in after.used_bytes:
        return None
    return after.used_bytes[uuid] - before.used_bytes[uuid]


def _of_fitting_size(processes: list[Process], least_bytes: int, most_bytes: int) -> list[Process]:
    """The processes whose size fits an allocator with this range of reserved bytes, the smallest first."""
    large_enough = [process for process in processes if held_bytes([process]) >= least_bytes]
    large_enough.sort(key=lambda process: held_bytes([process]))
    most_usual_bytes = most_bytes + MOST_USUAL_OUTSIDE_BYTES
    usual = [process for process in large_enough if held_bytes([process]) <= most_usual_bytes]
    return usual or large_enough[:1]
