"""Describes the idle periods for the page's scripts. Times are milliseconds."""

from collections.abc import Iterator

from ci_gpu.model.phrasing import shorten
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.idle_names import CAUSE_NAMES, idle_devices, other_devices
from ci_gpu.report.names import device_labels
from ci_gpu.report.types import IdlePeriod, IdleStretch, Report


def idle_periods(report: Report) -> Iterator[dict[str, object]]:
    """Yields every idle period, the longest first. `readIdlePeriod` in data.js completes each."""
    labels = device_labels(report)
    indexes = {device.uuid: index for index, device in enumerate(report.devices)}
    described: dict[tuple[str, ...], tuple[list[int], str]] = {}  # saves naming the same devices again
    for period in (*report.idle_periods, *report.shorter_idle_periods):
        if period.uuids not in described:
            described[period.uuids] = (
                sorted(indexes[uuid] for uuid in period.uuids),
                idle_devices(period, labels),
            )
        devices, who = described[period.uuids]
        yield {
            "start": period.start_ns // NS_PER_MS,
            "duration": _duration_ms(period),
            "devices": devices,
            "isJobWide": period.others_busy_ns == 0,
            "who": who,
            "others": other_devices(period, labels),
            "parts": [_part(part, period) for part in period.parts],
        }


def _part(part: IdleStretch, period: IdlePeriod) -> dict[str, object]:
    return {
        "after": part.start_ns // NS_PER_MS - period.start_ns // NS_PER_MS,
        "duration": _duration_ms(part),
        "cause": CAUSE_NAMES[part.cause],
        "process": shorten(part.process) if part.process else None,
    }


def _duration_ms(idle: IdlePeriod | IdleStretch) -> int:
    return idle.end_ns // NS_PER_MS - idle.start_ns // NS_PER_MS
