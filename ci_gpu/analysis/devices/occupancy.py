"""How full each device is at one moment, and whose the memory is."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ci_gpu.model.devices import Device, Process
from ci_gpu.model.records import Processes
from ci_gpu.report.types import MemoryUse
from ci_gpu.settings.thresholds import idle_use_bytes


class Occupancy(NamedTuple):
    """The latest used memory and list of processes of each device, by UUID.

    It is replaced, never changed, so it can be kept as a snapshot.
    """

    used_bytes: Mapping[str, int] = {}
    lists: Mapping[str, Processes] = {}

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
        """The same, with these devices' used memory unknown."""
        used_bytes = {uuid: size_bytes for uuid, size_bytes in self.used_bytes.items() if uuid not in uuids}
        return self._replace(used_bytes=used_bytes)

    def held_by(self, process: str, uuid: str, device: Device, *, with_own: bool = True) -> int | None:
        """The bytes that a process and its descendants hold of a device, or None unless the list shows it.

        Without `with_own`, only the descendants count.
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
        # An empty list beside used memory may be a PID namespace hiding this very process.
        return 0 if used_bytes <= idle_use_bytes(device) else None


def _tree_bytes(root: str, processes: Sequence[Process], *, with_own: bool) -> int | None:
    """The memory of those of the processes that are in the tree of `root`, if that can be told."""
    tree_bytes = 0
    for process in processes:
        if root in process.lineage:
            if not process.memory_bytes:
                return None
            if with_own or process.lineage[0] != root:
                tree_bytes += process.memory_bytes
        elif not process.lineage and process.owner != "foreign":
            return None  # it may be in the tree
    return tree_bytes


def unexplained_bytes(listed: Processes, test_processes: Collection[str]) -> int:
    """The used memory that is known to be neither a neighbour's nor in the process tree of any test."""
    explained_bytes = 0
    others_bytes = 0
    for process in listed.processes or ():
        if process.memory_bytes is None:
            continue
        if process.owner == "foreign" or any(ancestor in test_processes for ancestor in process.lineage):
            explained_bytes += process.memory_bytes
        else:
            others_bytes += process.memory_bytes
    if listed.used_bytes is None:
        return others_bytes
    return max(others_bytes, listed.used_bytes - explained_bytes)
