"""The `neuron-monitor` source: everything from sysfs, plus utilization and processes from the tool."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ci_gpu.devices.common.locate import find_first_tool
from ci_gpu.devices.common.quantities import plausible
from ci_gpu.devices.common.tools import short_waits_s
from ci_gpu.devices.host import Host
from ci_gpu.devices.neuron.chips import cores_of
from ci_gpu.devices.neuron.from_sysfs import NeuronSysfs
from ci_gpu.devices.neuron.monitor import MonitorProcess
from ci_gpu.devices.neuron.numbering import Numbering, meanings_of, numberings
from ci_gpu.devices.neuron.records import MonitorRecord, NeuronRuntime
from ci_gpu.devices.source import Absent, Deferred
from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.settings import timeouts

_Figure = TypeVar("_Figure", int, float)


class NeuronMonitor(NeuronSysfs):
    """Reads Neuron chips from sysfs, and adds the load and the processes from `neuron-monitor`.

    A tick never waits for a new record. If the tool fails, the figures from sysfs are still reported.
    """

    name = "neuron-monitor"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._monitor: MonitorProcess | None = None
        self._record: MonitorRecord | None = None
        self._numbering: Numbering | None = None  # maps the record's logical cores to physical cores
        # By UUID: the device's used bytes, and the time at which they last changed.
        self._used_since: dict[str, tuple[int | None, int]] = {}

    def discover(self) -> list[Device]:
        """Lists the chips in sysfs, and starts the tool."""
        path = find_first_tool(VENDORS_BY_NAME["neuron"].tools, self.host.environ)
        if path is None:
            raise Absent("neuron-monitor was not found")
        devices = super().discover()
        self._monitor = MonitorProcess(path, self.host)
        self._follow_monitor()
        if self.host.only_looks:  # a snapshot reads only once, so wait for the utilization
            self._await_loads(self._monitor)
        return devices

    def _await_loads(self, monitor: MonitorProcess) -> None:
        for wait_s in short_waits_s(self.host, timeouts.NEURON_MONITOR_START_S):
            self._follow_monitor(wait_s)
            if not monitor.is_running:
                return
            if self._record and self._record.has_every_load:
                return

    def _follow_monitor(self, wait_s: float = 0) -> None:
        """Fetches the tool's latest record and, if the record is new, works out its core numbering."""
        record = self._monitor.latest(wait_s) if self._monitor else None
        if record is not self._record:
            self._record = record
            self._numbering = self._numbering_of(record) if record else None

    def _numbering_of(self, record: MonitorRecord) -> Numbering | None:
        """Returns the record's core numbering, or None if it is ambiguous or the tool misses a chip."""
        if record.device_count is None or record.device_count < len(self.chips):
            return None
        core_count = max(chip.core_count for chip in self.chips.values())
        if record.cores_per_logical:
            cores_per_logical = record.cores_per_logical
        elif record.cores_per_device:
            cores_per_logical = core_count // record.cores_per_device
        else:
            cores_per_logical = 1
        if 0 in (core_count, cores_per_logical):
            return None
        sees_past_container = record.device_count > len(self.chips)
        chip_numbers = range(record.device_count) if sees_past_container else list(self.chips)
        cores = {core for runtime in record.runtimes for core in runtime.cores()}
        meanings = meanings_of(cores, numberings(chip_numbers, core_count, cores_per_logical))
        return meanings[0] if len(meanings) == 1 else None

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads the memory from sysfs, and adds the load in the tool's latest record."""
        self._follow_monitor()
        readings = super().read(devices)
        return [self._completed(device, reading) for device, reading in zip(devices, readings, strict=True)]

    def _completed(self, device: Device, reading: Reading) -> Reading:
        """Adds the record's load to a reading from sysfs, and its total memory if sysfs has none."""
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

    def _load_percent(self, device: Device, record: MonitorRecord, used_bytes: int | None) -> float | None:
        """Returns the mean load of the device's cores. A core that no runtime lists counts as idle."""
        if self._numbering is None or not record.has_every_load:
            return None
        loads: dict[int, float] = {}  # by logical core
        for runtime in record.runtimes:
            for core, load in self._figures_on(device, runtime.load_percent).items():
                loads[core] = max(load, loads.get(core, 0))
        is_usage_visible = used_bytes == 0 or any(
            self._runs_on(device, runtime) for runtime in record.runtimes
        )
        if not is_usage_visible and not any(loads.values()):
            return None  # the process using the memory is hidden from the tool, or newer than the record
        own_cores = set(cores_of(device))
        if not own_cores:
            return None
        total = sum(
            load * len(own_cores.intersection(self._numbering[core].cores)) for core, load in loads.items()
        )
        return total / len(own_cores)

    def _runs_on(self, device: Device, runtime: NeuronRuntime) -> bool:
        """Whether a runtime holds memory on the device, or if that is unknown, lists one of its cores."""
        if runtime.used_bytes is None:
            return bool(self._figures_on(device, runtime.load_percent))
        return any(self._figures_on(device, runtime.used_bytes).values())

    def _figures_on(self, device: Device, by_core: Mapping[int, _Figure] | None) -> dict[int, _Figure]:
        """Filters per-core figures down to the logical cores that belong to the device."""
        if by_core is None or self._numbering is None:
            return {}
        own_cores = set(cores_of(device))
        figures = {}
        for core, figure in by_core.items():
            physical = self._numbering[core]
            if physical.chip_number == device.index and own_cores.intersection(physical.cores):
                figures[core] = figure
        return figures

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the runtimes that hold the device's memory.

        The caller keeps the list until the used memory changes again. So this raises Deferred until the tool
        has printed a record after the last change.
        """
        changed_ns = self._note_memory(device, used_bytes)
        if self._monitor is None or not self._monitor.is_running:
            return None
        is_current = self._record is not None and self._monitor.printed_after_ns >= changed_ns
        if not is_current and not self.host.only_looks:
            raise Deferred
        if self._record is None or self._numbering is None:
            return None
        processes = self._holders(device, self._record)
        if used_bytes and not processes:
            return None  # the tool cannot see the process that holds the memory
        return processes

    def _note_memory(self, device: Device, used_bytes: int | None) -> int:
        """Records the device's used bytes, and returns when they last changed."""
        earlier_bytes, changed_ns = self._used_since.get(device.uuid, (None, 0))
        if used_bytes != earlier_bytes:
            changed_ns = self.host.clock.now_ns()
            self._used_since[device.uuid] = (used_bytes, changed_ns)
        return changed_ns

    def _holders(self, device: Device, record: MonitorRecord) -> list[Process] | None:
        """Returns the runtimes that hold the device's memory, or None if any runtime's share is unknown."""
        processes = []
        for runtime in record.runtimes:
            if runtime.pid is None or runtime.used_bytes is None:
                return None
            size_bytes = sum(self._figures_on(device, runtime.used_bytes).values())
            if runtime.pid and size_bytes:
                processes.append(Process(runtime.pid, size_bytes))
        return processes

    def close(self) -> None:
        """Stops the tool."""
        monitor = self._monitor
        self._monitor = None
        if monitor:
            monitor.close()
