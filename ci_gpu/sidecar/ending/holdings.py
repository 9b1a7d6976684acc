"""Follows which processes hold the job's devices, and how much memory is in use on each."""

import contextlib
import os
from collections.abc import Collection
from itertools import chain

from ci_gpu.model.devices import Process
from ci_gpu.model.meters import known
from ci_gpu.model.records import MemoryReads, Processes, Record, Sample
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES
from ci_gpu.system import procfs

# A process keeps one of these open while it has a context for CUDA or ROCm.
_COMPUTE_NODES = ("dev/nvidia-uvm", "dev/kfd")


class LiveHoldings:
    """The latest list of processes and the latest used memory of each device.

    A process is known by its `procfs.identity`, which is the first entry of its `lineage`. A process that
    ci-gpu cannot see in /proc has no lineage.
    """

    def __init__(self, sysroot: str) -> None:
        self._node_paths = {os.path.realpath(os.path.join(sysroot, node)) for node in _COMPUTE_NODES}
        # These three are by UUID.
        self._holders: dict[str, tuple[Process, ...]] = {}
        self._first_bytes: dict[str, int] = {}  # the used memory in the run's first sample
        self.used_bytes: dict[str, int] = {}
        self.read_count = 0  # how often memory has been read between ticks

    def add(self, record: Record) -> None:
        """Takes in the next record."""
        if type(record) is Processes:
            if record.processes is not None:
                self._holders[record.uuid] = record.processes
        elif type(record) is MemoryReads:
            self.read_count += 1
            self.used_bytes.update(record.used_bytes)
        elif type(record) is Sample:
            for reading in record.readings:
                if reading.memory_used_bytes is not None:
                    self._first_bytes.setdefault(reading.uuid, reading.memory_used_bytes)
                    self.used_bytes[reading.uuid] = reading.memory_used_bytes

    def identities(self) -> set[str]:
        """Returns the `procfs.identity` of each process that the driver lists."""
        holders = chain.from_iterable(self._holders.values())
        return {holder.lineage[0] for holder in holders if holder.lineage}

    def has_compute_node_open(self, process: procfs.Stat) -> bool:
        """Whether a process uses the driver. In a container, the driver's lists may not show that."""
        folder = f"/proc/{process.pid}/fd"
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(folder):
                with contextlib.suppress(OSError):
                    if os.readlink(f"{folder}/{descriptor}") in self._node_paths:
                        return True
        return False

    def bytes_held_by(self, identity: str) -> int | None:
        """Returns a process's memory on all devices, or None if the driver does not give it."""
        sizes_bytes = known(size for uuid in self._holders for size in self._sizes_bytes(uuid, {identity}))
        return sum(sizes_bytes) if sizes_bytes else None

    def expected_bytes_without(self, identities: Collection[str]) -> dict[str, int]:
        """Returns the most that each device should have in use once the given processes' memory is free.

        Where their share is unknown, the device should return to what it had at the start. A device that they
        are known not to use is left out.
        """
        expected_bytes = {}
        for uuid, used_bytes in self.used_bytes.items():
            sizes_bytes = self._sizes_bytes(uuid, identities)
            if not sizes_bytes and self._knows_all_holders(uuid):
                continue
            if sizes_bytes and None not in sizes_bytes:
                left_bytes = used_bytes - sum(known(sizes_bytes))
            else:
                left_bytes = self._first_bytes.get(uuid, used_bytes)
            expected_bytes[uuid] = left_bytes + MEMORY_NOISE_BYTES
        return expected_bytes

    def _sizes_bytes(self, uuid: str, identities: Collection[str]) -> list[int | None]:
        holders = [holder for holder in self._holders.get(uuid, ()) if holder.lineage]
        return [holder.memory_bytes for holder in holders if holder.lineage[0] in identities]

    def _knows_all_holders(self, uuid: str) -> bool:
        holders = self._holders.get(uuid)
        if not holders:
            return False
        return all(holder.lineage for holder in holders)
