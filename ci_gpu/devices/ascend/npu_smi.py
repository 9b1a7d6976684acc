"""The `npu-smi info` table, and `hccn_tool` for the RoCE port."""

import re
from collections.abc import Iterator

from ci_gpu.devices.ascend.errors import with_likely_cause
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.locate import find_first_tool
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import DeviceRow, UnknownLayout, device_number
from ci_gpu.devices.common.tables import (
    PAIR,
    Column,
    Record,
    TableReader,
    process_lines,
    used_and_total_bytes,
    version_after,
)
from ci_gpu.devices.common.tool_source import ToolForm
from ci_gpu.devices.common.tools import run_tool
from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.settings import timeouts

_TABLE = TableReader(
    {
        "NPU": Column("card"),
        "NPU ID": Column("card"),
        "Name": Column("name"),
        "Health": Column("health"),
        "Power(W)": Column("power"),
        "Temp(C)": Column("temperature"),
        "Hugepages-Usage(page)": Column(None, PAIR),
        "Chip": Column("chip"),
        "Device": Column("number"),
        "Phy-ID": Column("number"),
        "Bus-Id": Column("bus"),
        "AICore(%)": Column("load"),
        "NPU Util(%)": Column("load"),
        "Memory-Usage(MB)": Column("ddr", PAIR),
        "HBM-Usage(MB)": Column("hbm", PAIR),
    },
    key="card",
    metrics={
        "utilization": ("load",),
        "memory": ("hbm", "ddr"),
        "temperature": ("temperature",),
        "power": ("power",),
    },
)
_PROCESS_HEADINGS = re.compile(
    r"\s*\| NPU\s+(ID|Chip)\s*\| Process id\s*\| Process name\s*\| Process memory\(MB\)"
)
# The groups are the card, the chip if the table has it, the pid and the memory.
_PROCESS = r"\|\s*(\d+)(?:\s+(\d+))?\s*\|\s*(\d+)\s*\|.*\|\s*(\S+)\s*\|"
_ALARMS = {"ok": "", "warning": "warning", "alarm": "alarm", "critical": "critical"}  # by the Health cell
_HCCN_TOOLS = ("hccn_tool", "/usr/local/Ascend/driver/tools/hccn_tool")
_ROCE_FIELDS = {"ipaddr": "roce_address", "netmask": "roce_netmask", "default gateway": "roce_gateway"}


def parse_table(text: str) -> list[DeviceRow]:
    """Reads the tables that `npu-smi info` prints."""
    table = _TABLE.read(text)
    records = table.records
    unknown = " ".join(table.unknown_headings).lower()
    # These columns are optional, so a renamed column would be mistaken for a missing one. Reject the table
    # instead.
    if re.search(r"\b(chip|device|phy|logic|id)", unknown) and "number" not in table.fields:
        raise UnknownLayout("an unknown heading may be the one that numbers the chips")
    numbering_fields = table.fields & {"chip", "number"}
    if any(not numbering_fields.issubset(record) for record in records):
        # Falling back on the card's number could identify the wrong chip.
        raise UnknownLayout("a row's chip number cannot be read")
    if "hbm" in unknown and "hbm" not in table.fields:
        # Report memory as unknown. Do not fall back on DDR, since jobs on this chip use HBM.
        records = [{**record, "hbm": ""} for record in records]
        table = table._replace(missing_metrics=(*table.missing_metrics, "memory"))
    # HAMi slices a chip by preloading a library, which announces itself above the table.
    is_sliced = "/hami-" in text.partition("+--")[0]
    processes = _processes(text)
    driver_version = version_after("Version", text)
    rows = [_row(record, is_sliced, processes, driver_version) for record in records]
    return [row._replace(warnings=table.warnings) for row in rows]


def _row(
    record: Record,
    is_sliced: bool,
    processes: dict[tuple[int, int], list[Process]] | None,
    driver_version: str | None,
) -> DeviceRow:
    card = device_number(record.get("card"))
    chip = device_number(record.get("chip", 0))
    number = device_number(record.get("number", card))
    name = quantities.words(record.get("name"))
    health = record.get("health", "").lower()
    virtual = is_sliced or is_virtual(name)
    used_bytes, total_bytes = used_and_total_bytes(record.get("hbm", record.get("ddr")))
    reading = Reading(
        uuid="",
        utilization=quantities.percent(record.get("load")),
        memory_used_bytes=used_bytes,
        memory_total_bytes=total_bytes,
        temperature_c=quantities.celsius(record.get("temperature")),
        power_w=quantities.watts(record.get("power")),
    )
    if virtual:  # a virtual NPU always shows a load of 0, and the whole chip's power
        reading = reading._replace(utilization=None, power_w=None)
    inventory = quantities.inventory_of(
        driver_version=driver_version,
        card_index=card,
        chip_index=chip,
        pci_address=quantities.pci_address(record.get("bus")),
        vgpu=quantities.true_or_unknown(virtual),
    )
    return DeviceRow(
        number,
        name,
        reading,
        inventory=inventory,
        nodes=(f"/dev/davinci{number}",),
        processes=None if processes is None else processes.get((card, chip), []),
        alarm=_ALARMS.get(health),
    )


def is_virtual(name: str | None) -> bool:
    """Whether the name is that of a virtual NPU, which is named after its template, as in 310Pvir04."""
    return "vir" in (name or "")


def _processes(text: str) -> dict[tuple[int, int], list[Process]] | None:
    """Returns the processes by card and chip, or None if their table is missing or laid out another way."""
    headings, lines = process_lines(text)
    known = _PROCESS_HEADINGS.match(headings)
    if known is None:
        return None
    later_cell_count = headings[known.end() :].count("|") - 1  # such as "Process id in container"
    pattern = re.compile(_PROCESS + r"[^|]*\|" * later_cell_count, re.ASCII)
    found: dict[tuple[int, int], list[Process]] = {}
    for line in lines:
        match = pattern.fullmatch(line.strip())
        if match is None:
            return None
        card, chip, pid, memory = match.groups(default="0")  # without a chip column, the chip is 0
        found.setdefault((int(card), int(chip)), []).append(Process(int(pid), quantities.size_bytes(memory)))
    return found


def parse_roce(text: str) -> Inventory:
    """Reads the addresses that `hccn_tool` prints."""
    pairs = re.findall(rf"({'|'.join(_ROCE_FIELDS)}):\s*(\d+(?:\.\d+){{3}})", text)
    return quantities.inventory_of(**{_ROCE_FIELDS[key]: address for key, address in pairs})


class NpuSmi(PolledSource):
    """The `npu-smi` source."""

    vendor = "ascend"
    tool = "npu-smi"
    forms = (ToolForm(("info",), parse_table),)
    fills_in = True

    def explain(self, complaint: str) -> str:
        """Adds the usual cause of the driver's error code."""
        return with_likely_cause(complaint)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the usual facts, and the addresses of the chip's RoCE port if `hccn_tool` is installed."""
        yield from super().inventory(device)
        tool = find_first_tool(_HCCN_TOOLS, self.host.environ)
        if tool is None:
            return
        for setting in ("-ip", "-gateway"):
            command = (tool, "-i", str(device.index), setting, "-g")
            try:
                output = run_tool(command, self.host.environ, timeouts.QUICK_TOOL_S)
            except SourceError:
                return
            yield parse_roce(output.stdout)
