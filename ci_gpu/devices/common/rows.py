"""Rows: what a tool or a library says of one device, before the device is given a unique id."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.devices.common.quantities import whole
from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading

CAPTURE_ADVICE = "`ci-gpu doctor --capture FILE` saves it for a bug report"


class UnknownLayout(SourceError):
    """Raised when a tool's output is not laid out as its reader expects. None of it is then used."""


class DeviceRow(NamedTuple):
    """One device in a tool's output or a library's list."""

    number: int  # as the vendor's tool shows it
    name: str | None = None
    reading: Reading = Reading("")
    uuid: str | None = None
    inventory: Inventory = {}
    nodes: tuple[str, ...] = ()
    mask_value: str | None = None  # its entry in the vendor's mask, where that is not its position
    processes: list[Process] | None = None
    uncorrected_errors: int | None = None
    alarm: str | None = None  # empty: it says that it is well
    partition_loads: tuple[float | None, ...] = ()  # of a split card, by partition
    is_shared: bool = False  # the card is sliced, and these are the figures of the whole
    warnings: tuple[str, ...] = ()  # each follows the tool's name

    @property
    def has_health(self) -> bool:
        """Whether the row says anything of the device's health."""
        return self.uncorrected_errors is not None or self.alarm is not None

    @property
    def identity(self) -> tuple[object, ...]:
        """The fields that stay the same from run to run, for as long as the number means the same device."""
        return self.number, self.uuid, self.inventory.get("pci_address")


def device_number(value: object) -> int:
    """Parses the number of a row's device, and raises UnknownLayout if it has none."""
    number = whole(value)
    if number is None:
        raise UnknownLayout("a row has no device number")
    return number


def as_devices(rows: Sequence[DeviceRow], vendor: str, source: str) -> list[Device]:
    """Makes a device of each row. Rows that share an id get their numbers added to it."""
    ids = [row.uuid or made_id(row, vendor) for row in rows]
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


def made_id(row: DeviceRow, vendor: str) -> str:
    """Makes up an id for a device that has no UUID, from its place on the bus or else its number."""
    address = row.inventory.get("pci_address")
    chip = row.inventory.get("chip_index")
    if address is None:
        return f"{vendor}-{row.number}"
    return f"{vendor}-{address}" if chip is None else f"{vendor}-{address}-{chip}"
