"""Tracks the job's devices over time, so that a batch can be built without rereading earlier records."""

from ci_gpu.model.devices import Device
from ci_gpu.model.records import Devices


class DeviceHistory:
    """Every change to the list of devices, with the number of the record that made the change."""

    def __init__(self) -> None:
        # Every device seen so far, including those that have disappeared.
        self.by_uuid: dict[str, Device] = {}
        self._by_vendor: dict[str, tuple[Device, ...]] = {}
        self._changes: list[tuple[int, Devices]] = []

    @property
    def present(self) -> set[str]:
        """The UUIDs of the devices that the job has after the latest change."""
        return {device.uuid for devices in self._by_vendor.values() for device in devices}

    def add(self, number: int, record: Devices) -> None:
        """Records a vendor's list of devices, if it differs from that vendor's previous list."""
        if self._by_vendor.get(record.vendor) != record.devices:
            self._by_vendor[record.vendor] = record.devices
            self.by_uuid.update((device.uuid, device) for device in record.devices)
            self._changes.append((number, record))

    def before(self, number: int) -> "DeviceHistory":
        """A copy of the history as it was before the record with this number."""
        history = DeviceHistory()
        for change_number, record in self._changes:
            if change_number < number:
                history.add(change_number, record)
        return history
