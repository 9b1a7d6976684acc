"""The `npu-smi info` table, and `hccn_tool` for the RoCE port."""

import re
from collections.abc import Iterator

from ci_gpu.devices.ascend.errors import with_likely_cause
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.locate import find_tool
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import Row, UnknownLayout, device_number
from ci_gpu.devices.common.tables import (
    PAIR,
    Column,
    Record,
    Table,
    process_lines,
    used_and_total_bytes,
    version_after,
)
from ci_gpu.devices.common.tool_source import Form
from ci_gpu.devices.common.tools import run_tool
from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.settings import timeouts

_TABLE = Table(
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
_PROCESS = r"\|\s*(\d+)(?:\s+(\d+))?\s*\|\s*(\d+)\s*\|.*\|\s*(\S+)\s*\|"
_ALARMS = ("warning", "alarm", "critical")
_HCCN_TOOLS = ("hccn_tool", "/usr/local/Ascend/driver/tools/hccn_tool")
_ROCE_FIELDS = {"ipaddr": "roce_address", "netmask": "roce_netmask", "default gateway": "roce_gateway"}


def parse_table(text: str) -> list[Row]:
    table = _TABLE.read(text)
    records = table.records
    unknown = " ".join(table.unknown_headings).lower()
    # These columns are optional, so one that has only been renamed would be taken for absent.
    if re.search(r"\b(chip|device|phy|logic|id)", unknown) and "number" not in table.fields:
        raise UnknownLayout("an unknown heading may be the one that numbers the chips")
    if "hbm" in unknown and "hbm" not in table.fields:
        records = [{**record, "hbm": ""} for record in records]  # DDR is not what a job fills on such a chip
        table = table._replace(lost=(*table.lost, "memory"))
    # HAMi slices a chip by preloading a library, which announces itself above the table.
    sliced = "/hami-" in text.partition("+--")[0]
    processes = _processes(text)
    driver_version = version_after("Version", text)
    return [_row(r, sliced, processes, driver_version)._replace(warnings=table.warnings) for r in records]


def _row(
    record: Record,
    sliced: bool,
    processes: dict[tuple[int, int], list[Process]] | None,
    driver_version: str | None,
) -> Row:
    card = device_number(record.get("card"))
    chip = device_number(record.get("chip", 0))
    number = device_number(record.get("number", card))
    name = quantities.words(record.get("name"))
    health = record.get("health", "").lower()
    virtual = sliced or is_virtual(name)
    reading = Reading(
        "",
        None
        if virtual
        else quantities.percent(record.get("load")),  # a virtual NPU shows 0 however busy it is
        *used_and_total_bytes(record.get("hbm", record.get("ddr"))),
        quantities.celsius(record.get("temperature")),
        None if virtual else quantities.watts(record.get("power")),  # that is the whole chip's
    )
    inventory = quantities.inventory_of(
        driver_version=driver_version,
        card_index=card,
        chip_index=chip,
        pci_address=quantities.pci_address(record.get("bus")),
        vgpu=virtual or None,
    )
    return Row(
        number,
        name,
        reading,
        inventory=inventory,
        nodes=(f"/dev/davinci{number}",),
        processes=None if processes is None else processes.get((card, chip), []),
        alarm=health if health in _ALARMS else "" if health == "ok" else None,
    )


def is_virtual(name: str | None) -> bool:
    """A virtual NPU is named after its template, as in 310Pvir04."""
    return "vir" in (name or "")


def _processes(text: str) -> dict[tuple[int, int], list[Process]] | None:
    headings, lines = process_lines(text) or ("", [])
    if not (known := _PROCESS_HEADINGS.match(headings)):
        return None
    later_cells = headings[known.end() :].count("|") - 1  # such as "Process id in container"
    matches = [re.fullmatch(_PROCESS + r"[^|]*\|" * later_cells, line.strip(), re.ASCII) for line in lines]
    if None in matches:
        return None
    found: dict[tuple[int, int], list[Process]] = {}
    for card, chip, pid, memory in (match.groups("0") for match in matches if match):
        found.setdefault((int(card), int(chip)), []).append(Process(int(pid), quantities.size_bytes(memory)))
    return found


def parse_roce(text: str) -> Inventory:
    pairs = re.findall(rf"({'|'.join(_ROCE_FIELDS)}):\s*(\d+(?:\.\d+){{3}})", text)
    return quantities.inventory_of(**{_ROCE_FIELDS[key]: address for key, address in pairs})


class NpuSmi(PolledSource):
    vendor = "ascend"
    tool = "npu-smi"
    forms = (Form(("info",), parse_table),)
    fills_in = True

    def explain(self, complaint: str) -> str:
        return with_likely_cause(complaint)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        yield from super().inventory(device)
        tool = next(filter(None, (find_tool(name, self.host.environ) for name in _HCCN_TOOLS)), None)
        for setting in ("-ip", "-gateway") if tool else ():
            command = (str(tool), "-i", str(device.index), setting, "-g")
            try:
                yield parse_roce(run_tool(command, self.host.environ, timeouts.QUICK_TOOL_S).stdout)
            except SourceError:
                return
