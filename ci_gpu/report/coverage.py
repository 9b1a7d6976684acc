"""Decides whether enough is known to answer, by one rule for the findings, `check`, `compare` and `rank`.

A metric is known well enough if it was read for at least a share of the time in which the device should
have been sampled. That time begins with the job, also if the first sample came late.
"""

from collections.abc import Collection, Iterable, Iterator
from math import floor
from typing import Literal, NamedTuple

from ci_gpu.model.meters import known
from ci_gpu.report.names import device_labels
from ci_gpu.report.types import DeviceReport, Report, TestReport
from ci_gpu.report.unknown_owners import may_show_a_neighbour
from ci_gpu.settings.thresholds import MIN_KNOWN_SHARE

Timed = Literal["memory", "utilization", "state", "owners"]
"""What is known of a device for a part of the time. "state" is its memory or its utilization."""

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
    """Something of which too little is known, and the device that it is about, if any."""

    message: str
    uuid: str | None = None


def is_enough(known_ns: int, expected_ns: int, least_share: float = MIN_KNOWN_SHARE) -> bool:
    """Whether the known time is a large enough share of the expected time."""
    return known_ns >= expected_ns * least_share


def sum_if_all_known(figures: Collection[float | None]) -> float | None:
    """The sum of the figures, which is unknown if any of them is, or if there are none."""
    if not figures or None in figures:
        return None
    return sum(known(figures))


def is_known(device: DeviceReport, metric: Timed, least_share: float = MIN_KNOWN_SHARE) -> bool:
    """Whether one of the device's metrics was read for enough of the time."""
    known_ns = _known_ns(device, metric)
    if known_ns is None:
        return False
    return is_enough(known_ns, device.expected_ns, least_share)


def known_share(device: DeviceReport, metric: Timed) -> float:
    """The share of the expected time, from 0 to 1, for which one of the device's metrics was read."""
    known_ns = _known_ns(device, metric)
    if known_ns is None:
        return 0
    if not device.expected_ns:
        return 1
    return min(known_ns / device.expected_ns, 1)


def is_memory_known(report: Report) -> bool:
    """Whether the memory that was read is all of the job's, and nobody else's device is in it."""
    if not report.devices or report.devices_outside_mask:
        return False
    if any(map(may_show_a_neighbour, report.devices)):
        return False
    return all(is_known(device, "memory") for device in report.devices)


def ran_whole(report: Report) -> bool:
    """Whether the job has shown all that it needs. One that broke off, or was refused memory, has not."""
    if report.verdict or report.has_killed_run:
        return False
    if report.was_refused_memory:
        return False
    if report.exit_status is not None:
        return True
    # Without an exit status, a failure shows only in the commands and the tests.
    if report.has_failed_command:
        return False
    return not any(test.has_failed for test in report.tests)


def shortfalls(report: Report, bases: Iterable[Basis], least_share: float) -> Iterator[Shortfall]:
    """Says what is missing from each of the bases. It yields nothing if enough is known of them all."""
    for basis in bases:
        if basis in ("tests", "test_outcomes", "mask", "host", "cpu_throttling", "whole_job"):
            problem = _problem_of_job(report, basis, least_share)
            if problem:
                yield Shortfall(problem)
        elif basis != "memory_after" or not _knows_what_tests_left(report):
            yield from _shortfalls_of_devices(report, basis, least_share)


def _problem_of_job(report: Report, basis: Basis, least_share: float) -> str | None:
    """What is missing from a basis that is about the whole job."""
    if basis == "tests":
        return _problem_of_tests(report, least_share)
    if basis == "test_outcomes":
        return None if report.tests else _NO_TESTS
    if basis == "mask":
        unwatched = "the processes on the devices outside the mask could not be watched"
        return unwatched if report.has_unwatched_mask else None
    if basis == "whole_job":
        if ran_whole(report) or report.has_killed_run:  # a killed sampler is objected to by itself
            return None
        return "the job or a test failed, so it has not shown all that it uses"
    return _problem_of_host(report, basis, least_share)


