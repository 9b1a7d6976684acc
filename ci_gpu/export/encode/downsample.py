"""Downsamples each device's readings to one per export interval."""

from typing import Any, NamedTuple

from ci_gpu.analysis.host.use import merged
from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import highest
from ci_gpu.model.metrics import METRICS, HostSample, Reading
from ci_gpu.model.records import Gap, RunStart, Sample

_SENT = {name: metric.downsample for name, metric in METRICS.items() if metric.attribute or metric.instrument}
_MEANS = [name for name, how in _SENT.items() if how == "mean"]


class Tick(NamedTuple):
    """One device's reading, or several merged, at the time of the first."""

    time_ns: int
    reading: Reading
    device: Device | None  # None if the list of devices was lost
    readings: int | None = None  # how many readings; None without an export interval


class Downsampler:
    """Readings are not merged across a gap, a skipped tick, or a metric that comes or goes."""

    def __init__(self, run: RunStart) -> None:
        self.ticks: list[Tick] = []
        self._host_groups: list[list[HostSample]] = []
        self._interval_ns = run.interval_ns
        self._export_interval_ns = run.wire.export_interval_ns
        self._open: dict[str, tuple[int, int]] = {}  # by UUID: its place in `ticks`, and its latest time

    def add(self, sample: Sample, history: DeviceHistory) -> None:
        time_ns, readings, _ = sample
        if self._export_interval_ns is None:
            self.ticks += [Tick(sample.time_of(r), r, history.by_uuid.get(r.uuid)) for r in readings]
            return
        slack_ns = self._interval_ns // 2
        for reading in readings:
            place, latest_ns = self._open.get(reading.uuid, (None, 0))
            if (
                place is not None
                and time_ns - latest_ns <= self._interval_ns + slack_ns
                and time_ns - self.ticks[place].time_ns < self._export_interval_ns - slack_ns
                and _shape(reading) == _shape(self.ticks[place].reading)
            ):
                self.ticks[place] = _merge(self.ticks[place], reading)
            else:
                place = len(self.ticks)
                self.ticks.append(
                    Tick(sample.time_of(reading), reading, history.by_uuid.get(reading.uuid), readings=1)
                )
            self._open[reading.uuid] = (place, time_ns)

    def add_host(self, sample: HostSample) -> bool:
        """Returns whether it begins a new one."""
        groups = self._host_groups
        most_ns = (self._export_interval_ns or 0) + self._interval_ns // 2
        is_new = (
            not (groups and self._export_interval_ns) or sample.time_ns - groups[-1][0].start_ns > most_ns
        )
        groups += [[]] * is_new
        groups[-1].append(sample)
        return is_new

    def host_samples(self) -> list[HostSample]:
        return list(map(merged, self._host_groups))

    def interrupt(self, gap: Gap) -> None:
        for uuid in gap.uuids or list(self._open):
            self._open.pop(uuid, None)


def _shape(reading: Reading) -> list[object]:
    return [reading.status, *(getattr(reading, name) is None for name in ("memory_used_bytes", *_MEANS))]


def _merge(tick: Tick, new: Reading) -> Tick:
    values: dict[str, Any] = {}
    count = (tick.readings or 1) + 1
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
