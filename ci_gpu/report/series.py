"""Stores every sample of a device or of the host in arrays, for the HTML page's zoomable charts."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from operator import add
from typing import Any, get_args

from ci_gpu.model.metrics import Status

UNKNOWN = -1.0  # no metric is negative, so max() prefers any known value to this
STATUSES = get_args(Status)
_STATUS_CODES: dict[str | None, float] = {status: code for code, status in enumerate(STATUSES)}


class Series:
    """A table with a row for each sample, and a column for each metric that was ever read."""

    def __init__(self) -> None:
        self.starts_ns = array("q")
        self.ends_ns = array("q")
        self.columns: dict[str, array[float]] = {}

    def extend(
        self, starts_ns: Sequence[int], spans_ns: Sequence[int], columns: Mapping[str, Sequence[float | None]]
    ) -> None:
        """Appends samples, given their start times, their durations, and their values by metric."""
        earlier_rows = len(self.starts_ns)
        self.starts_ns.fromlist(list(starts_ns))  # `extend` would grow the array an item at a time
        self.ends_ns.fromlist(list(map(add, starts_ns, spans_ns)))
        for name, values in columns.items():
            if not values or (values[0] is None and values.count(None) == len(values)):
                continue
            column = self.columns.setdefault(name, array("d"))
            column.extend([UNKNOWN] * (earlier_rows - len(column)))
            column.frombytes(struct.pack(f"{len(values)}d", *_with_unknown(values)))  # faster than `fromlist`

    def column(self, name: str) -> "array[float]":
        """One metric's value in every sample, with UNKNOWN where it was not read."""
        column = self.columns.get(name, array("d"))
        missing_rows = len(self.starts_ns) - len(column)
        return column + array("d", [UNKNOWN]) * missing_rows


def _with_unknown(values: Sequence[Any]) -> Sequence[float]:
    """The values, with UNKNOWN for each that is None or negative."""
    if None not in values and min(values) >= 0:  # the usual case, which saves the loop
        return values
    return [UNKNOWN if value is None or value < 0 else value for value in values]


def status_codes(statuses: Sequence[str | None]) -> list[float | None]:
    """Encodes statuses as indexes into STATUSES. Returns an empty list if no reading has a status."""
    return list(map(_STATUS_CODES.get, statuses)) if any(statuses) else []
