"""Vendors' text and numbers as figures. What is not plainly a figure in a known unit is None."""

import re
from collections.abc import Mapping
from typing import cast

from ci_gpu.devices.source import MetricValues
from ci_gpu.model.devices import Inventory
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import GIB, KIB, MIB

_QUANTITY = re.compile(r"(-?[0-9]{1,20}(?:\.[0-9]{1,40})?)\s*(\S*)")
_PCI_ADDRESS = re.compile(r"0{0,4}([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_NOTHING = re.compile(
    r"(?<![^\s/(])\[?(?:n/?a|--|nan|null|none|err!?|unknown(?: error)?|unsupported|unavailable"
    r"|not (?:support(?:ed)?|available|applicable))\]?(?![^\s/)])",
    re.IGNORECASE,
)
# Vendors write MB and mean MiB.
_BYTES = {"b": 1, "kb": KIB, "kib": KIB, "mb": MIB, "mib": MIB, "gb": GIB, "gib": GIB}

# Sentinels such as 0x7FFF, 0xFFFF and 0xFFFFFFFF lie beyond these.
_TEMPERATURE_C = (-60, 200)
_MAX_POWER_W = 6000
_MAX_POWER_OVER_LIMIT = 2.5  # a board with two chips may give its power against one chip's limit
_MAX_CLOCK_MHZ = 20_000
_MAX_FAN_PERCENT = 200
_MAX_MEMORY_BYTES = 1 << 46


def _quantity(value: object, scales: Mapping[str, float]) -> float | None:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    return float(match[1]) * scales[match[2]] if match and match[2] in scales else None


def _rounded(value: float | None) -> int | None:
    return None if value is None else round(value)


def percent(value: object) -> float | None:
    return _quantity(value, {"": 1, "%": 1})


def celsius(value: object) -> float | None:
    return _quantity(value, {"": 1, "c": 1, "°c": 1})


def watts(value: object) -> float | None:
    return _quantity(value, {"": 1, "w": 1, "mw": 0.001})


def megahertz(value: object) -> int | None:
    return _rounded(_quantity(value, {"": 1, "mhz": 1}))


def size_bytes(value: object, bare_unit: str = "mib") -> int | None:
    """`bare_unit` applies to a number that has none of its own."""
    bare = {"": _BYTES[bare_unit.lower()]} if bare_unit.lower() in _BYTES else {}
    return _rounded(_quantity(value, _BYTES | bare))


def whole(value: object) -> int | None:
    digits = str(value).strip()
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) <= 20 else None


def words(value: object) -> str | None:
    text = value.strip() if isinstance(value, str) else ""
    return None if with_plain_placeholders(text) in ("", "-", "/", "N/A") else text


def with_plain_placeholders(text: str) -> str:
    """Each of the vendors' ways to say "nothing" becomes N/A, which is one word."""
    return _NOTHING.sub("N/A", text)


def pci_address(value: object) -> str | None:
    match = _PCI_ADDRESS.fullmatch(str(value).strip().lower())
    return match[1] if match else None


def inventory_of(**facts: object) -> Inventory:
    return cast(Inventory, {key: value for key, value in facts.items() if value is not None})


def power_limit_w(value: float | None) -> float | None:
    return value if value and 0 < value < _MAX_POWER_W else None


def fan_percent(value: float | None) -> int | None:
    """NVML's kin may pass 100 a little."""
    return round(value) if value is not None and 0 <= value < _MAX_FAN_PERCENT else None


def held_bytes(value: int | None) -> int | None:
    return value if value is not None and 0 <= value < _MAX_MEMORY_BYTES else None


def is_past_limit(power_w: float, inventory: Inventory) -> bool:
    """Whether it is so far past the card's limit that it cannot be true."""
    limit_w = max(inventory.get("power_limit_w", 0), inventory.get("default_power_limit_w", 0))
    return 0 < limit_w * _MAX_POWER_OVER_LIMIT < power_w


def plausible_sensors(metrics: MetricValues) -> MetricValues:
    checked = plausible(Reading("", **metrics))
    return {name: value for name in metrics if (value := getattr(checked, name)) is not None}


def plausible(reading: Reading) -> Reading:
    """Without the figures that no device can have. One that answers never draws 0 W."""
    load = reading.utilization
    used = reading.memory_used_bytes
    total = reading.memory_total_bytes
    heat = reading.temperature_c
    power = reading.power_w
    clock = reading.clock_mhz
    if total is not None and not 0 < total < _MAX_MEMORY_BYTES:
        used = total = None
    if used is not None and not 0 <= used <= (total or _MAX_MEMORY_BYTES):
        used = None
    free = reading.memory_free_bytes
    if used is None or total is None:
        free = None
    elif free is None or not 0 <= free <= total:
        free = total - used
    return Reading(
        reading.uuid,
        load if load is not None and 0 <= load <= 100 else None,
        used,
        total,
        heat if heat is not None and _TEMPERATURE_C[0] < heat < _TEMPERATURE_C[1] else None,
        power if power is not None and 0 < power < _MAX_POWER_W else None,
        free,
        reading.energy_j or None,  # cards without a counter give 0
        clock if clock is not None and 0 <= clock < _MAX_CLOCK_MHZ else None,
        *reading[9:],
    )
