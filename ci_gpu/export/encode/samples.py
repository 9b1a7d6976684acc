"""Turns a batch's records into the span `ci.gpu.samples` and its events."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from ci_gpu.analysis.devices.owners import without_devices
from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.export.encode.downsample import Downsampler, ExportPoint
from ci_gpu.export.encode.spans import (
    INT64_LIMIT,
    Event,
    Span,
    SpanMaker,
    whole_percent,
    wire_attributes,
    wire_text,
)
from ci_gpu.model.meters import highest
from ci_gpu.model.metrics import HOST_METRICS, METRICS, HostSample, Metric, Reading
from ci_gpu.model.records import Alert, Devices, Fault, Gap, RunStart, Sample
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.recording.checkpoint import Batch
from ci_gpu.recording.codec import Entry
from ci_gpu.settings.thresholds import IDLE_USE_BYTES, idle_use_bytes

_EventAttributes = dict[str, str | int | bool]


# How a metric becomes an event's attribute: its index among its record's fields, the attribute's name, what
# to multiply the value by, and whether values between 0 and 1 are sent as 1, so that only an exact 0 is sent
# as 0. It is a plain tuple, which unpacks three times as fast as a named one, because there are many events.
_SentMetric = tuple[int, str, int, bool]


def _sent_metrics(
    fields: Sequence[str], metrics: Mapping[str, Metric], *, of_host: bool
) -> list[_SentMetric]:
    return [
        (fields.index(name), metric.attribute, metric.attribute_scale, of_host or metric.unit == "%")
        for name, metric in metrics.items()
        if metric.attribute
    ]


_DEVICE_METRICS = _sent_metrics(Reading._fields, METRICS, of_host=False)
_HOST_METRICS = _sent_metrics(HostSample._fields, HOST_METRICS, of_host=True)


class OtherDevices(NamedTuple):
    """The UUIDs of the sampled devices that are not known to be the job's."""

    neighbours: frozenset[str] = frozenset()  # devices known to be a neighbour's, which are never exported
    unknown: frozenset[str] = frozenset()  # devices whose owner is unknown


class BatchRecords:
    """One batch's readings, gaps and faults, excluding those of a neighbour's devices.

    `history` must be the state before the batch. The constructor updates it in place.
    """

    def __init__(
        self, run: RunStart, history: DeviceHistory, entries: Iterable[Entry], others: OtherDevices
    ) -> None:
        self._unknown_owners = others.unknown
        self._interval_ns = run.wire.export_interval_ns or run.interval_ns
        self._gaps: list[Gap] = []
        self._faults: list[Fault] = []
        self._alerts: list[Alert] = []
        self._end_ns = 0
        self._record_count = 0
        downsampler = Downsampler(run)
        for number, whole_record in entries:
            self._record_count += 1
            record = without_devices(whole_record, others.neighbours)
            if isinstance(record, Sample):
                downsampler.add(record, history)
                self._end_ns = max(self._end_ns, record.time_ns)
            elif isinstance(record, HostSample):
                downsampler.add_host(record)
            elif isinstance(record, Gap):
                downsampler.interrupt(record)
                self._gaps += split_gap(record, history)
                self._end_ns = max(self._end_ns, record.time_ns + record.duration_ns)
            elif isinstance(record, Fault):
                self._faults.append(record)
            elif isinstance(record, Alert):
                self._alerts.append(record)
            elif isinstance(whole_record, Devices):
                history.add(number, whole_record)
        self.points = downsampler.points
        self.host_samples = downsampler.host_samples()

    def are_lost(self, batch: Batch) -> bool:
        """Whether the batch's samples are lost: records are missing, and no reading or gap remains.

        A partly damaged batch is not lost, and its remaining records are still sent.
        """
        if self.points or self._gaps:
            return False
        return self._record_count < batch.last - batch.first + 1

    def span(self, maker: SpanMaker, batch: Batch) -> Span | None:
        """Makes the batch's span of samples, or None if it would have no event."""
        gaps = _merge_touching_gaps(self._gaps)
        events = [*sample_events(self.points), *map(gap_event, gaps), *map(fault_event, self._faults)]
        events += map(host_event, self.host_samples)
        events += map(alert_event, self._alerts)
        if not events:
            return None
        events.sort(key=attrgetter("time_ns"))
        times_ns = (events[0].time_ns, max(events[-1].time_ns, self._end_ns))
        attributes = {"gpu.sample.interval_ms": self._interval_ns / NS_PER_MS, **self._totals()}
        return maker.make("samples", batch.first, batch.trace, times_ns, attributes, events)

    def _totals(self) -> dict[str, float | None]:
        """The batch's mean utilization and peak memory, unless they may include a neighbour's usage."""
        if any(_is_in_use(point) for point in self.points if point.reading.uuid in self._unknown_owners):
            return {}
        readings = [point.reading for point in self.points]
        peaks_bytes = [reading.memory_peak_bytes for reading in readings]
        used_bytes = [reading.memory_used_bytes for reading in readings]
        return {
            "gpu.utilization.mean": whole_percent(_mean_utilization(self.points)),
            "gpu.memory.peak": highest(*set(peaks_bytes), *set(used_bytes)),
        }


