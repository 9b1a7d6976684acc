"""Encodes readings as an OTLP request, with the `hw.*` metrics of OpenTelemetry's semantic conventions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from ci_gpu.export.encode.downsample import ExportPoint
from ci_gpu.export.encode.spans import INT64_LIMIT, SCOPE_NAME, wire_attributes
from ci_gpu.model.job import Attributes
from ci_gpu.model.metrics import HOST_METRICS, METRICS, HostSample, Instrument, Metric, Reading

_MEMORY_SHARE = Instrument("hw.gpu.memory.utilization", "1")
_UNKNOWN_START_NS = 0  # the driver's counters started at an unknown time before the job


class MetricPoint(NamedTuple):
    """One value of one metric."""

    instrument: Instrument
    attributes: Attributes
    time_ns: int
    value: float


def encode_ticks(ticks: Sequence[ExportPoint | HostSample], resource: Attributes) -> bytes:
    """Encodes the readings of devices and the samples of the host as the body of a request."""
    points: list[MetricPoint] = []
    for tick in ticks:
        if isinstance(tick, HostSample):
            points += _host_points(tick)
        else:
            points += _device_points(tick)
    return encode_points(points, resource)


def encode_points(points: Sequence[MetricPoint], resource: Attributes) -> bytes:
    """Encodes points as the body of a request, grouped by their metrics."""
    metrics = []
    points_by_name: dict[str, list[sdk.NumberDataPoint]] = {}
    for instrument, attributes, time_ns, value in points:
        if instrument.name not in points_by_name:
            points_by_name[instrument.name] = []
            metrics.append(_sdk_metric(instrument, points_by_name[instrument.name]))
        all_attributes = {**attributes, **instrument.attributes}
        point = sdk.NumberDataPoint(all_attributes, _UNKNOWN_START_NS, time_ns, value)
        points_by_name[instrument.name].append(point)
    scope_metrics = sdk.ScopeMetrics(InstrumentationScope(SCOPE_NAME), metrics, schema_url="")
    resource_metrics = sdk.ResourceMetrics(Resource(resource), [scope_metrics], schema_url="")
    return encode_metrics(sdk.MetricsData([resource_metrics])).SerializeToString()


def _sdk_metric(instrument: Instrument, points: list[sdk.NumberDataPoint]) -> sdk.Metric:
    data: sdk.Gauge | sdk.Sum
    if instrument.kind == "gauge":
        data = sdk.Gauge(points)
    else:
        is_monotonic = instrument.kind == "counter"
        data = sdk.Sum(points, sdk.AggregationTemporality.CUMULATIVE, is_monotonic)
    return sdk.Metric(instrument.name, description="", unit=instrument.unit, data=data)


def _host_points(sample: HostSample) -> Iterator[MetricPoint]:
    for point in _declared_points(sample, HOST_METRICS, {}, sample.time_ns):
        if sample.memory_is_lower_bound and point.instrument == HOST_METRICS["memory_bytes"].instrument:
            yield point._replace(attributes={"host.memory.is_lower_bound": True})
        else:
            yield point


def _device_points(tick: ExportPoint) -> Iterator[MetricPoint]:
    reading = tick.reading
    identity = wire_attributes({"hw.id": reading.uuid, "hw.name": tick.device.name if tick.device else None})
    yield from _declared_points(reading, METRICS, identity, tick.time_ns)
    if reading.memory_used_bytes is not None and reading.memory_total_bytes:
        share = reading.memory_used_bytes / reading.memory_total_bytes
        yield MetricPoint(_MEMORY_SHARE, identity, tick.time_ns, share)


def _declared_points(
    reading: Reading | HostSample, metrics: Mapping[str, Metric], attributes: Attributes, time_ns: int
) -> Iterator[MetricPoint]:
    """Yields a point for each metric that declares an instrument, and was read."""
    for name, metric in metrics.items():
        instrument = metric.instrument
        value = getattr(reading, name)
        if instrument is None or value is None:
            continue
        if abs(value) < INT64_LIMIT:
            # Skip dividing by 1, so that an int stays an int.
            scaled = value if instrument.divisor == 1 else value / instrument.divisor
            yield MetricPoint(instrument, attributes, time_ns, scaled)
