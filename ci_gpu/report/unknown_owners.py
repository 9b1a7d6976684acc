"""Removes the figures that depend on a device whose owner is unknown.

A device is "doubtful" if it may be a neighbour's, and somebody used it.
"""

from collections.abc import Collection
from typing import Any

from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.types import TEST_FIGURES, DeviceReport, PhaseReport, Report, Stall, TestReport
from ci_gpu.settings.thresholds import DeviceKind, idle_use_bytes

# Keyword arguments for `_replace` that clear every figure that covers all of the job's devices.
_CLEARED_DEVICE_FIGURES: dict[str, Any] = {
    name: None for name, figure in TEST_FIGURES.items() if figure.scope == "devices"
}


def was_used(device: DeviceKind, memory_peak_bytes: int | None, utilization_peak: float | None) -> bool:
    """Whether a device's peaks show that anybody ran work or allocated memory on it."""
    if utilization_peak:
        return True
    return memory_peak_bytes is not None and memory_peak_bytes > idle_use_bytes(device)


def may_show_a_neighbour(device: DeviceReport) -> bool:
    """Whether the device is doubtful: its owner is unknown, and somebody used it."""
    return device.owner_is_unknown and was_used(device, device.memory_peak_bytes, device.utilization_peak)


def without_doubtful_figures(report: Report) -> Report:
    """Clears every total that may include a neighbour's usage. Per-device figures are kept."""
    doubtful = {device.uuid for device in report.devices if may_show_a_neighbour(device)}
    if not doubtful:
        return report
    return report._replace(
        utilization_mean=None,
        utilization_max=None,
        memory_peak_bytes=None,
        energy_j=None,
        idle_causes_ns=None,
        idle_stretches=(),
        idle_periods=(),
        shorter_idle_periods=(),
        phases=tuple(map(strip_phase, report.phases)),
        tests=PackedList(TestReport, (strip_test(test, doubtful) for test in report.tests)),
        leaks=tuple(leak for leak in report.leaks if leak.uuid not in doubtful),
        stall=_unless_doubtful(report.stall, doubtful),
        possible_stall=_unless_doubtful(report.possible_stall, doubtful),
        latest_stall=_unless_doubtful(report.latest_stall, doubtful),
    )


def strip_phase(phase: PhaseReport) -> PhaseReport:
    """Clears the phase's device figures. Call it only for a job that has a doubtful device."""
    return phase._replace(utilization_mean=None, utilization_max=None, memory_peak_bytes=None)


def strip_test(test: TestReport, doubtful_uuids: Collection[str]) -> TestReport:
    """Clears the test's figures that depend on a doubtful device. `doubtful_uuids` must not be empty."""
    test = test._replace(**_CLEARED_DEVICE_FIGURES)
    if test.memory_basis == "device" and test.uuid in doubtful_uuids:
        test = _without_readings(test)
        if test.memory_need_basis == "sampled":
            return _without_need(test)
    if test.memory_need_bytes and test.fullest_uuid in doubtful_uuids:
        return _without_need(test)
    return test


def _unless_doubtful(stall: Stall | None, doubtful_uuids: Collection[str]) -> Stall | None:
    if stall is None:
        return None
    return None if stall.uuid in doubtful_uuids else stall


def _without_readings(test: TestReport) -> TestReport:
    return test._replace(
        uuid=None,
        memory_basis=None,
        memory_peak_bytes=None,
        memory_peak_time_ns=None,
        memory_start_bytes=None,
        memory_end_bytes=None,
        memory_left_bytes=None,
    )


def _without_need(test: TestReport) -> TestReport:
    """Clears the test's need. Own memory is kept if it came from allocator counters alone."""
    if test.memory_need_basis == "sampled":
        test = test._replace(memory_own_bytes=None)
    return test._replace(
        memory_need_bytes=None,
        memory_need_basis=None,
        memory_needs_bytes=None,
        memory_held_bytes=None,
        memory_held_by_uuid=None,
    )
