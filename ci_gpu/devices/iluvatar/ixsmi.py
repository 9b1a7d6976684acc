"""The `ixsmi` source. It reads CSV, and falls back on the tool's default text table."""

from functools import partial

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import read_query_rows
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.common.smi_table import read_smi_table
from ci_gpu.devices.common.tables import Column
from ci_gpu.devices.common.tool_source import ToolForm
from ci_gpu.model.devices import Device

_COLUMNS = {
    "GPU": Column("number"),
    "Clock-SM": Column("clock"),
    "Clock-Mem": Column(),
}  # the last is skipped
_BASIC = ("index", "name", "memory.total", "memory.used", "utilization.gpu", "temperature.gpu")
# The board's power is used, because a board with two chips reports power on only one of them.
_FULL = (*_BASIC, "uuid", "board.power.draw")
_DETAILS = ("index", "pci.bus_id", "driver_version")


def _query(fields: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the arguments that ask for these fields as CSV."""
    return f"--query-gpu={','.join(fields)}", "--format=csv,noheader"


def parse_table(text: str) -> list[DeviceRow]:
    """Reads the table that `ixsmi` prints when it is given no arguments."""
    return read_smi_table(text, _COLUMNS, runtime_label="CUDA Version")


_TABLE = ToolForm((), parse_table)  # only the table has the power limit


class Ixsmi(PolledSource):
    """The `ixsmi` source."""

    vendor = "iluvatar"
    tool = "ixsmi"
    fills_in = True  # it may supply metrics that the vendor's library lacks
    forms = (  # tried in this order
        ToolForm(_query(_FULL), partial(read_query_rows, asked=_FULL)),
        _TABLE,
        ToolForm(_query(_BASIC), partial(read_query_rows, asked=_BASIC)),
    )
    other_commands = (_query(_DETAILS),)  # also run by `doctor --capture`

    def describe(self, rows: list[DeviceRow]) -> list[Device]:
        """Lists the devices, with the facts that a second query and the table give."""
        details = self.query_details(_query(_DETAILS), _DETAILS)
        rows = self.with_inventory_of(_TABLE, rows)
        return super().describe([_with_details(row, details.get(row.number, {})) for row in rows])


def _with_details(row: DeviceRow, details: dict[str, str]) -> DeviceRow:
    inventory = quantities.inventory_of(
        pci_address=quantities.pci_address(details.get("pci.bus_id")),
        driver_version=quantities.words(details.get("driver_version")),
    )
    return row._replace(nodes=(f"/dev/iluvatar{row.number}",), inventory=inventory | row.inventory)
