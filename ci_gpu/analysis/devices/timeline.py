"""A device's samples, downsampled to a bounded number of points. That keeps peaks and unknown time."""

from bisect import bisect_left
from itertools import compress, count
from operator import ne

from ci_gpu.analysis.devices.columns import Columns
from ci_gpu.model.meters import Log, highest, known
from ci_gpu.report.types import Point

MAX_POINTS = 1024


class Timeline:
    """Its points get wider as the run gets longer."""

    def __init__(self) -> None:
        self._points: Log[Point] = Log()
        self._width_ns = 1  # a point has the samples that start within one multiple of this

    def add(self, columns: Columns, interval_ns: int) -> None:
        if any(columns.memory_peak_bytes):
            columns = self._move_peaks_back(columns, interval_ns)
        times_ns = columns.times_ns
        start = 0
        while start < len(times_ns):
            stop = bisect_left(times_ns, (times_ns[start] // self._width_ns + 1) * self._width_ns, start)
            self._append(_point(columns.part(start, stop)))
            start = stop
            if len(self._points) > MAX_POINTS:
                self._downsample()

    def points(self, peak_bytes: int | None, peak_time_ns: int | None) -> tuple[Point, ...]:
        """The peak is put in, as one that was read after the last tick is in no sample."""
        points = list(self._points)
        if points and peak_time_ns is not None and peak_time_ns > points[-1].start_ns:
            points[-1] = points[-1]._replace(memory_peak_bytes=peak_bytes)
        return tuple(points)

    def _move_peaks_back(self, columns: Columns, interval_ns: int) -> Columns:
        """A sample's peak was read before its time, so it goes to the sample before, if no gap parts them."""
        points = self._points
        times_ns = columns.times_ns
        peaks_bytes = list(columns.memory_peak_bytes)
        for place in compress(count(), map(ne, columns.memory_peak_bytes, columns.memory_used_bytes)):
            if not (peak_bytes := peaks_bytes[place]):
                continue
            if place and times_ns[place] - times_ns[place - 1] < interval_ns * 3 // 2:
                peaks_bytes[place - 1 : place + 1] = max(peak_bytes, peaks_bytes[place - 1] or 0), None
            elif not place and points and times_ns[0] - points[-1].end_ns < interval_ns // 2:
                peak_bytes = max(peak_bytes, points[-1].memory_peak_bytes or 0)
                points[-1] = points[-1]._replace(memory_peak_bytes=peak_bytes)
                peaks_bytes[0] = None
        return columns._replace(memory_peak_bytes=peaks_bytes)

    def _append(self, point: Point) -> None:
        points = self._points
        if points and points[-1].start_ns // self._width_ns == point.start_ns // self._width_ns:
            points[-1] = _joined(points[-1], point)
        else:
            points.append(point)

    def _downsample(self) -> None:
        narrower = self._points
        self._points = Log()
        while len({point.start_ns // self._width_ns for point in narrower}) > MAX_POINTS * 5 // 8:
            self._width_ns *= 2
        for point in narrower:
            self._append(point)


def _point(columns: Columns) -> Point:
    utilizations = known(columns.utilization)
    return Point(
        start_ns=columns.times_ns[0],
        end_ns=columns.times_ns[-1] + columns.spans_ns[-1],
        utilization_known_ns=columns.known_ns(columns.utilization),
        memory_known_ns=columns.known_ns(columns.memory_used_bytes),
        utilization_mean=sum(utilizations) / len(utilizations) if utilizations else None,
        utilization_max=highest(*utilizations, *columns.utilization_peak),
        memory_peak_bytes=highest(*columns.memory_used_bytes, *columns.memory_peak_bytes),
        gauge_maxima=tuple(highest(*values) for values in columns.gauges),
    )


def _joined(a: Point, b: Point) -> Point:
    known_ns = a.utilization_known_ns + b.utilization_known_ns
    mean = highest(a.utilization_mean, b.utilization_mean)
    if known_ns and a.utilization_mean is not None and b.utilization_mean is not None:
        mean = (
            a.utilization_mean + (b.utilization_mean - a.utilization_mean) * b.utilization_known_ns / known_ns
        )
    return Point(
        start_ns=a.start_ns,
        end_ns=b.end_ns,
        utilization_known_ns=known_ns,
        memory_known_ns=a.memory_known_ns + b.memory_known_ns,
        utilization_mean=mean,
        utilization_max=highest(a.utilization_max, b.utilization_max),
        memory_peak_bytes=highest(a.memory_peak_bytes, b.memory_peak_bytes),
        gauge_maxima=tuple(map(highest, a.gauge_maxima, b.gauge_maxima)),
    )
