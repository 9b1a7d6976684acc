"""Which devices the job had at each record, so that a batch can be built without reading all before it."""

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
        return {device.uuid for devices in self._by_vendor.values() for device in devices}

    def add(self, number: int, record: Devices) -> None:
        if self._by_vendor.get(record.vendor) != record.devices:
            self._by_vendor[record.vendor] = record.devices
            self.by_uuid.update((device.uuid, device) for device in record.devices)
            self._changes.append((number, record))

    def before(self, number: int) -> "DeviceHistory":
        history = DeviceHistory()
        for change in self._changes:
            if change[0] < number:
                history.add(*change)
        return history
