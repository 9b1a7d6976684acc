"""Formats single figures, such as sizes and percentages. None is shown as "unknown"."""

from collections.abc import Mapping, Sequence

from ci_gpu.model.phrasing import cores
from ci_gpu.model.units import format_size
from ci_gpu.report.blocks import Cell

UNKNOWN = "unknown"
_LEAST_KNOWN_SHARE = 0.2  # a column with a smaller share of known figures is not worth its width


def size(size_bytes: float | None) -> str:
    """A size, as "1.5 GiB"."""
    return UNKNOWN if size_bytes is None else format_size(size_bytes)


def rate(bytes_per_s: float | None) -> str:
    """A rate, as "20 MiB/s"."""
    return UNKNOWN if bytes_per_s is None else f"{format_size(bytes_per_s)}/s"


def percent(value: float | None) -> str:
    """A whole percentage, as "62%". A non-zero value is never shown as 0%."""
    if value is None:
        return UNKNOWN
    return "<1%" if 0 < value <= 0.5 else f"{value:.0f}%"


_BY_UNIT = {"B": size, "B/s": rate, "%": percent, "cores": cores}


def amount(value: float | None, unit: str) -> str:
    """Formats a figure in any unit. Units without a format of their own get a whole number, as "350 W"."""
    if unit in _BY_UNIT:
        return _BY_UNIT[unit](value)
    return UNKNOWN if value is None else f"{value:.0f} {unit}"


def shown_of(shown: int, total: int, which: str = "first") -> str:
    """Returns a heading suffix for a truncated list, as " (the 5 longest of 12)", or "" for a full list."""
    if shown >= total:
        return ""
    some = f"first {shown:,}" if which == "first" else f"{shown} {which}"
    return f" (the {some} of {total:,})"


def known_columns(columns: Mapping[str, Sequence[Cell]]) -> dict[str, Sequence[Cell]]:
    """Leaves out the columns whose cells are nearly all unknown or empty."""
    kept = {}
    for header, cells in columns.items():
        known_count = sum(cell not in (UNKNOWN, "") for cell in cells)
        if known_count >= len(cells) * _LEAST_KNOWN_SHARE:
            kept[header] = cells
    return kept
