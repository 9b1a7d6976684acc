"""Every sample of a device or of the host, in arrays, for a page that can zoom."""

from array import array
from collections.abc import Mapping, Sequence
from typing import get_args

from ci_gpu.model.metrics import Status

UNKNOWN = -1.0  # no metric is negative, so the highest of several is known if any is
STATUSES = get_args(Status)
_STATUS_CODES: dict[str | None, float] = {status: code for code, status in enumerate(STATUSES)}


class Series:
    """A column that was never read takes no room."""

    def __init__(self) -> None:
        self.starts_ns, self.ends_ns = array("q"), array("q")
        self.columns: dict[str, array[float]] = {}

    def extend(
        self, starts_ns: Sequence[int], spans_ns: Sequence[int], columns: Mapping[str, Sequence[float | None]]
    ) -> None:
        before = len(self.starts_ns)
        self.starts_ns.extend(starts_ns)
        self.ends_ns.extend(map(int.__add__, starts_ns, spans_ns))
        for name, values in columns.items():
            if values.count(None) < len(values):
                column = self.columns.setdefault(name, array("d"))
                column.extend([UNKNOWN] * (before - len(column)))
                column.extend([UNKNOWN if value is None or value < 0 else value for value in values])

    def column(self, name: str) -> "array[float]":
        column = self.columns.get(name, array("d"))
        return column + array("d", [UNKNOWN]) * (len(self.starts_ns) - len(column))


def status_codes(statuses: Sequence[str | None]) -> list[float | None]:
    return list(map(_STATUS_CODES.get, statuses)) if any(statuses) else []
