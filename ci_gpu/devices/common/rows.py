"""Rows, which hold what a tool or library reports about a device before it is given a unique id."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.devices.common.quantities import whole
from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading

CAPTURE_ADVICE = "`ci-gpu doctor --capture FILE` saves it for a bug report"


class UnknownLayout(SourceError):
    """Raised when a tool's output does not have the expected layout. The whole output is discarded."""


class DeviceRow(NamedTuple):
    """One device in a tool's output or a library's list."""

    number: int  # as the vendor's tool shows it
    name: str | None = None
    reading: Reading = Reading("")
    uuid: str | None = None
    inventory: Inventory = {}
    nodes: tuple[str, ...] = ()  # the paths in /dev that give access to the device
    mask_value: str | None = None  # its entry in the vendor's mask, if that may differ from its list index
    processes: list[Process] | None = None
    uncorrected_errors: int | None = None
    alarm: str | None = None  # an empty string means that the device reports being healthy
    partition_loads: tuple[float | None, ...] = ()  # the utilization of each partition of a split card
    is_shared: bool = False  # True if the card is sliced and these figures cover all slices
    warnings: tuple[str, ...] = ()  # each is printed after the tool's name

    @property
    def has_health(self) -> bool:
        """Whether the row says anything of the device's health."""
        return self.uncorrected_errors is not None or self.alarm is not None

    @property
    def identity(self) -> tuple[object, ...]:
        """The fields that identify the device. If they change between runs, the device list is stale."""
        return self.number, self.uuid, self.inventory.get("pci_address")


def device_number(value: object) -> int:
    """Parses the number of a row's device, and raises UnknownLayout if it has none."""
    number = whole(value)
    if number is None:
        raise UnknownLayout("a row has no device number")
    return number


def as_devices(rows: Sequence[DeviceRow], vendor: str, source: str) -> list[Device]:
    """Converts each row to a device. If rows share an id, the row number is appended to make it unique."""
    ids = [row.uuid or generated_id(row, vendor) for row in rows]
    uses = Counter(ids)
    return [
        Device(
            uuid if uses[uuid] == 1 else f"{uuid}-{row.number}",
            row.number,
            row.name or f"{vendor} device",
            vendor,
            source,
            aliases=row.nodes,
            mask_value=row.mask_value,
            inventory=row.inventory,
        )
        for row, uuid in zip(rows, ids, strict=True)
    ]


def generated_id(row: DeviceRow, vendor: str) -> str:
    """Generates an id for a device that has no UUID, from its PCI address or else its number."""
    address = row.inventory.get("pci_address")
    chip = row.inventory.get("chip_index")
    if address is None:
        return f"{vendor}-{row.number}"
    return f"{vendor}-{address}" if chip is None else f"{vendor}-{address}-{chip}"
