"""Parses and formats durations, sizes, numbers and booleans in human-readable form."""

import re
import time

from ci_gpu.inprocess import sizes
from ci_gpu.inprocess.constants import OFF_WORDS
from ci_gpu.model.errors import UserError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
NS_PER_MS = 1_000_000
NS_PER_S = 1_000_000_000

_BAD_DURATION = "expected a duration such as 30, 0.5, 500ms or 2m"
_SECONDS_PER_UNIT = {
    unit: seconds
    for seconds, units in {
        0.001: ("ms", "msec", "millisecond", "milliseconds"),
        1: ("", "s", "sec", "secs", "second", "seconds"),
        60: ("m", "min", "mins", "minute", "minutes"),
        3600: ("h", "hr", "hrs", "hour", "hours"),
        86400: ("d", "day", "days"),
    }.items()
    for unit in units
}


def parse_duration_s(text: str) -> float:
    """Parses a duration such as `30`, `500ms` or `1h 30m`. A number without a unit is in seconds."""
    cleaned = text.strip().lower()
    parts = re.findall(sizes.QUANTITY, cleaned)
    leftover = re.sub(sizes.QUANTITY, "", cleaned).strip()
    units = {unit for _, unit in parts}
    if leftover or not parts or not units <= _SECONDS_PER_UNIT.keys():
        raise UserError(_BAD_DURATION)
    if len(parts) > 1 and "" in units:  # "1m 30" might mean either unit
        raise UserError(_BAD_DURATION)
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)


def parse_size_bytes(text: str) -> int:
    """Parses a size such as `40GiB`.

    A bare number such as 40 or 40000 is rejected, because it is unlikely to mean bytes.
    """
    try:
        return sizes.size_bytes(text)
    except ValueError as error:
        raise UserError(str(error)) from None


def parse_number(text: str) -> float:
    """Parses a number without a unit."""
    match = re.fullmatch(sizes.QUANTITY, text.strip().lower())
    if not match or match[2]:
        raise UserError("expected a number such as 2.5")
    return float(match[1])


def parse_percent(text: str) -> float:
    """Parses a percentage from 0 to 100, with or without the `%` sign."""
    percent = parse_number(text.strip().removesuffix("%"))
    if percent > 100:
        raise UserError("expected a percentage from 0 to 100")
    return percent


def parse_share(text: str) -> float:
    """Parses a fraction from 0 to 1, written as `0.8` or as `80%`."""
    share = parse_percent(text) / 100 if text.strip().endswith("%") else parse_number(text)
    if share > 1:
        raise UserError("expected a share from 0 to 1, or a percentage such as 80%")
    return share


def parse_switch(text: str) -> bool:
    """Parses a boolean, in any of the usual spellings."""
    cleaned = text.strip().lower()
    if cleaned in ("1", "true", "yes", "on", "y"):
        return True
    if cleaned in OFF_WORDS:
        return False
    raise UserError("expected true or false")


def format_size(size_bytes: float) -> str:
    """Formats a size, as in `1.5 GiB`."""
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    if size_bytes >= MIB or size_bytes == 0:
        return f"{size_bytes / MIB:.0f} MiB"
    return f"{size_bytes / KIB:.0f} KiB" if size_bytes >= KIB else f"{size_bytes:.0f} B"


def format_duration(seconds: float) -> str:
    """Formats a duration, as in `4.2s`, `3m05s` or `1h20m`."""
    if seconds < 59.95:  # a larger value would be rounded to "60.0s"
        return f"{seconds:.1f}s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes}m{whole_seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def format_duration_ns(time_ns: int | None) -> str:
    """Formats a duration in nanoseconds. None is shown as `unknown`."""
    return "unknown" if time_ns is None else format_duration(time_ns / NS_PER_S)


def iso_time(unix_ns: int, *, milliseconds: bool = False) -> str:
    """Formats a Unix time as ISO 8601, in UTC."""
    seconds, rest_ns = divmod(unix_ns, NS_PER_S)
    fraction = f".{rest_ns // NS_PER_MS:03}" if milliseconds else ""
    return time.strftime(f"%Y-%m-%dT%H:%M:%S{fraction}Z", time.gmtime(seconds))
