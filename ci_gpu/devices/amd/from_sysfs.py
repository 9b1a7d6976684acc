"""The `amd-sysfs` source. It needs no library, shares no lock with the job, and costs a few system calls."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ci_gpu.devices.amd.discovery import Discovery
from ci_gpu.devices.amd.inventory import hwmon_folder, product_name
from ci_gpu.devices.amd.topology import Gpu
from ci_gpu.devices.common import sysfs
from ci_gpu.devices.common.quantities import plausible, plausible_sensors
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.source import Absent, MetricValues, Sensor, Source
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading, Status

_SENSORS = ("temperature_c", "power_w", "clock_mhz")
_TEMPERATURES = ("edge", "junction")  # in order of preference; an MI300 has no edge sensor


class _MetricFile(NamedTuple):
    """A file in sysfs that gives one field of a reading."""

    field: str
    path: str
    divisor: int = 1  # converts the file's unit to the field's unit


def _files(gpu: Gpu) -> list[_MetricFile]:
    """Lists the card's metric files. `gpu_metrics` is not used, as reading it wakes the card."""
    if gpu.folder is None:
        return []
    files = [
        _MetricFile("utilization", f"{gpu.folder}/gpu_busy_percent"),
        _MetricFile("memory_used_bytes", f"{gpu.folder}/mem_info_vram_used"),
        _MetricFile("memory_total_bytes", f"{gpu.folder}/mem_info_vram_total"),
    ]
    if hwmon := hwmon_folder(gpu):
        # Iterate in reverse, so that the lowest sensor number wins if a label repeats.
        sensors = {sysfs.read_text(f"{hwmon}/temp{number}_label"): number for number in range(8, 0, -1)}
        numbers = [sensors[label] for label in _TEMPERATURES if label in sensors]
        if not numbers and sensors.get(None) == 1:  # old drivers have one sensor and no label
            numbers = [1]
        files += [_MetricFile("temperature_c", f"{hwmon}/temp{number}_input", 1000) for number in numbers]
        files += [_MetricFile("power_w", f"{hwmon}/power1_{kind}", 10**6) for kind in ("average", "input")]
        files.append(_MetricFile("clock_mhz", f"{hwmon}/freq1_input", 10**6))
    return [file for file in files if os.path.exists(file.path)]


class AmdSysfs(Source):
    """Reads AMD GPUs from the driver's own files."""

    vendor = "amd"
    reads_memory_alone = True
    fills_in = True

    def discover(self) -> list[Device]:
        """Lists the usable GPUs, numbered by address as the tools do, and finds each card's files."""
        self._discovery = Discovery(self.host, self.vendor)
        usable = self._discovery.usable
        if not usable:
            raise Absent(f"sysfs lists no {self.vendor} GPU")
        by_address = sorted(usable, key=lambda gpu: (gpu.address, gpu.partition))
        pairs = [
            (DeviceRow(by_address.index(gpu), product_name(gpu, self.host, self.vendor)), gpu)
            for gpu in usable
        ]
        devices = self._discovery.add_all(pairs, f"{self.vendor}-sysfs")
        self._files = {
            uuid: _files(gpu) for uuid, gpu in self._discovery.gpus.items() if gpu.partition is None
        }
        self._totals: dict[str, MetricValues] = {uuid: {} for uuid in self._files}  # cached total memory
        return devices

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields all of the device's facts at once."""
        yield self._discovery.inventory(device)

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads each card's load and memory, and each partition's memory."""
        return [
            self._discovery.read_partition(device)
            if device.parent_uuid
            else self._discovery.with_gtt(device, self._read_card(device.uuid))
            for device in devices
        ]

    def _read_card(self, uuid: str) -> Reading:
        """Reads a card's load and memory. It gets a status only if neither can be read."""
        totals = self._totals[uuid]
        found = dict(totals)
        failure = None
        for field, path, _ in self._files[uuid]:
            if field in found or field in _SENSORS:
                continue
            self.host.on_call()
            try:
                found[field] = int(sysfs.read_bytes(path))
            except (OSError, ValueError) as error:
                failure = error
                continue
            if field.endswith("total_bytes"):
                totals[field] = found[field]
        if failure and found.keys().isdisjoint(("utilization", "memory_used_bytes")):
            return plausible(Reading(uuid, status=self._status(uuid, failure), **found))
        return plausible(Reading(uuid, **found))

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Returns a sensor for each of temperature, power and clock that the card has a file for."""
        files = self._files.get(device.uuid, ())
        by_sensor = ([file for file in files if file.field == field] for field in _SENSORS)
        return [partial(self._read_sensor, own_files) for own_files in by_sensor if own_files]

    def _read_sensor(self, files: Sequence[_MetricFile], metrics: MetricValues) -> None:
        """Reads a metric from the first of its files that is readable. Reads fail while a card sleeps."""
        for field, path, divisor in files:
            self.host.on_call()
            if (number := sysfs.read_int(path)) is not None:
                value = round(number / divisor) if field == "clock_mhz" else number / divisor
                metrics |= plausible_sensors({field: value})
                return

    def _status(self, uuid: str, failure: Exception) -> Status:
        if not os.path.exists(f"{self._discovery.gpus[uuid].folder}/vendor"):
            return "lost"
        return "denied" if isinstance(failure, PermissionError) else "error"

    def read_memory(self, device: Device) -> int | None:
        """Reads the used bytes of a card or a partition."""
        if device.parent_uuid:
            return self._discovery.read_partition(device).memory_used_bytes
        used = sysfs.read_int(f"{self._discovery.gpus[device.uuid].folder}/mem_info_vram_used")
        total = self._totals[device.uuid].get("memory_total_bytes")
        vram = plausible(Reading(device.uuid, None, used, total))
        return self._discovery.with_gtt(device, vram).memory_used_bytes

    def is_asleep(self, device: Device) -> bool:
        """Whether runtime power management has suspended the card."""
        return self._discovery.is_asleep(device)

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes from KFD's files."""
        return self._discovery.processes(device)

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields a whole card's count of uncorrectable memory errors."""
        return self._discovery.health(device)
