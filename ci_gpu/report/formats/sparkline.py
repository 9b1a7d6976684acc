"""Draws a device's timeline as a line of characters. Unknown time has a mark of its own, and is never a 0."""

from collections.abc import Callable
from heapq import nlargest
from math import ceil
from typing import NamedTuple

from ci_gpu.report.types import DeviceReport, Point, Report

_GAPS_ALWAYS_DRAWN = 3  # the longest, however short they are beside a column
_ROUNDING_ERROR = 1e-9  # in columns; a point that ends on a column's edge must not reach into the next


class Glyphs(NamedTuple):
    """The characters that a line is drawn with."""

    levels: str  # from low to high; the first is for a true 0 alone
    gap: str


UNICODE = Glyphs("▁▂▃▄▅▆▇█", "·")
ASCII = Glyphs("_.-=+*#@", "?")


class _Column:
    """The values that fall under one character. Without any, its figures are 0 and it is drawn as a gap."""

    def __init__(self) -> None:
        self.known_ns = 0.0
        self.highest = 0.0
        self._weighted_sum = 0.0

    @property
    def mean(self) -> float:
        """The mean of the values, weighted by their times."""
        return self._weighted_sum / self.known_ns if self.known_ns else 0.0

    def add(self, value: float, known_ns: float) -> None:
        """Takes a value that held for so long."""
        self.known_ns += known_ns
        self._weighted_sum += value * known_ns
        self.highest = max(self.highest, value)


class Sparklines(NamedTuple):
    """Draws a report's devices, all on one time axis."""

    report: Report
    width: int
    glyphs: Glyphs = UNICODE

    def utilization(self, device: DeviceReport) -> str:
        """Draws each column's mean utilization, out of 100%."""
        columns = self._columns(device, lambda point: (point.utilization_mean, point.utilization_known_ns))
        shares = [column.mean / 100 for column in columns]
        return self._draw(shares, self._unknown_places(device, columns))

    def memory(self, device: DeviceReport) -> str:
        """Draws each column's peak, out of the device's total. The highest is drawn even beside a gap."""
        columns = self._columns(device, lambda point: (point.memory_peak_bytes, point.memory_known_ns))
        full_bytes = _full_scale_bytes(device)
        shares = [column.highest / full_bytes for column in columns]
        unknown_places = self._unknown_places(device, columns)
        if any(shares):
            unknown_places.discard(shares.index(max(shares)))
        return self._draw(shares, unknown_places)

    @property
    def _column_ns(self) -> float:
        return max(self.report.duration_ns, 1) / self.width

    def _place(self, time_ns: int) -> float:
        """Where a time lies on the line, in columns."""
        return time_ns / self._column_ns

    def _columns(
        self, device: DeviceReport, read_metric: Callable[[Point], tuple[float | None, int]]
    ) -> list[_Column]:
        """Spreads the timeline over the columns. `read_metric` gives a point's value and its known time."""
        columns = [_Column() for _ in range(self.width)]
        for point in device.timeline:
            value, known_ns = read_metric(point)
            if value is None:
                continue
            left = self._place(point.start_ns)
            right = self._place(point.end_ns)
            first = min(int(left), self.width - 1)
            stop = max(ceil(right - _ROUNDING_ERROR), first + 1)
            for place in range(first, min(stop, self.width)):
                overlap = min(right, place + 1) - max(left, place)
                share = overlap / (right - left) if right > left else 1
                columns[place].add(value, max(known_ns * share, 1))
        return columns

    def _unknown_places(self, device: DeviceReport, columns: list[_Column]) -> set[int]:
        """The columns that are mostly unknown, and those in the middle of the longest gaps."""
        places = {place for place, column in enumerate(columns) if column.known_ns < self._column_ns / 2}
        # The wait for the first sample is in every run, and is drawn only if it fills a column.
        gaps = [gap for gap in self.report.gaps if gap.covers(device.uuid) and gap.reason != "starting"]
        for gap in nlargest(_GAPS_ALWAYS_DRAWN, gaps, key=lambda gap: gap.duration_ns):
            middle_ns = (gap.start_ns + gap.end_ns) // 2
            places.add(int(self._place(middle_ns)))
        return places

    def _draw(self, shares: list[float], unknown_places: set[int]) -> str:
        top_level = len(self.glyphs.levels) - 1
        characters = []
        for place, share in enumerate(shares):
            level = min(max(ceil(share * top_level), 0), top_level)
            characters.append(self.glyphs.gap if place in unknown_places else self.glyphs.levels[level])
        return "".join(characters)


def _full_scale_bytes(device: DeviceReport) -> int:
    """The size that fills a column: the device's total, else its peak. It is never 0, since it divides."""
    if device.memory_total_bytes:
        return device.memory_total_bytes
    return device.memory_peak_bytes or 1
