"""The `neuron-monitor` source: all that sysfs gives, with the tool's load and processes."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ci_gpu.devices.common.locate import find_tool
from ci_gpu.devices.common.quantities import plausible
from ci_gpu.devices.common.tools import short_waits_s
from ci_gpu.devices.host import Host
from ci_gpu.devices.neuron.chips import cores_of
from ci_gpu.devices.neuron.from_sysfs import NeuronSysfs
from ci_gpu.devices.neuron.monitor import Monitor
from ci_gpu.devices.neuron.numbering import Numbering, meanings_of, numberings
from ci_gpu.devices.neuron.records import Record
from ci_gpu.devices.source import Absent, Deferred
from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.settings import timeouts

_Figure = TypeVar("_Figure", int, float)


class NeuronMonitor(NeuronSysfs):
    """A tick never waits for a new record, and a failure of the tool costs only its own figures."""

    name = "neuron-monitor"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._monitor: Monitor | None = None
        self._record: Record | None = None
        self._numbering: Numbering | None = None  # of the record's cores
        self._used_since: dict[str, tuple[int | None, int]] = {}  # by UUID: its used bytes, and since when

    def discover(self) -> list[Device]:
        places = (find_tool(place, self.host.environ) for place in VENDORS_BY_NAME["neuron"].tools)
        path = next(filter(None, places), None)
        if path is None:
            raise Absent("neuron-monitor was not found")
        devices = super().discover()
        monitor = self._monitor = Monitor(path, self.host)
        self._follow_monitor()
        if self.host.only_looks:  # there may be no second look
            for wait_s in short_waits_s(self.host, timeouts.NEURON_MONITOR_START_S):
                self._follow_monitor(wait_s)
                if not monitor.is_running or (self._record and self._has_every_load(self._record)):
                    break
        return devices

    @staticmethod
    def _has_every_load(record: Record) -> bool:
        return all(runtime.load_percent is not None for runtime in record.runtimes)

    def _follow_monitor(self, wait_s: float = 0) -> None:
        record = self._monitor.latest(wait_s) if self._monitor else None
        if record is not self._record:
            self._record, self._numbering = record, record and self._numbering_of(record)

    def _numbering_of(self, record: Record) -> Numbering | None:
        """None unless the tool sees every chip here, and its numbers have just one meaning."""
        core_count = max(chip.core_count for chip in self.chips.values())
        per_logical = record.cores_per_logical or core_count // (record.cores_per_device or core_count or 1)
        if (record.device_count or 0) < len(self.chips) or not per_logical:
            return None
        cores = {core for r in record.runtimes for core in (*(r.load_percent or ()), *(r.used_bytes or ()))}
        if record.device_count and record.device_count > len(self.chips):  # it sees past the container
            meanings = meanings_of(cores, numberings(range(record.device_count), core_count, per_logical))
        else:
            meanings = meanings_of(cores, numberings(list(self.chips), core_count, per_logical))
        return meanings[0] if len(meanings) == 1 else None

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        self._follow_monitor()
        return [
            self._completed(d, reading) for d, reading in zip(devices, super().read(devices), strict=True)
        ]

    def _completed(self, device: Device, reading: Reading) -> Reading:
        record = self._record
        if record is None or reading.status:
            return reading
        total_bytes = None if device.parent_uuid else record.total_bytes
        return plausible(
            reading._replace(
                utilization=self._load_percent(device, record, reading.memory_used_bytes),
                memory_total_bytes=reading.memory_total_bytes or total_bytes,
            )
        )

    def _load_percent(self, device: Device, record: Record, used_bytes: int | None) -> float | None:
        """The mean of its cores, of which one that no runtime has is idle."""
        if self._numbering is None or not self._has_every_load(record):
            return None
        loads: dict[int, float] = {}
        for runtime in record.runtimes:
            for core, load in self._on(device, runtime.load_percent or {}).items():
                loads[core] = max(load, loads.get(core, 0))
        if not any(loads.values()) and used_bytes != 0 and not self._has_runtime(device, record):
            return None  # whatever holds that memory is hidden from the tool, or newer than the record
        own = cores_of(device)
        shares = (load * len(set(self._numbering[core][1]).intersection(own)) for core, load in loads.items())
        return sum(shares) / len(own) if own else None

    def _has_runtime(self, device: Device, record: Record) -> bool:
        return any(
            self._on(device, r.load_percent or {})
            if r.used_bytes is None
            else any(self._on(device, r.used_bytes).values())
            for r in record.runtimes
        )

    def _on(self, device: Device, by_core: Mapping[int, _Figure]) -> dict[int, _Figure]:
        """The figures of the logical cores that are the device's."""
        own = set(cores_of(device))
        numbering = self._numbering or {}
        return {
            core: figure
            for core, figure in by_core.items()
            if numbering[core][0] == device.index and own.intersection(numbering[core][1])
        }

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        record = self._record
        if self._used_since.get(device.uuid, (None, 0))[0] != used_bytes:
            self._used_since[device.uuid] = used_bytes, self.host.clock.now_ns()
        if not (self._monitor and self._monitor.is_running):
            return None
        # A list stands until memory changes again, so it must not be from before the last change.
        changed_ns = self._used_since.get(device.uuid, (None, 0))[1]
        if not self.host.only_looks and (record is None or self._monitor.printed_after_ns < changed_ns):
            raise Deferred
        if record is None or self._numbering is None:
            return None
        if any(runtime.pid is None or runtime.used_bytes is None for runtime in record.runtimes):
            return None
        held = ((r.pid, sum(self._on(device, r.used_bytes or {}).values())) for r in record.runtimes)
        processes = [Process(pid, size_bytes) for pid, size_bytes in held if pid and size_bytes]
        return processes if processes or not used_bytes else None

    def close(self) -> None:
        monitor = self._monitor
        self._monitor = None
        if monitor:
            monitor.close()
