"""A snapshot of each device's used memory and of the processes that hold it."""

from collections.abc import Mapping, Sequence
from typing import Final

from ci_gpu.model.devices import Device, Process
from ci_gpu.model.records import Processes
from ci_gpu.report.types import MemoryUse
from ci_gpu.settings.thresholds import idle_use_bytes


class Occupancy:
    """The latest used memory and process list of each device, by UUID.

    It never changes, so it can be kept as a snapshot. A plain class is faster to make and to read than a
    named tuple.
    """

    def __init__(self, used_bytes: Mapping[str, int] = {}, lists: Mapping[str, Processes] = {}) -> None:
        self.used_bytes: Final = used_bytes
        self.lists: Final = lists

    def memory_use(self, uuid: str) -> MemoryUse | None:
        """One device's used memory with its known processes, or None if the memory is unknown."""
        used_bytes = self.used_bytes.get(uuid)
        if used_bytes is None:
            return None
        listed = self.lists.get(uuid)
        if listed is None or listed.processes is None:
            return MemoryUse(used_bytes)
        return MemoryUse(used_bytes, listed.processes)

    def without(self, uuids: tuple[str, ...]) -> "Occupancy":
        """A copy in which these devices' used memory is unknown."""
        if not uuids:
            return self
        used_bytes = {uuid: size_bytes for uuid, size_bytes in self.used_bytes.items() if uuid not in uuids}
        return Occupancy(used_bytes, self.lists)

    def held_by(self, process: str, uuid: str, device: Device, *, with_own: bool = True) -> int | None:
        """The bytes that a process and its descendants hold on a device, or None if that is unknown.

        If `with_own` is false, only the descendants count.
        """
        used_bytes = self.used_bytes.get(uuid)
        if used_bytes is None:
            return None
        listed = self.lists.get(uuid)
        if listed is None or listed.processes is None:
            return None
        if listed.processes:
            return _tree_bytes(process, listed.processes, with_own=with_own)
        if listed.used_bytes is not None:
            used_bytes = listed.used_bytes
        # A PID namespace may hide this very process, so trust an empty list only if the device is idle.
        return 0 if used_bytes <= idle_use_bytes(device) else None


def _tree_bytes(root: str, processes: Sequence[Process], *, with_own: bool) -> int | None:
    """The total memory of the process `root` and its descendants, or None if that is unknown."""
    tree_bytes = 0
    for process in processes:
        if root in process.lineage:
            if not process.memory_bytes:
                return None
            if with_own or process.lineage[0] != root:
                tree_bytes += process.memory_bytes
        elif not process.lineage and process.owner != "foreign":
            return None  # an unidentified process may be a descendant of `root`
    return tree_bytes


def unexplained_bytes(listed: Processes | None, test_processes: set[str]) -> int | None:
    """The used memory that cannot be attributed to a neighbour or to any test's process tree.

    It is None without a list.
    """
    if listed is None or listed.processes is None:
        return None
    explained_bytes = 0
    others_bytes = 0
    for process in listed.processes:
        if process.memory_bytes is None:
            continue
        if process.owner == "foreign" or not test_processes.isdisjoint(process.lineage):
            explained_bytes += process.memory_bytes
        else:
            others_bytes += process.memory_bytes
    if listed.used_bytes is None:
        return others_bytes
    return max(others_bytes, listed.used_bytes - explained_bytes)
