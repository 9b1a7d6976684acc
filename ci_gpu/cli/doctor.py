"""`ci-gpu doctor`: checks the sources, masks, endpoint and devices."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

from ci_gpu.ci.identity import identify_job, trace_parent
from ci_gpu.cli.common import SAMPLER_GROUPS, Invocation, command
from ci_gpu.cli.device_view import device_json, title, wrap
from ci_gpu.devices.vendors import VENDORS, VENDORS_BY_NAME
from ci_gpu.export import diagnose
from ci_gpu.export.options import resource_attributes, spool_directory
from ci_gpu.export.transport.endpoint import why_turned_off
from ci_gpu.model.plain_text import json_text
from ci_gpu.sampler.protocol import Attempt
from ci_gpu.sampler.supervisor.faults import REMAP_FAILED
from ci_gpu.sampler.supervisor.snapshot import DeviceState, Snapshot, SnapshotReader
from ci_gpu.settings.declarations import Settings, changed_settings
from ci_gpu.version import __version__

_STATUSES = {"healthy": 0, "unhealthy": 1, "unknown": 3}
_SICK = {"lost": "the driver has lost it", "error": "it answers with errors", "denied": "access is denied"}
_Object = dict[str, Any]


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    statuses = "Exit status: 0 healthy, 1 unhealthy, 2 bad usage, 3 cannot tell."
    parser.description = f"{parser.description}\n{statuses}"
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--capture", metavar="FILE", help="save what tools and sysfs give, for a bug report")


@command("ci-gpu doctor && pytest tests/", (*SAMPLER_GROUPS, "findings"), _add_arguments, error_status=3)
def main(call: Invocation) -> int:
    settings = call.settings
    environ = call.environ
    with SnapshotReader(settings, environ) as reader:
        snapshot = reader.look()
    parent = trace_parent(environ, settings.parent, call.warn)
    resource_attributes(environ, call.warn)  # only to tell of a malformed one
    endpoint = diagnose.try_endpoint(settings, environ)
    metrics_endpoint = diagnose.try_endpoint(settings, environ, "metrics") if settings.metrics else None
    devices = [device_json(state) | _health(state) for state in snapshot.devices]
    verdict, reason = _verdict(snapshot, endpoint, metrics_endpoint)
    job = identify_job(environ, name=settings.job_name)  # which takes secrets out of the name
    document = {
        "version": __version__,
        "verdict": verdict,
        "reason": reason,
        "ci_system": job.system,
        "settings": _changed_settings(settings._replace(job_name=settings.job_name and job.name)),
        "sources": list(_sources(snapshot, settings)),
        "narrowed_by": {v.vendor: v.narrowed_by for v in snapshot.vendors if _has_worked(v.attempts)},
        "trace_parent": parent and {k: v for k, v in parent._asdict().items() if k != "trace_state"},
        "endpoint": endpoint and endpoint._asdict(),
        "metrics_endpoint": metrics_endpoint and metrics_endpoint._asdict(),
        "devices": devices,
        "problems": snapshot.problems,
    }
    print(json_text(document) if call.args.json else "\n".join(_lines(document, snapshot, call)))
    if call.args.capture:
        from ci_gpu.devices.capture import write_capture

        write_capture(call.args.capture, environ, settings.sysroot)
    return _STATUSES[verdict]


def _has_worked(attempts: tuple[Attempt, ...]) -> bool:
    return any(attempt.problem is None for attempt in attempts)


def _health(state: DeviceState) -> _Object:
    reading = state.reading
    # A card that has run out of spare rows is due for replacement, whenever that came about.
    grave = [f for f in state.faults if f.blame == "hardware" or f.message == REMAP_FAILED]
    complaints = [fault.message for fault in grave]
    warnings = [fault.message for fault in state.faults if fault.preexisting and fault not in grave]
    if reading is None:
        complaints.append("it does not answer")
    elif reading.status in _SICK:
        complaints.append(_SICK[reading.status])
    elif not complaints and not state.has_figures:
        why = VENDORS_BY_NAME[state.device.vendor].why_no_figures or "it gives neither utilization nor memory"
        return {"health": "unknown", "complaints": [why], "warnings": warnings}
    return {"health": "sick" if complaints else "ok", "complaints": complaints, "warnings": warnings}


def _verdict(snapshot: Snapshot, *endpoints: diagnose.EndpointTest | None) -> tuple[str, str]:
    healths = [(state, _health(state)) for state in snapshot.devices]

    def described(kind: str) -> list[str]:
        return [f"{title(s)}: {', '.join(h['complaints'])}" for s, h in healths if h["health"] == kind]

    failures = described("sick")
    if any(endpoint and not endpoint.ok for endpoint in endpoints):
        failures.append("the endpoint failed its test")
    if failures:
        return "unhealthy", "; ".join(failures)
    doubts = described("unknown") + list(snapshot.problems if not healths or not snapshot.complete else ())
    return ("unknown", "; ".join(doubts)) if doubts or not snapshot.complete else ("healthy", "")


def _changed_settings(settings: Settings) -> _Object:
    return {s.variable: "(set)" if s.may_be_secret else value for s, value in changed_settings(settings)}


def _sources(snapshot: Snapshot, settings: Settings) -> Iterator[_Object]:
    attempts = {state.vendor: state.attempts for state in snapshot.vendors}
    for vendor in VENDORS:
        for attempt in attempts.get(vendor.name, ()):
            state = "in use" if attempt.problem is None else "absent" if attempt.absent else "failed"
            yield {"vendor": vendor.name, "source": attempt.source, "state": state, "detail": attempt.problem}
        if vendor.name not in attempts and not settings.sources and vendor.name != "simulated":
            detail = "no tool, library or device node"
            yield {"vendor": vendor.name, "source": None, "state": "absent", "detail": detail}


def _setting_text(value: object) -> str:
    """As it would be typed: `0,1`, `L4=23622320128`, `true`."""
    if isinstance(value, tuple):
        return ",".join("=".join(map(str, item)) if isinstance(item, tuple) else item for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _destinations(document: _Object, settings: Settings, environ: Mapping[str, str]) -> Iterator[str]:
    for key, lead in (("endpoint", ""), ("metrics_endpoint", "metrics to ")):
        if document[key]:
            yield lead + "{endpoint} over {protocol}: {detail}".format(**document[key])
    if why := why_turned_off("traces", settings, environ):
        yield f"none, as {why}"
    if settings.metrics and (why := why_turned_off("metrics", settings, environ)):
        yield f"none for metrics, as {why}"
    if spool_dir := spool_directory(environ):
        yield f"spans are written to the spool {spool_dir}"


def _lines(document: _Object, snapshot: Snapshot, call: Invocation) -> Iterator[str]:
    def section(heading: str, items: list[str]) -> Iterator[str]:
        for number, item in enumerate(items):
            yield from wrap(f"{'' if number else heading:<10}", item)

    tried = [source for source in document["sources"] if source["source"]]
    sources = [": ".join(filter(None, (f"{s['source']} {s['state']}", s["detail"]))) for s in tried]
    if absent := [source["vendor"] for source in document["sources"] if not source["source"]]:
        sources.append(f"no tool, library or device node of {', '.join(absent)}")
    masks = [
        f"{vendor}: " + (f"narrowed by {mask}" if mask else "none, so these are all of the host's devices")
        for vendor, mask in document["narrowed_by"].items()
    ]
    devices = [
        f"{device['health']}: "
        + ": ".join([title(state), *device["complaints"], *(f"warning: {w}" for w in device["warnings"])])
        for state, device in zip(snapshot.devices, document["devices"], strict=True)
    ]
    parent = document["trace_parent"]
    settings = [f"{name} = {_setting_text(value)}" for name, value in document["settings"].items()]
    yield f"ci-gpu {__version__}" + (f" in {document['ci_system']}" if document["ci_system"] else "")
    yield from section("Settings", settings)
    yield from section("Sources", sources)
    yield from section("Masks", masks)
    yield from section("Devices", devices or ["none"])
    yield from section("Problems", list(snapshot.problems if devices else ()))
    relation = "its own, linked to" if parent and parent["link_only"] else "under"
    trace = relation + " span {span_id} of trace {trace_id}, from {origin}"
    yield from section("Trace", [trace.format(**parent) if parent else "no parent, so ci-gpu's own"])
    destinations = list(_destinations(document, call.settings, call.environ))
    yield from section("Endpoint", destinations or ["none, so nothing is sent"])
    yield from section("Verdict", [": ".join(filter(None, (document["verdict"], document["reason"])))])
