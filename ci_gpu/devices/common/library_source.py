"""The base class of the sources that call a vendor's library, with one call for each figure."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar, Generic, TypeVar

from ci_gpu.devices.common.pci_device import pci_folder, pci_inventory
from ci_gpu.devices.common.quantities import held_bytes, plausible, plausible_sensors
from ci_gpu.devices.common.rows import DeviceRow, as_devices
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Deferred, MetricValues, Sensor, Source, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading, Status

Handle = TypeVar("Handle")
_Result = TypeVar("_Result")


class Unsupported(SourceError):
    """Raised when the library has no such call, or the device no such figure."""


class LibrarySource(Source, Generic[Handle]):
    """A source whose subclass supplies one library call for each figure.

    This class ensures that a failed call loses only that call's figure, and stops making unsupported calls.
    `Handle` is the type by which the library identifies a device.
    """

    reads_memory_alone = True
    vendor: ClassVar[str]
    name: ClassVar[str]
    unsupported_codes: ClassVar[tuple[int, ...]]  # the error codes that mean "not supported"
    # The device status for each error code; the default is "error".
    statuses: ClassVar[Mapping[int, Status | None]]

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.handles: dict[str, Handle] = {}  # by device UUID
        # Both sets hold (device UUID, call name) pairs.
        self._unsupported: set[tuple[str, str]] = set()
        self._has_worked: set[tuple[str, str]] = set()

    @abstractmethod
    def error_code(self, error: Exception) -> int | None:
        """Returns the library's error code from an exception, or None if the exception has no code."""

    @abstractmethod
    def load(self, handle: Handle) -> MetricValues:
        """Asks the library for the device's utilization."""

    @abstractmethod
    def memory(self, handle: Handle) -> MetricValues:
        """Asks the library for the device's used and total memory."""

    @abstractmethod
    def sensor_calls(self) -> Sequence[Callable[[Handle], MetricValues]]:
        """Returns the calls for the other figures. Their failure does not give the device a status."""

    def processes(self, handle: Handle) -> list[Process]:
        """Asks the library for the processes on the device."""
        raise Unsupported

    def health(self, handle: Handle) -> tuple[int | None, str | None]:
        """Asks the library for the count of uncorrectable errors, and for the device's alarm.

        The alarm is an empty string if the device reports that it is healthy. Either value is None if
        unknown.
        """
        raise Unsupported

    def register(self, count: int, open_device: Callable[[int], tuple[DeviceRow, Handle]]) -> list[Device]:
        """Opens `count` devices by index, stores their handles, and returns the devices.

        A device that fails to open, for example because a container denies access to it, is left out.
        """
        opened = [self.optional(open_device, index) for index in self.host.each_index(count)]
        found = [pair for pair in opened if pair]
        if count and not found:
            raise SourceError(f"{self.name} could open none of its {count} devices")
        devices = as_devices([row for row, _ in found], self.vendor, self.name)
        self.handles = {device.uuid: handle for device, (_, handle) in zip(devices, found, strict=True)}
        return devices

    def is_unsupported(self, error: Exception) -> bool:
        """Whether the error means that the call or the figure does not exist here."""
        return isinstance(error, Unsupported) or self.error_code(error) in self.unsupported_codes

    def optional(self, call: Callable[..., _Result], *arguments: object) -> _Result | None:
        """Makes a non-essential call, and returns None if it fails."""
        self.host.on_call()
        try:
            return call(*arguments)
        except Exception:  # bindings raise their own error types, and any type on a version mismatch
            return None

    def lacks(self, device: Device, call: Callable[[Handle], object]) -> bool:
        """Whether the call has proved to be unsupported on this device."""
        return (device.uuid, call.__name__) in self._unsupported

    def ask(self, device: Device, call: Callable[[Handle], _Result]) -> tuple[_Result | None, Status | None]:
        """Makes a call on a device. Returns the result, and the device's status if the call failed.

        An unsupported call is never retried, unless it has worked before, because amdsmi also reports "not
        supported" while a card resets.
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
            code = self.error_code(error)
            return None, "error" if code is None else self.statuses.get(code, "error")
        self._has_worked.add(key)
        return answer, None

    def _ask_metrics(
        self, device: Device, call: Callable[[Handle], MetricValues]
    ) -> tuple[MetricValues, Status | None]:
        metrics, status = self.ask(device, call)
        return {} if metrics is None else metrics, status

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads the devices one after the other."""
        return list(map(self.read_device, devices))

    def read_device(self, device: Device) -> Reading:
        """Reads one device's utilization and memory."""
        load, load_status = self._ask_metrics(device, self.load)
        memory, memory_status = self._ask_metrics(device, self.memory)
        return plausible(Reading(device.uuid, status=memory_status or load_status, **load, **memory))

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Returns a sensor for each of the `sensor_calls`."""
        return [partial(self.read_sensor, device, call) for call in self.sensor_calls()]

    def read_sensor(
        self, device: Device, call: Callable[[Handle], MetricValues], metrics: MetricValues
    ) -> None:
        """Makes one of the `sensor_calls`, and adds its plausible figures to `metrics`."""
        sensed, _ = self._ask_metrics(device, call)
        metrics |= plausible_sensors(sensed)

    def read_only_memory(self, device: Device) -> Reading:
        """Returns a reading that has the device's memory and nothing else."""
        memory, _ = self._ask_metrics(device, self.memory)
        return plausible(Reading(device.uuid, **memory))

    def read_memory(self, device: Device) -> int | None:
        """Reads the used bytes with the library's memory call."""
        return self.read_only_memory(device).memory_used_bytes

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the device's processes, if the lock budget allows it."""
        if self.lacks(device, self.processes):
            return None
        if not self.host.lock_budget.allows("processes"):
            raise Deferred
        processes, _ = self.host.lock_budget.spend("processes", 1, self.ask, device, self.processes)
        if processes is None:
            return None
        return [Process(process.pid, held_bytes(process.memory_bytes)) for process in processes]

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields what the library's health call says, if it answers."""
        health, _ = self.ask(device, self.health)
        if health is not None:
            uncorrected_errors, alarm = health
            yield Health(device.uuid, uncorrected_errors=uncorrected_errors, alarm=alarm)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the card's NUMA node, CPU affinity and SR-IOV state from sysfs."""
        yield pci_inventory(pci_folder(self.host, device))
