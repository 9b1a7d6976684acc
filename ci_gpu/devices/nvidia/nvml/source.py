"""The `nvml` source."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ci_gpu.devices.common.locate import find_library
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia.driver_versions import lists_local_pids
from ci_gpu.devices.nvidia.identity import card_placement
from ci_gpu.devices.source import Absent, DevicesChanged, Sensor, Source
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Fault

if TYPE_CHECKING:
    from ci_gpu.devices.nvidia.nvml.driver import Driver

_LIBRARY = "libnvidia-ml.so.1"
_HEALTH_TICKS, _HEALTH_MAX_S = 10, 10.0  # and at once after an event


class NvmlSource(Source):
    reads_memory_alone = True
    opens_twice = True
    faults_need_events = True
    _driver: "Driver"

    def __init__(self, host: Host, now_s: Callable[[], float] = time.monotonic) -> None:
        super().__init__(host)
        self._now_s = now_s
        self.health_interval_s = min(_HEALTH_TICKS * host.interval_s, _HEALTH_MAX_S)

    def discover(self) -> list[Device]:
        places = (_LIBRARY, f"/usr/lib/wsl/lib/{_LIBRARY}")
        library = next(filter(None, (find_library(place, self.host.environ) for place in places)), None)
        if library is None:
            raise Absent(f"{_LIBRARY} was not found")
        os.unsetenv("NVML_MPS_DEVICE_ENUMERATION")  # it swaps in a view that has hardly any figures
        from ci_gpu.devices.nvidia.nvml.driver import Driver

        self._driver = Driver(library, self.host, self._now_s, self.health_interval_s / 2)
        return self._driver.discover(self.host)

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        return [self._driver.readers[device.uuid].read() for device in devices]

    def sensors(self, device: Device) -> Sequence[Sensor]:
        return self._driver.sensors(device)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        placement = card_placement(device, self.host)
        return (placement | part for part in self._driver.inventory(device))

    def read_memory(self, device: Device) -> int | None:
        try:
            memory = self._driver.readers[device.uuid].memory()
        except DevicesChanged:
            return None  # the next tick deals with it
        return memory[2] if memory else None

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        lists = self._driver.readers[device.uuid].process_lists
        return lists.read(used_bytes) if lists else None

    def pids_are_local(self) -> bool:
        return lists_local_pids(self._driver.version)

    def subscribe(self, device: Device) -> None:
        if card := self._driver.readers[device.uuid].card:
            self._driver.events.register(card)

    def has_events(self, device: Device) -> bool:
        return self._driver.events.tells_of_xids(self._driver.readers[device.uuid].card)

    def read_events(self, devices: Sequence[Device]) -> Iterator[Fault | Health]:
        return self._driver.events.read([self._driver.readers[device.uuid] for device in devices])

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        return self._driver.health(device, not_before_ns)

    def close(self) -> None:
        if hasattr(self, "_driver"):
            driver = self._driver
            del self._driver
            driver.close()
