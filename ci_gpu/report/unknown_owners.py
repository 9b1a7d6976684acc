"""Takes out of a report the figures that rest on a device of unknown owner."""

from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.types import DeviceReport, Report, Stall, TestReport
from ci_gpu.settings.thresholds import idle_use_bytes


def may_show_a_neighbour(device: DeviceReport) -> bool:
    """Whether the device's owner is unknown, and somebody used it."""
    is_taken = (device.memory_peak_bytes or 0) > idle_use_bytes(device)
    return device.owner_is_unknown and (is_taken or bool(device.utilization_peak))


def without_doubtful_figures(report: Report) -> Report:
    """Makes unknown each total that may have a neighbour's use in it. Each device keeps its own figures."""
    doubtful = {device.uuid for device in report.devices if may_show_a_neighbour(device)}
    if not doubtful:
        return report
    phases = tuple(
        phase._replace(utilization_mean=None, utilization_max=None, memory_peak_bytes=None)
        for phase in report.phases
    )
    return report._replace(
        utilization_mean=None,
        utilization_max=None,
        memory_peak_bytes=None,
        energy_j=None,
        idle_causes_ns=None,
        idle_stretches=(),
        phases=phases,
        tests=PackedList(TestReport, (_without_doubt(test, doubtful) for test in report.tests)),
        leaks=tuple(leak for leak in report.leaks if leak.uuid not in doubtful),
        stall=_unless_doubtful(report.stall, doubtful),
        latest_stall=_unless_doubtful(report.latest_stall, doubtful),
    )


def _unless_doubtful(stall: Stall | None, doubtful: set[str]) -> Stall | None:
    return None if stall and stall.held.uuid in doubtful else stall


def _without_doubt(test: TestReport, doubtful: set[str]) -> TestReport:
    test = test._replace(utilization_mean=None, utilization_max=None)
    if test.memory_basis == "device" and test.uuid in doubtful:
        test = test._replace(
            uuid=None,
            memory_basis=None,
            memory_peak_bytes=None,
            memory_peak_time_ns=None,
            memory_start_bytes=None,
            memory_end_bytes=None,
            memory_left_bytes=None,
        )
        if test.memory_need_basis == "sampled":
            return _without_need(test)
    return _without_need(test) if test.memory_need_bytes and test.fullest_uuid in doubtful else test


def _without_need(test: TestReport) -> TestReport:
    """Own memory stays where the counters alone gave it."""
    if test.memory_need_basis == "sampled":
        test = test._replace(memory_own_bytes=None)
    return test._replace(
        memory_need_bytes=None,
        memory_need_basis=None,
        memory_needs_bytes=None,
        memory_held_bytes=None,
        memory_held_by_uuid=None,
    )
