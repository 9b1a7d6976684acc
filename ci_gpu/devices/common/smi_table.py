"""The tables that follow nvidia-smi's. A vendor adds its own headings for the fields named here."""

import re

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.rows import Row, device_number
from ci_gpu.devices.common.tables import (
    PAIR,
    PHRASE,
    Column,
    Table,
    halves,
    process_lines,
    used_and_total_bytes,
    version_after,
)
from ci_gpu.model.devices import Process
from ci_gpu.model.metrics import Reading

_COLUMNS = {
    "Name": Column("name", PHRASE),
    "Bus-Id": Column("bus"),
    "Fan": Column("fan"),
    "Temp": Column("temperature"),
    "Perf": Column(),
    "Persistence-M": Column(),
    "Pwr:Usage/Cap": Column("power_and_limit", PAIR),
    "Memory-Usage": Column("memory", PAIR),
    "GPU-Util": Column("load"),
    "Compute M.": Column("compute_mode", PHRASE),
}
_METRICS = {"utilization": ("load",), "memory": ("memory",), "temperature": ("temperature",)}
_ENDS_WITH_MEMORY = re.compile(r"[^|]*\b(Memory|Usage|Usage\(MiB\))\s*(\||$)")


def read_smi_table(text: str, columns: dict[str, Column], runtime_label: str | None = None) -> list[Row]:
    processes = _processes(text)
    rows = []
    table = Table(_COLUMNS | columns, "number", _METRICS).read(text)
    for record in table.records:
        number = device_number(record.get("number"))
        draw, limit = halves(record.get("power_and_limit"))
        reading = Reading(
            "",
            quantities.percent(record.get("load")),
            *used_and_total_bytes(record.get("memory")),
            quantities.celsius(record.get("temperature")),
            quantities.watts(record.get("power", draw)),
            clock_mhz=quantities.megahertz(record.get("clock")),
        )
        inventory = quantities.inventory_of(
            driver_version=version_after("Driver(?: Version)?", text)
            or record.get("driver", "").lstrip("v")
            or None,
            runtime_version=version_after(runtime_label, text) if runtime_label else None,
            pci_address=quantities.pci_address(record.get("bus")),
            card_index=quantities.whole(record.get("card")),
            power_limit_w=quantities.power_limit_w(quantities.watts(limit)),
            fan_percent=quantities.fan_percent(quantities.percent(record.get("fan"))),
            compute_mode=_mode(record.get("compute_mode", "")),
            display_active={"On": True, "Off": False}.get(record.get("display", "")),
            sriov_function=True if quantities.whole(record.get("virtual_function")) is not None else None,
            vgpu={"Physical": False, "Virtual": True}.get(record.get("kind", "")),
        )
        rows.append(
            Row(
                number,
                quantities.words(record.get("name")),
                reading,
                inventory=inventory,
                processes=None if processes is None else processes.get(number, []),
                uncorrected_errors=quantities.whole(record.get("uncorrected_errors")),
                is_shared=record.get("slicing") == "Enabled",
                warnings=table.warnings,
            )
        )
    return rows


def _mode(cell: str) -> str | None:
    """From 1.20, hl-smi puts the share of memory in use under this heading."""
    return quantities.words(cell) if cell[:1].isalpha() else None


def _processes(text: str) -> dict[int, list[Process]] | None:
    """Rows such as `0  1234  python train.py  512MiB`, by device number. The command is not kept."""
    headings, rows = process_lines(text) or ("", [])
    before_pid = re.search(r"\s(?:GPU|AIP|Card|ID)((?:\s+[A-Z]{2})*)\s+PID\s", headings)
    if not before_pid or not _ENDS_WITH_MEMORY.match(headings, before_pid.end()):
        return None
    skipped = len(before_pid[1].split())
    pattern = re.compile(
        rf"(\d+)(?:\s+\S+){{{skipped}}}\s+(\d+|N/A)\s.*\s(\S*[\dA](?: ?[KMG]i?[Bb])?)", re.ASCII
    )
    found: dict[int, list[Process]] = {}
    for row in rows:
        match = pattern.fullmatch(row.strip("| \t"))
        if not match:
            return None
        if pid := quantities.whole(match[2]):
            found.setdefault(int(match[1]), []).append(Process(pid, quantities.size_bytes(match[3])))
    return found
