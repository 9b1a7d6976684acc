"""Intel Gaudi accelerators, through `hl-smi`."""

from collections.abc import Sequence

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import read_query_rows
from ci_gpu.devices.common.masks import select_numbered
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.common.smi_table import read_smi_table
from ci_gpu.devices.common.tables import Column
from ci_gpu.devices.common.tool_source import ToolForm
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection, Source
from ci_gpu.model.devices import Device

_MASK = "HABANA_VISIBLE_MODULES"
_COLUMNS = {
    "AIP": Column("number"),
    "Disp.A": Column("display"),
    "Volatile Uncorr. ECC": Column("uncorrected_errors"),
    "Volatile Uncor-Events": Column("uncorrected_errors"),  # the heading since hl-smi 1.20
    "AIP-Util": Column("load"),
}
_METRICS = (
    "index",
    "name",
    "utilization.aip",
    "memory.used",
    "memory.total",
    "temperature.aip",
    "power.draw",
)
_DETAILS = ("index", "module_id", "uuid", "bus_id")


def _query(fields: Sequence[str]) -> tuple[str, ...]:
    """Returns the arguments that ask for these fields as CSV."""
    return f"--query-aip={','.join(fields)}", "--format=csv,noheader"


def parse_table(text: str) -> list[DeviceRow]:
    """Reads the table that `hl-smi` prints when it is given no arguments."""
    return read_smi_table(text, _COLUMNS)


def parse_query(text: str) -> list[DeviceRow]:
    """Reads the CSV answer to a query for the metrics."""
    return read_query_rows(text, _METRICS)


class HlSmi(PolledSource):
    """The `hl-smi` source."""

    vendor = "gaudi"
    tool = "hl-smi"
    forms = (ToolForm((), parse_table), ToolForm(_query(_METRICS), parse_query))
    other_commands = (_query(_DETAILS),)

    def describe(self, rows: list[DeviceRow]) -> list[Device]:
        """Lists the devices, with the UUIDs and module ids that a second query gives."""
        details = self.query_details(_query(_DETAILS), _DETAILS)
        return super().describe([_with_details(row, details.get(row.number, {})) for row in rows])


def _with_details(row: DeviceRow, details: dict[str, str]) -> DeviceRow:
    module_id = quantities.whole(details.get("module_id"))
    inventory = quantities.inventory_of(pci_address=quantities.pci_address(details.get("bus_id")))
    return row._replace(
        uuid=quantities.words(details.get("uuid")),
        mask_value=None if module_id is None else str(module_id),
        nodes=(f"/dev/accel/accel{row.number}", "/dev/accel"),
        inventory=inventory | row.inventory,
    )


SOURCES: dict[str, type[Source]] = {"hl-smi": HlSmi}


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies HABANA_VISIBLE_MODULES.

    The mask lists module ids. A module id is a slot on the baseboard, and is the same inside a container.
    """
    numbered = [device._replace(mask_variable=_MASK, mask_value=_module_id(device)) for device in devices]
    mask = host.mask_text(_MASK)
    if mask.lower() in ("", "all"):
        return select_numbered(numbered, None, host)
    if any(device.mask_value is None for device in devices):
        host.warn(f"hl-smi gave no module ids, so {_MASK} is read as device indexes")
    # Skip the entries for modules that this container was not given.
    present = {device.mask_value for device in numbered}
    entries = [entry for entry in mask.split(",") if entry.strip() in present]
    return select_numbered(numbered, ",".join(entries), host)


def _module_id(device: Device) -> str:
    return str(device.index) if device.mask_value is None else device.mask_value
