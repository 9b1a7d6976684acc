"""Remembers the job's devices at each record, so that a batch can be built from its own records alone."""

from ci_gpu.model.devices import Device
from ci_gpu.model.records import Devices


class DeviceHistory:
    """Each change in the list of devices, with its record's number."""

    def __init__(self) -> None:
        self.by_uuid: dict[str, Device] = {}  # also those that have gone
        self._by_vendor: dict[str, tuple[Device, ...]] = {}
        self._changes: list[tuple[int, Devices]] = []

    @property
    def present(self) -> set[str]:
        """The UUIDs of the devices that the job has after the latest change."""
        return {device.uuid for devices in self._by_vendor.values() for device in devices}

    def add(self, number: int, record: Devices) -> None:
        """Takes a vendor's list of devices, and keeps it if it differs from the last."""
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
