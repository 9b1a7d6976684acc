"""A batch's records as the span `ci.gpu.samples` and its events."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ci_gpu.analysis.devices.owners import without_devices
from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.export.encode.downsample import Downsampler, Tick
from ci_gpu.export.encode.spans import Event, Span, SpanMaker, whole_percent, wire_attributes, wire_text
from ci_gpu.model.meters import highest
from ci_gpu.model.metrics import HOST_METRICS, METRICS, HostSample, Reading
from ci_gpu.model.records import Devices, Fault, Gap, RunStart, Sample
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.recording.checkpoint import Batch
from ci_gpu.recording.codec import Entry
from ci_gpu.settings.thresholds import IDLE_USE_BYTES, idle_use_bytes

_SAMPLE_ATTRIBUTES = [
    (Reading._fields.index(name), metric.attribute, metric.attribute_scale, metric.unit == "%")
    for name, metric in METRICS.items()
    if metric.attribute
]
_HOST_ATTRIBUTES = [
    (HostSample._fields.index(name), metric.attribute, metric.attribute_scale)
    for name, metric in HOST_METRICS.items()
    if metric.attribute
]


class OtherDevices(NamedTuple):
    """The UUIDs of the sampled devices that are not known to be the job's."""

    neighbours: frozenset[str] = frozenset()  # nothing of these is sent
    unknown: frozenset[str] = frozenset()


class BatchRecords:
    """What one batch holds. `history` is as it was before the batch, and is brought up to date."""

    def __init__(
        self, run: RunStart, history: DeviceHistory, entries: Iterable[Entry], others: OtherDevices
    ) -> None:
        self._unknown_owners = others.unknown
        self._interval_ns = run.wire.export_interval_ns or run.interval_ns
        self._gaps: list[Gap] = []
        self._faults: list[Fault] = []
        self._end_ns = 0
        self._count = 0
        downsampler = Downsampler(run)
        for number, whole_record in entries:
            self._count += 1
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
            elif isinstance(whole_record, Devices):
                history.add(number, whole_record)
        self.ticks, self.host_samples = downsampler.ticks, downsampler.host_samples()

    def are_lost(self, batch: Batch) -> bool:
        """Whether records are missing, and no tick is left. Damage to a part costs only that part."""
        return self._count <= batch.last - batch.first and not (self.ticks or self._gaps)

    def span(self, maker: SpanMaker, batch: Batch) -> Span | None:
        """None if there is no event."""
        gaps = _join(self._gaps)
        events = [*map(sample_event, self.ticks), *map(gap_event, gaps), *map(fault_event, self._faults)]
        events += map(host_event, self.host_samples)
        if not events:
            return None
        events.sort(key=lambda event: event.time_ns)
        times_ns = (events[0].time_ns, max(events[-1].time_ns, self._end_ns))
        attributes = {"gpu.sample.interval_ms": self._interval_ns / NS_PER_MS, **self._totals()}
        return maker.make("samples", batch.first, batch.trace, times_ns, attributes, events)

    def _totals(self) -> dict[str, float | None]:
        """There are none if they may have a neighbour's use in them."""
        if any(_is_in_use(tick) for tick in self.ticks if tick.reading.uuid in self._unknown_owners):
            return {}
        return {
            "gpu.utilization.mean": whole_percent(_mean_utilization(self.ticks)),
            "gpu.memory.peak": highest(
                *(tick.reading.memory_peak_bytes for tick in self.ticks),
                *(tick.reading.memory_used_bytes for tick in self.ticks),
            ),
        }


def _is_in_use(tick: Tick) -> bool:
    reading = tick.reading
    idle_bytes = idle_use_bytes(tick.device) if tick.device else IDLE_USE_BYTES
    peak_bytes = highest(reading.memory_used_bytes, reading.memory_peak_bytes) or 0
    return bool(reading.utilization) or peak_bytes > idle_bytes


def _mean_utilization(ticks: Iterable[Tick]) -> float | None:
    known = [(t.reading.utilization, t.readings or 1) for t in ticks if t.reading.utilization is not None]
    return (
        sum(percent * count for percent, count in known) / sum(count for _, count in known) if known else None
    )


def sample_event(tick: Tick) -> Event:
    time_ns, reading, device, readings = tick
    attributes = _identity(
        reading.uuid, *(device[1:3] if device else (None, None)), reading.status, readings
    ).copy()
    for place, name, scale, is_percent in _SAMPLE_ATTRIBUTES:
        value: Any = reading[place]
        if value is not None and abs(value := value * scale) < 1 << 63:
            attributes[name] = round(value) or int(is_percent and value > 0)  # as `whole_percent` has it
    return Event(time_ns, "ci.gpu.sample", attributes)


def host_event(sample: HostSample) -> Event:
    """At the start of its time, since the last one ends after the job."""
    attributes: dict[str, str | int | bool] = {"host.sample.duration_ms": sample.duration_ns // NS_PER_MS}
    for place, name, scale in _HOST_ATTRIBUTES:
        value: Any = sample[place]
        if value is not None and abs(value := value * scale) < 1 << 63:
            attributes[name] = round(value) or int(value > 0)
    if sample.process:
        attributes["host.process.name"] = wire_text(sample.process)
    return Event(sample.start_ns, "ci.gpu.host", attributes)


@lru_cache(512)
def _identity(*values: str | int | None) -> dict[str, str | int | bool]:
    names = ("gpu.uuid", "gpu.index", "gpu.name", "gpu.status", "gpu.sample.count")
    return wire_attributes(dict(zip(names, values, strict=True)))


def split_gap(gap: Gap, history: DeviceHistory) -> list[Gap]:
    """One that names no device if all are meant, else one for each."""
    if not gap.uuids or set(gap.uuids) == history.present:
        return [gap._replace(uuids=())]
    return [gap._replace(uuids=(uuid,)) for uuid in gap.uuids]


def gap_event(gap: Gap) -> Event:
    attributes = {
        "gpu.gap.duration_ms": gap.duration_ns / NS_PER_MS,
        "gpu.gap.reason": gap.reason,
        "gpu.uuid": gap.uuids[0] if gap.uuids else None,
    }
    return Event(gap.time_ns, "ci.gpu.gap", wire_attributes(attributes))


def fault_event(fault: Fault) -> Event:
    attributes = {
        "gpu.uuid": fault.uuid,
        "gpu.fault.kind": fault.kind,
        "gpu.fault.blame": fault.blame,
        "gpu.fault.code": fault.code,
        "gpu.fault.message": fault.message,
        "gpu.fault.preexisting": fault.preexisting or None,
    }
    return Event(fault.time_ns, "ci.gpu.fault", wire_attributes(attributes))


def _join(pieces: Iterable[Gap]) -> Iterator[Gap]:
    """Pieces of one gap, which touch and have the same reason and device, become one."""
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
