"""Derives the fields of a JSON report that an earlier release did not write, or that another tool removed.

`members` is always the JSON that an object was read from, as `json_values.ObjectReader` has checked it.
"""

from typing import Any

from ci_gpu.model.meters import highest
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.formats.json_values import as_list, from_json
from ci_gpu.report.types import DeviceReport, Report
from ci_gpu.report.unknown_owners import may_show_a_neighbour
from ci_gpu.settings.thresholds import START_UP_NS


def completed_report(report: Report, members: Any) -> Report:
    """Returns the report with the fields that can be derived from its other fields."""
    devices = tuple(
        _completed_device(device, device_members, report)
        for device, device_members in zip(report.devices, as_list(members.devices), strict=False)
    )
    peak_bytes = highest(*(device.memory_peak_bytes for device in devices))
    return report._replace(
        simulated=report.simulated or any(device.vendor == "simulated" for device in devices),
        devices=devices,
        memory_peak_bytes=None if any(map(may_show_a_neighbour, devices)) else peak_bytes,
        lists_faults=report.lists_faults and members.faults is not None,
    )


def _completed_device(device: DeviceReport, members: Any, report: Report) -> DeviceReport:
    if members is None:  # another tool has replaced the device with null
        return device._replace(
            expected_ns=report.duration_ns or NS_PER_S, unknown_ns=report.duration_ns, host=report.job.host
        )
    device = _with_expected_time(device, members, report.duration_ns)
    lacks_a_time = None in (members.busy_s, members.idle_s, members.unknown_s)
    if lacks_a_time and report.duration_ns:
        device = device._replace(unknown_ns=max(0, report.duration_ns - device.utilization_known_ns))
    if device.memory_peak_bytes is None and members.memory_used_bytes:
        peak_bytes = from_json(int | None, members.memory_used_bytes.max, "memory_used_bytes")
        device = device._replace(memory_peak_bytes=peak_bytes)
    return device if device.host else device._replace(host=report.job.host)


def _with_expected_time(device: DeviceReport, members: Any, duration_ns: int) -> DeviceReport:
    """Fills in a missing `expected_ns` or `memory_known_ns` from the device's `coverage`."""
    if members.memory_known_s is None:
        expected_ns = duration_ns or NS_PER_S  # without a duration, any length gives the same share
        # Without a coverage figure, assume that memory was never read.
        known_ns = 0 if device.coverage is None else round(device.coverage * expected_ns)
        return device._replace(expected_ns=expected_ns, memory_known_ns=known_ns)
    if members.expected_s is None:
        ticks_ns = max(device.utilization_known_ns, device.memory_known_ns)
        if device.coverage:
            ticks_ns = round(ticks_ns / device.coverage)
        # `coverage` also counts the ticks before the first sample, so subtract the start-up allowance.
        return device._replace(expected_ns=max(device.since_first_sample_ns, ticks_ns - START_UP_NS))
    return device