def _problem_of_host(report: Report, basis: Basis, least_share: float) -> str | None:
    host = report.host
    if host is None:
        return "the host's metrics were not sampled" if basis == "host" else None
    if basis == "cpu_throttling":
        return "the job's CPU quota and throttling are unknown" if host.cpu_throttled_ns is None else None
    expected_ns = max((device.expected_ns for device in report.devices), default=0)
    # The host's first sample of each run comes with the second tick.
    expected_ns -= sum(run.interval_ns for run in report.runs)
    if is_enough(host.sampled_ns, expected_ns, least_share):
        return None
    return "the host's metrics were seldom sampled"


def _problem_of_tests(report: Report, least_share: float) -> str | None:
    """Tests count by their time, since without counters one that is over between two reads has no need."""
    if not report.tests:
        return _NO_TESTS
    measured_ns = [test.duration_ns for test in report.tests if _is_measured(test)]
    all_ns = sum(known(test.duration_ns for test in report.tests))
    if measured_ns and is_enough(sum(known(measured_ns)), all_ns, least_share):
        return None
    total = len(report.tests)
    return f"the memory of {total - len(measured_ns):,} of {total:,} tests is unknown"


def _is_measured(test: TestReport) -> bool:
    return test.memory_need_bytes is not None or bool(test.most_need_bytes)


def _knows_what_tests_left(report: Report) -> bool:
    if any(device.has_counters for device in report.devices):
        return True
    return any(test.memory_left_bytes is not None for test in report.tests)


def _shortfalls_of_devices(report: Report, basis: Basis, least_share: float) -> Iterator[Shortfall]:
    if report.devices_outside_mask and basis in ("memory", "utilization", "state"):
        yield Shortfall("the job used a GPU outside its mask, which was not sampled")
    labels = device_labels(report)
    for device in report.devices:
        label = labels[device.uuid]
        if _rests_on_unknown_owner(report, device, basis):
            cure = "name the job's devices with a mask or --devices"
            yield Shortfall(f"{label}'s owner is unknown, and may be a neighbour; {cure}", device.uuid)
        elif problem := _problem_of_device(device, basis, least_share):
            statuses = f" ({', '.join(device.statuses)})" if device.statuses else ""
            yield Shortfall(f"{label}'s {problem}{statuses}", device.uuid)


def _rests_on_unknown_owner(report: Report, device: DeviceReport, basis: Basis) -> bool:
    """Whether the answer depends on whose the device is. An empty and healthy one only changes idleness."""
    if not device.owner_is_unknown:
        return False
    if basis == "utilization":
        return True
    if basis == "state" and any(fault.uuid == device.uuid for fault in report.faults):
        return True
    return may_show_a_neighbour(device)


def _problem_of_device(device: DeviceReport, basis: Basis, least_share: float) -> str | None:
    """What is missing from a basis on one device, in words that follow "GPU 0's"."""
    if basis in ("memory", "utilization", "state", "owners"):
        return _problem_of_metric(device, basis, least_share)
    value, problem = {
        "total_memory": (device.memory_total_bytes, "total memory is unknown"),
        "throttling": (device.throttled_ns, "throttling is unknown"),
        "memory_before": (device.before_job, "memory was not read before the job began"),
        "memory_after": (device.left_by_job, "memory was not read both before and after the job"),
    }[basis]
    return problem if value is None else None


def _problem_of_metric(device: DeviceReport, metric: Timed, least_share: float) -> str | None:
    noun = "list of processes and their owners" if metric == "owners" else metric
    if _known_ns(device, metric) is None:
        return f"{noun} is unknown"
    if is_known(device, metric, least_share):
        return None
    percent = floor(known_share(device, metric) * 100)
    return f"{noun} is known for {percent}% of the time, less than {least_share:.0%}"


def _known_ns(device: DeviceReport, metric: Timed) -> int | None:
    """For how long a metric was read, or None if it never was."""
    if metric == "memory":
        return None if device.memory_peak_bytes is None else device.memory_known_ns
    if metric == "utilization":
        return device.utilization_known_ns if device.utilization else None
    if metric == "state":
        return max(device.utilization_known_ns, device.memory_known_ns) if device.samples else None
    return None if device.owners_known_ns == 0 else device.owners_known_ns
