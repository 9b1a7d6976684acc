"""Cambricon MLUs, through the `cnmon` table."""

from collections.abc import Sequence

from ci_gpu.devices.common.masks import select_by
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.common.smi_table import read_smi_table
from ci_gpu.devices.common.tables import PHRASE, Column
from ci_gpu.devices.common.tool_source import ToolForm
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection, Source
from ci_gpu.model.devices import Device

# Version 4 also prints vMemory-Usage, in a separate cell. It is address space, so it is not read.
_COLUMNS = {
    "Card": Column("number"),
    "VF": Column("virtual_function"),
    "Firmware": Column(),
    "Inited": Column(),
    "Driver": Column("driver"),
    "Util": Column("load"),
    "Ecc-Error": Column(),
    "SR-IOV": Column(),
    "Mode": Column(),
    "Compute-Mode": Column("compute_mode", PHRASE),
}


def parse_table(text: str) -> list[DeviceRow]:
    """Reads the table that `cnmon` prints."""
    rows = read_smi_table(text, _COLUMNS)
    return [row._replace(nodes=(f"/dev/cambricon_dev{row.number}",)) for row in rows]


class Cnmon(PolledSource):
    """The `cnmon` source."""

    vendor = "cambricon"
    tool = "cnmon"
    forms = (ToolForm((), parse_table),)


SOURCES: dict[str, type[Source]] = {"cnmon": Cnmon}


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies MLU_VISIBLE_DEVICES."""
    return select_by(("MLU_VISIBLE_DEVICES",), devices, host)
