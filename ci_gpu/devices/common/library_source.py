"""The sources that call a vendor's library, a figure at a time."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar, Generic, TypeVar

from ci_gpu.devices.common.quantities import held_bytes, plausible, plausible_sensors
from ci_gpu.devices.common.rows import Row, as_devices
from ci_gpu.devices.common.sysfs import pci_folder, pci_inventory
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Deferred, MetricValues, Sensor, Source, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading, Status

Handle = TypeVar("Handle")
Answer = TypeVar("Answer")


class Unsupported(SourceError):
    """The library has no such call, or the device no such figure."""


class LibrarySource(Source, Generic[Handle]):
    """A vendor gives the calls. This keeps their failures apart, and drops those that are unsupported."""

    reads_memory_alone = True
    vendor: ClassVar[str]
    name: ClassVar[str]
    unsupported_codes: ClassVar[tuple[int, ...]]
    statuses: ClassVar[Mapping[int, Status | None]]  # by error code; any other is an "error"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.handles: dict[str, Handle] = {}
        self._unsupported: set[tuple[str, str]] = set()
        self._has_worked: set[tuple[str, str]] = set()

    @abstractmethod
    def error_code(self, error: Exception) -> int | None: ...

    @abstractmethod
    def load(self, handle: Handle) -> MetricValues: ...

    @abstractmethod
    def memory(self, handle: Handle) -> MetricValues: ...

    @abstractmethod
    def sensor_calls(self) -> Sequence[Callable[[Handle], MetricValues]]:
        """The other figures, whose failure does not give the device a status."""

    def processes(self, handle: Handle) -> list[Process]:
        raise Unsupported

    def health(self, handle: Handle) -> tuple[int | None, str | None]:
        """The count of uncorrectable errors, and the alarm: empty if the device is well."""
        raise Unsupported

    def register(self, count: int, open_device: Callable[[int], tuple[Row, Handle]]) -> list[Device]:
        """A device that fails to open, as one that a container is denied does, costs only itself."""
        opened = [self.optional(open_device, index) for index in self.host.each_index(count)]
        found = [pair for pair in opened if pair]
        if count and not found:
            raise SourceError(f"{self.name} could open none of its {count} devices")
        devices = as_devices([row for row, _ in found], self.vendor, self.name)
        self.handles = {device.uuid: handle for device, (_, handle) in zip(devices, found, strict=True)}
        return devices

    def is_unsupported(self, error: Exception) -> bool:
        return isinstance(error, Unsupported) or self.error_code(error) in self.unsupported_codes

    def optional(self, call: Callable[..., Answer], *arguments: object) -> Answer | None:
        self.host.on_call()
        try:
            return call(*arguments)
        except Exception:  # bindings raise their own errors, and others when they don't match the library
            return None

    def lacks(self, device: Device, call: Callable[[Handle], object]) -> bool:
        return (device.uuid, call.__name__) in self._unsupported

    def ask(self, device: Device, call: Callable[[Handle], Answer]) -> tuple[Answer | None, Status | None]:
        """What a device does not support is not asked again.

        A call that has worked stays in use: amdsmi also says "not supported" while a card resets.
        """
        key = (device.uuid, call.__name__)
        if key in self._unsupported:
            return None, None
        self.host.on_call()
        try:
            answer = call(self.handles[device.uuid])
        except Exception as error:
            if self.is_unsupported(error):
                if key not in self._has_worked:
                    self._unsupported.add(key)
                return None, None
            return None, self.statuses.get(self.error_code(error) or 0, "error")
        self._has_worked.add(key)
        return answer, None

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        return list(map(self.read_device, devices))

    def read_device(self, device: Device) -> Reading:
        load, load_status = self.ask(device, self.load)
        memory, memory_status = self.ask(device, self.memory)
        return plausible(
            Reading(device.uuid, status=memory_status or load_status, **(load or {}), **(memory or {}))
        )

    def sensors(self, device: Device) -> Sequence[Sensor]:
        return [partial(self.read_sensor, device, call) for call in self.sensor_calls()]

    def read_sensor(
        self, device: Device, call: Callable[[Handle], MetricValues], metrics: MetricValues
    ) -> None:
        metrics |= plausible_sensors(self.ask(device, call)[0] or {})

    def read_only_memory(self, device: Device) -> Reading:
        return plausible(Reading(device.uuid, **(self.ask(device, self.memory)[0] or {})))

    def read_memory(self, device: Device) -> int | None:
        return self.read_only_memory(device).memory_used_bytes

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        if self.lacks(device, self.processes):
            return None
        if not self.host.lock_budget.allows("processes"):
            raise Deferred
        processes = self.host.lock_budget.spend("processes", 1, self.ask, device, self.processes)[0]
        return processes and [Process(process.pid, held_bytes(process.memory_bytes)) for process in processes]

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        if state := self.ask(device, self.health)[0]:
            yield Health(device.uuid, uncorrected_errors=state[0], alarm=state[1])

    def inventory(self, device: Device) -> Iterator[Inventory]:
        yield pci_inventory(pci_folder(self.host, device))
