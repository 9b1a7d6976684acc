"""Readings as the `hw.*` metrics of OpenTelemetry's semantic conventions, in the body of an OTLP request."""

from collections.abc import Iterator, Mapping, Sequence

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource

from ci_gpu.export.encode.downsample import Tick
from ci_gpu.export.encode.spans import wire_attributes
from ci_gpu.export.encode.traces import SCOPE
from ci_gpu.model.job import Attributes
from ci_gpu.model.metrics import HOST_METRICS, METRICS, HostSample, Instrument, Metric, Reading

Point = tuple[Instrument, Attributes, int, float]  # with its time and its value
_MEMORY_SHARE = Instrument("hw.gpu.memory.utilization", "1")


def encode_ticks(ticks: Sequence[Tick | HostSample], resource: Attributes) -> bytes:
    points: list[Point] = []
    for tick in ticks:
        if isinstance(tick, HostSample):
            points += [
                (instrument, {}, tick.time_ns, value) for instrument, value in _values(tick, HOST_METRICS)
            ]
            continue
        time_ns, reading, device, _ = tick
        identity = wire_attributes({"hw.id": reading.uuid, "hw.name": device.name if device else None})
        points += [(instrument, identity, time_ns, value) for instrument, value in _values(reading, METRICS)]
        if reading.memory_used_bytes is not None and reading.memory_total_bytes:
            points.append(
                (_MEMORY_SHARE, identity, time_ns, reading.memory_used_bytes / reading.memory_total_bytes)
            )
    return encode_points(points, resource)


def encode_points(points: Sequence[Point], resource: Attributes) -> bytes:
    metrics: dict[str, sdk.Metric] = {}
    by_name: dict[str, list[sdk.NumberDataPoint]] = {}
    for (name, unit, kind, own_attributes, _), attributes, time_ns, value in points:
        if name not in metrics:
            total = sdk.Sum(
                by_name.setdefault(name, []), sdk.AggregationTemporality.CUMULATIVE, kind == "counter"
            )
            metrics[name] = sdk.Metric(name, "", unit, sdk.Gauge(by_name[name]) if kind == "gauge" else total)
        # A start of 0 means unknown: the driver's counter began before the job.
        by_name[name].append(sdk.NumberDataPoint({**attributes, **own_attributes}, 0, time_ns, value))
    scoped = sdk.ScopeMetrics(SCOPE, list(metrics.values()), "")
    return encode_metrics(
        sdk.MetricsData([sdk.ResourceMetrics(Resource(resource), [scoped], "")])
    ).SerializeToString()


def _values(
    reading: Reading | HostSample, metrics: Mapping[str, Metric]
) -> Iterator[tuple[Instrument, float]]:
    for name, metric in metrics.items():
        if (
            (instrument := metric.instrument)
            and (value := getattr(reading, name)) is not None
            and abs(value) < 1 << 63
        ):
            yield instrument, value if instrument.divisor == 1 else value / instrument.divisor
