"""Downsamples each device's readings to one per export interval."""

from typing import Any, NamedTuple

from ci_gpu.analysis.host.use import merged
from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import highest
from ci_gpu.model.metrics import METRICS, HostSample, Reading
from ci_gpu.model.records import Gap, RunStart, Sample

# Maps each exported metric to the way its values are merged: "mean", "max" or "last".
_MERGE_METHODS = {
    name: metric.downsample for name, metric in METRICS.items() if metric.attribute or metric.instrument
}
# Two readings merge only if each of these metrics is known in both or unknown in both. Otherwise a merged
# value would appear to cover time in which it was unknown.
_MUST_MATCH_IN_AVAILABILITY = [
    "memory_used_bytes",  # listed apart, since it is merged by its maximum and not by its mean
    *(name for name, method in _MERGE_METHODS.items() if method == "mean"),
]


class ExportPoint(NamedTuple):
    """What is exported of one device: one reading, or several merged ones with the time of the first."""

    time_ns: int
    reading: Reading
    device: Device | None  # None if the recording lacks the list of devices
    readings: int | None = None  # the number of merged readings; None if there is no export interval

    @property
    def weight(self) -> int:
        """The number of readings that this point represents in a mean."""
        return 1 if self.readings is None else self.readings


class Downsampler:
    """Collects a batch's readings, and merges those of a device that fall in one export interval.

    Readings are never merged across a gap, a skipped tick, or a change in which metrics are known.
    """

    def __init__(self, run: RunStart) -> None:
        self.points: list[ExportPoint] = []
        self._host_groups: list[list[HostSample]] = []
        self._interval_ns = run.interval_ns
        self._slack_ns = run.interval_ns // 2  # how early or late a tick may be
        self._export_interval_ns = run.wire.export_interval_ns
        # Each device's point that can still absorb readings, by UUID: (index in `points`, latest reading's
        # time).
        self._open_points: dict[str, tuple[int, int]] = {}

    def add(self, sample: Sample, history: DeviceHistory) -> None:
        """Adds a sample's readings. Each starts a new point, or merges into its device's latest point."""
        devices = history.by_uuid
        if self._export_interval_ns is None:
            for reading in sample.readings:
                self.points.append(ExportPoint(sample.time_of(reading), reading, devices.get(reading.uuid)))
            return
        for reading in sample.readings:
            index = self._index_to_merge_into(reading, sample.time_ns, self._export_interval_ns)
            if index is None:
                index = len(self.points)
                self.points.append(
                    ExportPoint(sample.time_of(reading), reading, devices.get(reading.uuid), readings=1)
                )
            else:
                self.points[index] = _merge(self.points[index], reading)
            self._open_points[reading.uuid] = (index, sample.time_ns)

    def add_host(self, sample: HostSample) -> bool:
        """Adds a host sample. Returns True if the sample starts a new group, and False if it is merged."""
        if self._fits_latest_host_group(sample):
            self._host_groups[-1].append(sample)
            return False
        self._host_groups.append([sample])
        return True

    def host_samples(self) -> list[HostSample]:
        """The host's samples, one for each export interval."""
        return list(map(merged, self._host_groups))

    def interrupt(self, gap: Gap) -> None:
        """Keeps the readings after a gap from merging with those before it."""
        if not gap.uuids:  # the gap affects every device
            self._open_points.clear()
        for uuid in gap.uuids:
            self._open_points.pop(uuid, None)

    def _index_to_merge_into(self, reading: Reading, time_ns: int, export_interval_ns: int) -> int | None:
        """Returns the index of the point to merge this reading into, or None if it starts a new one."""
        if reading.uuid not in self._open_points:
            return None
        index, latest_ns = self._open_points[reading.uuid]
        point = self.points[index]
        has_skipped_a_tick = time_ns - latest_ns > self._interval_ns + self._slack_ns
        is_full = time_ns - point.time_ns >= export_interval_ns - self._slack_ns
        if has_skipped_a_tick or is_full:
            return None
        return index if _availability(reading) == _availability(point.reading) else None

    def _fits_latest_host_group(self, sample: HostSample) -> bool:
        if not self._export_interval_ns or not self._host_groups:
            return False
        first = self._host_groups[-1][0]
        return sample.time_ns - first.start_ns <= self._export_interval_ns + self._slack_ns


def _availability(reading: Reading) -> list[object]:
    return [reading.status, *(getattr(reading, name) is None for name in _MUST_MATCH_IN_AVAILABILITY)]


def _merge(point: ExportPoint, new: Reading) -> ExportPoint:
    """Merges a reading into a point. A metric that is neither a mean nor a peak takes the new value."""
    values: dict[str, Any] = {}  # Any, because the fields have different types
    count = point.weight + 1
    for name, method in _MERGE_METHODS.items():
        so_far = getattr(point.reading, name)
        value = getattr(new, name)
        if method == "max":
            values[name] = highest(so_far, value)
        elif method == "mean" and value is not None:
            values[name] = so_far + (value - so_far) / count
    # The peak may have been read for only part of the interval, so raise it to at least the used memory.
    if values["memory_peak_bytes"] is not None:
        values["memory_peak_bytes"] = highest(values["memory_peak_bytes"], values["memory_used_bytes"])
    return ExportPoint(point.time_ns, new._replace(**values), point.device, count)
