"""Sorts the processes on a device by what they are to one test's process."""

from typing import Literal, NamedTuple

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.records import Counters, Processes
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_USUAL_OUTSIDE_BYTES

Role = Literal["own", "subprocess", "worker", "neighbour", "job", "unknown"]


class Share(NamedTuple):
    """What one reading shows of a test's process on one device."""

    own_bytes: int
    subprocesses: tuple[Process, ...] = ()
    doubtful: tuple[Process, ...] = ()  # in a PID namespace: subprocesses, or a neighbour that came late
    is_sure: bool = True  # False: `own_bytes` is the most that it can be
    pid: int | None = None  # the driver's for it, where only its size gave it away


class Holders:
    """In a PID namespace the driver's pids mean nothing, and a process is known by what it has reserved."""

    def __init__(self) -> None:
        self.before_job = Occupancy()
        self.latest_lists: dict[str, Processes] = {}  # of those that could be read
        self.test_processes: set[str] = set()  # all that have run a test
        self.active: set[str] = set()  # those that run a test, or have an allocator between two
        self._finished_beside: dict[str, set[str]] = {}  # xdist's workers all stay until the last is done
        self.by_driver_pid: dict[int, str] = {}

    def end_session(self, process: str) -> None:
        self.active.discard(process)
        self._finished_beside.pop(process, None)
        for other in self.active:
            self._finished_beside.setdefault(other, set()).add(process)

    def by_role(self, now: Occupancy, uuid: str, process: str | None) -> dict[Role, list[Process]] | None:
        """None unless the driver has listed the processes with their sizes."""
        listed = now.lists.get(uuid)
        if not listed or not listed.processes or not all(each.memory_bytes for each in listed.processes):
            return None
        earlier = self.before_job.memory_use(uuid)
        earlier_pids = {each.pid for each in earlier.processes} if earlier else set()
        roles: dict[Role, list[Process]] = {}
        for each in listed.processes:
            roles.setdefault(self._role(each, process, each.pid in earlier_pids), []).append(each)
        return roles

    def test_process_of(self, holder: Process) -> str | None:
        lineage = holder.lineage or (self.by_driver_pid.get(holder.pid),)
        return next((each for each in lineage if each in self.test_processes), None)

    def _role(self, holder: Process, process: str | None, was_there: bool) -> Role:
        if not holder.lineage and process and self.by_driver_pid.get(holder.pid) == process:
            return "own"
        if process in holder.lineage:
            return "own" if holder.lineage[0] == process else "subprocess"
        if self.test_process_of(holder):
            return "worker"
        if holder.owner == "job":
            return "job"
        return "neighbour" if holder.owner == "foreign" or was_there else "unknown"

    def share(self, now: Occupancy, uuid: str, process: str, reserved_bytes: tuple[int, int]) -> Share | None:
        """`reserved_bytes` is the least and the most that its allocator had while the device was read."""
        roles = self.by_role(now, uuid, process)
        if roles is None:
            return self._share_of_device(now, uuid, process)
        nameless = [each for each in roles.get("unknown", ()) if not each.lineage]
        if own := roles.get("own"):
            share = Share(total_bytes(own), tuple(roles.get("subprocess", ())))
        elif matched := _match(nameless, *reserved_bytes):
            share = matched[0]
            nameless = [each for each in nameless if each is not matched[1]]
        else:
            return None
        workers = self.active | self._finished_beside.get(process, set())
        unmatched_workers = len(workers - {process, *self.by_driver_pid.values()})
        return share._replace(doubtful=tuple(nameless)) if len(nameless) > unmatched_workers else share

    def _share_of_device(self, now: Occupancy, uuid: str, process: str) -> Share | None:
        memory_use = now.memory_use(uuid)
        listed = now.lists.get(uuid)
        if memory_use is None or (listed and listed.outdated) or self.active - {process}:
            return None
        before_bytes = self.before_job.used_bytes.get(uuid)
        is_sure = before_bytes is not None and len(memory_use.processes) <= 1
        return Share(memory_use.used_bytes - (before_bytes or 0), is_sure=is_sure)

    def unlisted_bytes(self, now: Occupancy, uuid: str, process: str) -> int:
        """All but others' memory, where no list of that moment has sizes. 0 beside other workers."""
        if self.by_role(now, uuid, process) is not None or self.active - {process}:
            return 0
        roles = self.by_role(now._replace(lists=self.latest_lists), uuid, process) or {}
        others = [each for role in ("worker", "neighbour", "job") for each in roles.get(role, ())]
        return now.used_bytes[uuid] - max(total_bytes(others), self.before_job.used_bytes.get(uuid, 0))

    def has_neighbour(self, uuid: str) -> bool:
        listed = self.latest_lists.get(uuid)
        return any(each.owner == "foreign" for each in (listed and listed.processes) or ())

    def chargeable_bytes(
        self, now: Occupancy, uuid: str, process: str | None, *, overlapped: bool
    ) -> int | None:
        """A device's use without what is known to be others'. None if other tests have an unknown part."""
        used_bytes = now.used_bytes[uuid]
        roles = self.by_role(now, uuid, process)
        if roles is None:
            return None if overlapped else max(0, used_bytes - self.before_job.used_bytes.get(uuid, 0))
        if overlapped and not all(each.lineage for each in roles.get("unknown", ())):
            return None
        return max(0, used_bytes - total_bytes([*roles.get("worker", ()), *roles.get("neighbour", ())]))


