"""Reads what nvidia-smi prints. Cells are read by position, because its header renames fields."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.devices.common import quantities
from ci_gpu.devices.nvidia.throttling import throttle_reasons
from ci_gpu.model.devices import Health, Inventory, Process, RecoveryAction
from ci_gpu.model.metrics import Reading, Status

Cells = Mapping[str, str]

MAIN_FIELDS = ("utilization.gpu", "memory.used")
_RECOVERY_ACTIONS: dict[str, RecoveryAction] = {
    "none": "none",
    "reset": "reset",
    "gpu reset": "reset",
    "bus reset": "reset",
    "reboot": "reboot",
    "node reboot": "reboot",
    "system reboot": "reboot",
    "drain and reset": "drain_and_reset",
}
_STATUSES: dict[str, Status] = {  # the gravest first
    "gpu is lost": "lost",
    "gpu requires reset": "lost",
    "insufficient permissions": "denied",
    "unknown error": "error",
}
_GPU_LINE = re.compile(r"GPU ([0-9]{1,4}): (.*) \(UUID: (\S+)\)")
_SLICE_LINE = re.compile(r"MIG (\S+) +Device +([0-9]{1,4}): \(UUID: (\S+)\)")
_NO_HANDLE_LINE = re.compile(r"Unable to determine the device handle for (?:GPU ?([0-9]{1,4}):\s)?", re.I)


class Listed(NamedTuple):
    """A line of `nvidia-smi -L`. A GPU that the tool could not open has neither name nor UUID."""

    number: int
    name: str | None = None  # for a slice, its profile
    uuid: str | None = None
    slices: tuple["Listed", ...] = ()


def parse_listing(text: str) -> list[Listed]:
    gpus: list[Listed] = []
    for line in map(str.strip, text.splitlines()):
        if match := _GPU_LINE.fullmatch(line):
            gpus.append(Listed(int(match[1]), match[2], quantities.words(match[3])))
        elif (match := _SLICE_LINE.fullmatch(line)) and gpus:
            gpus[-1] = gpus[-1]._replace(slices=(*gpus[-1].slices, Listed(int(match[2]), match[1], match[3])))
        elif match := _NO_HANDLE_LINE.match(line):  # older drivers name the bus and not the number
            gpus.append(Listed(int(match[1]) if match[1] else gpus[-1].number + 1 if gpus else 0))
    return gpus


def parse_row(line: str, fields: Sequence[str]) -> Cells | None:
    """None for what is not a row of these fields, such as a notice between rounds."""
    cells = line.split(",")
    return dict(zip(fields, map(str.strip, cells), strict=True)) if len(cells) == len(fields) else None


def parse_rows(text: str, fields: Sequence[str]) -> list[Cells]:
    return [row for line in text.splitlines() if (row := parse_row(line, fields))]


def refused_field(text: str) -> str | None:
    match = re.search(r'Field "([^"]+)" is not a valid field', text)
    return match[1] if match else None


def status_of(*cells: str) -> Status | None:
    complaints = {cell.strip("[]").lower() for cell in cells}
    return next((status for words, status in _STATUSES.items() if words in complaints), None)


def to_reading(uuid: str, cells: Cells, limits: Inventory | None = None) -> Reading:
    """Units are optional, and whatever is not a number is absent."""
    utilization = quantities.percent(cells.get("utilization.gpu"))
    bits = re.fullmatch(r"0x[0-9A-Fa-f]{1,16}", cells.get("clocks_throttle_reasons.active", ""))
    free_bytes = quantities.size_bytes(cells.get("memory.free"))
    clock_mhz = quantities.megahertz(cells.get("clocks.current.sm"))
    reading = quantities.plausible(
        Reading(
            uuid,
            utilization,
            quantities.size_bytes(cells.get("memory.used")),
            quantities.size_bytes(cells.get("memory.total")),
            quantities.celsius(cells.get("temperature.gpu")),
            quantities.watts(cells.get("power.draw")),
            free_bytes,
            clock_mhz=clock_mhz,
            throttle_reasons=throttle_reasons(
                int(bits[0], 16) if bits else None, utilization, clock_mhz, limits or {}
            ),
            status=status_of(*(cells.get(field, "") for field in MAIN_FIELDS)),
        )
    )
    if reading.status == "error" and (utilization, reading.memory_used_bytes) != (None, None):
        reading = reading._replace(status=None)  # the tool says the same of a call that a sandbox blocks
    # Total less used is not free here: the driver reserves some.
    return reading._replace(memory_free_bytes=None) if free_bytes is None else reading


def to_inventory(cells: Cells) -> Inventory:
    def text(field: str) -> str | None:
        cell = cells.get(field, "")
        return None if cell.startswith("[") or status_of(cell) else quantities.words(cell)

    def limit_w(field: str) -> float | None:
        return quantities.power_limit_w(quantities.watts(cells.get(field)))

    fan_percent = quantities.percent(cells.get("fan.speed"))
    return quantities.inventory_of(
        driver_version=text("driver_version"),
        compute_capability=text("compute_cap"),
        compute_mode=text("compute_mode"),
        power_limit_w=limit_w("enforced.power.limit") or limit_w("power.limit"),
        default_power_limit_w=limit_w("power.default_limit"),
        fan_percent=None if fan_percent is None else round(fan_percent),
        display_active={"Enabled": True, "Disabled": False}.get(cells.get("display_active", "")),
    )


def to_health(uuid: str, cells: Cells) -> Health:
    def is_set(field: str) -> bool | None:
        return {"yes": True, "1": True, "no": False, "0": False}.get(cells.get(field, "").lower())

    action = cells.get("gpu_recovery_action", "").lower()
    is_action = action[:1].isalpha() and action != "n/a" and not status_of(action)
    recovery_action = _RECOVERY_ACTIONS.get(action, "other") if is_action else None
    return Health(
        uuid,
        quantities.whole(cells.get("ecc.errors.uncorrected.volatile.total")),
        quantities.whole(cells.get("ecc.errors.corrected.volatile.total")),
        is_set("remapped_rows.pending"),
        is_set("remapped_rows.failure"),
        "reset" if needs_reset(cells) else recovery_action,
        is_lost=any("gpu is lost" in cell.lower() for cell in cells.values()) or None,
    )


def needs_reset(cells: Cells) -> bool:
    return any("gpu requires reset" in cell.lower() for cell in cells.values())


def to_process(cells: Cells) -> Process | None:
    """In a PID namespace many drivers say that a process holds 0."""
    pid = quantities.whole(cells.get("pid"))
    return Process(pid, quantities.size_bytes(cells.get("used_gpu_memory")) or None) if pid else None
