"""The `nvml` source."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ci_gpu.devices.common.locate import find_library
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia.driver_versions import lists_local_pids
from ci_gpu.devices.nvidia.identity import card_placement
from ci_gpu.devices.nvidia.nvml.binding import import_binding
from ci_gpu.devices.source import Absent, DevicesChanged, MetricValues, Sensor, Source
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Fault

if TYPE_CHECKING:
    from ci_gpu.devices.nvidia.nvml.driver import Driver

_LIBRARY = "libnvidia-ml.so.1"
# Health is read after this many ticks or seconds, whichever is sooner, and at once after an event.
_HEALTH_TICKS = 10
_HEALTH_MAX_S = 10.0


class NvmlSource(Source):
    """Reads NVIDIA GPUs through NVML.

    `Driver` does the work. It is imported only after the library has been found.
    """

    reads_memory_alone = True
    opens_twice = True
    faults_need_events = True
    _driver: "Driver"

    def __init__(self, host: Host, now_s: Callable[[], float] = time.monotonic) -> None:
        super().__init__(host)
        self._now_s = now_s
        self.health_interval_s = min(_HEALTH_TICKS * host.interval_s, _HEALTH_MAX_S)

    def discover(self) -> list[Device]:
        """Finds and opens the library, and lists its GPUs and slices."""
        places = (_LIBRARY, f"/usr/lib/wsl/lib/{_LIBRARY}")
        library = next(filter(None, (find_library(place, self.host.environ) for place in places)), None)
        if library is None:
            raise Absent(f"{_LIBRARY} was not found")
        # This variable switches NVML to a view that has hardly any figures.
        os.unsetenv("NVML_MPS_DEVICE_ENUMERATION")
        import_binding()
        from ci_gpu.devices.nvidia.nvml.driver import Driver

        self._driver = Driver(library, self.host, self._now_s, self.health_interval_s / 2)
        return self._driver.discover(self.host)

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads each device through the reader for its kind."""
        return [Reading(**self._driver.readers[device.uuid].read()) for device in devices]

    def value_reader(self, device: Device) -> Callable[[], MetricValues]:
        """Returns the reader's own function."""
        return self._driver.readers[device.uuid].read

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Returns a whole GPU's sensors."""
        sensors = self._driver.sensors(device)
        return sensors.steps if sensors else ()

    def all_sensors(self, device: Device) -> Sensor | None:
        """Returns the function that reads all of a whole GPU's sensors."""
        sensors = self._driver.sensors(device)
        return sensors.read_all if sensors else None

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields NVML's inventory of the device, merged with its card's inventory from sysfs."""
        placement = card_placement(device, self.host)
        return (placement | part for part in self._driver.inventory(device))

    def read_memory(self, device: Device) -> int | None:
        """Reads the used bytes of a GPU or a slice."""
        try:
            return self._driver.readers[device.uuid].used_bytes()
        except DevicesChanged:
            return None  # the next tick handles the change

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes on a whole GPU or a slice."""
        try:
            return self._driver.readers[device.uuid].processes(used_bytes)
        except DevicesChanged:
            return None  # the next tick handles the change

    def pids_are_local(self) -> bool:
        """Whether the driver is new enough to support PID namespaces."""
        return lists_local_pids(self._driver.version)

    def subscribe(self, device: Device) -> None:
        """Registers the device's card for XID errors and other events."""
        if card := self._driver.readers[device.uuid].card:
            self._driver.events.register(card)

    def has_events(self, device: Device) -> bool:
        """Whether the subscription to the card's XID errors succeeded."""
        return self._driver.events.reports_xids(self._driver.readers[device.uuid].card)

    def read_events(self, devices: Sequence[Device]) -> Iterator[Fault | Health]:
        """Yields the waiting events that concern these devices."""
        events = self._driver.events
        if not events.take_event():  # the usual case, which saves a list and a generator
            return iter(())
        return events.read([self._driver.readers[device.uuid] for device in devices])

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields ECC counts, row remaps and the recovery action."""
        return self._driver.health(device, not_before_ns)

    def close(self) -> None:
        """Shuts the library down, if it was opened."""
        if hasattr(self, "_driver"):
            driver = self._driver
            del self._driver
            driver.close()
