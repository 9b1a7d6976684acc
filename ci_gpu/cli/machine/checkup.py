"""Gathers what `ci-gpu doctor` shows, and judges whether the machine is fit for a job."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from ci_gpu.ci.identity import identify_job, trace_parent
from ci_gpu.cli.output.devices import device_title
from ci_gpu.devices.vendors import VENDORS, VENDORS_BY_NAME
from ci_gpu.export.diagnose import EndpointTest, try_endpoint
from ci_gpu.export.options import resource_attributes
from ci_gpu.model.errors import Warn
from ci_gpu.model.job import Job, TraceParent
from ci_gpu.sampler.supervisor.faults import REMAP_FAILED
from ci_gpu.sampler.supervisor.snapshot import DeviceState, Snapshot, SnapshotReader
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.given import changed_settings

_COMPLAINTS_BY_STATUS = {
    "lost": "the driver has lost it",
    "error": "it answers with errors",
    "denied": "access is denied",
}


class DeviceCheckup(NamedTuple):
    """The health of one device."""

    state: DeviceState
    health: Literal["ok", "sick", "unknown"]
    complaints: list[str]  # why the health is not "ok"
    warnings: list[str]  # earlier faults that do not make the device sick


class SourceCheckup(NamedTuple):
    """The result of trying one source for a vendor's devices."""

    vendor: str
    source: str | None  # None: nothing of the vendor was found, so no source was tried
    state: Literal["in use", "absent", "failed"]
    detail: str | None


class Checkup(NamedTuple):
    """The results of `ci-gpu doctor`."""

    verdict: str  # healthy, unhealthy or unknown
    reason: str  # empty if the verdict is "healthy"
    ci_system: str | None
    settings: dict[str, object]  # the non-default settings, keyed by variable name, with secrets hidden
    sources: list[SourceCheckup]
    narrowed_by: dict[str, str | None]  # by vendor: what selected the job's devices, as a mask's name
    trace_parent: TraceParent | None
    endpoint: EndpointTest | None
    metrics_endpoint: EndpointTest | None
    devices: list[DeviceCheckup]
    problems: tuple[str, ...]  # why devices could not be read


def examine(settings: Settings, environ: Mapping[str, str], warn: Warn) -> Checkup:
    """Reads the devices once, and sends a test request to each endpoint."""
    with SnapshotReader(settings, environ) as reader:
        snapshot = reader.look()
    parent = trace_parent(environ, settings.parent, warn)
    resource_attributes(environ, warn)  # called only for its warning about malformed attributes
    endpoint = try_endpoint(settings, environ)
    metrics_endpoint = try_endpoint(settings, environ, "metrics") if settings.metrics else None
    devices = list(map(_examine_device, snapshot.devices))
    verdict, reason = _verdict(snapshot, devices, [test for test in (endpoint, metrics_endpoint) if test])
    job = identify_job(environ, name=settings.job_name)
    return Checkup(
        verdict=verdict,
        reason=reason,
        ci_system=job.system,
        settings=_public_settings(settings, job),
        sources=list(_sources(snapshot, settings)),
        narrowed_by=_masks(snapshot),
        trace_parent=parent,
        endpoint=endpoint,
        metrics_endpoint=metrics_endpoint,
        devices=devices,
        problems=tuple(snapshot.problems),
    )


def _examine_device(state: DeviceState) -> DeviceCheckup:
    complaints = []
    warnings = []
    for fault in state.faults:
        # A failed row remap means that the card needs replacing, even if the failure predates the job.
        if fault.blame == "hardware" or fault.message == REMAP_FAILED:
            complaints.append(fault.message)
        elif fault.preexisting:
            warnings.append(fault.message)
    if state.reading is None:
        complaints.append("it does not answer")
    elif state.reading.status in _COMPLAINTS_BY_STATUS:
        complaints.append(_COMPLAINTS_BY_STATUS[state.reading.status])
    if complaints:
        return DeviceCheckup(state, "sick", complaints, warnings)
    if state.has_figures:
        return DeviceCheckup(state, "ok", [], warnings)
    why = VENDORS_BY_NAME[state.device.vendor].why_no_figures or "it gives neither utilization nor memory"
    return DeviceCheckup(state, "unknown", [why], warnings)


def _verdict(snapshot: Snapshot, devices: list[DeviceCheckup], tests: list[EndpointTest]) -> tuple[str, str]:
    """Returns the verdict and its reason. "unhealthy" takes precedence over "unknown"."""
    failures = [_complaint(device) for device in devices if device.health == "sick"]
    if not all(test.ok for test in tests):
        failures.append("the endpoint failed its test")
    if failures:
        return "unhealthy", "; ".join(failures)
    doubts = [_complaint(device) for device in devices if device.health == "unknown"]
    if not devices or not snapshot.complete:
        doubts += snapshot.problems
    if doubts or not snapshot.complete:
        return "unknown", "; ".join(doubts)
    return "healthy", ""


def _complaint(device: DeviceCheckup) -> str:
    return f"{device_title(device.state)}: {', '.join(device.complaints)}"


def _public_settings(settings: Settings, job: Job) -> dict[str, object]:
    if settings.job_name:
        settings = settings._replace(job_name=job.name)  # `job.name` has its secrets redacted
    changed = changed_settings(settings)
    return {setting.variable: "(set)" if setting.may_be_secret else value for setting, value in changed}


def _sources(snapshot: Snapshot, settings: Settings) -> Iterator[SourceCheckup]:
    attempts = {state.vendor: state.attempts for state in snapshot.vendors}
    for vendor in VENDORS:
        for attempt in attempts.get(vendor.name, ()):
            if attempt.problem is None:
                yield SourceCheckup(vendor.name, attempt.source, "in use", None)
            elif attempt.absent:
                yield SourceCheckup(vendor.name, attempt.source, "absent", attempt.problem)
            else:
                yield SourceCheckup(vendor.name, attempt.source, "failed", attempt.problem)
        was_looked_for = not settings.sources and vendor.name != "simulated"
        if was_looked_for and vendor.name not in attempts:
            yield SourceCheckup(vendor.name, None, "absent", "no tool, library or device node")


def _masks(snapshot: Snapshot) -> dict[str, str | None]:
    """Returns the mask of each vendor that has a working source."""
    return {
        state.vendor: state.narrowed_by
        for state in snapshot.vendors
        if any(attempt.problem is None for attempt in state.attempts)
    }
