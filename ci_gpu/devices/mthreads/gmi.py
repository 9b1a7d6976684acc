"""The `mthreads-gmi` source. It reads JSON, and falls back on the table, which has no power figure."""

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import JsonObject, dig, objects, read_json
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import DeviceRow, device_number
from ci_gpu.devices.common.smi_table import read_smi_table
from ci_gpu.devices.common.tables import PAIR, Column
from ci_gpu.devices.common.tool_source import ToolForm
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading

_COLUMNS = {
    "ID": Column("number"),
    "PCIe": Column("bus"),
    "%GPU": Column("load"),
    "Mem": Column("memory", PAIR),
    "Device Type": Column("kind"),
    "MPC Capable": Column(),
}


def parse_json(text: str) -> list[DeviceRow]:
    """Reads the output of `mthreads-gmi -q --json`."""
    document = read_json(text)
    driver_version = quantities.words(dig(document, "driver version"))
    return [_row(gpu, driver_version) for gpu in objects(dig(document, "gpu"))]


def _row(gpu: JsonObject, driver_version: str | None) -> DeviceRow:
    reading = Reading(
        uuid="",
        utilization=quantities.percent(dig(gpu, "utilization", "gpu")),
        memory_used_bytes=quantities.size_bytes(dig(gpu, "fb memory usage", "used")),
        memory_total_bytes=quantities.size_bytes(dig(gpu, "fb memory usage", "total")),
        memory_free_bytes=quantities.size_bytes(dig(gpu, "fb memory usage", "free")),
        temperature_c=quantities.celsius(dig(gpu, "temperature", "gpu current temp")),
        power_w=quantities.watts(dig(gpu, "power readings", "power draw")),
    )
    limit_w = quantities.watts(dig(gpu, "power readings", "current power limit"))
    inventory = quantities.inventory_of(
        driver_version=driver_version,
        brand=quantities.words(gpu.get("product brand")),
        pci_address=quantities.pci_address(dig(gpu, "pci", "bus id")),
        power_limit_w=quantities.power_limit_w(limit_w),
    )
    name = quantities.words(gpu.get("product name"))
    uuid = quantities.words(gpu.get("gpu uuid"))
    return DeviceRow(device_number(gpu.get("index")), name, reading, uuid, inventory)


def parse_table(text: str) -> list[DeviceRow]:
    """Reads the table that `mthreads-gmi` prints when it is given no arguments."""
    return read_smi_table(text, _COLUMNS)


class Gmi(PolledSource):
    """The `mthreads-gmi` source."""

    vendor = "mthreads"
    tool = "mthreads-gmi"
    fills_in = True
    forms = (ToolForm(("-q", "--json"), parse_json), ToolForm((), parse_table))

    def describe(self, rows: list[DeviceRow]) -> list[Device]:
        """Lists the devices, with their nodes."""
        return super().describe([row._replace(nodes=(f"/dev/mtgpu.{row.number}",)) for row in rows])
