"""Draws a device's timeline as a line of characters. Unknown time has its own glyph, distinct from 0."""

from collections.abc import Callable
from functools import lru_cache
from heapq import nlargest
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from ci_gpu.report.types import DeviceReport, Point, Report

_GAPS_ALWAYS_DRAWN = 3  # this many of the longest gaps are drawn even if they are shorter than a column
_ROUNDING_ERROR = 1e-9  # in columns; a point that ends on a column's edge must not reach into the next

_ReadMetric = Callable[[Point], tuple[float | None, int]]  # gives a point's value, and its known time
_utilization_of = attrgetter("utilization_mean", "utilization_known_ns")
_memory_of = attrgetter("memory_peak_bytes", "memory_known_ns")


class Glyphs(NamedTuple):
    """The characters that a line is drawn with."""

    levels: str  # ordered from low to high; the first glyph is used only for exactly 0
    gap: str


UNICODE = Glyphs("▁▂▃▄▅▆▇█", "·")
ASCII = Glyphs("_.-=+*#@", "?")


class _ChartColumn:
    """Accumulates the values under one character. An empty column reports 0, and is drawn as a gap."""

    def __init__(self) -> None:
        self.known_ns = 0.0
        self.highest = 0.0
        self._weighted_sum = 0.0

    @property
    def mean(self) -> float:
        """The mean of the values, weighted by their times."""
        return self._weighted_sum / self.known_ns if self.known_ns else 0.0

    def add(self, value: float, known_ns: float) -> None:
        """Adds a value that lasted for `known_ns`."""
        self.known_ns += known_ns
        self._weighted_sum += value * known_ns
        if value > self.highest:
            self.highest = value


class Sparklines(NamedTuple):
    """Draws a report's devices, all on one time axis."""

    report: Report
    width: int
    glyphs: Glyphs = UNICODE

    def utilization(self, device: DeviceReport) -> str:
        """Draws each column's mean utilization, out of 100%."""
        columns = _columns(device.timeline, _utilization_of, self.width, self._column_ns)
        shares = [column.mean / 100 for column in columns]
        return self._draw(shares, self._unknown_indexes(device, columns))

    def memory(self, device: DeviceReport) -> str:
        """Draws each column's peak memory, out of the device's total.

        A gap never hides the highest column.
        """
        columns = _columns(device.timeline, _memory_of, self.width, self._column_ns)
        full_bytes = _full_scale_bytes(device)
        shares = [column.highest / full_bytes for column in columns]
        unknown_indexes = self._unknown_indexes(device, columns)
        if any(shares):
            unknown_indexes.discard(shares.index(max(shares)))
        return self._draw(shares, unknown_indexes)

    @property
    def _column_ns(self) -> float:
        return max(self.report.duration_ns, 1) / self.width

    def _position(self, time_ns: int) -> float:
        """Converts a time to a position on the line, in columns."""
        return time_ns / self._column_ns

    def _unknown_indexes(self, device: DeviceReport, columns: list[_ChartColumn]) -> set[int]:
        """The indexes of the columns that are mostly unknown, or in the middle of one of the longest gaps."""
        indexes = {index for index, column in enumerate(columns) if column.known_ns < self._column_ns / 2}
        # Every run has a "starting" gap before its first sample, so do not force that gap to be drawn.
        gaps = [gap for gap in self.report.gaps if gap.covers(device.uuid) and gap.reason != "starting"]
        for gap in nlargest(_GAPS_ALWAYS_DRAWN, gaps, key=lambda gap: gap.duration_ns):
            middle_ns = (gap.start_ns + gap.end_ns) // 2
            indexes.add(int(self._position(middle_ns)))
        return indexes

    def _draw(self, shares: list[float], unknown_indexes: set[int]) -> str:
        top_level = len(self.glyphs.levels) - 1
        characters = []
        for index, share in enumerate(shares):
            level = min(max(ceil(share * top_level), 0), top_level)
            characters.append(self.glyphs.gap if index in unknown_indexes else self.glyphs.levels[level])
        return "".join(characters)


@lru_cache  # A log's summary is drawn several times, until it fits.
def _columns(
    points: tuple[Point, ...], read_metric: _ReadMetric, width: int, column_ns: float
) -> list[_ChartColumn]:
    """Spreads a timeline over the columns."""
    columns = [_ChartColumn() for _ in range(width)]
    for point in points:
        value, known_ns = read_metric(point)
        if value is None:
            continue
        left = point.start_ns / column_ns
        right = point.end_ns / column_ns
        if left < right <= int(left) + 1 <= width:  # within one column, which saves the sharing out
            columns[int(left)].add(value, known_ns or 1)
            continue
        first = min(int(left), width - 1)
        stop = max(ceil(right - _ROUNDING_ERROR), first + 1)
        for index in range(first, min(stop, width)):
            overlap = min(right, index + 1) - max(left, index)
            share = overlap / (right - left) if right > left else 1
            columns[index].add(value, max(known_ns * share, 1))
    return columns


def _full_scale_bytes(device: DeviceReport) -> int:
    """The chart's full scale: the device's total memory, or else its peak. As a divisor, it is never 0."""
    if device.memory_total_bytes:
        return device.memory_total_bytes
    return device.memory_peak_bytes or 1
