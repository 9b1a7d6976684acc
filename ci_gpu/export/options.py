"""Decides what a run sends, and where to. It is on the way to the first sample, so it imports little."""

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
    spool_dir: str | None = None
    spool_is_fallback: bool = False  # the spool is uploaded to the very endpoint that `traces` names

    @property
    def endpoints(self) -> "list[Endpoint]":
        return [endpoint for endpoint in (self.traces, self.metrics) if endpoint]


def find_destinations(
    settings: Settings, environ: Mapping[str, str], warn: Warn, *, metrics: bool
) -> Destinations:
    """An endpoint that cannot be used is reported, and counts as none."""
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
    spool_url = environ.get("CI_INFRA_OTEL_ENDPOINT", "").strip()
    return found._replace(
        spool_is_fallback=bool(found.traces and spool_url in (found.traces.url, settings.endpoint))
    )


def spool_directory(environ: Mapping[str, str]) -> str | None:
    return environ.get("CI_INFRA_OTEL_SPOOL_DIR", "").strip() or None


def wire_options(settings: Settings, environ: Mapping[str, str], warn: Warn) -> WireOptions:
    destinations = find_destinations(settings, environ, warn, metrics=settings.metrics)
    exporting = any(destinations)
    metrics = settings.metrics
    if metrics and exporting and not destinations.metrics:
        warn(_why_no_metrics(settings, environ))
        metrics = False
    budget_bytes = settings.trace_budget_bytes
    if budget_bytes is None and not environ.get("CI_INFRA_TRACE_ID", "").strip():
        budget_bytes = _DEFAULT_TRACE_BUDGET_BYTES
    export_interval_s = settings.export_interval_s or 0
    return WireOptions(
        exporting=exporting,
        batch_interval_ns=round(settings.batch_interval_s * NS_PER_S),
        export_interval_ns=round(export_interval_s * NS_PER_S)
        if export_interval_s > settings.interval_s
        else None,
        trace_budget_bytes=budget_bytes or None,
        metrics=metrics,
        only_metrics=exporting and not (destinations.traces or destinations.spool_dir),
        named_spans=settings.named_spans,
        test_spans=settings.test_spans,
        resource=resource_attributes(environ, warn),
    )


def _why_no_metrics(settings: Settings, environ: Mapping[str, str]) -> str:
    from ci_gpu.export.transport.endpoint import why_turned_off

    if why := why_turned_off("metrics", settings, environ):
        return f"no metrics are sent, as {why}"
    return "metrics need CI_GPU_ENDPOINT, OTEL_EXPORTER_OTLP_ENDPOINT or its METRICS form; none are sent"


def resource_attributes(environ: Mapping[str, str], warn: Warn) -> dict[str, str]:
    """The attributes that the job's OTEL_ variables give its spans, without secrets."""
    entries = [e.partition("=") for e in environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",") if e.strip()]
    resource = {}
    if not all(name.strip() and equals for name, equals, _ in entries):
        warn("OTEL_RESOURCE_ATTRIBUTES: expected KEY=VALUE,...; all of it is left out")
    elif entries:
        from urllib.parse import unquote

        resource = {unquote(name.strip()): unquote(value.strip()) for name, _, value in entries}
    if service_name := environ.get("OTEL_SERVICE_NAME", "").strip():
        resource["service.name"] = service_name
    redact = Redactor(environ).redact
    is_secret = SecretFinder(environ).is_secret
    return {
        redact(name): "***" if is_secret(name, value) else redact(value) for name, value in resource.items()
    }
