"""`mthreads-gmi`, as JSON or else as its table, which has no power."""

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import dig, objects, read_json
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import Row, device_number
from ci_gpu.devices.common.smi_table import read_smi_table
from ci_gpu.devices.common.tables import PAIR, Column
from ci_gpu.devices.common.tool_source import Form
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


def parse_json(text: str) -> list[Row]:
    document = read_json(text)
    return [
        Row(
            device_number(gpu.get("index")),
            quantities.words(gpu.get("product name")),
            Reading(
                "",
                quantities.percent(dig(gpu, "utilization", "gpu")),
                quantities.size_bytes(dig(gpu, "fb memory usage", "used")),
                quantities.size_bytes(dig(gpu, "fb memory usage", "total")),
                quantities.celsius(dig(gpu, "temperature", "gpu current temp")),
                quantities.watts(dig(gpu, "power readings", "power draw")),
                quantities.size_bytes(dig(gpu, "fb memory usage", "free")),
            ),
            quantities.words(gpu.get("gpu uuid")),
            quantities.inventory_of(
                driver_version=quantities.words(dig(document, "driver version")),
                brand=quantities.words(gpu.get("product brand")),
                pci_address=quantities.pci_address(dig(gpu, "pci", "bus id")),
                power_limit_w=quantities.power_limit_w(
                    quantities.watts(dig(gpu, "power readings", "current power limit"))
                ),
            ),
        )
        for gpu in objects(dig(document, "gpu"))
    ]


def parse_table(text: str) -> list[Row]:
    return read_smi_table(text, _COLUMNS)


class Gmi(PolledSource):
    vendor = "mthreads"
    tool = "mthreads-gmi"
    fills_in = True
    forms = (Form(("-q", "--json"), parse_json), Form((), parse_table))

    def describe(self, rows: list[Row]) -> list[Device]:
        return super().describe([row._replace(nodes=(f"/dev/mtgpu.{row.number}",)) for row in rows])
