"""Matches a framework's memory counters to one of a run's devices."""

from collections.abc import Mapping

from ci_gpu.model.devices import Device
from ci_gpu.model.records import Counters


class FrameworkDevices:
    """Maps the frameworks' device identifiers to a run's devices, and caches the matches."""

    def __init__(self, by_uuid: Mapping[str, Device]) -> None:
        self.by_uuid = by_uuid  # by the UUID in the run's records; it grows as devices are listed
        self._uuids: dict[tuple[str, str], str | None] = {}

    def uuid_of(self, counters: Counters) -> str | None:
        """The recorded UUID of the device that the counters describe, or None if no device matches."""
        key = (counters.uuid, counters.pci_address)
        if self._uuids.get(key) is None:
            self._uuids[key] = uuid_for(counters, self.by_uuid)
        return self._uuids[key]

    def reported_uuid(self, uuid: str | None) -> str | None:
        """The UUID by which the Report names that device."""
        return None if uuid is None else self.by_uuid[uuid].uuid


def uuid_for(counters: Counters, devices: Mapping[str, Device]) -> str | None:
    """Finds the counters' device by UUID, by parent UUID, by PCI address, or by elimination."""
    digits = _digits(counters.uuid)
    by_address = [
        uuid for uuid in devices if devices[uuid].inventory.get("pci_address") == counters.pci_address
    ]
    searches = [by_address, list(devices)]
    if digits:
        searches = [
            [uuid for uuid in devices if digits in _spellings(uuid)],
            [uuid for uuid, device in devices.items() if _is_slice_of(device, digits)],
            by_address,
            [uuid for uuid, device in devices.items() if not _has_frameworks_uuid(device)],
        ]
    return next((found[0] for found in searches if len(found) == 1), None)


def _digits(uuid: str) -> str:
    return uuid.replace("-", "").lower()[-32:]


def _spellings(uuid: str) -> tuple[str, str]:
    """The two forms that a framework may give a UUID: as it is, or hex-encoded again.

    ROCm gives the 16 hex digits of its id as text, which PyTorch then encodes in hex.
    """
    return _digits(uuid), uuid[-16:].encode(errors="replace").hex()


def _is_slice_of(device: Device, digits: str) -> bool:
    return device.parent_uuid is not None and device.parent_uuid.replace("-", "").endswith(digits)


def _has_frameworks_uuid(device: Device) -> bool:
    """Only a whole NVIDIA GPU is sure to have the same UUID in a framework as in the driver."""
    if device.parent_uuid:
        return False
    return device.vendor == "nvidia" and device.source != "jetson-sysfs"
