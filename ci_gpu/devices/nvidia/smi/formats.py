"""Reads what nvidia-smi prints. Cells are read by position, because its header renames fields."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.devices.common import quantities
from ci_gpu.devices.nvidia.throttling import throttle_reasons
from ci_gpu.model.devices import Health, Inventory, Process, RecoveryAction
from ci_gpu.model.metrics import Reading, Status

Cells = Mapping[str, str]  # one row's values, by field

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
_STATUSES: dict[str, Status] = {  # the most serious first
    "gpu is lost": "lost",
    "gpu requires reset": "lost",
    "insufficient permissions": "denied",
    "unknown error": "error",
}
_GPU_LINE = re.compile(r"GPU ([0-9]{1,4}): (.*) \(UUID: (\S+)\)")
_SLICE_LINE = re.compile(r"MIG (\S+) +Device +([0-9]{1,4}): \(UUID: (\S+)\)")
_NO_HANDLE_LINE = re.compile(r"Unable to determine the device handle for (?:GPU ?([0-9]{1,4}):\s)?", re.I)


class ListedGpu(NamedTuple):
    """A line of `nvidia-smi -L`. A GPU that the tool could not open has neither name nor UUID."""

    number: int
    name: str | None = None  # for a slice, its profile
    uuid: str | None = None
    slices: tuple["ListedGpu", ...] = ()


def parse_listing(text: str) -> list[ListedGpu]:
    """Reads the output of `nvidia-smi -L`."""
    gpus: list[ListedGpu] = []
    for line in map(str.strip, text.splitlines()):
        if match := _GPU_LINE.fullmatch(line):
            number, name, uuid = match.groups()
            gpus.append(ListedGpu(int(number), name, quantities.words(uuid)))
        elif match := _NO_HANDLE_LINE.match(line):
            next_number = gpus[-1].number + 1 if gpus else 0  # older drivers print only the PCI address
            gpus.append(ListedGpu(int(match[1]) if match[1] else next_number))
        elif gpus and (match := _SLICE_LINE.fullmatch(line)):
            profile, number, uuid = match.groups()
            gpus[-1] = gpus[-1]._replace(slices=(*gpus[-1].slices, ListedGpu(int(number), profile, uuid)))
    return gpus


def parse_row(line: str, fields: Sequence[str]) -> Cells | None:
    """Reads a CSV line of these fields. Returns None for any other line, such as a notice."""
    cells = line.split(",")
    return dict(zip(fields, map(str.strip, cells), strict=True)) if len(cells) == len(fields) else None


def parse_rows(text: str, fields: Sequence[str]) -> list[Cells]:
    """Reads each CSV line of these fields, and skips all other lines."""
    return [row for line in text.splitlines() if (row := parse_row(line, fields))]


def refused_field(text: str) -> str | None:
    """Returns the field that the tool rejected as unknown, or None if there is no such field."""
    match = re.search(r'Field "([^"]+)" is not a valid field', text)
    return match[1] if match else None


def status_of(*cells: str) -> Status | None:
    """Returns the most serious status named in these cells, such as "lost" for `[GPU is lost]`."""
    complaints = {cell.strip("[]").lower() for cell in cells}
    return next((status for words, status in _STATUSES.items() if words in complaints), None)


def to_reading(uuid: str, cells: Cells, limits: Inventory) -> Reading:
    """Converts a row to a reading. Units are optional, and non-numeric values become None."""
    utilization = quantities.percent(cells.get("utilization.gpu"))
    free_bytes = quantities.size_bytes(cells.get("memory.free"))
    clock_mhz = quantities.megahertz(cells.get("clocks.current.sm"))
    hexadecimal = re.fullmatch(r"0x[0-9A-Fa-f]{1,16}", cells.get("clocks_throttle_reasons.active", ""))
    throttle_bits = int(hexadecimal[0], 16) if hexadecimal else None
    reading = Reading(
        uuid,
        utilization=utilization,
        memory_used_bytes=quantities.size_bytes(cells.get("memory.used")),
        memory_total_bytes=quantities.size_bytes(cells.get("memory.total")),
        temperature_c=quantities.celsius(cells.get("temperature.gpu")),
        power_w=quantities.watts(cells.get("power.draw")),
        memory_free_bytes=free_bytes,
        clock_mhz=clock_mhz,
        throttle_reasons=throttle_reasons(throttle_bits, utilization, clock_mhz, limits),
        status=status_of(*(cells.get(field, "") for field in MAIN_FIELDS)),
    )
    reading = quantities.plausible(reading)
    has_a_figure = utilization is not None or reading.memory_used_bytes is not None
    if reading.status == "error" and has_a_figure:
        # The GPU answered, so it is healthy. The tool also prints "unknown error" for a call that a sandbox
        # blocks.
        reading = reading._replace(status=None)
    if free_bytes is None:
        # Do not derive free memory as total minus used, because the driver reserves some memory.
        reading = reading._replace(memory_free_bytes=None)
    return reading


def to_inventory(cells: Cells) -> Inventory:
    """Reads the fixed facts in a row."""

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
    """Reads the error counts, the row remaps and the recovery action in a row."""

    def is_set(field: str) -> bool | None:
        return {"yes": True, "1": True, "no": False, "0": False}.get(cells.get(field, "").lower())

    is_lost = any("gpu is lost" in cell.lower() for cell in cells.values())
    return Health(
        uuid,
        uncorrected_errors=quantities.whole(cells.get("ecc.errors.uncorrected.volatile.total")),
        corrected_errors=quantities.whole(cells.get("ecc.errors.corrected.volatile.total")),
        remap_pending=is_set("remapped_rows.pending"),
        remap_failed=is_set("remapped_rows.failure"),
        recovery_action=_recovery_action(cells),
        is_lost=quantities.true_or_unknown(is_lost),
    )


def _recovery_action(cells: Cells) -> RecoveryAction | None:
    if needs_reset(cells):
        return "reset"
    action = cells.get("gpu_recovery_action", "").lower()
    is_placeholder = action == "n/a" or not action[:1].isalpha()
    if is_placeholder or status_of(action):
        return None
    return _RECOVERY_ACTIONS.get(action, "other")


def needs_reset(cells: Cells) -> bool:
    """Whether any cell of the row says that the GPU requires a reset."""
    return any("gpu requires reset" in cell.lower() for cell in cells.values())


def to_process(cells: Cells) -> Process | None:
    """Reads a row of `--query-compute-apps`. Returns None if it has no pid."""
    pid = quantities.whole(cells.get("pid"))
    if not pid:
        return None
    size_bytes = quantities.size_bytes(cells.get("used_gpu_memory"))
    # In a PID namespace, many drivers report 0 for a size that they do not know.
    return Process(pid, None if size_bytes == 0 else size_bytes)
