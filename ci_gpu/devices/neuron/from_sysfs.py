"""The `neuron-sysfs` source: memory and health.

It reports no utilization. Before driver 2.30.2 the busy time counter advances only when a process exits, so a
busy chip would look idle.
"""

import os
from collections.abc import Iterator, Sequence

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.host import Host
from ci_gpu.devices.neuron.chips import NeuronChip, cores_of, find_chips
from ci_gpu.devices.source import Absent, Source
from ci_gpu.model.devices import Device, Health
from ci_gpu.model.metrics import Reading

_UNCORRECTED = ("mem_ecc_uncorrected", "mem_ecc_repairable_uncorrected", "sram_ecc_uncorrected")
_CORRECTED = ("mem_ecc_corrected", "sram_ecc_corrected")


class NeuronSysfs(Source):
    """Reads Neuron chips from the driver's files.

    A partial chip reports the memory of its own cores, and the health of the whole chip.
    """

    name = "neuron-sysfs"
    reads_memory_alone = True
    health_interval_s = 30.0  # each counter read queries the device

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.chips: dict[int, NeuronChip] = {}  # the chips whose nodes are visible, by number
        self._error_counts: dict[str, int] = {}  # by path

    def discover(self) -> list[Device]:
        """Lists the chips whose nodes this process can see."""
        found = find_chips(self.host)
        self.chips = {chip.number: chip for chip in found if os.path.exists(self.host.path(chip.node))}
        if not self.chips:
            raise Absent("no /dev/neuronN is here" if found else "the neuron driver has no device in sysfs")
        version = quantities.words(sysfs.read_text(self.host.path("sys/module/neuron/version")))
        return [
            Device(
                chip.uuid,
                chip.number,
                chip.name or "neuron device",
                "neuron",
                self.name,
                aliases=(chip.node,),
                inventory=quantities.inventory_of(driver_version=version, cores=chip.core_count),
            )
            for chip in self.chips.values()
        ]

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads each device's memory, summed over its cores."""
        return [self._read_device(device) for device in devices]

    def _read_device(self, device: Device) -> Reading:
        chip = self.chips[device.index]
        cores = cores_of(device)
        # Despite its name, `total` is the memory in use now. `present` is only the size of the last change.
        paths = (f"{chip.folder}/neuron_core{core}/stats/memory_usage/device_mem/total" for core in cores)
        sizes = [quantities.held_bytes(sysfs.read_int(path)) for path in paths]
        used_bytes = quantities.sum_if_all_known(sizes) if sizes else None
        if used_bytes is not None:
            return quantities.plausible(Reading(device.uuid, None, used_bytes, chip.total_bytes(cores)))
        if not os.path.isdir(chip.folder):
            return Reading(device.uuid, status="lost")
        return Reading(device.uuid, memory_total_bytes=chip.total_bytes(cores))

    def read_memory(self, device: Device) -> int | None:
        """Reads the used bytes, from one file for each core."""
        return self._read_device(device).memory_used_bytes

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields the chip's uncorrected errors, its unhealthy components, and its corrected errors."""
        folder = f"{self.chips[device.index].folder}/stats/hardware"
        if (count := self._count_errors(folder, _UNCORRECTED)) is not None:
            yield Health(device.uuid, uncorrected_errors=count)
        components = quantities.words(sysfs.read_text(f"{folder}/health_status/unhealthy_components"))
        if components:
            yield Health(device.uuid, alarm=f"unhealthy ({components[:100]})")
        if (count := self._count_errors(folder, _CORRECTED)) is not None:
            yield Health(device.uuid, corrected_errors=count)

    def _count_errors(self, folder: str, names: Sequence[str]) -> int | None:
        """Adds up these counters, or returns None if none of them can be read.

        When a read fails inside the driver, the file shows 0, and the next good read would make old errors
        look new. So the highest value seen is kept for each counter.
        """
        paths = [f"{folder}/{name}" for name in names]
        for path in paths:
            # Read twice the first time, because a false 0 would become the baseline for all later counts.
            read_count = 1 if path in self._error_counts else 2
            for _ in range(read_count):
                self.host.on_call()
                if (count := sysfs.read_int(path)) is not None:
                    self._error_counts[path] = max(count, self._error_counts.get(path, 0))
        counts = [self._error_counts[path] for path in paths if path in self._error_counts]
        return sum(counts) if counts else None
