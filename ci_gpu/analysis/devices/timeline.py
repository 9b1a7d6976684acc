"""Downsamples a device's samples to a bounded number of points, keeping the peaks and the unknown time."""

from bisect import bisect_left, bisect_right
from itertools import compress, count
from operator import attrgetter, ne

from ci_gpu.analysis.devices.columns import Columns, known_ns
from ci_gpu.model.meters import highest, known
from ci_gpu.report.types import Point

MAX_POINTS = 1024
_POINTS_AFTER_DOWNSAMPLING = MAX_POINTS * 5 // 8  # leaves room, so that downsampling is rare


class Timeline:
    """One device's timeline. Time is divided into slots of one point each, which widen as the run grows."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._slot_ns = 1  # the slot width; a point merges the samples that start in one slot

    def add(self, columns: Columns, interval_ns: int) -> None:
        """Adds the next readings."""
        if any(columns.memory_peak_bytes):
            columns = self._move_peaks_back(columns, interval_ns)
        times_ns = columns.times_ns
        start = 0
        while start < len(times_ns):
            next_slot_ns = (times_ns[start] // self._slot_ns + 1) * self._slot_ns
            stop = bisect_left(times_ns, next_slot_ns, start)
            self._append(_point(columns, slice(start, stop)))
            start = stop
            if len(self._points) > MAX_POINTS:
                self._downsample()

    def points(self, peak_bytes: int | None, peak_time_ns: int | None) -> tuple[Point, ...]:
        """Returns the points.

        The device's peak is added to the point in which it fell, since no sample may have it: it can come
        from a framework's counters, or from a read after the last sample.
        """
        points = list(self._points)
        if not points or peak_time_ns is None:
            return tuple(points)
        if all(point.memory_peak_bytes != peak_bytes for point in points):
            index = max(bisect_right(points, peak_time_ns, key=attrgetter("start_ns")) - 1, 0)
            points[index] = points[index]._replace(memory_peak_bytes=peak_bytes)
        return tuple(points)

    def _move_peaks_back(self, columns: Columns, interval_ns: int) -> Columns:
        """Moves each sample's between-tick peak to the previous sample, whose span contains the peak.

        A peak is not moved if a gap separates the two samples.
        """
        times_ns = columns.times_ns
        peaks_bytes = list(columns.memory_peak_bytes)
        has_own_peak = map(ne, columns.memory_peak_bytes, columns.memory_used_bytes)
        for index in compress(count(), has_own_peak):
            peak_bytes = peaks_bytes[index]
            if not peak_bytes:
                continue
            if index == 0:
                if self._touches_last_point(times_ns[0], interval_ns):
                    self._raise_last_point(peak_bytes)
                    peaks_bytes[0] = None
            elif times_ns[index] - times_ns[index - 1] < interval_ns * 3 // 2:
                peaks_bytes[index - 1] = highest(peak_bytes, peaks_bytes[index - 1])
                peaks_bytes[index] = None
        return columns._replace(memory_peak_bytes=peaks_bytes)

    def _touches_last_point(self, time_ns: int, interval_ns: int) -> bool:
        if not self._points:
            return False
        return time_ns - self._points[-1].end_ns < interval_ns // 2

    def _raise_last_point(self, peak_bytes: int) -> None:
        last = self._points[-1]
        self._points[-1] = last._replace(memory_peak_bytes=highest(peak_bytes, last.memory_peak_bytes))

    def _append(self, point: Point) -> None:
        points = self._points
        if points and self._slot_of(points[-1]) == self._slot_of(point):
            points[-1] = _joined(points[-1], point)
        else:
            points.append(point)

    def _slot_of(self, point: Point) -> int:
        return point.start_ns // self._slot_ns

    def _downsample(self) -> None:
        narrow_points = self._points
        slots = set(map(self._slot_of, narrow_points))
        while len(slots) > _POINTS_AFTER_DOWNSAMPLING:
            self._slot_ns *= 2
            slots = {slot // 2 for slot in slots}
        self._points = []
        for point in narrow_points:
            self._append(point)


def _point(columns: Columns, part: slice) -> Point:
    spans_ns = columns.spans_ns[part]
    utilizations = columns.utilization[part]
    used_bytes = columns.memory_used_bytes[part]
    known_utilizations = known(utilizations)
    return Point(
        start_ns=columns.times_ns[part.start],
        end_ns=columns.times_ns[part.stop - 1] + spans_ns[-1],
        utilization_known_ns=known_ns(spans_ns, utilizations),
        memory_known_ns=known_ns(spans_ns, used_bytes),
        utilization_mean=sum(known_utilizations) / len(known_utilizations) if known_utilizations else None,
        utilization_max=highest(*known_utilizations, *columns.utilization_peak[part]),
        memory_peak_bytes=highest(*used_bytes, *columns.memory_peak_bytes[part]),
        gauge_maxima=tuple([highest(*values[part]) if values else None for values in columns.gauges]),
    )


def _joined(first: Point, second: Point) -> Point:
    return Point(
        start_ns=first.start_ns,
        end_ns=second.end_ns,
        utilization_known_ns=first.utilization_known_ns + second.utilization_known_ns,
        memory_known_ns=first.memory_known_ns + second.memory_known_ns,
        utilization_mean=_joined_mean(first, second),
        utilization_max=highest(first.utilization_max, second.utilization_max),
        memory_peak_bytes=highest(first.memory_peak_bytes, second.memory_peak_bytes),
        gauge_maxima=tuple(map(highest, first.gauge_maxima, second.gauge_maxima)),
    )


def _joined_mean(first: Point, second: Point) -> float | None:
    """The mean utilization of two points, weighted by their known times."""
    if first.utilization_mean is None:
        return second.utilization_mean
    if second.utilization_mean is None:
        return first.utilization_mean
    known_ns = first.utilization_known_ns + second.utilization_known_ns
    if not known_ns:
        return max(first.utilization_mean, second.utilization_mean)
    difference = second.utilization_mean - first.utilization_mean
    return first.utilization_mean + difference * second.utilization_known_ns / known_ns
