"""The one rule for "enough is known", for the findings, `check`, `compare` and `rank` alike.

A metric is known well enough if it was read for at least a share of the time in which the device should
have been sampled. That time begins with the job, also if the first sample came late.
"""

from collections.abc import Iterable, Iterator
from math import floor
from typing import Literal, NamedTuple

from ci_gpu.report.names import device_labels
from ci_gpu.report.types import DeviceReport, Report
from ci_gpu.report.unknown_owners import may_show_a_neighbour
from ci_gpu.settings.thresholds import MIN_KNOWN_SHARE

Timed = Literal["memory", "utilization", "state", "owners"]  # "state": either of the first two
Basis = Literal[
    Timed,
    "tests",
    "test_outcomes",
    "mask",
    "whole_job",
    "total_memory",
    "throttling",
    "memory_before",
    "memory_after",
    "host",
    "cpu_throttling",
]
"""What a finding or a budget rests on."""


_NO_TESTS = "the recording has no tests; the pytest plugin marks them"


class Shortfall(NamedTuple):
    """Something of which too little is known."""

    message: str
    uuid: str | None = None


def is_enough(known_ns: int, expected_ns: int, least_share: float = MIN_KNOWN_SHARE) -> bool:
    return known_ns >= expected_ns * least_share


def is_known(device: DeviceReport, metric: Timed, least_share: float = MIN_KNOWN_SHARE) -> bool:
    known_ns = _known_ns(device, metric)
    return known_ns is not None and is_enough(known_ns, device.expected_ns, least_share)


def is_memory_known(report: Report) -> bool:
    """Whether the memory that was read is all of the job's, and nobody else's device is in it."""
    if not report.devices or report.devices_outside_mask or any(map(may_show_a_neighbour, report.devices)):
        return False
    return all(is_known(device, "memory") for device in report.devices)


def ran_whole(report: Report) -> bool:
    """A job that broke off, or was refused memory, has not shown what it needs."""
    was_refused = any(failure.error.failure == "out_of_memory" for failure in report.failures)
    may_have_failed = report.exit_status is None and (
        report.has_failed_command or any(test.has_failed for test in report.tests)
    )
    return not (report.verdict or report.has_killed_run or was_refused or may_have_failed)


def known_share(device: DeviceReport, metric: Timed) -> float:
    known_ns = _known_ns(device, metric)
    return 0 if known_ns is None else min(known_ns / device.expected_ns, 1) if device.expected_ns else 1


def shortfalls(report: Report, bases: Iterable[Basis], least_share: float) -> Iterator[Shortfall]:
    for basis in bases:
        if basis == "tests":
            yield from _unmeasured_tests(report, least_share)
        elif basis in ("test_outcomes", "mask", "host", "cpu_throttling", "whole_job"):
            if problem := _problem_of_job(report, basis, least_share):
                yield Shortfall(problem)
        elif basis != "memory_after" or not _knows_what_tests_left(report):
            yield from _shortfalls_of_devices(report, basis, least_share)


def _problem_of_job(report: Report, basis: Basis, least_share: float) -> str | None:
    host = report.host
    if basis == "test_outcomes" and not report.tests:
        return _NO_TESTS
    if basis == "mask" and report.has_unwatched_mask:
        return "the processes on the devices outside the mask could not be watched"
    if basis == "host" and not (host and is_enough(host.sampled_ns, _expected_ns(report), least_share)):
        return f"the host's metrics were {'seldom' if host else 'not'} sampled"
    if basis == "cpu_throttling" and host and host.cpu_throttled_ns is None:
        return "the job's CPU quota and throttling are unknown"
    if basis == "whole_job" and not ran_whole(report) and not report.has_killed_run:
        return "the job or a test failed, so it has not shown all that it uses"
    return None


def _shortfalls_of_devices(report: Report, basis: Basis, least_share: float) -> Iterator[Shortfall]:
    if report.devices_outside_mask and basis in ("memory", "utilization", "state"):
        yield Shortfall("the job used a GPU outside its mask, which was not sampled")
    labels = device_labels(report)
    for device in report.devices:
        label = labels[device.uuid]
        if _rests_on_unknown_owner(report, device, basis):
            cure = "name the job's devices with a mask or --devices"
            yield Shortfall(f"{label}'s owner is unknown, and may be a neighbour; {cure}", device.uuid)
        elif problem := _problem(device, basis, least_share):
            statuses = f" ({', '.join(device.statuses)})" if device.statuses else ""
            yield Shortfall(f"{label}'s {problem}{statuses}", device.uuid)


def _rests_on_unknown_owner(report: Report, device: DeviceReport, basis: Basis) -> bool:
    """An empty and healthy device changes no answer, whoever has it, except one about idleness."""
    if not device.owner_is_unknown:
        return False
    has_fault = basis == "state" and any(fault.uuid == device.uuid for fault in report.faults)
    return basis == "utilization" or has_fault or may_show_a_neighbour(device)


def _expected_ns(report: Report) -> int:
    """The host's first sample comes with the second tick."""
    expected_ns = max((device.expected_ns for device in report.devices), default=0)
    return expected_ns - sum(run.interval_ns for run in report.runs)


def _knows_what_tests_left(report: Report) -> bool:
    has_counters = any(device.uncached for device in report.devices)
    return has_counters or any(test.memory_left_bytes is not None for test in report.tests)


def _known_ns(device: DeviceReport, metric: Timed) -> int | None:
    """None if it was never read."""
    if metric == "memory":
        return None if device.memory_peak_bytes is None else device.memory_known_ns
    if metric == "utilization":
        return device.utilization_known_ns if device.utilization else None
    if metric == "state":
        return max(device.utilization_known_ns, device.memory_known_ns) if device.samples else None
    return device.owners_known_ns or None


def _problem(device: DeviceReport, basis: Basis, least_share: float) -> str | None:
    if basis in ("memory", "utilization", "state", "owners"):
        noun = "list of processes and their owners" if basis == "owners" else basis
        if _known_ns(device, basis) is None:
            return f"{noun} is unknown"
        known = f"known for {floor(known_share(device, basis) * 100)}% of the time"
        return (
            None
            if is_known(device, basis, least_share)
            else f"{noun} is {known}, less than {least_share:.0%}"
        )
    value, problem = {
        "total_memory": (device.memory_total_bytes, "total memory is unknown"),
        "throttling": (device.throttled_ns, "throttling is unknown"),
        "memory_before": (device.before_job, "memory was not read before the job began"),
        "memory_after": (device.left_by_job, "memory was not read both before and after the job"),
    }[basis]
    return problem if value is None else None


def _unmeasured_tests(report: Report, least_share: float) -> Iterator[Shortfall]:
    """Without counters, a test that is over between two reads has no need. Such tests count by time."""
    total = len(report.tests)
    measured = (test for test in report.tests if test.memory_need_bytes is not None or test.most_need_bytes)
    measured_ns = [test.duration_ns or 0 for test in measured]
    all_ns = sum(test.duration_ns or 0 for test in report.tests)
    if not total:
        yield Shortfall(_NO_TESTS)
    elif not measured_ns or not is_enough(sum(measured_ns), all_ns, least_share):
        yield Shortfall(f"the memory of {total - len(measured_ns):,} of {total:,} tests is unknown")