def _is_in_use(point: ExportPoint) -> bool:
    reading = point.reading
    idle_bytes = idle_use_bytes(point.device) if point.device else IDLE_USE_BYTES
    if reading.utilization:
        return True
    peak_bytes = highest(reading.memory_used_bytes, reading.memory_peak_bytes)
    return peak_bytes is not None and peak_bytes > idle_bytes


def _mean_utilization(points: Iterable[ExportPoint]) -> float | None:
    weighted_sum = 0.0
    total_weight = 0
    for point in points:
        percent = point.reading.utilization
        if percent is not None:
            weight = point.weight
            weighted_sum += percent * weight
            total_weight += weight
    return weighted_sum / total_weight if total_weight else None


def sample_events(points: Sequence[ExportPoint]) -> list[Event]:
    """Makes the event `ci.gpu.sample` for each device's reading."""
    if not points:
        return []
    # Most devices lack half of the metrics. Finding those by column saves trying them for each reading.
    columns = list(zip(*map(attrgetter("reading"), points), strict=True))
    metrics = [metric for metric in _DEVICE_METRICS if columns[metric[0]].count(None) < len(points)]
    events = []
    for time_ns, reading, device, readings in points:
        index = device.index if device else None
        name = device.name if device else None
        attributes = _identity(reading.uuid, index, name, reading.status, readings).copy()
        _add_metrics(attributes, reading, metrics)
        events.append(tuple.__new__(Event, (time_ns, "ci.gpu.sample", attributes)))  # faster than Event()
    return events


def host_event(sample: HostSample) -> Event:
    """Makes the event `ci.gpu.host`, timed at the sample's start because the last sample outlasts the job."""
    attributes: _EventAttributes = {"host.sample.duration_ms": sample.duration_ns // NS_PER_MS}
    _add_metrics(attributes, sample, _HOST_METRICS)
    if sample.memory_is_lower_bound:
        attributes["host.memory.is_lower_bound"] = True
    if sample.process:
        attributes["host.process.name"] = wire_text(sample.process)
    return Event(sample.start_ns, "ci.gpu.host", attributes)


def _add_metrics(attributes: _EventAttributes, record: Sequence[Any], metrics: list[_SentMetric]) -> None:
    """Adds each of the record's metrics that was read, as a whole number."""
    for field_index, attribute, scale, keeps_above_zero in metrics:
        value = record[field_index]
        if value is None:
            continue
        value *= scale
        if type(value) is int and 0 <= value < INT64_LIMIT:  # the usual case, which saves two calls
            attributes[attribute] = value
        elif keeps_above_zero and 0 < value < 1:
            attributes[attribute] = 1
        elif abs(value) < INT64_LIMIT:
            attributes[attribute] = round(value)


@lru_cache(512)
def _identity(
    uuid: str, index: int | None, name: str | None, status: str | None, readings: int | None
) -> _EventAttributes:
    """The attributes that repeat across a device's events. The result is cached, so copy it to modify it."""
    return wire_attributes(
        {
            "gpu.uuid": uuid,
            "gpu.index": index,
            "gpu.name": name,
            "gpu.status": status,
            "gpu.sample.count": readings,
        }
    )


def split_gap(gap: Gap, history: DeviceHistory) -> list[Gap]:
    """Splits a gap into one gap per device. A gap that affects all devices stays whole, with no UUIDs."""
    if not gap.uuids or set(gap.uuids) == history.present:
        return [gap._replace(uuids=())]
    return [gap._replace(uuids=(uuid,)) for uuid in gap.uuids]


def gap_event(gap: Gap) -> Event:
    """Makes the event `ci.gpu.gap`, for a gap returned by `split_gap`."""
    attributes = {
        "gpu.gap.duration_ms": gap.duration_ns / NS_PER_MS,
        "gpu.gap.reason": gap.reason,
        "gpu.uuid": gap.uuids[0] if gap.uuids else None,
    }
    return Event(gap.time_ns, "ci.gpu.gap", wire_attributes(attributes))


def fault_event(fault: Fault) -> Event:
    """Makes the event `ci.gpu.fault`."""
    attributes = {
        "gpu.uuid": fault.uuid,
        "gpu.fault.kind": fault.kind,
        "gpu.fault.blame": fault.blame,
        "gpu.fault.code": fault.code,
        "gpu.fault.message": fault.message,
        "gpu.fault.preexisting": True if fault.preexisting else None,
    }
    return Event(fault.time_ns, "ci.gpu.fault", wire_attributes(attributes))


def alert_event(alert: Alert) -> Event:
    """Makes the event `ci.gpu.alert`."""
    attributes = {"ci.gpu.alert.code": alert.code, "ci.gpu.alert.message": alert.message}
    return Event(alert.time_ns, "ci.gpu.alert", wire_attributes(attributes))


def _merge_touching_gaps(pieces: Iterable[Gap]) -> Iterator[Gap]:
    """Merges gaps that touch or overlap, and have the same reason and device."""
    latest: dict[tuple[object, ...], Gap] = {}
    for piece in sorted(pieces):
        key = (piece.reason, piece.uuids)
        earlier = latest.get(key)
        if earlier and piece.time_ns <= earlier.time_ns + earlier.duration_ns:
            duration_ns = max(earlier.duration_ns, piece.time_ns + piece.duration_ns - earlier.time_ns)
            piece = earlier._replace(duration_ns=duration_ns)
        elif earlier:
            yield earlier
        latest[key] = piece
    yield from latest.values()
