"""Reads the tables that are modelled on nvidia-smi's."""

import re

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.rows import DeviceRow, device_number
from ci_gpu.devices.common.tables import (
    PAIR,
    PHRASE,
    Column,
    Record,
    TableReader,
    halves,
    process_lines,
    used_and_total_bytes,
    version_after,
)
from ci_gpu.model.devices import Inventory, Process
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


def read_smi_table(
    text: str, columns: dict[str, Column], runtime_label: str | None = None
) -> list[DeviceRow]:
    """Reads a table of devices, and the table of processes below it.

    `columns` adds the vendor's own headings for the fields that this module reads. `runtime_label` is the
    text that precedes the runtime's version in the title, such as "CUDA Version".
    """
    processes = _processes(text)
    table = TableReader(_COLUMNS | columns, "number", _METRICS).read(text)
    versions = quantities.inventory_of(
        driver_version=version_after("Driver(?: Version)?", text),
        runtime_version=version_after(runtime_label, text) if runtime_label else None,
    )
    rows = []
    for record in table.records:
        number = device_number(record.get("number"))
        row = DeviceRow(
            number,
            quantities.words(record.get("name")),
            _reading(record),
            inventory=_inventory(record) | versions,
            processes=None if processes is None else processes.get(number, []),
            uncorrected_errors=quantities.whole(record.get("uncorrected_errors")),
            is_shared=record.get("slicing") == "Enabled",
            warnings=table.warnings,
        )
        rows.append(row)
    return rows


def _reading(record: Record) -> Reading:
    used_bytes, total_bytes = used_and_total_bytes(record.get("memory"))
    power_draw, _ = halves(record.get("power_and_limit"))
    return Reading(
        uuid="",
        utilization=quantities.percent(record.get("load")),
        memory_used_bytes=used_bytes,
        memory_total_bytes=total_bytes,
        temperature_c=quantities.celsius(record.get("temperature")),
        power_w=quantities.watts(record.get("power", power_draw)),
        clock_mhz=quantities.megahertz(record.get("clock")),
    )


def _inventory(record: Record) -> Inventory:
    _, power_limit = halves(record.get("power_and_limit"))
    virtual_function = quantities.whole(record.get("virtual_function"))
    return quantities.inventory_of(
        driver_version=record.get("driver", "").lstrip("v") or None,
        pci_address=quantities.pci_address(record.get("bus")),
        card_index=quantities.whole(record.get("card")),
        power_limit_w=quantities.power_limit_w(quantities.watts(power_limit)),
        fan_percent=quantities.fan_percent(quantities.percent(record.get("fan"))),
        compute_mode=_compute_mode(record.get("compute_mode", "")),
        display_active={"On": True, "Off": False}.get(record.get("display", "")),
        sriov_function=quantities.true_or_unknown(virtual_function is not None),
        vgpu={"Physical": False, "Virtual": True}.get(record.get("kind", "")),
    )


def _compute_mode(cell: str) -> str | None:
    """Reads the compute mode. Numbers are ignored, as hl-smi 1.20 and later print memory use here."""
    return quantities.words(cell) if cell[:1].isalpha() else None


def _processes(text: str) -> dict[int, list[Process]] | None:
    """Reads rows such as `0  1234  python train.py  512MiB`, and returns the processes by device number.

    The command is not kept. Returns None if the table is missing or is laid out in another way.
    """
    headings, rows = process_lines(text)
    before_pid = re.search(r"\s(?:GPU|AIP|Card|ID)((?:\s+[A-Z]{2})*)\s+PID\s", headings)
    if not before_pid or not _ENDS_WITH_MEMORY.match(headings, before_pid.end()):
        return None
    skipped = len(before_pid[1].split())  # columns such as GI and CI, between the device and the pid
    pattern = re.compile(
        rf"(\d+)(?:\s+\S+){{{skipped}}}\s+(\d+|N/A)\s.*\s(\S*[\dA](?: ?[KMG]i?[Bb])?)", re.ASCII
    )
    found: dict[int, list[Process]] = {}
    for row in rows:
        match = pattern.fullmatch(row.strip("| \t"))
        if not match:
            return None
        number, pid_text, size = match.groups()
        if pid := quantities.whole(pid_text):
            found.setdefault(int(number), []).append(Process(pid, quantities.size_bytes(size)))
    return found
