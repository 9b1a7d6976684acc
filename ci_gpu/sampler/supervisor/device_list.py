"""Keeps the list of one vendor's devices across its probes, and records each change."""

from collections.abc import Callable, Mapping

from ci_gpu.model.devices import Device, Inventory
from ci_gpu.model.records import Devices
from ci_gpu.sampler.protocol import Opened


class DeviceList:
    """The job's devices of one vendor, with all that any probe has said of them."""

    def __init__(self, vendor: str, emit: Callable[[Devices], None]) -> None:
        self.devices: tuple[Device, ...] = ()
        self._vendor = vendor
        self._emit = emit
        self._narrowed_by: str | None = None
        self._watches_mask = False

    def add_opened(self, opened: Opened, time_ns: int) -> None:
        """Takes in the devices that a new probe has found."""
        self._watches_mask = opened.watches_mask
        self._record(_devices_after_opening(self.devices, opened), opened.narrowed_by, time_ns)

    def add_inventories(self, by_uuid: Mapping[str, Inventory], time_ns: int) -> None:
        """Takes in the inventories that a probe has completed."""
        devices = tuple(
            device._replace(inventory=device.inventory | by_uuid.get(device.uuid, {}))
            for device in self.devices
        )
        self._record(devices, self._narrowed_by, time_ns)

    def _record(self, devices: tuple[Device, ...], narrowed_by: str | None, time_ns: int) -> None:
        """Records the list, if it has changed."""
        if (devices, narrowed_by) != (self.devices, self._narrowed_by):
            self.devices = devices
            self._narrowed_by = narrowed_by
            self._emit(Devices(time_ns, self._vendor, devices, narrowed_by, self._watches_mask))


def _devices_after_opening(earlier: tuple[Device, ...], opened: Opened) -> tuple[Device, ...]:
    """Merges the devices that a new probe found with what was known about them before.

    A whole device that the same source no longer finds stays in the list, and has a gap from now on.
    """
    known = {device.uuid: device for device in earlier if device.source == opened.source}
    devices = []
    for device in opened.devices:
        if device.uuid in known:
            device = device._replace(inventory=known[device.uuid].inventory | device.inventory)
        devices.append(device)
    found_uuids = {device.uuid for device in devices} | {device.parent_uuid for device in devices}
    vanished = [device for device in known.values() if device.uuid not in found_uuids]
    return (*devices, *(device for device in vanished if not device.parent_uuid))
