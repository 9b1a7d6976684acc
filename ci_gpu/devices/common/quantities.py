"""Parses vendors' text and numbers into figures.

A value becomes None if it is not clearly a number in a known unit, or if no real device could report it.
"""

import re
from collections.abc import Iterable, Mapping
from typing import cast

from ci_gpu.devices.source import MetricValues
from ci_gpu.model.devices import Inventory
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import GIB, KIB, MIB

_QUANTITY = re.compile(r"(-?[0-9]{1,20}(?:\.[0-9]{1,40})?)\s*(\S*)")
_MAX_DIGITS = 20  # the length of the largest 64-bit number
_PCI_ADDRESS = re.compile(r"0{0,4}([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
# The placeholders that tools print for a missing value.
_PLACEHOLDER = re.compile(
    r"(?<![^\s/(])\[?(?:n/?a|--|nan|null|none|err!?|unknown(?: error)?|unsupported|unavailable"
    r"|not (?:support(?:ed)?|available|applicable))\]?(?![^\s/)])",
    re.IGNORECASE,
)
# Vendors write MB and mean MiB.
_BYTES = {"b": 1, "kb": KIB, "kib": KIB, "mb": MIB, "mib": MIB, "gb": GIB, "gib": GIB}

# The limits of plausible values. Sentinels such as 0x7FFF, 0xFFFF and 0xFFFFFFFF fall outside them.
_MIN_TEMPERATURE_C = -60
_MAX_TEMPERATURE_C = 200
_MAX_POWER_W = 6000
_MAX_POWER_OVER_LIMIT = 2.5  # a two-chip board may report its total power but only one chip's limit
_MAX_CLOCK_MHZ = 20_000
_MAX_FAN_PERCENT = 200
_MAX_MEMORY_BYTES = 1 << 46


def _quantity(value: object, scales: Mapping[str, float]) -> float | None:
    """Parses a number and its unit. `scales` has the factor for each unit that is allowed."""
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if match is None:
        return None
    number, unit = match.groups()
    return float(number) * scales[unit] if unit in scales else None


def _rounded(value: float | None) -> int | None:
    return None if value is None else round(value)


def percent(value: object) -> float | None:
    """Parses a percentage, such as `87` or `87 %`."""
    return _quantity(value, {"": 1, "%": 1})


def celsius(value: object) -> float | None:
    """Parses a temperature, such as `41` or `41C`."""
    return _quantity(value, {"": 1, "c": 1, "°c": 1})


def watts(value: object) -> float | None:
    """Parses a power, such as `70.5 W` or `70500mW`. A bare number is in watts."""
    return _quantity(value, {"": 1, "w": 1, "mw": 0.001})


def megahertz(value: object) -> int | None:
    """Parses a clock rate, such as `1410` or `1410 MHz`."""
    return _rounded(_quantity(value, {"": 1, "mhz": 1}))


def size_bytes(value: object, bare_unit: str = "mib") -> int | None:
    """Parses a size, such as `512MiB`. `bare_unit` is the unit of a number that has none of its own."""
    bare = {"": _BYTES[bare_unit.lower()]} if bare_unit.lower() in _BYTES else {}
    return _rounded(_quantity(value, _BYTES | bare))


def whole(value: object) -> int | None:
    """Parses a whole number that has no sign and no unit."""
    digits = str(value).strip()
    if len(digits) > _MAX_DIGITS:
        return None
    return int(digits) if digits.isascii() and digits.isdigit() else None


def words(value: object) -> str | None:
    """Returns a text such as a name, trimmed, or None if it is empty or a placeholder like N/A."""
    text = value.strip() if isinstance(value, str) else ""
    return None if with_plain_placeholders(text) in ("", "-", "/", "N/A") else text


def with_plain_placeholders(text: str) -> str:
    """Replaces each placeholder for a missing value with N/A, which is always a single word."""
    return _PLACEHOLDER.sub("N/A", text)


def pci_address(value: object) -> str | None:
    """Parses a PCI address into the form that sysfs uses, such as `0000:3b:00.0`."""
    match = _PCI_ADDRESS.fullmatch(str(value).strip().lower())
    return match[1] if match else None


def inventory_of(**facts: object) -> Inventory:
    """Makes an inventory from the keyword arguments, leaving out any that are None."""
    return cast(Inventory, {key: value for key, value in facts.items() if value is not None})


def true_or_unknown(sign: object) -> bool | None:
    """Returns True if `sign` is truthy, and otherwise None, since missing evidence does not prove False."""
    return True if sign else None


def sum_if_all_known(parts: Iterable[int | None]) -> int | None:
    """Returns the sum of the parts, or None if any of them is unknown."""
    total = 0
    for part in parts:
        if part is None:
            return None
        total += part
    return total


def valid_percent(value: float | None) -> float | None:
    """Returns a percentage if it lies between 0 and 100."""
    return value if value is not None and 0 <= value <= 100 else None


def power_limit_w(value: float | None, units_per_watt: float = 1) -> float | None:
    """Returns a power limit in watts, or None if it is implausible. Drivers report 0 for no limit."""
    if value is None:
        return None
    limit_w = value / units_per_watt
    return limit_w if 0 < limit_w < _MAX_POWER_W else None


def fan_percent(value: float | None) -> int | None:
    """Returns a fan speed, or None if it is implausible. NVML and similar libraries may exceed 100."""
    return round(value) if value is not None and 0 <= value < _MAX_FAN_PERCENT else None


def held_bytes(value: int | None) -> int | None:
    """Returns an amount of memory in use, or None if the value is a sentinel for "unknown"."""
    return value if value is not None and 0 <= value < _MAX_MEMORY_BYTES else None


def is_past_limit(power_w: float, inventory: Inventory) -> bool:
    """Whether a power draw is so far above the card's limit that it must be a bad reading."""
    limit_w = max(inventory.get("power_limit_w", 0), inventory.get("default_power_limit_w", 0))
    return 0 < limit_w * _MAX_POWER_OVER_LIMIT < power_w


def plausible_sensors(metrics: MetricValues) -> MetricValues:
    """Returns the metrics without any implausible or missing values."""
    checked = plausible(Reading("", **metrics))
    return {name: value for name in metrics if (value := getattr(checked, name)) is not None}


def plausible(reading: Reading) -> Reading:
    """Returns the reading with implausible figures set to None, and with the free memory filled in."""
    used_bytes, total_bytes, free_bytes = _plausible_memory(reading)
    temperature_c = reading.temperature_c
    if temperature_c is not None and not _MIN_TEMPERATURE_C < temperature_c < _MAX_TEMPERATURE_C:
        temperature_c = None
    power_w = reading.power_w
    if power_w is not None and not 0 < power_w < _MAX_POWER_W:  # a device that answers never draws 0 W
        power_w = None
    clock_mhz = reading.clock_mhz
    if clock_mhz is not None and not 0 <= clock_mhz < _MAX_CLOCK_MHZ:
        clock_mhz = None
    energy_j = None if reading.energy_j == 0 else reading.energy_j  # cards without a counter give 0
    # Build the tuple by position, since this runs for each sensor at each tick and `_replace` is slower.
    checked = (
        reading.uuid,
        valid_percent(reading.utilization),
        used_bytes,
        total_bytes,
        temperature_c,
        power_w,
        free_bytes,
        energy_j,
        clock_mhz,
    )
    return Reading._make(checked + reading[len(checked) :])


def _plausible_memory(reading: Reading) -> tuple[int | None, int | None, int | None]:
    """Returns the used, total and free bytes, with None for any value that is inconsistent."""
    used = reading.memory_used_bytes
    total = reading.memory_total_bytes
    if total is None:
        return held_bytes(used), None, None
    if not 0 < total < _MAX_MEMORY_BYTES:
        return None, None, None
    if used is None or not 0 <= used <= total:
        return None, total, None
    free = reading.memory_free_bytes
    if free is None or not 0 <= free <= total:
        free = total - used
    return used, total, free
