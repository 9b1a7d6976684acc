"""Writes a Report as JSON, and reads it back. Unknown values are null."""

from collections.abc import Iterator
from typing import IO, Any, TextIO

from ci_gpu.model.meters import MetricStats
from ci_gpu.recording.limits import MemoryLimit
from ci_gpu.report.formats.json_writer import to_json, to_seconds, write_object
from ci_gpu.report.types import DeviceReport, GapReport, Report

FORMAT = 1


def write(report: Report, stream: TextIO) -> None:
    """Writes the report, with a line for each device, gap and test."""
    members = to_json(report._replace(devices=(), gaps=(), tests=()))
    members["devices"] = (_device_to_json(device, report) for device in report.devices)
    members["gaps"] = (item for gap in report.gaps for item in _gap_to_json(gap))
    members["tests"] = map(to_json, report.tests)
    write_object({"format": FORMAT, "verdict": None, **members}, stream)


def read(stream: IO[bytes], limit: MemoryLimit | None = None) -> Iterator[Report]:
    """Yields the reports of a file, which may hold several. Raises UserError if it cannot be used."""
    # Imported lazily, so that a job that only writes a report does not load the parsers.
    from ci_gpu.report.formats.json_reader import read_reports

    return read_reports(stream, limit or MemoryLimit(), FORMAT)


def _device_to_json(device: DeviceReport, report: Report) -> dict[str, Any]:
    if device.memory_used_bytes:
        device = device._replace(memory_used_bytes=MetricStats(*map(round, device.memory_used_bytes)))
    members: dict[str, Any] = to_json(device)
    known_s = to_seconds(device.utilization_known_ns)
    # Derive these from rounded values, so that busy, idle and unknown add up to the duration exactly.
    members["idle_s"] = round(known_s - members["busy_s"], 3)
    members["unknown_s"] = round(to_seconds(report.duration_ns) - known_s, 3)
    if device.coverage is not None:
        members["coverage"] = round(device.coverage, 4)
    members.update(members.pop("gauges"))
    return members


def _gap_to_json(gap: GapReport) -> list[dict[str, Any]]:
    """Returns one JSON object per affected device, or one with a null UUID if all devices are affected."""
    members = to_json(gap)
    uuids = members.pop("uuids") or [None]
    return [members | {"uuid": uuid} for uuid in uuids]
