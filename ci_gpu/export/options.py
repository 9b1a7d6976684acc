"""Decides what a run sends, and where. This module loads before the first sample, so it imports little."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ci_gpu.inprocess.redaction import Redactor
from ci_gpu.inprocess.secret_values import SecretFinder
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.job import WireOptions
from ci_gpu.model.units import MIB, NS_PER_S
from ci_gpu.settings.declarations import Settings

if TYPE_CHECKING:
    from ci_gpu.export.transport.endpoint import Endpoint

_DEFAULT_TRACE_BUDGET_BYTES = 2 * MIB


class Destinations(NamedTuple):
    """Where a run's batches go."""

    traces: "Endpoint | None" = None
    metrics: "Endpoint | None" = None
    spool_dir: str | None = None  # a folder of span files, which vLLM's CI uploads after the job
    # The CI uploads that folder to the endpoint of `traces`, so a batch is removed from it once sent.
    spool_is_fallback: bool = False

    @property
    def endpoints(self) -> "list[Endpoint]":
        """The endpoints that are set."""
        return [endpoint for endpoint in (self.traces, self.metrics) if endpoint]

    @property
    def takes_traces(self) -> bool:
        """Whether spans have somewhere to go."""
        return self.traces is not None or self.spool_dir is not None


def find_destinations(
    settings: Settings, environ: Mapping[str, str], warn: Warn, *, metrics: bool
) -> Destinations:
    """Finds the endpoints and the spool. An unusable endpoint causes a warning, and is treated as unset."""
    found = Destinations(spool_dir=spool_directory(environ))
    if not settings.endpoint and not any(name.startswith("OTEL_EXPORTER_OTLP_") for name in environ):
        return found
    from ci_gpu.export.transport.endpoint import find_endpoint

    try:
        found = found._replace(traces=find_endpoint("traces", settings, environ, warn))
        if metrics:
            found = found._replace(metrics=find_endpoint("metrics", settings, environ, warn))
    except UserError as error:
        warn(f"{error}; nothing is sent there")
    if found.traces is None:
        return found
    spool_url = environ.get("CI_INFRA_OTEL_ENDPOINT", "").strip()
    return found._replace(spool_is_fallback=spool_url in (found.traces.url, settings.endpoint))


def spool_directory(environ: Mapping[str, str]) -> str | None:
    """The folder of span files that vLLM's CI uploads, if the job has one."""
    return environ.get("CI_INFRA_OTEL_SPOOL_DIR", "").strip() or None


def wire_options(settings: Settings, environ: Mapping[str, str], warn: Warn) -> WireOptions:
    """Works out how the run is to be sent. The result is recorded, so that `flush` sends it the same way."""
    destinations = find_destinations(settings, environ, warn, metrics=settings.metrics)
    exporting = bool(destinations.endpoints or destinations.spool_dir)
    metrics = settings.metrics
    lacks_metrics_endpoint = exporting and not destinations.metrics
    if metrics and lacks_metrics_endpoint:
        warn(_why_no_metrics(settings, environ))
        metrics = False
    return WireOptions(
        exporting=exporting,
        batch_interval_ns=round(settings.batch_interval_s * NS_PER_S),
        export_interval_ns=_export_interval_ns(settings),
        trace_budget_bytes=_trace_budget_bytes(settings, environ),
        metrics=metrics,
        only_metrics=exporting and not destinations.takes_traces,
        named_spans=settings.named_spans,
        test_spans=settings.test_spans,
        resource=resource_attributes(environ, warn),
    )


def _export_interval_ns(settings: Settings) -> int | None:
    """The interval over which readings are merged, or None if every reading is sent."""
    interval_s = settings.export_interval_s
    if interval_s is None or interval_s <= settings.interval_s:
        return None
    return round(interval_s * NS_PER_S)


def _trace_budget_bytes(settings: Settings, environ: Mapping[str, str]) -> int | None:
    """The maximum size of one trace, or None for no limit."""
    if settings.trace_budget_bytes == 0:
        return None
    if settings.trace_budget_bytes is not None:
        return settings.trace_budget_bytes
    is_vllm_trace = bool(environ.get("CI_INFRA_TRACE_ID", "").strip())
    return None if is_vllm_trace else _DEFAULT_TRACE_BUDGET_BYTES


def _why_no_metrics(settings: Settings, environ: Mapping[str, str]) -> str:
    from ci_gpu.export.transport.endpoint import why_turned_off

    if why := why_turned_off("metrics", settings, environ):
        return f"no metrics are sent, as {why}"
    return "metrics need CI_GPU_ENDPOINT, OTEL_EXPORTER_OTLP_ENDPOINT or its METRICS form; none are sent"


def resource_attributes(environ: Mapping[str, str], warn: Warn) -> dict[str, str]:
    """The attributes that the job's OTEL_ variables give its spans, without secrets."""
    resource = _parse_resource(environ.get("OTEL_RESOURCE_ATTRIBUTES", ""), warn)
    if service_name := environ.get("OTEL_SERVICE_NAME", "").strip():
        resource["service.name"] = service_name
    redact = Redactor(environ).redact
    is_secret = SecretFinder(environ).is_secret
    return {
        redact(name): "***" if is_secret(name, value) else redact(value) for name, value in resource.items()
    }


def _parse_resource(text: str, warn: Warn) -> dict[str, str]:
    """Parses `KEY=VALUE,...`. One bad entry discards all the entries, as OpenTelemetry specifies."""
    if not text:
        return {}
    from urllib.parse import unquote

    resource = {}
    for entry in filter(str.strip, text.split(",")):
        name, equals, value = entry.partition("=")
        if not name.strip() or not equals:
            warn("OTEL_RESOURCE_ATTRIBUTES: expected KEY=VALUE,...; all of it is left out")
            return {}
        resource[unquote(name.strip())] = unquote(value.strip())
    return resource
