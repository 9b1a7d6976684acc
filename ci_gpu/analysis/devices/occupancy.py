"""How full each device is at one moment, and whose the memory is."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ci_gpu.model.devices import Device
from ci_gpu.model.records import Processes
from ci_gpu.report.types import MemoryUse
from ci_gpu.settings.thresholds import idle_use_bytes


class Occupancy(NamedTuple):
    """The latest that is known of each device, by UUID. It is replaced, never changed, so it can be kept."""

    used_bytes: Mapping[str, int] = {}
    lists: Mapping[str, Processes] = {}

    def memory_use(self, uuid: str) -> MemoryUse | None:
        used_bytes = self.used_bytes.get(uuid)
        listed = self.lists.get(uuid)
        return None if used_bytes is None else MemoryUse(used_bytes, (listed and listed.processes) or ())

    def without(self, uuids: tuple[str, ...]) -> "Occupancy":
        return self._replace(used_bytes={u: used for u, used in self.used_bytes.items() if u not in uuids})

    def held_by(self, process: str, uuid: str, device: Device, *, with_own: bool = True) -> int | None:
        """The bytes of a process and its descendants, or None unless the list of processes shows that."""
        listed = self.lists.get(uuid)
        used_bytes = self.used_bytes.get(uuid)
        if used_bytes is None or listed is None or listed.processes is None:
            return None
        if not listed.processes:
            # An empty list beside used memory may be a PID namespace hiding this very process.
            used_bytes = used_bytes if listed.used_bytes is None else listed.used_bytes
            return 0 if used_bytes <= idle_use_bytes(device) else None
        own_bytes = 0
        for other in listed.processes:
            if process in other.lineage:
                if not other.memory_bytes:
                    return None
                own_bytes += other.memory_bytes if with_own or other.lineage[0] != process else 0
            elif not other.lineage and other.owner != "foreign":
                return None
        return own_bytes


def unexplained_bytes(listed: Processes, test_processes: Collection[str]) -> int:
    """Used memory that is neither a neighbour's nor in the process tree of any test."""
    explained_bytes = others_bytes = 0
    for other in listed.processes or ():
        if other.owner == "foreign" or any(process in test_processes for process in other.lineage):
            explained_bytes += other.memory_bytes or 0
        else:
            others_bytes += other.memory_bytes or 0
    return max(others_bytes, (listed.used_bytes or 0) - explained_bytes)
