"""Shares a probe's spare time between sensors, health and inventory."""

from collections.abc import Callable, Sequence

from ci_gpu.devices.source import Source
from ci_gpu.model.devices import Device
from ci_gpu.sampler.probe.health_reads import HealthReads
from ci_gpu.sampler.probe.inventory_reads import InventoryReads
from ci_gpu.sampler.probe.sensor_reads import SensorReads
from ci_gpu.sampler.protocol import Message


class OptionalReads:
    """The reads that are postponed when time is short. Each is split into steps of about one driver call.

    Sensors are read within a tick. Health and inventory steps alternate whenever there is spare time.
    """

    def __init__(self, source: Source, devices: Sequence[Device], send: Callable[[Message], None]) -> None:
        self.sensors = SensorReads(source)
        self.inventory = InventoryReads(source, devices, send)
        self.health = HealthReads(source, self.inventory, send)
        self._known_uuids: set[str] = set()
        self._is_healths_turn = False

    def use(self, devices: Sequence[Device]) -> None:
        """Reads these devices from now on, and no others."""
        new_devices = [device for device in devices if device.uuid not in self._known_uuids]
        self._known_uuids.update(device.uuid for device in new_devices)
        self.sensors.use(devices, new_devices)
        self.inventory.use(devices, new_devices)
        self.health.use(devices, new_devices)

    @property
    def has_steps(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self.health.steps or self.inventory.steps or self.health.unsubscribed)

    def step(self) -> None:
        """Takes one step of health or inventory."""
        if self.health.unsubscribed:  # Subscribe first, because earlier events are never delivered.
            self.health.subscribe_next()
            return
        self._is_healths_turn = not self._is_healths_turn
        if self._is_healths_turn and self.health.steps:
            self.health.step()
        elif self.inventory.steps:
            self.inventory.step()
        elif self.health.steps:
            self.health.step()
