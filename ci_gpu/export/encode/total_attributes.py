"""The attributes of the spans that carry totals, and of the job's event for each device."""

from collections.abc import Sequence

from ci_gpu.export.encode.host import host_attributes
from ci_gpu.export.encode.results import job_result, result_of_test
from ci_gpu.export.encode.spans import RawAttributes, millicores, whole_percent, wire_attributes
from ci_gpu.model.job import Attributes
from ci_gpu.model.records import Fault
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.types import TEST_FIGURES, DeviceReport, PhaseReport, Report, TestReport
from ci_gpu.report.unknown_owners import may_show_a_neighbour

# Conversions by unit. Figures in any other unit are simply rounded to a whole number.
_CONVERSIONS = {"%": whole_percent, "cores": millicores}


def phase_attributes(phase: PhaseReport) -> RawAttributes:
    """A phase's name, and the job's device and host usage during the phase."""
    return {"ci.gpu.phase.name": phase.name, **_figure_attributes(phase), **_lower_bound_attribute(phase)}


def test_attributes(test: TestReport, error_kind: str | None) -> RawAttributes:
    """A test's name, memory and result, and the job's device and host usage during the test."""
    return {
        "test.case.name": test.id,
        "gpu.uuid": test.uuid,
        "gpu.memory.need_basis": test.memory_need_basis,
        "gpu.memory.basis": test.memory_basis,
        **result_of_test(test, error_kind),
        **_figure_attributes(test),
        **_lower_bound_attribute(test),
    }


def _lower_bound_attribute(interval: PhaseReport | TestReport) -> RawAttributes:
    return {"host.memory.is_lower_bound": True} if interval.host_memory_is_lower_bound else {}


def job_attributes(report: Report) -> RawAttributes:
    """The job's identity, result and totals."""
    may_count_a_neighbour = any(map(may_show_a_neighbour, report.devices))
    unknown_uuids = {device.uuid for device in report.devices if device.owner_is_unknown}
    return {
        "ci.gpu.job.id": report.job.id,
        "ci.gpu.job.name": report.job.name,
        "ci.gpu.end.reason": report.runs[-1].end_reason or "killed",
        **job_result(report),
        "process.exit.code": report.exit_status,
        "gpu.device.count": len(report.devices),
        "gpu.device.left_out_count": len(report.left_out_devices) if report.left_out_devices else None,
        "gpu.narrowed_by": report.narrowed_by,
        "gpu.gap.count": len(report.gaps) + report.gaps_left_out,
        "gpu.energy_j": report.energy_j,
        "gpu.sample.count": report.samples,
        "gpu.utilization.mean": whole_percent(report.utilization_mean),
        "gpu.utilization.max": whole_percent(report.utilization_max),
        "gpu.memory.peak": report.memory_peak_bytes,
        **host_attributes(report),
        **({} if may_count_a_neighbour else _time_attributes(report.devices)),
        **_fault_attributes([fault for fault in report.faults if fault.uuid not in unknown_uuids]),
    }


def device_attributes(report: Report, device: DeviceReport) -> Attributes:
    """One device's inventory and totals."""
    inventory = {
        f"gpu.{key}": value for key, value in device.inventory.items() if isinstance(value, str | int | float)
    }
    metric_sources = device.inventory.get("metric_sources", {})
    utilization = device.utilization
    sm_activity = device.gauges.get("sm_activity")
    attributes: RawAttributes = {
        **inventory,
        "gpu.uuid": device.uuid,
        "gpu.index": device.index,
        "gpu.name": device.name,
        "gpu.vendor": device.vendor,
        "gpu.source": device.source,
        **{f"gpu.source.{metric}": source for metric, source in metric_sources.items()},
        "gpu.owner_is_unknown": True if device.owner_is_unknown else None,
        "gpu.parent_uuid": device.parent_uuid,
        "gpu.memory.pool": device.memory_pool,
        "gpu.memory.total": device.memory_total_bytes,
        "gpu.tick.count": device.ticks,
        "gpu.sm.activity.mean": whole_percent(sm_activity.mean) if sm_activity else None,
        "gpu.energy_j": device.energy_j,
        "gpu.throttled_ms": None if device.throttled_ns is None else device.throttled_ns / NS_PER_MS,
        "gpu.sample.count": device.samples,
        "gpu.utilization.mean": whole_percent(utilization.mean) if utilization else None,
        "gpu.utilization.max": whole_percent(utilization.max) if utilization else None,
        "gpu.memory.peak": device.memory_peak_bytes,
        **_time_attributes([device]),
        **_fault_attributes([fault for fault in report.faults if fault.uuid == device.uuid]),
    }
    return wire_attributes(attributes)


def _figure_attributes(interval: PhaseReport | TestReport) -> RawAttributes:
    """The value of each figure that declares a span attribute. Figures that a phase lacks are None."""
    attributes = {}
    for name, figure in TEST_FIGURES.items():
        if figure.attribute:
            value = getattr(interval, name, None)
            convert = _CONVERSIONS.get(figure.unit)
            attributes[figure.attribute] = convert(value) if convert else value
    return attributes


def _time_attributes(devices: Sequence[DeviceReport]) -> RawAttributes:
    return {
        "gpu.busy_ms": sum(device.busy_ns for device in devices) / NS_PER_MS,
        "gpu.idle_ms": sum(device.idle_ns for device in devices) / NS_PER_MS,
        "gpu.unknown_ms": sum(device.unknown_ns for device in devices) / NS_PER_MS,
    }


def _fault_attributes(faults: Sequence[Fault]) -> RawAttributes:
    return {
        "gpu.fault.count": len(faults),
        "gpu.fault.hardware_count": sum(fault.blame == "hardware" for fault in faults),
    }