def total_bytes(processes: list[Process] | tuple[Process, ...]) -> int:
    return sum(each.memory_bytes or 0 for each in processes)


def is_of_fixture(holder: Process, process: str | None, fixture_ticks: tuple[tuple[int, ...], ...]) -> bool:
    """Whether it, or its ancestor below the test's process, began as one of those fixtures was set up."""
    below = holder.lineage[: holder.lineage.index(process)] if process in holder.lineage else ()
    starts = [int(ticks) for each in below if (ticks := each.partition(":")[2]).isdecimal()]
    return any(first <= start <= last for start in starts for first, last in fixture_ticks)


def _match(nameless: list[Process], least_bytes: int, most_bytes: int) -> tuple[Share, Process] | None:
    large_enough = sorted((each.memory_bytes or 0, each) for each in nameless)
    large_enough = [entry for entry in large_enough if entry[0] >= least_bytes]
    likely = [entry for entry in large_enough if entry[0] <= most_bytes + MOST_USUAL_OUTSIDE_BYTES]
    if not (likely := likely or large_enough[:1]):
        return None
    size_bytes, process = likely[-1]
    is_sure = size_bytes - likely[0][0] <= EXACT_WITHIN_BYTES
    is_certain = len(likely) == 1 and least_bytes == most_bytes > 0
    return Share(size_bytes, is_sure=is_sure, pid=process.pid if is_certain else None), process


def uuid_for(counters: Counters, devices: dict[str, Device]) -> str | None:
    """Which of the run's devices the framework means."""
    digits = counters.uuid.replace("-", "").lower()[-32:]
    # ROCm gives the 16 hex digits of its id as text, which PyTorch then writes in hex.
    named = [
        uuid
        for uuid in devices
        if digits
        and digits in (uuid.replace("-", "").lower()[-32:], uuid[-16:].encode(errors="replace").hex())
    ]
    parts = [
        u for u, d in devices.items() if digits and (d.parent_uuid or "").replace("-", "").endswith(digits)
    ]
    placed = [u for u, d in devices.items() if counters.pci_address == d.inventory.get("pci_address")]
    # Only a whole NVIDIA GPU is sure to have the same UUID in both places.
    by_nvml = {u for u, d in devices.items() if d.vendor == "nvidia" and d.source != "jetson-sysfs"}
    others = [u for u, d in devices.items() if not digits or u not in by_nvml or d.parent_uuid]
    return next((found[0] for found in (named, parts, placed, others) if len(found) == 1), None)
