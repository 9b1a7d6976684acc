"""Downsamples each device's readings to one per export interval."""

from typing import Any, NamedTuple

from ci_gpu.analysis.host.use import merged
from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import highest
from ci_gpu.model.metrics import METRICS, HostSample, Reading
from ci_gpu.model.records import Gap, RunStart, Sample

# How each metric that is sent is merged: "mean", "max" or "last".
_SENT = {name: metric.downsample for name, metric in METRICS.items() if metric.attribute or metric.instrument}
# Readings merge only if the same of these are known, so that no figure seems to cover unknown time.
_KNOWN_ALIKE = ["memory_used_bytes", *(name for name, how in _SENT.items() if how == "mean")]


class Tick(NamedTuple):
    """One device's reading, or several merged, at the time of the first."""

    time_ns: int
    reading: Reading
    device: Device | None  # None if the list of devices was lost
    readings: int | None = None  # how many were merged; None without an export interval

    @property
    def weight(self) -> int:
        """For how many readings it counts in a mean."""
        return 1 if self.readings is None else self.readings


class Downsampler:
    """Collects a batch's readings, and merges those of a device that fall in one export interval.

    Readings are not merged across a gap, a skipped tick, or a metric that comes or goes.
    """

    def __init__(self, run: RunStart) -> None:
        self.ticks: list[Tick] = []
        self._host_groups: list[list[HostSample]] = []
        self._interval_ns = run.interval_ns
        self._slack_ns = run.interval_ns // 2  # by which a tick may be early or late
        self._export_interval_ns = run.wire.export_interval_ns
        # By UUID, the tick that may take more readings: its place in `ticks`, and its latest reading's time.
        self._open: dict[str, tuple[int, int]] = {}

    def add(self, sample: Sample, history: DeviceHistory) -> None:
        """Takes a sample's readings, each as a new tick or merged into its device's latest."""
        devices = history.by_uuid
        if self._export_interval_ns is None:
            for reading in sample.readings:
                self.ticks.append(Tick(sample.time_of(reading), reading, devices.get(reading.uuid)))
            return
        for reading in sample.readings:
            place = self._place_to_merge(reading, sample.time_ns, self._export_interval_ns)
            if place is None:
                place = len(self.ticks)
                self.ticks.append(
                    Tick(sample.time_of(reading), reading, devices.get(reading.uuid), readings=1)
                )
            else:
                self.ticks[place] = _merge(self.ticks[place], reading)
            self._open[reading.uuid] = (place, sample.time_ns)

    def add_host(self, sample: HostSample) -> bool:
        """Takes a sample of the host. Returns True if it is not merged into an earlier one."""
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
        if not gap.uuids:  # it is of every device
            self._open.clear()
        for uuid in gap.uuids:
            self._open.pop(uuid, None)

    def _place_to_merge(self, reading: Reading, time_ns: int, export_interval_ns: int) -> int | None:
        """The place of the tick that this reading belongs in, or None if it begins a new one."""
        if reading.uuid not in self._open:
            return None
        place, latest_ns = self._open[reading.uuid]
        tick = self.ticks[place]
        has_skipped_a_tick = time_ns - latest_ns > self._interval_ns + self._slack_ns
        is_full = time_ns - tick.time_ns >= export_interval_ns - self._slack_ns
        if has_skipped_a_tick or is_full:
            return None
        return place if _what_is_known(reading) == _what_is_known(tick.reading) else None

    def _fits_latest_host_group(self, sample: HostSample) -> bool:
        if not self._export_interval_ns or not self._host_groups:
            return False
        first = self._host_groups[-1][0]
        return sample.time_ns - first.start_ns <= self._export_interval_ns + self._slack_ns


def _what_is_known(reading: Reading) -> list[object]:
    return [reading.status, *(getattr(reading, name) is None for name in _KNOWN_ALIKE)]


def _merge(tick: Tick, new: Reading) -> Tick:
    """Merges a reading into a tick. A metric that is neither a mean nor a peak takes the new value."""
    values: dict[str, Any] = {}  # any: each has the type of its field
    count = tick.weight + 1
    for name, how in _SENT.items():
        so_far = getattr(tick.reading, name)
        value = getattr(new, name)
        if how == "max":
            values[name] = highest(so_far, value)
        elif how == "mean" and value is not None:
            values[name] = so_far + (value - so_far) / count
    if values["memory_peak_bytes"] is not None:  # it may have been read in only a part of the time
        values["memory_peak_bytes"] = highest(values["memory_peak_bytes"], values["memory_used_bytes"])
    return Tick(tick.time_ns, new._replace(**values), tick.device, count)
