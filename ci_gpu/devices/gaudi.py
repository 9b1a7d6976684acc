"""Intel Gaudi accelerators, through `hl-smi`."""

from collections.abc import Sequence

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import read_query_rows
from ci_gpu.devices.common.masks import select_numbered
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import Row
from ci_gpu.devices.common.smi_table import read_smi_table
from ci_gpu.devices.common.tables import Column
from ci_gpu.devices.common.tool_source import Form
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection, Source
from ci_gpu.model.devices import Device

_MASK = "HABANA_VISIBLE_MODULES"
_COLUMNS = {
    "AIP": Column("number"),
    "Disp.A": Column("display"),
    "Volatile Uncorr. ECC": Column("uncorrected_errors"),
    "Volatile Uncor-Events": Column("uncorrected_errors"),  # from 1.20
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
    return f"--query-aip={','.join(fields)}", "--format=csv,noheader"


def parse_table(text: str) -> list[Row]:
    return read_smi_table(text, _COLUMNS)


def parse_query(text: str) -> list[Row]:
    return read_query_rows(text, _METRICS)


class HlSmi(PolledSource):
    vendor = "gaudi"
    tool = "hl-smi"
    forms = (Form((), parse_table), Form(_query(_METRICS), parse_query))
    other_commands = (_query(_DETAILS),)

    def describe(self, rows: list[Row]) -> list[Device]:
        details = self.query_details(_query(_DETAILS), _DETAILS)
        return super().describe([_detailed(row, details.get(row.number, {})) for row in rows])


def _detailed(row: Row, details: dict[str, str]) -> Row:
    module = quantities.whole(details.get("module_id"))
    return row._replace(
        uuid=quantities.words(details.get("uuid")),
        mask_value=None if module is None else str(module),
        nodes=(f"/dev/accel/accel{row.number}", "/dev/accel"),
        inventory=quantities.inventory_of(pci_address=quantities.pci_address(details.get("bus_id")))
        | row.inventory,
    )


SOURCES: dict[str, type[Source]] = {"hl-smi": HlSmi}


def select(devices: Sequence[Device], host: Host) -> Selection:
    """The mask holds module ids: places on the baseboard, which are the same inside a container."""
    mask = host.mask(_MASK)
    if (mask or "").strip().lower() in ("", "all"):
        mask = None
    if mask and any(device.mask_value is None for device in devices):
        host.warn(f"hl-smi gave no module ids, so {_MASK} is read as device indexes")
    numbered = [d._replace(mask_variable=_MASK, mask_value=d.mask_value or str(d.index)) for d in devices]
    if mask:  # it may also name modules that this container was not given
        present = {device.mask_value for device in numbered}
        mask = ",".join(entry for entry in mask.split(",") if entry.strip() in present)
    return select_numbered(numbered, mask, host)
