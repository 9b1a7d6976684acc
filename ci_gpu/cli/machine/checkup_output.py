"""Shows the checkup of `ci-gpu doctor`, as JSON or as text."""

from collections.abc import Iterator, Mapping

from ci_gpu.cli.machine.checkup import Checkup, DeviceCheckup, SourceCheckup
from ci_gpu.cli.output.devices import device_json, device_title, labelled_lines
from ci_gpu.export.options import spool_directory
from ci_gpu.export.transport.endpoint import why_turned_off
from ci_gpu.model.job import TraceParent
from ci_gpu.settings.declarations import Settings
from ci_gpu.version import __version__


def checkup_json(checkup: Checkup) -> dict[str, object]:
    """Returns the document of `doctor --json`."""
    return {
        "version": __version__,
        **checkup._asdict(),
        "sources": [source._asdict() for source in checkup.sources],
        "trace_parent": _parent_json(checkup.trace_parent) if checkup.trace_parent else None,
        "endpoint": checkup.endpoint._asdict() if checkup.endpoint else None,
        "metrics_endpoint": checkup.metrics_endpoint._asdict() if checkup.metrics_endpoint else None,
        "devices": list(map(_device_json, checkup.devices)),
    }


def _parent_json(parent: TraceParent) -> dict[str, object]:
    return {name: value for name, value in parent._asdict().items() if name != "trace_state"}


def _device_json(device: DeviceCheckup) -> dict[str, object]:
    health = {"health": device.health, "complaints": device.complaints, "warnings": device.warnings}
    return {**device_json(device.state), **health}


def checkup_lines(checkup: Checkup, settings: Settings, environ: Mapping[str, str]) -> Iterator[str]:
    """Yields the checkup for a terminal, with a heading beside each section that is not empty."""
    where = f" in {checkup.ci_system}" if checkup.ci_system else ""
    yield f"ci-gpu {__version__}{where}"
    sections = {
        "Settings": [f"{name} = {_as_typed(value)}" for name, value in checkup.settings.items()],
        "Sources": list(_sources(checkup.sources)),
        "Masks": [_mask(vendor, mask) for vendor, mask in checkup.narrowed_by.items()],
        "Devices": list(map(_device, checkup.devices)) if checkup.devices else ["none"],
        # With no devices, the verdict already lists the problems.
        "Problems": list(checkup.problems) if checkup.devices else [],
        "Trace": [_parent(checkup.trace_parent)],
        "Endpoint": list(_destinations(checkup, settings, environ)) or ["none, so nothing is sent"],
        "Verdict": [_with_detail(checkup.verdict, checkup.reason)],
    }
    for heading, items in sections.items():
        yield from labelled_lines(f"{heading:<10}", items)


def _as_typed(value: object) -> str:
    """Shows a setting's value as it would be typed: `0,1`, `L4=23622320128`, `true`."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ",".join("=".join(map(str, item)) if isinstance(item, tuple) else item for item in value)
    return str(value)


def _sources(sources: list[SourceCheckup]) -> Iterator[str]:
    for source in sources:
        if source.source:
            yield _with_detail(f"{source.source} {source.state}", source.detail)
    if absent_vendors := [source.vendor for source in sources if not source.source]:
        yield f"no tool, library or device node of {', '.join(absent_vendors)}"


def _mask(vendor: str, mask: str | None) -> str:
    if mask:
        return f"{vendor}: narrowed by {mask}"
    return f"{vendor}: none, so these are all of the host's devices"


def _device(device: DeviceCheckup) -> str:
    warnings = [f"warning: {warning}" for warning in device.warnings]
    return ": ".join([device.health, device_title(device.state), *device.complaints, *warnings])


def _parent(parent: TraceParent | None) -> str:
    if parent is None:
        return "no parent, so ci-gpu's own"
    relation = "its own, linked to" if parent.link_only else "under"
    return f"{relation} span {parent.span_id} of trace {parent.trace_id}, from {parent.origin}"


def _destinations(checkup: Checkup, settings: Settings, environ: Mapping[str, str]) -> Iterator[str]:
    for lead, test in (("", checkup.endpoint), ("metrics to ", checkup.metrics_endpoint)):
        if test:
            yield f"{lead}{test.endpoint} over {test.protocol}: {test.detail}"
    if why := why_turned_off("traces", settings, environ):
        yield f"none, as {why}"
    why = why_turned_off("metrics", settings, environ) if settings.metrics else None
    if why:
        yield f"none for metrics, as {why}"
    if spool := spool_directory(environ):
        yield f"spans are written to the spool {spool}"


def _with_detail(text: str, detail: str | None) -> str:
    return f"{text}: {detail}" if detail else text
