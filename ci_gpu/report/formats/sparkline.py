"""A device's timeline as a line of characters, in which unknown time is a mark of its own and never a 0."""

from collections.abc import Callable
from heapq import nlargest
from math import ceil
from typing import NamedTuple

from ci_gpu.report.types import DeviceReport, Point, Report

_GAPS_ALWAYS_DRAWN = 3  # the longest, however short they are beside a column


class Glyphs(NamedTuple):
    """The characters that a line is drawn with."""

    levels: str  # the first is for a true 0 alone
    gap: str


UNICODE = Glyphs("▁▂▃▄▅▆▇█", "·")
ASCII = Glyphs("_.-=+*#@", "?")


class _Column:
    """The points that fall under one character."""

    def __init__(self) -> None:
        self.known_ns = self.weighted = self.highest = 0.0


class Sparklines(NamedTuple):
    """Draws a report's devices, all on one time axis."""

    report: Report
    width: int
    glyphs: Glyphs = UNICODE

    def utilization(self, device: DeviceReport) -> str:
        """Each column's mean, out of 100%."""
        columns = self._columns(device, lambda p: (p.utilization_mean, p.utilization_known_ns))
        return self._draw(device, columns, [c.weighted / (c.known_ns or 1) / 100 for c in columns], keep=None)

    def memory(self, device: DeviceReport) -> str:
        """Each column's peak, out of the device's total. The highest is drawn even beside a gap."""
        columns = self._columns(device, lambda p: (p.memory_peak_bytes, p.memory_known_ns))
        full_bytes = device.memory_total_bytes or device.memory_peak_bytes or 1
        shares = [column.highest / full_bytes for column in columns]
        return self._draw(device, columns, shares, keep=shares.index(max(shares)) if any(shares) else None)

    @property
    def _column_ns(self) -> float:
        return max(self.report.duration_ns, 1) / self.width

    def _place(self, time_ns: int) -> float:
        return time_ns / self._column_ns

    def _columns(
        self, device: DeviceReport, metric: Callable[[Point], tuple[float | None, int]]
    ) -> list[_Column]:
        columns = [_Column() for _ in range(self.width)]
        for point in device.timeline:
            value, known_ns = metric(point)
            if value is None:
                continue
            left = self._place(point.start_ns)
            right = self._place(point.end_ns)
            first = min(int(left), self.width - 1)
            for place in range(first, min(max(ceil(right - 1e-9), first + 1), self.width)):
                part = (min(right, place + 1) - max(left, place)) / (right - left) if right > left else 1
                column = columns[place]
                part_ns = max(known_ns * part, 1)
                column.known_ns += part_ns
                column.weighted += value * part_ns
                column.highest = max(column.highest, value)
        return columns

    def _draw(
        self, device: DeviceReport, columns: list[_Column], shares: list[float], keep: int | None
    ) -> str:
        uuid = device.uuid
        levels = self.glyphs.levels
        # The wait for the first sample is in every run, and is drawn only if it fills a column.
        gaps = [gap for gap in self.report.gaps if gap.covers(uuid) and gap.reason != "starting"]
        longest = nlargest(_GAPS_ALWAYS_DRAWN, gaps, key=lambda gap: gap.duration_ns)
        blank = {int(self._place((gap.start_ns + gap.end_ns) // 2)) for gap in longest}
        blank |= {place for place, column in enumerate(columns) if column.known_ns < self._column_ns / 2}
        top = len(levels) - 1
        return "".join(
            self.glyphs.gap
            if place in blank and place != keep
            else levels[min(max(ceil(share * top), 0), top)]
            for place, share in enumerate(shares)
        )
