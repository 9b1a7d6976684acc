"""Downsamples a device's samples to a bounded number of points, keeping the peaks and the unknown time."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import compress, count
from operator import add, mul, ne, sub

from ci_gpu.analysis.devices.columns import Columns
from ci_gpu.report.types import Point

MAX_POINTS = 1024
_POINTS_AFTER_DOWNSAMPLING = MAX_POINTS * 5 // 8  # leaves room, so that downsampling is rare
_UNKNOWN_BYTES = -1  # so that `max` prefers any known size


class Timeline:
    """One device's timeline. Time is divided into slots of one point each, which widen as the run grows.

    The points are kept as a list for each figure, so that built-ins can merge them.
    """

    def __init__(self) -> None:
        self._slot_ns = 1  # the slot width; a point merges the samples that start in one slot
        self._starts_ns: list[int] = []
        self._ends_ns: list[int] = []
        self._utilization_known_ns: list[int] = []
        self._utilization_sums: list[float] = []  # of each utilization times its duration
        self._memory_known_ns: list[int] = []
        self._peaks_bytes: list[int] = []

    def add(self, columns: Columns, interval_ns: int) -> None:
        """Adds the next readings."""
        first = len(self._starts_ns)
        spans_ns = columns.spans_ns
        utilizations = [0 if value is None else value for value in columns.utilization]  # 0 adds nothing
        self._starts_ns += columns.times_ns
        self._ends_ns += map(add, columns.times_ns, spans_ns)
        self._utilization_known_ns += _known_spans_ns(spans_ns, columns.utilization)
        self._utilization_sums += map(mul, utilizations, spans_ns)
        self._memory_known_ns += _known_spans_ns(spans_ns, columns.memory_used_bytes)
        self._peaks_bytes += [_UNKNOWN_BYTES if size is None else size for size in columns.memory_used_bytes]
        if any(columns.memory_peak_bytes):
            self._add_peaks_between_ticks(columns, first, interval_ns)
        self._merge_from(max(first - 1, 0))
        if len(self._starts_ns) > MAX_POINTS:
            self._widen_slots()
            self._merge_from(0)

    def points(self, peak_bytes: int | None, peak_time_ns: int | None) -> tuple[Point, ...]:
        """Returns the points.

        The device's peak is added to the point in which it fell, since no sample may have it: it can come
        from a framework's counters, or from a read after the last sample.
        """
        peaks_bytes = [None if size == _UNKNOWN_BYTES else size for size in self._peaks_bytes]
        if peaks_bytes and peak_time_ns is not None and peak_bytes not in peaks_bytes:
            peaks_bytes[max(bisect_right(self._starts_ns, peak_time_ns) - 1, 0)] = peak_bytes
        sums_and_times = zip(self._utilization_sums, self._utilization_known_ns, strict=True)
        means = [weighted_sum / known_ns if known_ns else None for weighted_sum, known_ns in sums_and_times]
        times_ns = (self._starts_ns, self._ends_ns, self._utilization_known_ns, self._memory_known_ns)
        return tuple(map(Point, *times_ns, means, peaks_bytes))

    def _add_peaks_between_ticks(self, columns: Columns, first: int, interval_ns: int) -> None:
        """Gives each sample's between-tick peak to the previous point, whose span contains the peak.

        The sample keeps its peak if a gap separates the two. `first` is the index of the first sample.
        """
        has_own_peak = map(ne, columns.memory_peak_bytes, columns.memory_used_bytes)
        for index, peak_bytes in compress(zip(count(first), columns.memory_peak_bytes), has_own_peak):
            if not peak_bytes:
                continue
            if index > 0 and self._starts_ns[index] - self._ends_ns[index - 1] < interval_ns // 2:
                index -= 1
            if peak_bytes > self._peaks_bytes[index]:
                self._peaks_bytes[index] = peak_bytes

    def _widen_slots(self) -> None:
        # Slots that are narrower than the least distance merge nothing, which saves some thirty rounds.
        least_distance_ns = min(map(sub, self._starts_ns[1:], self._starts_ns))
        while 2 * self._slot_ns <= least_distance_ns:
            self._slot_ns *= 2
        slots = {start_ns // self._slot_ns for start_ns in self._starts_ns}
        while len(slots) > _POINTS_AFTER_DOWNSAMPLING:
            self._slot_ns *= 2
            slots = {slot // 2 for slot in slots}

    def _merge_from(self, first: int) -> None:
        """Merges the points that start in the same slot, from this index on."""
        parts = self._slots_from(first)
        if len(parts) == len(self._starts_ns) - first:
            return
        self._starts_ns[first:] = [self._starts_ns[part.start] for part in parts]
        self._ends_ns[first:] = [self._ends_ns[part.stop - 1] for part in parts]
        self._utilization_known_ns[first:] = [sum(self._utilization_known_ns[part]) for part in parts]
        self._utilization_sums[first:] = [sum(self._utilization_sums[part]) for part in parts]
        self._memory_known_ns[first:] = [sum(self._memory_known_ns[part]) for part in parts]
        self._peaks_bytes[first:] = [max(self._peaks_bytes[part]) for part in parts]

    def _slots_from(self, start: int) -> list[slice]:
        """The indexes of the points in each slot, from this index on."""
        parts = []
        while start < len(self._starts_ns):
            next_slot_ns = (self._starts_ns[start] // self._slot_ns + 1) * self._slot_ns
            stop = bisect_left(self._starts_ns, next_slot_ns, start)
            parts.append(slice(start, stop))
            start = stop
        return parts


def _known_spans_ns(spans_ns: Sequence[int], values: Sequence[object]) -> Sequence[int]:
    """The time for which each of a column's values is known."""
    if None not in values:
        return spans_ns
    return [0 if value is None else span_ns for span_ns, value in zip(spans_ns, values, strict=True)]
